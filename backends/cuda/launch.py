"""Compiling and launching a CUDA kernel, and the arguments that describe strided operands."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensact.backends.cuda.allocation import allocate, made_room
from tensact.backends.cuda.prelude import BLOCK, PRELUDE
from tensact.backends.cuda.provider import cupy
from tensact.tensors.dtypes import HostArray
from tensact.tensors.layout import merged_axes
from tensact.tensors.spec import MAX_RANK

OPTIONS = ("--std=c++17",)
# Kernels loop over the work that a grid of this many blocks leaves.
MAX_BLOCKS = 1 << 20
# How many sets of strides a bound kernel remembers its launch arguments for.
MAX_ROUTES = 32

_BLOCK_SHAPE = (BLOCK,)

Strides: TypeAlias = tuple[int, ...]
# A length, and each operand's stride along it.
Axis: TypeAlias = tuple[int, Strides]


class Program:
    """One CUDA kernel. It is compiled when first launched; CuPy then keeps a copy for each GPU."""

    __slots__ = ("_loaded", "body", "name")

    def __init__(self, name: str, body: str) -> None:
        self.name = name
        self.body = body
        self._loaded: tuple[Any, Any] = (None, None)

    @property
    def source(self) -> str:
        return PRELUDE + self.body

    def launch(self, grid: tuple[int], arguments: tuple[Any, ...]) -> None:
        """Launch on the current stream. CuPy checks no argument against the parameters."""
        owner, kernel = self._loaded
        if owner is not cupy():
            kernel = self._kernel()
        try:
            kernel(grid, _BLOCK_SHAPE, arguments)
        except Exception as error:  # Its code and its threads' stacks take device memory too.
            if not made_room(error):
                raise
            kernel(grid, _BLOCK_SHAPE, arguments)

    def load(self) -> None:
        """Compile it for the current GPU now, so that its launch need not."""
        allocate(self._kernel().compile)

    def _kernel(self) -> Any:
        module, (owner, kernel) = cupy(), self._loaded
        if owner is not module:
            kernel = module.RawKernel(self.source, self.name, OPTIONS)
            self._loaded = module, kernel
        return kernel


def ceil_div(count: int, each: int) -> int:
    return -(-count // each)


def grid_of(blocks: int) -> tuple[int]:
    return (min(blocks, MAX_BLOCKS),)


def axes_of(shape: Sequence[int], strides: Sequence[Strides]) -> list[Axis]:
    """The axes of `shape`, given each operand's strides over it."""
    return [(length, tuple(own[at] for own in strides)) for at, length in enumerate(shape)]


def in_memory_order(axes: Iterable[Axis]) -> list[Axis]:
    """Ordered so that neighbouring threads touch neighbouring elements of the first operand."""
    return sorted(axes, key=lambda axis: (axis[1][0] != 0, -abs(axis[1][0])))


def merged(axes: Iterable[Axis], operands: int) -> list[Axis]:
    """The fewest axes, but at least one, that visit the same elements in the same order."""
    return merged_axes(axes) or [(1, (0,) * operands)]


def walk_argument(axes: Sequence[Axis], room: int = MAX_RANK) -> HostArray:
    """The prelude's `Walk`, as the array of one element that CuPy passes by value."""
    rank, operands = len(axes), len(axes[0][1])
    fields = [("rank", "i8", ()), ("shape", "i8", (room,))]
    walk = np.zeros(1, [*fields, ("strides", "i8", (operands, room))])
    walk["rank"] = rank
    walk["shape"][0, :rank] = [length for length, _ in reversed(axes)]
    walk["strides"][0, :, :rank] = np.transpose([strides for _, strides in reversed(axes)])
    # CuPy reads `__array_interface__` at each launch, which is slow for a dtype with fields.
    return walk.view(f"V{walk.itemsize}")
