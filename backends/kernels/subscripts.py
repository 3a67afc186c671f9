"""A slice's element indices, and the reads and writes that a kernel makes outside `foreach`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensact.backends.kernels.lowering import Write, out_of_range
from tensact.backends.kernels.traced import Indices, Place, SoleIndex, Traced, as_dtype
from tensact.tensors import dtypes, indexing
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import INT64, KINDS, DType, HostArray
from tensact.tensors.errors import DTypeMismatch, IndexOutOfRange, InvalidArgument, ShapeMismatch
from tensact.tensors.host import host_array
from tensact.tensors.layout import broadcast, broadcasts_to, row_major
from tensact.tensors.spec import Shape, spec_of
from tensact.tensors.storage import Storage

if TYPE_CHECKING:
    from tensact.backends.kernels.slices import ManagedTensorSlice


def element(name: str, shape: Shape, key: Any) -> tuple[Any, ...] | None:
    """One integer, plain or traced, for each axis; or None if the key selects a slice."""
    if isinstance(key, tuple) and len(key) == len(shape) and all(map(_is_traced_integer, key)):
        return key
    parts = key if isinstance(key, tuple | list) else (key,)
    indices = tuple(x for part in parts for x in (part if isinstance(part, tuple) else (part,)))
    is_traced = any(isinstance(x, Traced) for x in indices)
    if isinstance(key, list) and not is_traced:  # NumPy would pick rows by it.
        raise InvalidArgument(f"argument {name!r} takes no list of numbers; use a tuple or a slice")
    selects = any(x is None or x is Ellipsis or isinstance(x, slice) for x in indices)
    if not is_traced and (selects or len(indices) < len(shape)):
        return None
    if selects or len(indices) != len(shape):
        raise ShapeMismatch(
            f"argument {name!r} of shape {shape} takes {len(shape)} integer indices, not {indices}"
        )
    for x in indices:
        if _is_traced_integer(x):
            continue
        if isinstance(x, bool) or not isinstance(x, int | np.integer):
            raise DTypeMismatch(f"argument {name!r} takes integer indices, not {x!r}")
        if abs(int(x)) >> 63:
            raise IndexOutOfRange(f"an index is out of range for argument {name!r}")
    return tuple([x if isinstance(x, Traced) else int(x) for x in indices])


def _is_traced_integer(x: Any) -> bool:
    return isinstance(x, Traced) and KINDS[x.dtype] in "iu"


def traced(indices: Sequence[Any]) -> tuple[Traced, ...]:
    return tuple(x[0] if isinstance(x, SoleIndex) else as_dtype("index", x, INT64) for x in indices)


def as_index(indices: tuple[Traced, ...]) -> Any:
    """An index as users' functions get it."""
    return SoleIndex(indices[0]) if len(indices) == 1 else Indices(indices)


def as_traced(what: str, value: Any, dtype: DType) -> Traced:
    """A traced value keeps its dtype, and a number takes this one."""
    return value if isinstance(value, Traced) else as_dtype(what, value, dtype)


def start_of_run(x: "ManagedTensorSlice", index: Any) -> tuple[Any, ...]:
    first = element(x._name, x.shape, tuple(index) if isinstance(index, list) else index)
    if not first:
        x._refuse(f"of shape {x.shape} has no run along a last axis at {index!r}")
    *outer, last = first  # Steps are added to it, which a narrower dtype would wrap.
    return (*outer, as_dtype("index", last, INT64) if isinstance(last, Traced) else last)


def _require_plain(x: "ManagedTensorSlice", first: tuple[Any, ...], width: int) -> None:
    if any(isinstance(index, Traced) for index in first):
        x._refuse("is indexed by a traced value outside the foreach that it came from")
    widths = (*[1] * len(first), width)[1:]
    for axis, (start, count, length) in enumerate(zip(first, widths, x.shape, strict=True)):
        if start < 0 or start + count > length:
            at = start if start < 0 else max(start, length)
            raise out_of_range(x._place(), f"index {at} on axis {axis}")


def _along(first: tuple[Any, ...], steps: tuple[Traced, ...]) -> tuple[Traced, ...]:
    """The indices of a run, or with no steps of its first element."""
    return traced((*first[:-1], first[-1] + steps[0]) if steps else first)


def _run_key(first: tuple[Any, ...], shape: Shape) -> tuple[Any, ...]:
    return (*first[:-1], slice(first[-1], first[-1] + shape[0])) if shape else first


def _scratch(name: str, data: Any, shape: Shape, dtype: DType) -> Place:
    storage = Storage(spec_of(shape, dtype))
    storage.data = data
    return Place(name, storage, row_major(shape))


def _is_plain(x: "ManagedTensorSlice") -> bool:
    return x._hook is None and x._argument().fold is None


def download(x: "ManagedTensorSlice", first: tuple[Any, ...], width: int | None) -> HostArray:
    """A copy of a run, or with no width of one element."""
    x._readable()
    frame, shape = x._frame, () if width is None else (width,)
    session = frame.executor.session
    _require_plain(x, first, width or 1)
    if _is_plain(x):
        run = indexing.sliced(x._layout, _run_key(first, shape))
        return np.asarray(session.download(frame.window(x._place().storage, run)))
    scratch = _scratch(x._name, session.zeros(shape, x.dtype), shape, x.dtype)

    def body(steps: tuple[Traced, ...]) -> None:
        assert frame.trace is not None
        value = as_dtype(x._name, x._read(_along(first, steps)), x.dtype)
        frame.trace.writes.append(Write(scratch, steps, value))

    frame.loop(shape, body)
    return np.asarray(session.download(scratch.storage.data))


def assign_run(x: "ManagedTensorSlice", first: tuple[Any, ...], values: Any) -> None:
    run = np.atleast_1d(_host_values(x, values))
    if run.ndim != 1:
        raise ShapeMismatch(f"argument {x._name!r} stores a run of rank 1, not shape {run.shape}")
    _require_plain(x, first, len(run))
    _put(x, first, run.shape, run)


def assign(x: "ManagedTensorSlice", key: Any, first: tuple[Any, ...] | None, value: Any) -> None:
    is_slice = hasattr(value, "_frame")
    if first is None:
        part = x if key is Ellipsis else x[key]
    else:
        _require_plain(x, first, 1)
        if not is_slice:
            _put(x, first, (), _host_values(x, value))
            return
        part = x[(*first, ...)]
    if not is_slice:
        _put(part, None, part.shape, _host_values(x, value))
        return
    if not broadcasts_to(value.shape, part.shape):
        raise ShapeMismatch(
            f"argument {value._name!r} of shape {value.shape} cannot be assigned to shape "
            f"{part.shape} of {x._name!r}"
        )

    def body(index: tuple[Traced, ...]) -> None:
        axes = zip(index[part.rank - value.rank :], value.shape, strict=True)
        source = traced([0 if length == 1 else at for at, length in axes])
        part._write(index, value._read(source))

    x._frame.loop(part.shape, body)


def _host_values(x: "ManagedTensorSlice", values: Any) -> HostArray:
    what = f"argument {x._name!r}"
    if isinstance(values, Traced):
        raise InvalidArgument(f"{what} is given a traced value outside foreach")
    source = host_array(what, values, x.dtype)
    dtypes.require_convertible(what, source.dtype, x.dtype)
    return convert(source, x.dtype)


def _put(
    x: "ManagedTensorSlice", first: tuple[Any, ...] | None, shape: Shape, values: HostArray
) -> None:
    """Write host values to a run or an element from `first`, or without it to the whole slice."""
    frame, argument = x._frame, x._writable()
    if not broadcasts_to(values.shape, shape):
        raise ShapeMismatch(f"argument {x._name!r}: {values.shape} does not broadcast to {shape}")
    session = frame.executor.session
    if not all(shape):
        return
    data = session.upload(values)
    if _is_plain(x):
        layout = x._layout if first is None else indexing.sliced(x._layout, _run_key(first, shape))
        with frame.writing([(argument, layout)]):
            session.assign(frame.window(argument.storage, layout), data)
        return
    scratch = _scratch(x._name, data, values.shape, x.dtype)
    scratch = scratch._replace(layout=broadcast(scratch.layout, shape))

    def body(steps: tuple[Traced, ...]) -> None:
        index = steps if first is None else _along(first, steps)
        assert frame.trace is not None
        x._write(index, frame.trace.read(scratch, steps))

    frame.loop(shape, body)
