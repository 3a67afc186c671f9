"""Exits with the reason unless Tensact can use a GPU here, and the modules named are installed."""

import re
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path


def main(more):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    needed = [re.match(r"\w+", line)[0] for line in project["dependencies"]]
    needed.remove("rich")  # It only draws a progress bar.
    if missing := [name for name in [*needed, *more] if not find_spec(name)]:
        return f"error: {sys.executable} lacks {', '.join(missing)}"
    import tensact as ta

    try:
        with ta.Runtime() as rt:
            rt.spawn("cuda:0")
    except ta.TensactError as error:
        return f"error: this target needs a GPU: {error}"
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
