"""Exits with the reason unless this machine has what the GPU targets need."""

import argparse
import re
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

# No GPU test simulates a schedule or draws a progress bar.
UNUSED_BY_TESTS = {"greenlet", "rich"}
TEST_TOOLS = ["pytest", "hypothesis", "safetensors", "scipy"]


def missing_for_tests():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    needed = {re.match(r"\w+", line)[0] for line in project["dependencies"]} - UNUSED_BY_TESTS
    return [name for name in [*sorted(needed), *TEST_TOOLS] if not find_spec(name)]


def main(need):
    if need == "tests" and (missing := missing_for_tests()):
        return f"error: {sys.executable} lacks {', '.join(missing)}"
    try:
        from tensact import TensactError
        from tensact.backends.cuda.probe import require_gpu, require_usable_gpu
    except ModuleNotFoundError as error:
        return f"error: {sys.executable} lacks {error.name}"
    try:
        (require_gpu if need == "driver" else require_usable_gpu)("make", 0)
    except TensactError as error:
        return f"error: this target needs a GPU: {error}"
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("need", choices=["driver", "tests"])
    sys.exit(main(parser.parse_args().need))
