"""ManagedTensorSlice: the view of a tensor that a kernel gets."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NoReturn, Self

import numpy as np

from tensact.backends.kernels import direct_access, hooks, specs, subscripts
from tensact.backends.kernels.slice_state import SliceState
from tensact.backends.kernels.specs import IOSpec, RuntimeTensorSpec, StaticTensorSpec
from tensact.tensors import arguments, indexing, layout
from tensact.tensors.dtypes import DType
from tensact.tensors.spec import Shape


class ManagedTensorSlice:
    """A kernel's view of one argument. It owns nothing, and raises once the kernel has returned.

    One integer for each axis names an element, and is never negative. Inside `foreach` that gives
    a traced value, and outside it a number. NumPy's other basic subscripts give a slice.
    """

    io_spec: ClassVar[IOSpec] = specs.IOUnknown

    def __init__(self, state: SliceState) -> None:
        self._slice_state = state

    def __class_getitem__(cls, given: Any) -> Any:
        """`[dtype]`, `[dtype, rank]`, `[dtype, shape]` or `[StaticTensorSpec]`."""
        return Annotated[cls, specs.spec_in_annotation(given)]

    def __repr__(self) -> str:
        x = self._slice_state
        return f"{type(self).__name__}({x.name}, {x.dtype}{list(x.layout.shape)})"

    @property
    def dtype(self) -> DType:
        return state_of(self).dtype

    @property
    def shape(self) -> Shape:
        return state_of(self).layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return state_of(self).layout.strides

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bytecount(self) -> int:
        """Its elements times its item size."""
        return self.size * self.dtype.itemsize

    def dim_size(self, axis: int) -> int:
        """The length of one axis."""
        what = f"dim_size of {self._slice_state.name!r}"
        (axis,) = arguments.normalize_axes(what, arguments.integers(what, "axis", axis), self.shape)
        return self.shape[axis]

    @property
    def static_spec(self) -> StaticTensorSpec:
        """What was declared, with this call's dtype and rank, and the hook."""
        x = self._slice_state
        declared = StaticTensorSpec() if x.path else x.declared
        return dataclasses.replace(declared, dtype=x.dtype, rank=self.rank, fusion=x.hook)

    @property
    def runtime_spec(self) -> RuntimeTensorSpec:
        return RuntimeTensorSpec(self.dtype, self.shape)

    def __getitem__(self, key: Any) -> Any:
        x = state_of(self)
        indices = subscripts.element(x.name, x.layout.shape, key)
        if indices is None:
            return type(self)(x.viewed(indexing.sliced, key))
        if x.call.expression is not None:
            return x.read(subscripts.traced(indices))
        return direct_access.download(x, indices, ())[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        """Outside `foreach`, a number, an array or another slice is broadcast to the subscript."""
        x = self._slice_state
        x.require_writable()
        indices = subscripts.element(x.name, x.layout.shape, key)
        if x.call.expression is None:
            source = state_of(value) if isinstance(value, ManagedTensorSlice) else value
            direct_access.assign(x, key, indices, source)
        elif indices is None:
            x.refuse("is written one element at a time inside foreach")
        else:
            x.write(subscripts.traced(indices), value)

    def load(self, index: Any, width: int = 1) -> Any:
        """`width` elements from `index` along the last axis: an array, or a tuple when traced."""
        x = self._slice_state
        first = subscripts.first_of_strip(x.name, self.shape, index)
        width = arguments.at_least("load", "width", width, 1)
        if x.call.expression is None:
            return direct_access.download(x, first, (width,))
        return tuple(self[(*first[:-1], first[-1] + offset)] for offset in range(width))

    def store(self, index: Any, values: Any) -> None:
        """Write a sequence of values from `index` along the last axis."""
        x = self._slice_state
        x.require_writable()
        first = subscripts.first_of_strip(x.name, self.shape, index)
        if x.call.expression is None:
            direct_access.assign_strip(x, first, values)
            return
        is_many = isinstance(values, list | tuple) or (type(values) is np.ndarray and values.ndim)
        for offset, value in enumerate(values if is_many else [values]):
            self[(*first[:-1], first[-1] + offset)] = value

    @property
    def raw(self) -> Any:
        """The NumPy or CuPy view, for calling a library. An output's starts as zeros."""
        x = self._slice_state
        argument = x.argument()
        if self.io_spec.fused:
            x.refuse("is fused, so it may have no memory to give a raw view of")
        if argument.aliases:
            x.refuse(f"is the same tensor as {argument.aliases[0]!r}, so a raw view would race")
        if argument in x.call.blank:
            x.call.blank.pop(argument)(())
        return x.call.lend(x.place(), self.io_spec.mut)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self._slice_state.refuse("is no array; read it at an index, as in x[i], or take its .raw")

    def __iter__(self) -> NoReturn:
        self._slice_state.refuse("cannot be iterated; use foreach")

    # By default Python answers these from the object's identity, which would pass for its values.
    def _as_value(self, *_: Any) -> NoReturn:
        self._slice_state.refuse(
            "is a slice, which has no value; read it at an index, as in x[i] or x[()]"
        )

    __bool__ = __eq__ = __ne__ = _as_value
    __hash__ = object.__hash__

    def __reduce__(self) -> NoReturn:
        self._slice_state.refuse("is a slice, which cannot leave its kernel")

    def __copy__(self) -> Self:
        return self

    @property
    def T(self) -> Self:  # noqa: N802
        """A slice with the axes reversed."""
        return self.permute_dims(range(self.rank)[::-1])

    def permute_dims(self, axes: Sequence[int]) -> Self:
        """A slice with the axes in this order."""
        order = arguments.integers("permute_dims", "axes", axes)
        return type(self)(self._slice_state.viewed(layout.permuted, order))

    def reshape(self, shape: int | Sequence[int], *more: int) -> Self:
        """The same elements under a new shape, which must not need a copy."""
        if self.io_spec.fused:
            self._slice_state.refuse("is fused, so it cannot be reshaped")
        wanted = arguments.integers("reshape", "each dimension", (shape, *more) if more else shape)
        return type(self)(self._slice_state.viewed(layout.reshaped, wanted))

    def with_fusion(self, hook: hooks.Fusion) -> Self:
        """A fused slice whose reads or writes go through `hook`. This one stays as it is."""
        x = state_of(self)
        specs.require_fusible(f"argument {x.name!r}", self.io_spec, hook)
        if x.hook is not None:
            x.refuse("has a fusion already")
        return type(self)(x._replace(hook=hook))


def state_of(x: ManagedTensorSlice) -> SliceState:
    """Raises if the slice's kernel has returned."""
    x._slice_state.argument()
    return x._slice_state


class InputTensor(ManagedTensorSlice):
    """An argument that the kernel only reads."""

    io_spec = specs.Input


class OutputTensor(ManagedTensorSlice):
    """An argument that the kernel only writes."""

    io_spec = specs.Output


class MutableInputTensor(ManagedTensorSlice):
    """An argument that the kernel updates in place."""

    io_spec = specs.MutableInput


class FusedInputTensor(ManagedTensorSlice):
    """An input that is read through a hook, into which the ops sent before may be folded."""

    io_spec = specs.FusedInput


class FusedOutputTensor(ManagedTensorSlice):
    """An output that is written through a hook, into which the ops sent after may be folded."""

    io_spec = specs.FusedOutput


class DynamicTensor(ManagedTensorSlice):
    """An argument that the kernel may read and write. It is passed as an input is."""
