"""Simulates the gallery's apps and prints each failure.

python -m examples.gallery                        # Every bug
python -m examples.gallery lock_order --fixed     # One fix
"""

import argparse
import sys

from . import NAMES, check


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m examples.gallery",
        description="Simulate apps with known bugs, and print each failure.",
        epilog="The exit status is 1 if a bug is missed or a fix fails.",
    )
    parser.add_argument("apps", nargs="*", metavar="APP", help=", ".join(NAMES))
    parser.add_argument("--fixed", action="store_true", help="run the fix in place of the bug")
    parser.add_argument("--schedules", type=int, default=1000, help="the most to run (1000)")
    parser.add_argument("--seed", type=int, default=0, help="the first schedule's (0)")
    options = parser.parse_args()
    if unknown := set(options.apps) - set(NAMES):
        parser.error(f"unknown app: {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    if options.schedules < 1 or options.seed < 0:
        parser.error("--schedules must be at least 1, and --seed at least 0")

    status = 0
    for name in options.apps or NAMES:
        try:
            check(name, fixed=options.fixed, schedules=options.schedules, seed=options.seed)
        except AssertionError as failure:
            print(f"== {name} failed\n{failure}\n", flush=True)
            status |= options.fixed
        else:
            print(f"== {name} passed {options.schedules:,} schedules", flush=True)
            status |= not options.fixed
    return status


if __name__ == "__main__":
    sys.exit(main())
