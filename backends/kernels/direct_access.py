"""The reads and writes that a kernel makes outside `foreach`. Each of them runs at once.

A strip is some consecutive elements along the last axis, and `first` is the index of its first one.
A slice that has a hook or a fold can only be traced, so an access to it runs a loop of its own.
"""

from typing import Any

import numpy as np

from tensact.backends.kernels.lowering import Write, out_of_range
from tensact.backends.kernels.slice_state import SliceState
from tensact.backends.kernels.subscripts import traced
from tensact.backends.loops.traced import Place, Traced, as_dtype
from tensact.tensors import dtypes
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import InvalidArgument, ShapeMismatch
from tensact.tensors.host import host_array
from tensact.tensors.indexing import sliced
from tensact.tensors.layout import Layout, broadcast, broadcasts_to, row_major
from tensact.tensors.spec import Shape, spec_of
from tensact.tensors.storage import new_storage


def download(x: SliceState, first: tuple[Any, ...], shape: Shape) -> HostArray:
    """A copy of a strip of that shape, or of one element if the shape is ()."""
    argument, call = x.require_readable(), x.call
    session, layout = call.executor.session, _strip(x, first, shape)
    if x.hook is None and argument.fold is None:
        return np.asarray(session.download(call.array(argument.storage, layout)))
    scratch = _scratch(x, session.zeros(shape, x.dtype), shape, shape)

    def body(index: tuple[Traced, ...]) -> None:
        assert call.expression is not None
        value = as_dtype(x.name, x.read(_along(first, index)), x.dtype)
        call.expression.writes.append(Write(scratch, index, value))

    call.loop(shape, body)
    return np.asarray(session.download(scratch.storage.data))


def assign_strip(x: SliceState, first: tuple[Any, ...], values: Any) -> None:
    strip = np.atleast_1d(_host_values(x, values))
    if strip.ndim != 1:
        raise ShapeMismatch(f"argument {x.name!r} stores values of rank 1, not shape {strip.shape}")
    _upload(x, first, _strip(x, first, strip.shape), strip)


def assign(x: SliceState, key: Any, element: tuple[Any, ...] | None, value: Any) -> None:
    """`x[key] = value`. `element` is the key's indices, if it names one element."""
    if element is None:
        x = x if key is Ellipsis else x.viewed(sliced, key)
    layout = x.layout if element is None else _strip(x, element, ())
    if isinstance(value, SliceState):
        _copy(x if element is None else x.viewed(sliced, (*element, ...)), value)
    else:
        _upload(x, element, layout, _host_values(x, value))


def zero(x: SliceState, key: tuple[slice, ...]) -> None:
    """Give zeros to a part that the kernel leaves unwritten. They bypass its hook, but no fold."""
    argument = x.argument()
    if argument.fold is None:
        x.call.zero(argument.storage, sliced(x.layout, key))
    else:
        assign(x._replace(hook=None), key, None, np.zeros((), x.dtype))


def _copy(x: SliceState, source: SliceState) -> None:
    shape, given = x.layout.shape, source.layout.shape
    if not broadcasts_to(given, shape):
        raise ShapeMismatch(
            f"argument {source.name!r} of shape {given} cannot be assigned to shape {shape} of "
            f"{x.name!r}"
        )

    def body(index: tuple[Traced, ...]) -> None:
        axes = zip(index[len(shape) - len(given) :], given, strict=True)
        x.write(index, source.read(traced([0 if length == 1 else at for at, length in axes])))

    x.call.loop(shape, body)


def _upload(
    x: SliceState, first: tuple[Any, ...] | None, layout: Layout, values: HostArray
) -> None:
    """Write to `layout`: the strip or element at `first`, or with None the whole slice."""
    argument, call, shape = x.require_writable(), x.call, layout.shape
    if not broadcasts_to(values.shape, shape):
        raise ShapeMismatch(f"argument {x.name!r}: {values.shape} does not broadcast to {shape}")
    session = call.executor.session
    if not all(shape):
        return
    data = session.upload(values)
    if x.hook is None and argument.fold is None:
        with call.writing([(argument, layout)]):
            session.assign(call.array(argument.storage, layout), data)
        return
    scratch = _scratch(x, data, values.shape, shape)

    def body(index: tuple[Traced, ...]) -> None:
        assert call.expression is not None
        value = call.expression.read(scratch, index)
        x.write(index if first is None else _along(first, index), value)

    call.loop(shape, body)


def _strip(x: SliceState, first: tuple[Any, ...], shape: Shape) -> Layout:
    """The layout of a strip of that shape, or of one element. Raises if it is out of range."""
    if any(isinstance(index, Traced) for index in first):
        x.refuse("is indexed by a traced value outside the foreach that it came from")
    counts = (1,) * (len(first) - len(shape)) + shape
    for axis, (start, count, length) in enumerate(zip(first, counts, x.layout.shape, strict=True)):
        if start < 0 or start + count > length:
            at = start if start < 0 else max(start, length)
            raise out_of_range(x.place(), f"index {at} on axis {axis}")
    key = (*first[:-1], slice(first[-1], first[-1] + shape[0])) if shape else first
    return sliced(x.layout, key)


def _along(first: tuple[Any, ...], index: tuple[Traced, ...]) -> tuple[Traced, ...]:
    """The slice's indices at one index of a loop over a strip, or over one element."""
    return traced((*first[:-1], first[-1] + index[0]) if index else first)


def _scratch(x: SliceState, data: Any, shape: Shape, loop_shape: Shape) -> Place:
    """A back end's array of `shape`, as something that a loop can read or write."""
    storage = new_storage(spec_of(shape, x.dtype))
    storage.data = data
    return Place(x.name, storage, broadcast(row_major(shape), loop_shape))


def _host_values(x: SliceState, values: Any) -> HostArray:
    what = f"argument {x.name!r}"
    if isinstance(values, Traced):
        raise InvalidArgument(f"{what} is given a traced value outside foreach")
    source = host_array(what, values, x.dtype)
    dtypes.require_convertible(what, source.dtype, x.dtype)
    return convert(source, x.dtype)
