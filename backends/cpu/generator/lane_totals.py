"""The closing reduction of a generated loop."""

import math

from tensact.backends.cpu.generator.lane_flow import Carried
from tensact.backends.cpu.generator.lane_ops import applied
from tensact.backends.cpu.generator.lane_values import BIT, Value, converted, stored_type
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.backends.cpu.generator.loop_rules import JOINS, total_dtype
from tensact.backends.loops.expression import Reduce
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import KINDS, DType


class Totals:
    """A reduction's running totals: one for the vectors, and one for the single elements."""

    def __init__(self, state: Carried, reduction: Reduce, like: Lanes, lanes: int) -> None:
        self._state, self._reduction = state, reduction
        self._dtype, self._join = total_dtype(reduction), JOINS[reduction.op]
        # Lanes of 2 and of 1/2 would overflow apart, so a float product keeps its terms' order.
        self._lanes = 1 if reduction.op is ops.PROD and KINDS[self._dtype] in "fc" else lanes
        self._parts = range(2 if KINDS[self._dtype] == "c" else 1)
        element = BIT if KINDS[self._dtype] == "b" else stored_type(self._dtype)
        for width in (1, self._lanes):
            starts = (Lanes(like.builder, element(n)).repeated(width) for n in (self._start(), 0))
            self._set(tuple(starts))

    def add(self, term: Value, dtype: DType) -> None:
        if self._reduction.op in (ops.SUM_SQUARES, ops.NORM_SQUARED):
            parts = [converted((x,), dtypes.real_dtype(dtype), self._dtype)[0] for x in term]
            term = (sum((x * x for x in parts[1:]), parts[0] * parts[0]),)
        else:
            term = converted(term, dtype, self._dtype)
        if self._lanes == 1:
            term = self._folded(term)
        self._set(self._joined(self._get(term[0].count), term))

    def total(self) -> Value:
        if self._lanes == 1:
            return self._get(1)
        return self._joined(self._folded(self._get(self._lanes)), self._get(1))

    def result(self, terms: Lanes) -> Value:
        total = self.total()
        if self._reduction.op is ops.MEAN:
            total = tuple(x / terms.emit("sitofp", x.element) for x in total)
        return converted(total, self._dtype, self._reduction.dtype)

    def _start(self) -> float:
        if self._join in (ops.ADD, ops.MULTIPLY):
            return int(self._join is ops.MULTIPLY)
        limits = {"b": (0, 1), "f": (-math.inf, math.inf)}.get(KINDS[self._dtype])
        return (limits or dtypes.integer_range(self._dtype))[self._join is ops.MINIMUM]

    def _get(self, width: int) -> Value:
        return tuple(self._state[f"total {width} {part}"] for part in self._parts)

    def _set(self, total: Value) -> None:
        self._state.update({f"total {total[0].count} {n}": total[n] for n in self._parts})

    def _joined(self, x: Value, y: Value) -> Value:
        return applied(self._join, (x, y), self._dtype, self._dtype)

    def _folded(self, x: Value) -> Value:
        while x[0].count > 1:
            x = self._joined(*zip(*map(Lanes.alternate, x), strict=True))
        return x
