"""ManagedTensorSlice: the view of a tensor that a kernel gets."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, NoReturn, Self

import numpy as np

from tensact.backends.kernels import hooks, specs, subscripts
from tensact.backends.kernels.frame import Argument, Frame
from tensact.backends.kernels.lowering import Write
from tensact.backends.kernels.specs import IOSpec, RuntimeTensorSpec, StaticTensorSpec
from tensact.backends.kernels.traced import Place, Traced, as_dtype
from tensact.tensors import arguments, indexing, layout
from tensact.tensors.dtypes import DType
from tensact.tensors.errors import InvalidArgument, RuntimeStateError
from tensact.tensors.layout import Layout
from tensact.tensors.spec import Shape
from tensact.tensors.storage import Ref, layout_of, storage_of


class ManagedTensorSlice:
    """A kernel's view of one argument. It owns nothing, and raises once the kernel has returned.

    One integer for each axis names an element, and is never negative. Inside `foreach` that gives
    a traced value, and outside it a number. NumPy's other basic subscripts give a slice.
    """

    io_spec: ClassVar[IOSpec] = specs.IOUnknown

    def __init__(self, frame: Frame, name: str, declared: StaticTensorSpec) -> None:
        self._frame = frame
        self._name = name
        self._declared = declared
        self._layout = frame.arguments[name].layout
        self._dtype = frame.arguments[name].storage.spec.dtype
        # The view rules that lead here from the whole argument.
        self._path: tuple[tuple[Callable[..., Any], Any], ...] = ()
        self._hook: Any = declared.fusion

    def __class_getitem__(cls, given: Any) -> Any:
        """`[dtype]`, `[dtype, rank]`, `[dtype, shape]` or `[StaticTensorSpec]`."""
        return Annotated[cls, specs.spec_in_annotation(given)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name}, {self._dtype}{list(self._layout.shape)})"

    @property
    def dtype(self) -> DType:
        self._argument()
        return self._dtype

    @property
    def shape(self) -> Shape:
        self._argument()
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        self._argument()
        return self._layout.strides

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bytecount(self) -> int:
        """Its elements times its item size."""
        return self.size * self._dtype.itemsize

    def dim_size(self, axis: int) -> int:
        """The length of one axis."""
        what = f"dim_size of {self._name!r}"
        (axis,) = arguments.normalize_axes(what, arguments.integers(what, "axis", axis), self.shape)
        return self.shape[axis]

    @property
    def static_spec(self) -> StaticTensorSpec:
        """What was declared, with this call's dtype and rank, and the hook."""
        declared = StaticTensorSpec() if self._path else self._declared
        return dataclasses.replace(declared, dtype=self.dtype, rank=self.rank, fusion=self._hook)

    @property
    def runtime_spec(self) -> RuntimeTensorSpec:
        return RuntimeTensorSpec(self.dtype, self.shape)

    def __getitem__(self, key: Any) -> Any:
        indices = subscripts.element(self._name, self.shape, key)
        if indices is None:
            return self._viewed(indexing.sliced, key)
        if self._frame.trace is not None:
            return self._read(subscripts.traced(indices))
        return subscripts.download(self, indices, None)[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        """Outside `foreach`, a number, an array or another slice is broadcast to the subscript."""
        self._writable()
        indices = subscripts.element(self._name, self.shape, key)
        if self._frame.trace is None:
            subscripts.assign(self, key, indices, value)
        elif indices is None:
            self._refuse("is written one element at a time inside foreach")
        else:
            self._write(subscripts.traced(indices), value)

    def load(self, index: Any, width: int = 1) -> Any:
        """`width` elements from `index` along the last axis: an array, or a tuple when traced."""
        first = subscripts.start_of_run(self, index)
        width = arguments.at_least("load", "width", width, 1)
        if self._frame.trace is None:
            return subscripts.download(self, first, width)
        return tuple(self[(*first[:-1], first[-1] + step)] for step in range(width))

    def store(self, index: Any, values: Any) -> None:
        """Write a sequence of values from `index` along the last axis."""
        self._writable()
        first = subscripts.start_of_run(self, index)
        if self._frame.trace is None:
            subscripts.assign_run(self, first, values)
            return
        is_run = isinstance(values, list | tuple) or (type(values) is np.ndarray and values.ndim)
        for step, value in enumerate(values if is_run else [values]):
            self[(*first[:-1], first[-1] + step)] = value

    @property
    def raw(self) -> Any:
        """The NumPy or CuPy view, for calling a library. An output's starts as zeros."""
        argument, frame = self._argument(), self._frame
        if self.io_spec.fused:
            self._refuse("is fused, so it may have no memory to give a raw view of")
        if argument.twins:
            self._refuse(f"is the same tensor as {argument.twins[0]!r}, so a raw view would race")
        if argument in frame.blank:
            frame.blank.pop(argument)(())
        return frame.lend(self._place(), self.io_spec.mut)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse("is no array; read it at an index, as in x[i], or take its .raw")

    def __iter__(self) -> NoReturn:
        self._refuse("cannot be iterated; use foreach")

    # By default Python answers these from the object's identity, which would pass for its values.
    def _as_value(self, *_: Any) -> NoReturn:
        self._refuse("is a slice, which has no value; read it at an index, as in x[i] or x[()]")

    __bool__ = __eq__ = __ne__ = _as_value
    __hash__ = object.__hash__

    def __reduce__(self) -> NoReturn:
        self._refuse("is a slice, which cannot leave its kernel")

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    @property
    def T(self) -> Self:  # noqa: N802
        """A slice with the axes reversed."""
        return self.permute_dims(range(self.rank)[::-1])

    def permute_dims(self, axes: Sequence[int]) -> Self:
        """A slice with the axes in this order."""
        return self._viewed(layout.permuted, arguments.integers("permute_dims", "axes", axes))

    def reshape(self, shape: int | Sequence[int], *more: int) -> Self:
        """The same elements under a new shape, which must not need a copy."""
        if self.io_spec.fused:
            self._refuse("is fused, so it cannot be reshaped")
        wanted = arguments.integers("reshape", "each dimension", (shape, *more) if more else shape)
        return self._viewed(layout.reshaped, wanted)

    def with_fusion(self, hook: hooks.Fusion) -> Self:
        """A fused slice whose reads or writes go through `hook`. This one stays as it is."""
        self._argument()
        specs.require_fusible(f"argument {self._name!r}", self.io_spec, hook)
        if self._hook is not None:
            self._refuse("has a fusion already")
        hooked = copy.copy(self)
        hooked._hook = hook
        return hooked

    def _refuse(self, reason: str) -> NoReturn:
        self._argument()
        raise InvalidArgument(f"argument {self._name!r} {reason}")

    def _argument(self) -> Argument:
        if not self._frame.is_open:
            raise RuntimeStateError(
                f"argument {self._name!r} of kernel {self._frame.kernel!r} was used after that "
                "kernel returned"
            )
        return self._frame.arguments[self._name]

    def _readable(self) -> Argument:
        argument = self._argument()
        if not self.io_spec.readable:
            self._refuse("is an output, and cannot be read")
        if argument.twins:
            pending = self._frame.trace.covered if self._frame.trace else ()
            written = self._frame.written.union(write.place.argument for write in pending)
            for twin in written.intersection(argument.twins):
                self._refuse(f"is read after the same tensor was written as {twin!r}")
        return argument

    def _writable(self) -> Argument:
        if not self.io_spec.mut:
            self._refuse("is an input, and cannot be written")
        return self._argument()

    def _place(self, other: Ref | None = None) -> Place:
        """This slice's elements, or the matching ones of a tensor that fusion has folded in."""
        argument = self._argument()
        if other is None:
            return Place(self._name, argument.storage, self._layout)
        matching = layout.broadcast(layout_of(other), argument.layout.shape)
        for rule, parameter in self._path:
            matching = rule(matching, parameter)
        return Place(self._name, storage_of(other), matching)

    def _viewed(self, rule: Callable[..., Layout | None], parameter: Any) -> Self:
        self._argument()
        if self._hook is not None:
            self._refuse("has a fusion, so it takes only an element's index; slice it first")
        try:
            viewed = rule(self._layout, parameter)
        except InvalidArgument as error:
            raise type(error)(f"argument {self._name!r}: {error}") from None
        if viewed is None:
            self._refuse(f"cannot be reshaped to {parameter} without a copy")
        part = copy.copy(self)
        part._layout, part._path = viewed, (*self._path, (rule, parameter))
        return part

    def _read(self, indices: tuple[Traced, ...]) -> Traced:
        argument, hook = self._readable(), self._hook
        if hook is not None:
            method = hook.load if hooks.protocol_of(hook) is hooks.InputFusion else hook.compute
            value = method(subscripts.as_index(indices))
            return subscripts.as_traced(f"the fusion of {self._name!r}", value, self._dtype)
        if argument.fold is None:
            return self._read_at(indices, None)
        folded: Traced = argument.fold(partial(self._read_at, indices))
        assert self._frame.trace is not None
        self._frame.trace.folded[folded.serial] = indices
        return folded

    def _read_at(self, indices: Sequence[Traced], other: Ref | None) -> Traced:
        assert self._frame.trace is not None
        return self._frame.trace.read(self._place(other), indices)

    def _write(self, indices: tuple[Traced, ...], value: Any) -> None:
        argument, hook, trace = self._writable(), self._hook, self._frame.trace
        assert trace is not None
        what = f"argument {self._name!r}"
        if hook is not None:
            protocol, index = hooks.protocol_of(hook), subscripts.as_index(indices)
            if protocol is hooks.ElementwiseFusion:
                value = hook.compute(index)
            elif protocol is hooks.ComputeOutputFusion:
                value = hook.compute(index, subscripts.as_traced(what, value, self._dtype))
            else:
                hook.store(index, subscripts.as_traced(what, value, self._dtype))
                return

        def write(other: Ref | None, stored: Traced) -> None:
            trace.writes.append(Write(self._place(other), indices, stored))

        value = as_dtype(what, value, self._dtype)
        trace.covered.append(Write(self._place(), indices, value))
        if argument.fold is None:
            write(None, value)
        else:
            argument.fold(value, partial(self._read_at, indices), write)

    def _zero(self, key: tuple[slice, ...]) -> None:
        """Give zeros to a part that the kernel leaves unwritten, whatever its author's hook."""
        argument = self._argument()
        if argument.fold is None:
            self._frame.zero(argument.storage, indexing.sliced(self._layout, key))
            return
        plain = copy.copy(self)
        plain._hook = None
        plain._viewed(indexing.sliced, key)[...] = np.zeros((), self._dtype)[()]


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
