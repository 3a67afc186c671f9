"""`tensact ps`: this user's named devices, with their apps, actors and sessions."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from tensact.tensors.errors import Unsupported

_HEADINGS = ("NAME", "PID", "QUEUED", "DONE", "MEMORY", "")
_MAX_COMMAND = 60


def report(as_json: bool) -> str:
    if sys.platform != "linux":
        raise Unsupported("ps: named worker processes need Linux")
    from tensact.actors.sharing.listing import named_devices

    devices = named_devices()
    if as_json:
        return json.dumps(devices, indent=2)
    if not devices:
        return "No named device is running."
    rows = [_HEADINGS, *(tuple(map(_cell, row)) for each in devices for row in _rows(each))]
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths), note]).rstrip()
        for name, *cells, note in rows
    )


def _cell(value: object) -> str:
    return "".join(c if c.isprintable() else " " for c in str(value))


def _rows(device: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    """A device of another release may report other things, so nothing is taken for granted."""
    name, note = device["name"], device["state"]
    if note == "running":
        note = f"{device.get('device') or 'starting'}, Tensact {device.get('release')}"
        if (limit := device.get("memory_limit")) is not None:
            note += f", memory_limit {_size(limit)}"
    yield name, device.get("pid", ""), "", "", _size(device.get("live_bytes")), note
    yield from _work(device, name, "  ")
    for app in device.get("apps", ()):
        command = app.get("command", "")
        command = command if len(command) <= _MAX_COMMAND else f"{command[: _MAX_COMMAND - 3]}..."
        yield "  app", app.get("pid", ""), "", "", "", command
        yield from _work(app, name, "    ")


def _work(owner: dict[str, Any], device: str, indent: str) -> Iterator[tuple[object, ...]]:
    def named(each: dict[str, Any]) -> str:
        return indent + str(each.get("name")).removeprefix(f"{device}/")

    for actor in owner.get("actors", ()):
        note = "actor" if actor.get("ready") else "actor, not ready"
        if users := actor.get("apps"):
            note += f", used by {', '.join(map(str, users))}"
        calls = actor.get("pending_calls", ""), actor.get("completed_calls", "")
        yield named(actor), "", *calls, "", note
    for session in owner.get("sessions", ()):
        ops = session.get("pending_ops", ""), session.get("completed_ops", "")
        yield named(session), "", *ops, _size(session.get("live_bytes")), "session"


def _size(nbytes: int | None) -> str:
    return "" if nbytes is None else f"{nbytes / (1 << 20):,.1f} MiB"
