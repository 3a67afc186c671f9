"""The same values under each layout that a view can have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensact.tensors.dtypes import DType, HostArray


@dataclass(frozen=True, eq=False)
class Placed:
    """An operand: `view` of the compact array `whole`, which other operands may lie in too."""

    name: str
    whole: HostArray
    view: Callable[[Any], Any] | None = None

    def within(self, whole: Any) -> Any:
        """The operand's part of an array or a Tensor that is like `whole`."""
        return whole if self.view is None else self.view(whole)

    @property
    def values(self) -> HostArray:
        values: HostArray = self.within(self.whole)
        return values

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self.whole.dtype
        return dtype

    def window(self) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        """The shape, strides and offset that `BackendSession.view` takes."""
        places = self.within(np.arange(self.whole.size).reshape(self.whole.shape))
        strides = tuple(stride // places.itemsize for stride in places.strides)
        return places.shape, strides, int(places.flat[0]) if places.size else 0


def compact(array: HostArray) -> Placed:
    return Placed("", np.array(array, order="C"))


def transposed(array: HostArray) -> Placed:
    return Placed("transposed", np.array(array.T, order="C"), lambda whole: whole.T)


def reversed_(array: HostArray) -> Placed:
    return _inside("reversed", array, [slice(None, None, -1)] * array.ndim, array.shape)


def spaced(array: HostArray) -> Placed:
    shape = tuple(2 * n + 1 for n in array.shape)
    return _inside("spaced", array, [slice(1, None, 2)] * array.ndim, shape)


def framed(array: HostArray) -> Placed:
    shape = tuple(n + 2 for n in array.shape)
    return _inside("framed", array, [slice(1, n + 1) for n in array.shape], shape)


def _inside(name: str, array: HostArray, slices: list[slice], shape: tuple[int, ...]) -> Placed:
    key: Any = (*slices, ...)
    whole = np.ones(shape, array.dtype)
    whole[key] = array
    return Placed(name, whole, lambda whole: whole[key])


def repeated(array: HostArray, shape: tuple[int, ...]) -> Placed:
    return Placed("broadcast", np.array(array), lambda whole: np.broadcast_to(whole, shape))


def part(whole: HostArray, key: Any) -> Placed:
    """For operands that share their storage."""
    return Placed("in shared storage", whole, lambda whole: whole[key])


LAYOUTS = [compact, transposed, reversed_, spaced, framed]


def laid_out(array: HostArray, turn: int) -> Placed:
    return LAYOUTS[turn % len(LAYOUTS)](array)


def under_every_layout(array: HostArray) -> list[Placed]:
    """`array` under each layout, and then its first row repeated to its shape."""
    repeats = [repeated(array[:1], array.shape)] if array.size and array.ndim else []
    return [layout(array) for layout in LAYOUTS] + repeats
