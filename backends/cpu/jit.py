"""What the hand-written loops share. Importing this module imports Numba."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import overload

from tensact.backends.cpu.disk_cache import LoopCache
from tensact.backends.system.forks import between_forks
from tensact.backends.system.interrupts import uninterrupted

F = TypeVar("F", bound=Callable[..., Any])


def compiled(*sources: str, **options: Any) -> Callable[[F], F]:
    """A loop that is cached on disk. `sources` are the other files that hold code which it calls.

    Numba notices changes only in the loop's own file, so their digest goes into the cache's name.
    """

    def decorate(function: F) -> F:
        loop = numba.njit(nogil=True, **options)(function)
        with suppress(RuntimeError, OSError):  # There is nowhere to keep a cache, or no source.
            if sources:
                code = b"".join(Path(source).read_bytes() for source in sources)
                function.__qualname__ += "_" + hashlib.sha256(code).hexdigest()[:16]
            loop._cache = LoopCache(function)
        # Numba calls this when the loop is given arguments of new types.
        loop._compile_for_args = partial(_compile, loop._compile_for_args)
        return cast(F, loop)

    return decorate


def _compile(compile_for: Callable[..., Any], *arguments: Any) -> Any:
    if global_compiler_lock.is_locked():  # By this thread, so no other could compile.
        return compile_for(*arguments)
    return uninterrupted(between_forks, compile_for, *arguments)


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
