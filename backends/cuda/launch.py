"""Compiling and launching a CUDA kernel, and the arguments that describe strided operands."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensact.backends.cuda.allocation import allocate, made_room
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.prelude import BLOCK, PRELUDE
from tensact.backends.cuda.provider import cupy
from tensact.tensors.dtypes import NAMES, DType, HostArray, Number

OPTIONS = ("--std=c++17",)
# Kernels loop over the work that a grid of this many blocks leaves.
MAX_BLOCKS = 1 << 20

_BLOCK_SHAPE = (BLOCK,)

Strides: TypeAlias = tuple[int, ...]
# A length, and each operand's stride along it.
Axis: TypeAlias = tuple[int, Strides]
# A launch that has not been made: its kernel, grid and arguments.
PutOff: TypeAlias = tuple["Program", tuple[int], tuple[Any, ...]]


class _Thread(threading.local):
    put_off: list[PutOff] | None = None


_thread = _Thread()


@contextlib.contextmanager
def putting_off(launches: list[PutOff]) -> Iterator[None]:
    """In here, this thread's launches are only compiled, and added to `launches`."""
    _thread.put_off = launches
    try:
        yield
    finally:
        _thread.put_off = None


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
        if _thread.put_off is not None:
            self.load()
            _thread.put_off.append((self, grid, arguments))
            return
        owner, kernel = self._loaded
        if owner is not cupy():
            kernel = self._kernel()
        try:
            kernel(grid, _BLOCK_SHAPE, arguments)
        except Exception as error:  # Its code and its threads' stacks take device memory too.
            if not made_room(error):
                raise
            kernel(grid, _BLOCK_SHAPE, arguments)

    def launch_once(self, grid: tuple[int], arguments: tuple[Any, ...]) -> None:
        """`launch`, which frees no memory to try again: a capture forbids that."""
        self._kernel()(grid, _BLOCK_SHAPE, arguments)

    def load(self) -> None:
        """Compile it for the current GPU now, so that its launch need not."""
        allocate(self._kernel().compile)

    def _kernel(self) -> Any:
        module, (owner, kernel) = cupy(), self._loaded
        if owner is not module:
            kernel = module.RawKernel(self.source, self.name, OPTIONS)
            self._loaded = module, kernel
        return kernel


def kernel_program(name: str, parameters: str, body: str, helper: str = "") -> Program:
    return Program(name, f'{helper}\nextern "C" __global__ void {name}({parameters}) {{{body}}}\n')


def type_names(**dtypes: DType) -> str:
    """C++ that gives each dtype its keyword as a name."""
    return "".join(f"typedef {NAMES[dtype]} {name};\n" for name, dtype in dtypes.items())


def array_or_number(operand: DeviceArray | Number, dtype: DType) -> tuple[DType, Any, Any]:
    """Its dtype and two arguments: an array's address, or else null and the number as `dtype`."""
    if isinstance(operand, DeviceArray):
        return operand.dtype, np.uint64(operand.address), dtype.type(0)
    return dtype, np.uint64(0), dtype.type(operand)


def power_of_two_from(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def ceil_div(count: int, each: int) -> int:
    return -(-count // each)


def grid_of(blocks: int) -> tuple[int]:
    return (min(blocks, MAX_BLOCKS),)


def walk_argument(axes: Sequence[Axis], room: int) -> HostArray:
    """The prelude's `Walk`, as the array of one element that CuPy passes by value."""
    rank, operands = len(axes), len(axes[0][1])
    fields = [("rank", "i8", ()), ("shape", "i8", (room,))]
    walk = np.zeros(1, [*fields, ("strides", "i8", (operands, room))])
    walk["rank"] = rank
    walk["shape"][0, :rank] = [length for length, _ in reversed(axes)]
    walk["strides"][0, :, :rank] = np.transpose([strides for _, strides in reversed(axes)])
    # CuPy reads `__array_interface__` at each launch, which is slow for a dtype with fields.
    return walk.view(f"V{walk.itemsize}")
