"""Tells the user's own code from Tensact's, the standard library's and other packages'."""

import inspect
import linecache
import os
import site
import sysconfig
from collections.abc import Iterable, Mapping
from functools import cache, partial
from types import FrameType
from typing import Any


@cache
def _library_folders() -> tuple[str, ...]:
    paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    paths += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple({os.path.join(path, "") for path in paths})


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]


class UserCode:
    """The scenario's own package, and any module that is not installed as a library."""

    def __init__(self, scenario: object) -> None:
        while isinstance(scenario, partial):
            scenario = scenario.func
        self._package = _package_of(getattr(inspect.unwrap(scenario), "__module__", None))  # type: ignore[arg-type]
        # By the id of a module's globals, which are kept. Hashing a code object is slow.
        self._known: dict[int, tuple[bool, object]] = {}

    def has_module(self, namespace: Mapping[str, Any]) -> bool:
        package, path = _package_of(namespace.get("__name__")), namespace.get("__file__")
        if package == "tensact" or package == self._package:
            return package != "tensact"
        if not isinstance(path, str):
            return package == "__main__"
        return not path.startswith(_library_folders()) and "site-packages" not in path

    def has_frame(self, frame: FrameType) -> bool:
        namespace = frame.f_globals
        if (known := self._known.get(id(namespace))) is None:
            known = self._known[id(namespace)] = self.has_module(namespace), namespace
        return known[0]

    def first_of(self, frames: Iterable[FrameType]) -> FrameType | None:
        return next(filter(self.has_frame, frames), None)


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """Innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def place_of(frame: FrameType, line: int | None = None) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{line or frame.f_lineno}"


def source_of(frame: FrameType, line: int | None = None) -> str:
    path, number = frame.f_code.co_filename, line or frame.f_lineno or 0
    return linecache.getline(path, number, frame.f_globals).strip()
