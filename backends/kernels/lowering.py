"""Turns a traced expression into loops.

A read whose indices are affine and in range becomes a view, walked with the loop. Any other is a
lookup at clamped indices, with a check that counts only where `np.where` selects the read. A large
loop with such reads is split, so that its interior has none.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeAlias

from tensact.backends.kernels.ranges import Box, Ranges, interior, rim
from tensact.backends.loops.builder import LoopBuilder, Value
from tensact.backends.loops.expression import LoopCall
from tensact.backends.loops.traced import Applied, Axis, Constant, Element, Place, Traced
from tensact.tensors import ops
from tensact.tensors.aliasing import is_same_view, overlap
from tensact.tensors.dtypes import BOOL, INT64
from tensact.tensors.errors import IndexOutOfRange, InvalidArgument, Unsupported
from tensact.tensors.layout import Layout
from tensact.tensors.spec import Shape
from tensact.tensors.storage import Storage

# Below this many elements, a loop is quicker whole than as an interior and a rim.
SPLIT_FROM = 1 << 15

# What stands in a LoopCall for some of a storage's elements, and for a constant.
ArrayFor: TypeAlias = Callable[[Storage, Layout], Any]
ScalarFor: TypeAlias = Callable[[Constant], Any]


class Write(NamedTuple):
    place: Place
    indices: Sequence[Traced]
    value: Traced


class Lowered(NamedTuple):
    call: LoopCall
    # What the error says, for each of the loop's checks.
    faults: Sequence[str]


class Lowering:
    """Checks a traced expression for races, and makes its loops. The shape must not be empty.

    Each of `nodes` follows its operands. `own_writes` are the kernel's writes before any fold:
    their reads are checked for range even if a fold leaves the values unused.
    """

    def __init__(
        self,
        nodes: Sequence[Traced],
        shape: Shape,
        writes: Sequence[Write],
        own_writes: Sequence[Write],
    ) -> None:
        self._roots = [write.value for write in (*writes, *own_writes)]
        self._nodes = nodes
        self._writes = writes
        self._ranges = Ranges(self._nodes, tuple(map(range, shape)))
        self._reads = [node for node in self._nodes if isinstance(node, Element)]
        self._written = [self._destination(write) for write in writes]
        self._refuse_races()

    def loops(self, array_for: ArrayFor, scalar_for: ScalarFor) -> list[Lowered]:
        whole = self._ranges
        # No short cut here: examining each read also records where to split the loop.
        plain = all([_view_of(whole, x.place, x.operands) for x in self._reads])  # noqa: C419
        parts = [whole]
        if not plain and _size(whole.box) >= SPLIT_FROM:
            inner = interior(whole)
            if _size(whole.box) > _size(inner) >= _size(whole.box) // 4:
                parts = [Ranges(self._nodes, box) for box in (inner, *rim(whole.box, inner))]
        return [
            _BoxLoop(ranges, array_for, scalar_for, not plain).lower(self._writes, self._roots)
            for ranges in parts
        ]

    def visited(self, place: Place, indices: Sequence[Traced]) -> Layout | None:
        """The elements that a write covers."""
        return _view_of(self._ranges, place, indices)

    def _destination(self, write: Write) -> Layout:
        place = write.place
        layout = self._ranges.layout(place, write.indices)
        if layout is None:
            raise Unsupported(
                f"argument {place.argument!r} is written at an index that is not a sum of the "
                "loop's indices times constants; read at the computed index instead"
            )
        _require_within(self._ranges, place, write.indices)
        if not layout.is_injective:
            raise InvalidArgument(
                f"argument {place.argument!r} has an element written at more than one index of "
                "the loop, which would race"
            )
        return layout

    def _refuse_races(self) -> None:
        accesses = [(x.place, x.operands, "read") for x in self._reads]
        accesses += [(write.place, write.indices, "written") for write in self._writes]
        writes = list(zip(self._writes, self._written, strict=True))
        # An unrolled loop has many pairs of views that are alike, and lie equally far apart.
        apart = set()
        for place, indices, verb in accesses:
            rivals = [each for each in writes if each[0].place.storage is place.storage]
            if not rivals:
                continue
            layout = self._ranges.layout(place, indices)
            reach = _view_of(self._ranges, place, indices) or place.layout
            for write, written in rivals:
                pair = reach[:2], written[:2], reach.offset - written.offset
                if pair in apart or (layout is not None and is_same_view(layout, written)):
                    continue
                if overlap(reach, written):
                    name = write.place.argument
                    other = "" if place.argument == name else f", as {place.argument!r},"
                    raise InvalidArgument(
                        f"argument {name!r} is written and{other} {verb} at another index, which "
                        "would race; write to a separate tensor"
                    )
                apart.add(pair)


class _BoxLoop:
    """The loop over one box. With `prunes`, a `where` that the box decides keeps one branch."""

    def __init__(
        self, ranges: Ranges, array_for: ArrayFor, scalar_for: ScalarFor, prunes: bool
    ) -> None:
        self._ranges = ranges
        self._array_for = array_for
        self._scalar_for = scalar_for
        self._prunes = prunes
        self._builder = LoopBuilder(tuple(map(len, ranges.box)))
        self._values: dict[int, Value] = {}
        self._views: dict[int, Layout | None] = {}
        # For each read that may be out of range, the bool value that is true where it is.
        self._faults: dict[int, Value] = {}

    def lower(self, writes: Sequence[Write], roots: Sequence[Traced]) -> Lowered:
        nodes = reachable(roots, self._needs)
        for node in nodes:
            self._values[node.serial] = self._value(node)
        for place, indices, value in writes:
            layout = self._ranges.layout(place, indices)
            assert layout is not None
            array = self._array_for(place.storage, layout)
            self._builder.store(array, self._values[value.serial], (place.storage, layout))
        checked = self._add_checks(roots, nodes) if self._faults else []
        return Lowered(self._builder.finish(), checked)

    def _needs(self, node: Traced) -> Sequence[Traced]:
        if isinstance(node, Element):
            view = self._views[node.serial] = _view_of(self._ranges, node.place, node.operands)
            return node.operands if view is None else ()
        if self._prunes and _is_where(node):
            truth = self._ranges.truth(node.operands[0])
            if truth is not None and not self._may_fault(node.operands[0]):
                return [node.operands[1 if truth else 2]]
        return node.operands

    def _may_fault(self, condition: Traced) -> bool:
        """A condition that is decided may still read out of range, which must be reported."""
        reads = [x for x in reachable([condition], lambda x: x.operands) if isinstance(x, Element)]
        return not all(_is_within(self._ranges, x.place, x.operands) for x in reads)

    def _value(self, node: Traced) -> Value:
        builder = self._builder
        if isinstance(node, Constant):
            return builder.scalar(self._scalar_for(node), node.dtype)
        if isinstance(node, Axis):
            index, start = builder.index(node.axis), self._ranges.box[node.axis].start
            return builder.apply(ops.ADD, [index, start]) if start else index
        if isinstance(node, Element):
            return self._read(node)
        assert isinstance(node, Applied)
        operands = [self._values[x.serial] for x in self._needs(node)]
        if len(operands) < len(node.operands):
            return builder.cast(operands[0], node.dtype)
        return builder.apply_plan(node.plan, operands)

    def _read(self, node: Element) -> Value:
        builder, (_, storage, layout) = self._builder, node.place
        view = self._views[node.serial]
        if view is not None:
            axes = zip(view.shape, view.strides, strict=True)
            view = view._replace(shape=tuple([n if stride else 1 for n, stride in axes]))
            return builder.load(self._array_for(storage, view), node.dtype, (storage, view))
        if not layout.size:
            self._faults[node.serial] = builder.scalar(True, BOOL)
            return builder.scalar(node.dtype.type(0).item(), node.dtype)
        flat = layout.span()
        position, outside = builder.scalar(layout.offset - flat.offset, INT64), []
        for index, length, stride in zip(node.operands, layout.shape, layout.strides, strict=True):
            value = given = self._values[index.serial]
            if not self._ranges.is_within(index, length):
                value = builder.apply(ops.CLIP, [given, 0, length - 1])
                outside.append(builder.apply(ops.NOT_EQUAL, [given, value]))
            offset = builder.apply(ops.MULTIPLY, [value, stride])
            position = builder.apply(ops.ADD, [position, offset])
        if outside:
            self._faults[node.serial] = reduce(partial(self._join, ops.LOGICAL_OR), outside)
        table = self._array_for(storage, flat)
        return builder.lookup(table, position, node.dtype, (storage, flat, "table"))

    def _join(self, op: ops.Op, x: Value, y: Value) -> Value:
        return self._builder.apply(op, [x, y])

    def _add_checks(self, roots: Sequence[Traced], nodes: Sequence[Traced]) -> list[str]:
        """Check each read only where its value is used. A mask of None stands for everywhere."""
        builder = self._builder
        used: dict[int, Value | None] = dict.fromkeys(root.serial for root in roots)
        faults: dict[str, tuple[Place, Value]] = {}
        for node in reversed(nodes):
            mask, operands = used[node.serial], self._needs(node)
            masks = [mask] * len(operands)
            if _is_where(node) and len(operands) == 3:
                chosen = self._values[operands[0].serial]
                for at, side in ((1, chosen), (2, builder.apply(ops.LOGICAL_NOT, [chosen]))):
                    masks[at] = side if mask is None else self._join(ops.LOGICAL_AND, mask, side)
            for operand, new in zip(operands, masks, strict=True):
                old = used.get(operand.serial, new)
                if old is None or new is None:
                    new = None
                elif old != new:
                    new = self._join(ops.LOGICAL_OR, old, new)
                used[operand.serial] = new
            if isinstance(node, Element) and (fault := self._faults.get(node.serial)):
                if mask is not None:
                    fault = self._join(ops.LOGICAL_AND, mask, fault)
                elif self._ranges.layout(node.place, node.operands):
                    _require_within(self._ranges, node.place, node.operands)
                if node.place.argument in faults:
                    fault = self._join(ops.LOGICAL_OR, faults[node.place.argument][1], fault)
                faults[node.place.argument] = node.place, fault
        for _, fault in faults.values():
            builder.check(fault)
        return [str(out_of_range(place)) for place, _ in faults.values()]


def value_written(shape: Shape, read: Element, writes: Sequence[Write]) -> Traced | None:
    """The value that `writes` last gave to the element that is read, or None if they gave none.

    A write that reaches it only at another index of the loop is left for `Lowering` to refuse.
    """
    if not all(shape):
        return None
    indices = [*read.operands, *(x for write in writes for x in write.indices)]
    ranges = Ranges(reachable(indices, lambda x: x.operands), tuple(map(range, shape)))
    layout = ranges.layout(read.place, read.operands)
    for write in reversed(writes):
        written = ranges.layout(write.place, write.indices)
        if layout is not None and written is not None and is_same_view(layout, written):
            _require_within(ranges, read.place, read.operands)
            return write.value
    return None


def reachable(
    roots: Iterable[Traced], operands: Callable[[Traced], Sequence[Traced]]
) -> list[Traced]:
    """The nodes that `roots` depend on, each after its operands."""
    found: dict[int, Traced] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node.serial not in found:
            found[node.serial] = node
            pending += operands(node)
    return [found[serial] for serial in sorted(found)]


def _is_where(node: Traced) -> bool:
    return isinstance(node, Applied) and node.plan.op is ops.WHERE


def _size(box: Box) -> int:
    return math.prod(map(len, box))


def _is_within(ranges: Ranges, place: Place, indices: Sequence[Traced]) -> bool:
    return all(list(map(ranges.is_within, indices, place.layout.shape)))


def _view_of(ranges: Ranges, place: Place, indices: Sequence[Traced]) -> Layout | None:
    """The view that a read amounts to, if there is one."""
    return ranges.layout(place, indices) if _is_within(ranges, place, indices) else None


def _require_within(ranges: Ranges, place: Place, indices: Sequence[Traced]) -> None:
    """Only for affine indices: their bounds are exact, so one out of range is a real fault."""
    for axis, (index, length) in enumerate(zip(indices, place.layout.shape, strict=True)):
        low, high, _ = ranges.of(index)
        if low < 0 or high >= length:
            raise out_of_range(place, f"index {low if low < 0 else high} on axis {axis}")


def out_of_range(place: Place, which: str = "an index") -> IndexOutOfRange:
    return IndexOutOfRange(
        f"{which} is out of range for argument {place.argument!r} of shape {place.layout.shape}"
    )
