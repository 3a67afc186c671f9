"""Storage, views of it, and its two CPU representations."""

import weakref
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from tensact.tensors.dtypes import HostArray
from tensact.tensors.failure import Failure
from tensact.tensors.layout import Layout, row_major
from tensact.tensors.memory import MemoryKind
from tensact.tensors.spec import Spec, spec_of

Representation: TypeAlias = Literal["list", "strided"]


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
        "regret",
        "rewritten",
        "sealed",
        "shared",
        "spec",
        "ticket",
        "unclaimed",
        "views",
    )

    number: int  # Only in a worker: what the app calls it.

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        # Deleting an attribute is atomic, so the session and cancel() cannot both succeed.
        self.unclaimed = True

        # Written by the session that owns the storage.
        self.data: Any = None  # A list, or the back end's compact array. None if unmade or failed.
        self.failure: Failure | None = None
        self.sealed = False  # The session has reached the freeze.
        self.shared: object = None  # A token held by every storage that shares this frozen buffer.
        self.regret = 0.0  # Nanoseconds lost so far by not converting.

        # Written by callers.
        self.ticket = 0  # The place in its session's order of the last op that writes it.
        self.frozen = self.cancelled = False
        self.memory: MemoryKind | None = None  # None for the device's default kind.
        self.rewritten = False  # An in-place op was sent.
        self.views: set[weakref.ref[View]] | None = None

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
    def pinned(self) -> bool:
        """Whether it must stay strided."""
        return self.frozen or bool(self.views)


class View:
    """Some of a storage's elements, under a layout of their own."""

    __slots__ = ("__weakref__", "layout", "spec", "storage")

    def __init__(self, storage: Storage, layout: Layout) -> None:
        self.storage = storage
        self.layout = layout
        self.spec = spec_of(layout.shape, storage.spec.dtype)
        if storage.views is None:
            storage.views = set()
        # A built-in callback runs no Python code, so it takes no lock and swallows no Ctrl-C.
        storage.views.add(weakref.ref(self, storage.views.discard))


Ref: TypeAlias = Storage | View


def storage_of(ref: Ref) -> Storage:
    return ref.storage if isinstance(ref, View) else ref


def layout_of(ref: Ref) -> Layout:
    return ref.layout if isinstance(ref, View) else row_major(ref.spec.shape)


def claim_all(storages: Sequence[Storage]) -> bool:
    """Win the right to start all the ops that make these, or, if one is cancelled, none."""
    for count, storage in enumerate(storages):
        if not storage.claim():
            unclaim(storages[:count])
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


def strided_view(base: HostArray, layout: Layout) -> HostArray:
    """The elements of the compact array `base` that `layout` names."""
    width = base.itemsize
    strides = tuple([stride * width for stride in layout.strides])
    return np.ndarray(layout.shape, base.dtype, base, layout.offset * width, strides)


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
