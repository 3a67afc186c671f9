"""Storage, views of it, and its two CPU representations."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from tensact.tensors.dtypes import BOOL, HostArray
from tensact.tensors.failure import Failure
from tensact.tensors.layout import Layout, LayoutFields, new_tuple, row_major
from tensact.tensors.memory import MemoryKind
from tensact.tensors.spec import Shape, Spec, spec_of

if TYPE_CHECKING:
    from tensact.tensors.ops import ViewOp

Representation: TypeAlias = Literal["list", "strided"]
_ARRAY = np.ndarray  # NumPy has a module `__getattr__`, which makes each use of `np.` slow.


class Storage:
    """The elements of one tensor, in row-major order, shared by all its views.

    Handles and queued ops hold it, so it is freed by reference counting once both are gone.
    """

    __slots__ = (
        "__weakref__",
        "cancelled",
        "data",
        "failure",
        "frozen",
        "memory",
        "number",
        "pin",
        "regret",
        "rewritten",
        "sealed",
        "shared",
        "spec",
        "ticket",
        "token",
        "unclaimed",
    )

    spec: Spec
    unclaimed: bool  # Deleting it is atomic, so the session and cancel() cannot both succeed.
    number: int  # Only in a worker: what the app calls it.

    # Written by the session that owns the storage.
    data: Any  # A list, or the back end's compact array. None if unmade or failed.
    failure: Failure | None
    sealed: bool  # The session has reached the freeze.
    shared: object  # Held by every storage that shares this frozen buffer.
    regret: float  # Nanoseconds lost so far by not converting.
    token: object  # Only if it is small: see `Ledger.tokens`.

    # Written by callers.
    ticket: int  # The place in its session's order of the last op that writes it.
    frozen: bool
    cancelled: bool
    memory: MemoryKind | None  # None for the device's default kind.
    rewritten: bool  # An in-place op was sent.
    pin: object  # Each view holds it too, so its reference count counts them.

    def claim(self) -> bool:
        """Win the right to start, or to cancel, the op that makes this storage."""
        try:
            del self.unclaimed
        except AttributeError:
            return False
        return True

    def note_write(self, ticket: int) -> None:
        """An in-place op was sent. Another thread's later op may have been noted first."""
        self.ticket = ticket if ticket > self.ticket else self.ticket
        self.rewritten = True

    @property
    def views(self) -> int:
        """How many views of it are alive."""
        return 0 if self.pin is None else sys.getrefcount(self.pin) - _UNVIEWED_COUNT

    @property
    def pinned(self) -> bool:
        """Whether it must stay strided."""
        return self.frozen or self.views > 0


# Storages and views are made by functions, because a call of `__init__` takes twice as long.
def new_storage(spec: Spec) -> Storage:
    storage = Storage()
    storage.spec = spec
    storage.unclaimed = True
    storage.data = storage.failure = storage.shared = storage.memory = storage.pin = None
    storage.sealed = storage.frozen = storage.cancelled = storage.rewritten = False
    storage.regret = 0.0
    storage.ticket = 0
    return storage


def _unviewed_count() -> int:
    storage = new_storage(spec_of((), BOOL))
    storage.pin = [None]
    return sys.getrefcount(storage.pin)


_UNVIEWED_COUNT = _unviewed_count()


class View:
    """Some of a storage's elements, under a layout of their own."""

    __slots__ = ("__weakref__", "offset", "pin", "spec", "storage", "strides")

    storage: Storage
    spec: Spec
    strides: tuple[int, ...]
    offset: int
    pin: object  # Its storage's. A view of a view passes it on, so a recording can follow them.

    @property
    def layout(self) -> Layout:
        return new_tuple(Layout, (self.spec.shape, self.strides, self.offset))


def new_view(storage: Storage, layout: LayoutFields) -> View:
    view = View()
    view.storage = storage
    shape, view.strides, view.offset = layout
    view.spec = storage.spec.of_shape[shape]
    # One line with no call, so that two threads cannot each make a pin.
    view.pin = storage.pin = storage.pin or [None]
    return view


Ref: TypeAlias = Storage | View


def storage_of(ref: Ref) -> Storage:
    return ref.storage if isinstance(ref, View) else ref


def layout_of(ref: Ref) -> Layout:
    return ref.layout if isinstance(ref, View) else row_major(ref.spec.shape)


def claim_all(storages: Sequence[Storage]) -> bool:
    """Win the right to start all the ops that make these, or, if one is cancelled, none."""
    try:
        for storage in storages:
            del storage.unclaimed
    except AttributeError:
        unclaim(storages[: storages.index(storage)])
        return False
    return True


def unclaim(storages: Sequence[Storage]) -> None:
    for storage in storages:
        storage.unclaimed = True


def to_list(array: HostArray) -> list[Any]:
    values: list[Any] = array.ravel().tolist()
    return values


def to_strided(values: list[Any], spec: Spec) -> HostArray:
    if not spec.shape:
        return np.array(values[0], spec.dtype)
    array = np.array(values, spec.dtype)
    return array if len(spec.shape) == 1 else array.reshape(spec.shape)


def strided_view(base: HostArray, shape: Shape, strides: tuple[int, ...], offset: int) -> HostArray:
    """The elements of the compact array `base` that a layout names."""
    if len(shape) == 1 and (stride := strides[0]) > 0:  # Slicing takes a third of the time.
        flat = base if base.ndim == 1 else base.ravel()
        return flat[offset : offset + shape[0] * stride : stride]
    width = base.itemsize
    return _ARRAY(shape, base.dtype, base, offset * width, _in_bytes(strides, width))


@lru_cache(maxsize=1024)
def _in_bytes(strides: tuple[int, ...], width: int) -> tuple[int, ...]:
    return tuple([stride * width for stride in strides])


def flat_span(array: HostArray) -> tuple[HostArray, Layout]:
    """Any array as a layout over the flat stretch of memory from its first byte to its last."""
    if array.flags.c_contiguous:
        return array.reshape(-1), row_major(array.shape)
    width = array.itemsize
    strides = tuple(stride // width for stride in array.strides)
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, strides, strict=True)]
    lowest = array[tuple(slice(-1, None) if reach < 0 else slice(1) for reach in reaches)]
    # as_strided cannot describe the ml_dtypes types, so it is given raw elements.
    raw = lowest.reshape(1).view(f"V{width}")
    span = np.lib.stride_tricks.as_strided(raw, (sum(map(abs, reaches)) + 1,), (width,))
    offset = -sum(reach for reach in reaches if reach < 0)
    return span.view(array.dtype), Layout(array.shape, strides, offset)


@lru_cache(maxsize=4096)
def view_of_whole(op: "ViewOp", spec: Spec, argument: Any) -> LayoutFields | None:
    layout = op.rule(row_major(spec.shape), argument)
    return None if layout is None else (layout.shape, layout.strides, layout.offset)
