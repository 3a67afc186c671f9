"""The routines named `tensact.*`, for what is no function in NumPy. Each takes `xp` first."""

import json
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from tensact.tensors.errors import InvalidArgument
from tensact.tensors.indexing import check_indices


def check_key(xp: Any, x: Any, key: tuple[Any, ...]) -> None:
    """CuPy wraps an index that is out of range, where NumPy refuses it."""
    if xp is not np:
        check_indices(x.shape, key, xp.ndarray)


def _index(xp: Any, x: Any, key: tuple[Any, ...]) -> Any:
    check_key(xp, x, key)
    is_mask = len(key) == 1 and type(key[0]) is np.ndarray and key[0].dtype == bool
    if is_mask and key[0].shape == x.shape[:1] != () and x.flags.c_contiguous:
        return x.take(key[0].nonzero()[0], 0)  # Several times quicker than NumPy's own way.
    return x[key]


def _set_index(xp: Any, x: Any, key: tuple[Any, ...], value: Any) -> None:
    check_key(xp, x, key)
    x[key] = value


def _bincount(xp: Any, x: Any, weights: Any, length: int) -> Any:
    counts = xp.bincount(x, weights, length)
    if len(counts) > length:
        raise InvalidArgument(
            f"bincount: minlength={length} fixes the number of bins, but x holds "
            f"{len(counts) - 1}; raise minlength, or leave it out to wait for the true number"
        )
    return counts


def _reinterpret(xp: Any, x: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    return xp.ascontiguousarray(x).view(dtype).reshape(shape)


class RandomSource:
    """What the storage behind a generator holds, on every back end."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator


@cache
def _any_seed() -> Any:
    """For a generator whose state is about to be set. A real seed takes as long as a short draw."""

    class Ones(np.random.bit_generator.ISeedSequence):
        def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
            return np.frombuffer(b"\1" * 8 * n_words, dtype, n_words)

    return Ones()


_parsed = lru_cache(maxsize=16)(json.loads)


def _continuing(kind: str, state: dict[str, Any], seed: Any) -> Any:
    """The seed decides only what the generator spawns."""
    generator = getattr(np.random, kind)(getattr(np.random, state["bit_generator"])(seed))
    if kind == "Generator":
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
    return generator


def _new_generator(xp: Any, kind: str, state: str) -> RandomSource:
    """It never spawns."""
    return RandomSource(_continuing(kind, _parsed(state), _any_seed()))


def _copy_of(xp: Any, source: RandomSource) -> Any:
    generator = source.generator
    if isinstance(generator, np.random.Generator):
        return _continuing("Generator", dict(generator.bit_generator.state), None)
    return _continuing("RandomState", generator.get_state(legacy=False), None)


def _draw(xp: Any, source: RandomSource, method: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(source.generator, method)(*args, **kwargs)


OWN_ROUTINES: dict[str, Callable[..., Any]] = {
    "tensact.index": _index,
    "tensact.set_index": _set_index,
    "tensact.bincount": _bincount,
    "tensact.reinterpret": _reinterpret,
    "tensact.random.new": _new_generator,
    "tensact.random.draw": _draw,
    "tensact.random.copy": _copy_of,
}
