"""Runs the benchmarks, or those named, and exits non-zero if a target is missed."""

import argparse
import importlib
import itertools
import sys

from harness import report

GROUPS = (
    "small_ops",
    "op_kinds",
    "tracing",
    "whole_programs",
    "recordings",
    "vectors",
    "fusion",
    "stencil",
    "contractions",
    "linear",
    "convolution",
    "numpy_functions",
    "selection",
    "startup",
    "memory",
    "scaling",
    "sparse",
    "solver",
    "checkpoints",
    "embedding",
    "text_generation",
    "shared_devices",
    "simulation",
    "bug_gallery",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--matrix", help="a .mtx or .npy file for the solvers")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"unknown group: {', '.join(sorted(unknown))}")
    options = dict.fromkeys(("solver", "whole_programs"), (arguments.matrix,))
    return report(
        itertools.chain.from_iterable(
            importlib.import_module(group).figures(*options.get(group, ()))
            for group in arguments.groups or GROUPS
        )
    )


if __name__ == "__main__":
    sys.exit(main())
