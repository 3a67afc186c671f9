"""A hosted actor's arguments and results, packed so that neither side shares the other's memory.

Arrays travel as frames: a header, and a payload that is beside the pickle if it is large. Plain
arguments need no pickle at all.
"""

import io
import pickle
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, lru_cache
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensact.actors.core import pickles
from tensact.actors.core.futures import Future
from tensact.actors.core.scheduling import scheduling
from tensact.backends.cpu.conversion import convert_into
from tensact.backends.system.threads import ThreadPolicy, default_threads, end_threads
from tensact.tensors import dtypes, foreign, frames
from tensact.tensors.conversion import as_bytes
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import InvalidArgument, TensactError
from tensact.tensors.host import Handle
from tensact.tensors.spec import Shape, Spec, spec_of

# Gives memory of that many bytes which the other side can see, or None if any memory will do.
Stage: TypeAlias = Callable[[int], HostArray | None]

# A payload or a pickle of up to so many bytes is part of the form.
_MAX_IN_FORM = 32 << 10
# One core cannot saturate memory, so from this size a copy is worth starting threads for.
_SPLIT_FROM_BYTES = 16 << 20
_MAX_COPYING_THREADS = 4
_PLAIN = frozenset({type(None), bool, int, float})
_TEXT = frozenset({str, bytes})
_ARRAY = np.ndarray


class Packed(NamedTuple):
    # A tuple with a plain value, or a header and a payload, for each value; or else their pickle.
    # A payload or a pickle is bytes, or the place of a part.
    form: Any
    # Flat arrays of bytes. The part for a Tensor is the future of its snapshot, until `settled`.
    parts: list[Any]
    nbytes: int = 0

    def snapshots(self) -> list[Future[HostArray]]:
        return [part for part in self.parts if isinstance(part, Future)]

    def settled(self) -> "Packed":
        """Once the snapshots are done. It raises the error of a Tensor that has failed."""
        parts = [as_bytes(x.result(0)) if isinstance(x, Future) else x for x in self.parts]
        return self._replace(parts=parts)


def no_stage(nbytes: int) -> None:
    return None


@lru_cache(maxsize=1024)
def _header(shape: Shape, dtype: DType) -> bytes | None:
    """None for an array that no frame can hold, such as one of strings."""
    is_framed = dtype in dtypes.NAMES and dtype.metadata is None and len(shape) <= 32
    return frames.pack_header(spec_of(shape, dtype)) if is_framed else None


@lru_cache(maxsize=1024)
def _spec(header: bytes) -> Spec:
    return frames.unpack_header(header, max_payload_bytes=sys.maxsize)


def _copy(array: HostArray, stage: Stage) -> HostArray:
    data = stage(array.nbytes)
    data = np.empty(array.nbytes, np.uint8) if data is None else data
    if array.nbytes < _SPLIT_FROM_BYTES or not array.flags.c_contiguous or scheduling.is_simulated:
        convert_into(array, data.view(array.dtype).reshape(array.shape))
        return data
    source, threads = as_bytes(array), ThreadPolicy(min(_MAX_COPYING_THREADS, default_threads()))
    try:
        threads.split(
            data.size, lambda start, stop: np.copyto(data[start:stop], source[start:stop])
        )
    finally:
        end_threads(threads)
    return data


def pack(what: str, values: Sequence[Any], stage: Stage, *, as_tensors: bool = False) -> Packed:
    """A copy of `values`. A Tensor becomes one again if `as_tensors`, and else a NumPy array."""
    form: list[Any] = []
    parts: list[HostArray] = []
    nbytes = 0
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            form.append(value)
        elif kind in _TEXT and len(value) <= _MAX_IN_FORM:
            form.append(value)
            nbytes += len(value)
        elif kind is _ARRAY and (header := _header(value.shape, value.dtype)):
            nbytes += value.nbytes
            if value.nbytes <= _MAX_IN_FORM:
                form.append((header, value.tobytes()))
            else:
                form.append((header, len(parts)))
                parts.append(value)
        else:
            return _pickled(what, tuple(values), stage, as_tensors)
    return Packed(tuple(form), parts and [_copy(array, stage) for array in parts], nbytes)


def unpack(what: str, packed: Packed, upload: Callable[[HostArray], Any] | None = None) -> Any:
    """The values, which may lie in the parts. `upload` makes a Tensor of an array."""
    form, parts, _ = packed
    if type(form) is tuple:
        return [
            value
            if type(value) is not tuple
            else _array(value[0], parts[value[1]] if type(value[1]) is int else value[1])
            for value in form
        ]
    outer = _upload.set(upload)
    try:
        return pickles.loads(what, parts[form].data if type(form) is int else form, parts)
    finally:
        _upload.reset(outer)


# No thread-local, because the actors of a simulation share one thread.
_upload: ContextVar[Any] = ContextVar("upload", default=None)


def _array(header: bytes, payload: Any) -> HostArray:
    spec = _spec(header)
    if type(payload) is bytes:
        return _ARRAY(spec.shape, spec.dtype, payload).copy()
    array: HostArray = payload.view(spec.dtype).reshape(spec.shape)
    return array


def _tensor(header: bytes, payload: Any) -> Any:
    return _upload.get()(_array(header, payload))


def _torch_tensor(header: bytes, payload: Any) -> Any:
    import torch

    array = _array(header, payload)
    name = dtypes.NAMES[array.dtype]
    if name not in dtypes.FROM_ML_DTYPES:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))


def _torch_values(tensor: Any) -> HostArray | None:
    """None for one that PyTorch has to pickle itself, such as a sparse tensor."""
    try:
        return foreign.torch_values("pack", foreign.plain("pack", tensor).cpu())
    except InvalidArgument:
        return None


@cache
def _pickler() -> Any:
    class Pickler(pickles.pickler_class()):  # type: ignore[misc]
        def __init__(self, file: io.BytesIO, stage: Stage, as_tensors: bool) -> None:
            # A part stands in the pickle as an empty buffer that is left out of it.
            marks: set[int] = set()
            super().__init__(file, 5, lambda buffer: id(buffer) not in marks)
            self._marks, self._stage, self._as_tensors = marks, stage, as_tensors
            self._buffers: list[pickle.PickleBuffer] = []
            self.parts: list[Any] = []
            self.nbytes = 0

        def _part(self, part: Any, nbytes: int) -> pickle.PickleBuffer:
            self._buffers.append(buffer := pickle.PickleBuffer(bytearray()))
            self._marks.add(id(buffer))
            self.parts.append(part)
            self.nbytes += nbytes
            return buffer

        def _frame(self, rebuild: Any, array: HostArray | None) -> Any:
            if array is None or not (header := _header(array.shape, array.dtype)):
                return NotImplemented
            if array.nbytes <= _MAX_IN_FORM:
                return rebuild, (header, array.tobytes())
            return rebuild, (header, self._part(_copy(array, self._stage), array.nbytes))

        def reducer_override(self, value: Any) -> Any:
            kind = type(value)
            if kind is _ARRAY:
                if _header(value.shape, value.dtype) or value.flags.carray:
                    return self._frame(_array, value)
                return value.copy().__reduce_ex__(5)  # Pickling would keep its flags.
            if kind in foreign.torch_types():
                return self._frame(_torch_tensor, _torch_values(value))
            if isinstance(value, Handle) and hasattr(kind, "fetch"):
                tensor: Any = value
                header, part = _header(tensor.shape, tensor.dtype), tensor.fetch()
                rebuild = _tensor if self._as_tensors else _array
                return rebuild, (header, self._part(part, tensor.nbytes))
            if isinstance(value, Future):  # Nothing would ever settle the copy.
                raise InvalidArgument("it holds a future; wait for that, and give its result")
            if kind is GeneratorType or kind is AsyncGeneratorType:
                raise InvalidArgument("it holds a generator; only a method that yields can stream")
            return super().reducer_override(value)

    return Pickler


def _pickled(what: str, values: tuple[Any, ...], stage: Stage, as_tensors: bool) -> Packed:
    file = io.BytesIO()
    pickler = _pickler()(file, stage, as_tensors)
    try:
        pickler.dump(values)
    except MemoryError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, TensactError) else repr(error)
        raise InvalidArgument(f"{what} cannot be copied: {reason}") from error
    parts, nbytes = pickler.parts, pickler.nbytes + file.tell()
    if file.tell() <= _MAX_IN_FORM:
        return Packed(file.getvalue(), parts, nbytes)
    return Packed(len(parts), [*parts, np.frombuffer(file.getbuffer(), np.uint8)], nbytes)
