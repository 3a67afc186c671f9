"""A tensor in GPU memory."""

from typing import Any

from tensact.tensors.dtypes import DType
from tensact.tensors.layout import Layout
from tensact.tensors.spec import Shape


class DeviceArray:
    """A layout over an allocation, which its views share.

    Unlike a CuPy array, it can hold every dtype and be read-only, and is quick to make.
    """

    __slots__ = ("__weakref__", "dtype", "layout", "memory", "writable")

    def __init__(self, memory: Any, dtype: DType, layout: Layout, writable: bool = True) -> None:
        self.memory = memory  # A cupy.cuda.MemoryPointer.
        self.dtype = dtype
        self.layout = layout
        self.writable = writable

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def address(self) -> int:
        """The address of the element at index zero."""
        base: int = self.memory.ptr
        return base + self.layout.offset * self.dtype.itemsize

    def under(self, layout: Layout) -> "DeviceArray":
        """The same allocation under another layout, for a native kernel's own use."""
        return DeviceArray(self.memory, self.dtype, layout)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"
