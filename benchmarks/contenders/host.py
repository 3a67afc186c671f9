"""The process that holds one contender, and takes samples when hosted.py asks."""

import importlib
import json
import os
import site
import sys
import traceback
from collections.abc import Callable
from typing import Any


def stay_local(scratch: str) -> None:
    """Keep files in `scratch`, and Ray off the network. Must run before Ray is imported."""
    # Without this file, Ray's head asks cloud metadata addresses, even with statistics off.
    with open(os.path.join(scratch, "ray_bootstrap_config.yaml"), "w") as config:
        config.write("max_workers: 0\n")
    os.environ.update(
        PYTHONUSERBASE=site.getuserbase(),
        HOME=scratch,
        TMPDIR=scratch,
        RAY_TMPDIR=scratch,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Or it binds a routable address.
    )


def main(path: str, scratch: str, descriptor: str) -> None:
    stay_local(scratch)
    link = int(descriptor)
    os.set_inheritable(link, False)
    contender: Any = None

    def start() -> float:
        nonlocal contender
        module, name = path.split(":")
        contender = getattr(importlib.import_module(f"contenders.{module}"), name)()
        return contender.time_round_trip(1)

    def answer(run: Callable[..., float], *arguments: int) -> None:
        try:
            reply = {"seconds": run(*arguments)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}
        os.write(link, json.dumps(reply).encode() + b"\n")

    try:
        answer(start)
        with open(link) as requests:
            for request in requests:
                work, amount = json.loads(request)
                answer(getattr(contender, f"time_{work}"), amount)
    finally:
        if contender is not None:
            contender.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
