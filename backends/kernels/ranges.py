"""Bounds and formulas for a traced expression's integers and conditions, over a box of indices."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tensact.backends.loops.traced import Applied, Axis, Constant, Place, Traced
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import BOOL, INT64, KINDS, DType
from tensact.tensors.layout import Layout

# The indices along each axis. None of them is empty.
Box: TypeAlias = tuple[range, ...]


class Affine(NamedTuple):
    """`constant` plus each axis's index times its factor."""

    constant: int
    factors: tuple[int, ...]

    def plus(self, other: "Affine", times: int = 1) -> "Affine":
        pairs = zip(self.factors, other.factors, strict=True)
        return Affine(
            self.constant + times * other.constant, tuple([a + times * b for a, b in pairs])
        )


class Fact(NamedTuple):
    """Inclusive bounds on a value, and its formula if it has one."""

    low: int
    high: int
    affine: Affine | None = None


# For each comparison, the differences of its sides that make it true, as a low and a high.
_FAR = 1 << 70
_TRUE_BETWEEN = {
    ops.LESS: (-_FAR, -1),
    ops.LESS_EQUAL: (-_FAR, 0),
    ops.GREATER: (1, _FAR),
    ops.GREATER_EQUAL: (0, _FAR),
    ops.EQUAL: (0, 0),
    ops.NOT_EQUAL: (0, 0),
}
_UNDECIDED = Fact(0, 1)


class Ranges:
    """Facts about `nodes`, which come after their operands. Only integers and bools have any."""

    def __init__(self, nodes: Iterable[Traced], box: Box) -> None:
        self.box = box
        self._zero = Affine(0, (0,) * len(box))
        self._facts: dict[int, Fact] = {}
        # For each axis, the indices at which an undecided comparison changes its answer.
        self.cuts: list[set[int]] = [set() for _ in box]
        for node in nodes:
            if KINDS[node.dtype] in "biu":
                low, high = _limits(node.dtype)
                fact = self._derive(node)
                wraps = fact is None or fact.low < low or fact.high > high
                self._facts[node.serial] = Fact(low, high) if fact is None or wraps else fact

    def of(self, node: Traced) -> Fact:
        return self._facts[node.serial]

    def truth(self, condition: Traced) -> bool | None:
        low, high, _ = self.of(condition)
        return bool(low) if low == high else None

    def is_within(self, index: Traced, length: int) -> bool:
        return self._between(self.of(index), 0, length - 1) is True

    def layout(self, place: Place, indices: Sequence[Traced]) -> Layout | None:
        """The elements that the box visits, in range or not, if every index has a formula."""
        position = self._zero._replace(constant=place.layout.offset)
        for index, stride in zip(indices, place.layout.strides, strict=True):
            affine = self.of(index).affine
            if affine is None:
                return None
            position = position.plus(affine, stride)
        axes = list(zip(position.factors, self.box, strict=True))
        return Layout(
            tuple(map(len, self.box)),
            tuple([factor if len(extent) > 1 else 0 for factor, extent in axes]),
            position.constant + sum(factor * extent.start for factor, extent in axes),
        )

    def _exact(self, affine: Affine) -> Fact:
        low = high = affine.constant
        for factor, extent in zip(affine.factors, self.box, strict=True):
            ends = factor * extent[0], factor * extent[-1]
            low, high = low + min(ends), high + max(ends)
        return Fact(low, high, affine)

    def _constant(self, number: int) -> Fact:
        return Fact(number, number, self._zero._replace(constant=number))

    def _sum(self, x: Fact, y: Fact, times: int) -> Fact:
        if x.affine is not None and y.affine is not None:
            return self._exact(x.affine.plus(y.affine, times))
        ends = times * y.low, times * y.high
        return Fact(x.low + min(ends), x.high + max(ends))

    def _between(self, fact: Fact, low: int, high: int) -> bool | None:
        """Whether the value lies in those bounds always, never, or (None) perhaps."""
        if fact.high < low or fact.low > high or low > high:
            return False
        if low <= fact.low and fact.high <= high:
            return True
        if fact.affine is not None:
            constant, factors = fact.affine
            moving = [axis for axis, factor in enumerate(factors) if factor]
            if len(moving) == 1:
                factor = factors[moving[0]]
                for threshold in (low - constant, high + 1 - constant):
                    cut = -(-threshold // factor) if factor > 0 else threshold // factor + 1
                    self.cuts[moving[0]].add(cut)
        return None

    def _derive(self, node: Traced) -> Fact | None:
        if isinstance(node, Constant):
            return self._constant(int(node.number.real))
        if isinstance(node, Axis):
            factors = tuple([int(axis == node.axis) for axis in range(len(self.box))])
            return self._exact(Affine(0, factors))
        if not isinstance(node, Applied) or any(x.serial not in self._facts for x in node.operands):
            return None
        op, facts = node.plan.op, [self.of(x) for x in node.operands]
        if op in (ops.COPY, ops.ASTYPE):
            return facts[0]
        if op is ops.WHERE:
            truth, (_, x, y) = self.truth(node.operands[0]), facts
            either = Fact(min(x.low, y.low), max(x.high, y.high))
            return either if truth is None else x if truth else y
        if all(x.dtype == BOOL for x in node.operands):
            return _logic(op, facts)
        if node.plan.dtype == INT64 or op in (ops.MAXIMUM, ops.MINIMUM, ops.CLIP):
            return self._arithmetic(op, *facts)
        return None

    def _arithmetic(self, op: ops.Op, x: Fact, *others: Fact) -> Fact | None:
        if op in (ops.NEGATIVE, ops.ABS):
            negated = self._sum(self._constant(0), x, -1)
            if op is ops.NEGATIVE:
                return negated
            greater = self._extreme(x, negated, True)
            return greater._replace(low=max(greater.low, 0))
        if not others:
            return None
        y = others[0]
        if op in (ops.ADD, ops.SUBTRACT):
            return self._sum(x, y, 1 if op is ops.ADD else -1)
        if op is ops.MULTIPLY:
            x, y = (y, x) if x.low == x.high else (x, y)
            return self._sum(self._constant(0), x, y.low) if y.low == y.high else None
        if op in (ops.MAXIMUM, ops.MINIMUM):
            return self._extreme(x, y, op is ops.MAXIMUM)
        if op is ops.CLIP:
            return self._extreme(self._extreme(x, y, True), others[1], False)
        if op in _TRUE_BETWEEN:
            truth = self._between(self._sum(x, y, -1), *_TRUE_BETWEEN[op])
            return _UNDECIDED if truth is None else self._constant(truth != (op is ops.NOT_EQUAL))
        if op in (ops.FLOOR_DIVIDE, ops.REMAINDER) and 0 < y.low == y.high:
            first, last = x.low // y.low, x.high // y.low
            if op is ops.FLOOR_DIVIDE:
                return self._constant(first) if first == last else Fact(first, last)
            period = (x.low + x.high) // 2 // y.low * y.low
            if self._between(x, period, period + y.low - 1):
                return self._sum(x, self._constant(period), -1)
            return Fact(0, y.low - 1)
        return None

    def _extreme(self, x: Fact, y: Fact, greatest: bool) -> Fact:
        lead = self._sum(x, y, -1) if greatest else self._sum(y, x, -1)
        if lead.high <= 0:
            return y
        if self._between(lead, 0, _FAR):
            return x
        pick = max if greatest else min
        return Fact(pick(x.low, y.low), pick(x.high, y.high))


def _logic(op: ops.Op, facts: Sequence[Fact]) -> Fact | None:
    if op is ops.LOGICAL_NOT:
        return Fact(1 - facts[0].high, 1 - facts[0].low)
    if op in (ops.LOGICAL_AND, ops.LOGICAL_OR):
        pick = min if op is ops.LOGICAL_AND else max
        return Fact(pick(fact.low for fact in facts), pick(fact.high for fact in facts))
    return None


def _limits(dtype: DType) -> tuple[int, int]:
    if dtype == INT64:  # np.iinfo is slow, and this is nearly every case.
        return -(1 << 63), (1 << 63) - 1
    return (0, 1) if dtype == BOOL else dtypes.integer_range(dtype)


def interior(ranges: Ranges) -> Box:
    """The longest range of each axis that no cut falls in."""
    longest = []
    for extent, cuts in zip(ranges.box, ranges.cuts, strict=True):
        edges = sorted({extent.start, extent.stop, *(cut for cut in cuts if cut in extent)})
        longest.append(max(map(range, edges, edges[1:]), key=len))
    return tuple(longest)


def rim(whole: Box, inner: Box) -> list[Box]:
    """Boxes that cover what `inner` leaves of `whole`."""
    return [
        (*inner[:axis], side, *whole[axis + 1 :])
        for axis, (outer, extent) in enumerate(zip(whole, inner, strict=True))
        for side in (range(outer.start, extent.start), range(extent.stop, outer.stop))
        if side
    ]
