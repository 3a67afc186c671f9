"""Copies of exceptions, whose classes may be a user's and may not expect to be copied."""

import contextlib
from typing import Any, TypeVar

from tensact.tensors.tracebacks import detached_traceback

E = TypeVar("E", bound=BaseException)

_MAX_COPIED_CAUSES = 16


def copy_of_error(error: E) -> E:
    """With its attributes and its cause, but no traceback."""
    copy = bare_exception(type(error), error.args)
    if isinstance(error, OSError):
        for field in ("errno", "filename", "filename2"):
            if (value := getattr(error, field)) is not None:
                vars(OSError)[field].__set__(copy, value)
    copy.__dict__.update(error.__dict__)
    set_cause(copy, error.__cause__)
    return copy


def private_copy(error: E, depth: int = _MAX_COPIED_CAUSES) -> E:
    """With copies of its causes too, so that whoever raises the originals adds no frame to it.

    A cause that cannot be copied is left out.
    """
    copy = copy_of_error(error)
    set_cause(copy, None)
    with contextlib.suppress(Exception):
        BaseException.with_traceback(copy, detached_traceback(error))
    with contextlib.suppress(Exception):
        if error.__cause__ is not None and depth:
            set_cause(copy, private_copy(error.__cause__, depth - 1))
    return copy


def set_cause(error: BaseException, cause: BaseException | None) -> None:
    """Also on a frozen dataclass, which refuses every assignment."""
    vars(BaseException)["__cause__"].__set__(error, cause)


def bare_exception(kind: type[E], args: tuple[Any, ...]) -> E:
    """An exception made without its own `__init__`, which need not take `args`.

    The built-in base that gives it its layout is initialised, since that may keep other state.
    """
    base: Any = kind
    while base.__module__ != "builtins":
        base = base.__base__
    error: E = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error
