"""Divides a run of queued ops into groups, each of which can become one loop."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from tensact.tensors.failure import Failure
from tensact.tensors.layout import Layout, row_major
from tensact.tensors.ops import Kind
from tensact.tensors.plan import Plan
from tensact.tensors.spec import Shape
from tensact.tensors.storage import Storage, View, storage_of

# A storage with the layout of a view of it, or with None for all its elements in order.
Place: TypeAlias = tuple[Storage, Layout | None]


class Queued(Protocol):
    """A queued op. `target` is its new storage, or the one that it writes in place."""

    plan: Plan
    operands: Sequence[Any]
    target: Storage

    def begin(self) -> Failure | None:
        """None if the op is to run, or else the failure that its result gets."""


def place_of(ref: Storage | View) -> Place:
    if isinstance(ref, Storage):
        return ref, None
    is_whole = ref.layout == row_major(ref.storage.spec.shape)
    return ref.storage, None if is_whole else ref.layout


def storages_of(operands: Iterable[Any]) -> list[Storage]:
    return [storage_of(x) for x in operands if type(x) is Storage or type(x) is View]


def loop_shape(plan: Plan) -> Shape:
    return plan.operands[0].shape if plan.op.kind is Kind.REDUCTION else plan.result.shape


def group_lengths(run: Iterable[Queued]) -> list[int]:
    """The length of each group, in order.

    A group's ops have one shape, so none is computed again for each element of a broadcast. They
    reach a storage that they write through one layout only, so that what happens at one index is
    independent of every other. A reduction comes last.
    """
    lengths: list[int] = []
    stretch = _Stretch(())
    for op in run:
        shape = loop_shape(op.plan)
        if shape != stretch.shape or not stretch.add(op):
            lengths += stretch.lengths()
            stretch = _Stretch(shape)
            if not stretch.add(op):  # It is a copy, or overlaps itself as x[1:] += x[:-1] does.
                lengths.append(1)
                stretch = _Stretch(shape)
        if op.plan.op.kind is Kind.REDUCTION:
            lengths += stretch.lengths()
            stretch = _Stretch(())
    return lengths + stretch.lengths()


class _Stretch:
    """Consecutive ops that could share a loop."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        # The one layout that each storage is reached through, or ... if there are several.
        self._layouts: dict[Storage, object] = {}
        self._last_writers: dict[Storage, int] = {}
        # For each op, the position of the last op that reads what it wrote.
        self._last_readers: list[int] = []

    def add(self, op: Queued) -> bool:
        """Gives False if the op does not fit. No other op may be added after that."""
        if not op.plan.op.fusible:
            return False
        layouts, writers, index = self._layouts, self._last_writers, len(self._last_readers)
        sources = []
        for operand in op.operands:
            if type(operand) is Storage or type(operand) is View:
                storage, layout = place_of(operand)
                if layouts.setdefault(storage, layout) != layout:
                    layouts[storage] = ...
                    if storage in writers:
                        return False
                if storage in writers:
                    sources.append(writers[storage])
        if layouts.setdefault(op.target, None) is ...:
            return False
        for source in sources:
            self._last_readers[source] = index
        writers[op.target] = index
        self._last_readers.append(index)
        return True

    def lengths(self) -> list[int]:
        """Split wherever no result is read later, so unrelated ops do not change a chain's loop."""
        lengths, start, end = [], 0, 0
        for index, last_reader in enumerate(self._last_readers):
            end = max(end, last_reader)
            if index == end:
                lengths.append(end + 1 - start)
                start = end + 1
        return lengths
