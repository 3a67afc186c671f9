"""What the hand-written loops share. Importing this module imports Numba."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import overload

F = TypeVar("F", bound=Callable[..., Any])


def compiled(*sources: str, **options: Any) -> Callable[[F], F]:
    """A loop that is cached on disk. `sources` are the other files that hold code which it calls.

    Numba notices changes only in the loop's own file, so their digest goes into the cache's name.
    """

    def decorate(function: F) -> F:
        try:
            if sources:
                code = b"".join(Path(source).read_bytes() for source in sources)
                function.__qualname__ += "_" + hashlib.sha256(code).hexdigest()[:16]
            return cast(F, numba.njit(nogil=True, cache=True, **options)(function))
        except (RuntimeError, OSError):  # There is nowhere to keep a cache, or no source.
            return cast(F, numba.njit(nogil=True, **options)(function))

    return decorate


def by_type(choose: Callable[..., Any]) -> Any:
    """A function for compiled code, whose body `choose` picks from the arguments' types."""

    def compiled_only(*arguments: Any) -> None:
        raise TypeError(f"{choose.__name__} runs only in compiled code")

    overload(compiled_only, strict=False)(choose)
    return compiled_only


@compiled()
def address_of(index: int, shape: Any, strides: Any, offset: int) -> int:
    for axis in range(shape.size - 1, -1, -1):
        offset += index % shape[axis] * strides[axis]
        index //= shape[axis]
    return offset
