"""Writes attention as a job, in LLVM instructions.

Its words are q, k, v, out and lengths, and then `AttentionGeometry`. Features are contiguous. An
item is a few of the queries that share a head of k and v. They take the keys a block at a time and
rescale their totals whenever the greatest score rises, so the scores are never all stored.
"""

import operator
from typing import Any

import numpy as np

from tensact.backends.cpu.generator import lane_memory as memory
from tensact.backends.cpu.generator import machine_code
from tensact.backends.cpu.generator.code_cache import AttentionForm
from tensact.backends.cpu.generator.crew_code import new_job
from tensact.backends.cpu.generator.dot_tiles import DotTile, Row, ramp, scratch_rows, zeros
from tensact.backends.cpu.generator.job_shapes import AttentionGeometry, read_geometry
from tensact.backends.cpu.generator.lane_flow import Carried
from tensact.backends.cpu.generator.lane_values import (
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    compare,
    converted,
)
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.backends.cpu.generator.vector_math import FORMULAS
from tensact.tensors.dtypes import FLOAT64

_BLOCK = 128
_CACHE_LINE = 64
# Memory is asked for this many keys before it is needed.
_KEYS_AHEAD = 16
# Below this, exp would be subnormal, which is slow and adds nothing to a sum of at least 1.
_NEGLIGIBLE = -80.0
_LOWEST = float(np.finfo(np.float32).min)


def _exp(x: Lanes) -> Lanes:
    power: Lanes = FORMULAS["exp"](x.at_least(_NEGLIGIBLE))
    return power.unless(x < _NEGLIGIBLE, 0)


class _Writer:
    def __init__(self, form: AttentionForm) -> None:
        self.builder, self._first, self._last, word = new_job()
        self._form = form
        shortest = min(form.features, form.value_features, machine_code.FLOAT_LANES)
        self._lanes = lanes = 1 << shortest.bit_length() - 1
        self._q, self._k, self._v, self._out = (
            Row(memory.pointer(word()), dtype) for dtype in (form.q, form.k, form.v, form.out)
        )
        self._lengths = word()
        self._shape = read_geometry(AttentionGeometry, word)
        # Where each vector of a value starts. The last may overlap the one before it.
        width = form.value_features
        self._starts = [min(at, width - lanes) for at in range(0, width, lanes)]
        self._queries, self._scores, self._totals = (
            scratch_rows(self.builder, form.rows, length)
            for length in (form.features, _BLOCK, len(self._starts) * lanes)
        )

    def write(self) -> None:
        shape, form = self._shape, self._form
        with Carried(self.builder).count(self._first, self._last) as item:
            pair, tile = _divided(item, shape.tiles)
            batch, group = _divided(pair, shape.groups)
            # Early and late queries alternate, so that each run of items sees as many keys.
            tile = (tile >> 1).unless(
                compare(tile & 1, "!=", 0, "u"), shape.tiles - 1 - (tile >> 1)
            )
            length, limits, outs = self._length(batch), [], []
            for at, query in enumerate(self._queries):
                # Past the end, the last query is computed and stored again.
                row = (tile * form.rows + at).at_most(shape.queries * shape.group_heads - 1)
                position, head = _divided(row, shape.group_heads)
                head += group * shape.group_heads
                source = batch * shape.q_batch + head * shape.q_head + position * shape.q_row
                self._scale_query(self._q.moved(source), query)
                limits.append(length - (shape.queries - 1 - position) * shape.is_causal)
                target = batch * shape.out_batch + head * shape.out_head + position * shape.out_row
                outs.append(self._out.moved(target))
            k = self._k.moved(batch * shape.k_batch + group * shape.k_head)
            v = self._v.moved(batch * shape.v_batch + group * shape.v_head)
            self._attend(k, v, limits, outs)

    def _attend(self, k: Row, v: Row, limits: list[Lanes], outs: list[Row]) -> None:
        shape, lanes, state = self._shape, self._lanes, Carried(self.builder)
        for row, total in enumerate(self._totals):
            state[f"peak {row}"], state[f"sum {row}"] = self._float(_LOWEST), self._float(0)
            for at in range(len(self._starts)):
                total.after(at * lanes).store(zeros(self.builder, lanes))
        with state.count(0, limits[-1], _BLOCK) as first:
            count = (limits[-1] - first).at_most(_BLOCK)
            values = v.moved(first * shape.v_row)
            self._score(k.moved(first * shape.k_row), values, count)
            factors = [
                self._weigh(state, row, count, (limit - first).at_most(_BLOCK).at_least(0))
                for row, limit in enumerate(limits)
            ]
            self._mix(values, count, factors)
        for row, (total, limit, out) in enumerate(zip(self._totals, limits, outs, strict=True)):
            for at, start in enumerate(self._starts):
                value = total.after(at * lanes).load(lanes) / state[f"sum {row}"]
                out.after(start).store(value.unless(limit < 1, 0))

    def _score(self, k: Row, v: Row, count: Lanes) -> None:
        shape, form = self._shape, self._form
        together = 4 if 4 * form.rows <= machine_code.FLOAT_TOTALS else 2
        with Carried(self.builder).count(0, count, together) as first:
            keys = [(first + at).at_most(count - 1) for at in range(together)]
            for key in keys if form.looks_ahead else ():
                self._prefetch(k.moved((key + _KEYS_AHEAD) * shape.k_row), form.features)
                self._prefetch(v.moved(key * shape.v_row), form.value_features)
            tile = DotTile(self._queries, [k.moved(key * shape.k_row) for key in keys], self._lanes)
            for scores, sums in zip(self._scores, tile.over_few(form.features), strict=True):
                scores.after(first).store(memory.vector_of(sums))

    def _weigh(self, state: Carried, row: int, count: Lanes, seen: Lanes) -> Lanes:
        """Turns a block's scores into weights. Gives the factor for the totals so far."""
        lanes, scores, before = self._lanes, self._scores[row], state[f"peak {row}"]
        inner = Carried(self.builder, peaks=before.repeated(lanes))
        with inner.count(0, count, lanes) as at:
            is_seen = ramp(self.builder, lanes) < (seen - at).cast("trunc", INT32)
            score = scores.after(at).load(lanes).unless(is_seen ^ 1, -np.inf)
            scores.after(at).store(score)
            inner["peaks"] = inner["peaks"].at_least(score)
        peak = inner.pop("peaks").folded(Lanes.at_least)
        inner["sums"] = zeros(self.builder, lanes)
        with inner.count(0, count, lanes) as at:
            weight = _exp(scores.after(at).load(lanes) - peak)
            scores.after(at).store(weight)
            inner["sums"] += weight
        factor = _exp(before - peak)
        state[f"peak {row}"] = peak
        state[f"sum {row}"] = state[f"sum {row}"] * factor + inner["sums"].folded(operator.add)
        return factor

    def _mix(self, v: Row, count: Lanes, factors: list[Lanes]) -> None:
        lanes, vectors = self._lanes, range(len(self._starts))
        together = max(1, machine_code.FLOAT_TOTALS // self._form.rows)
        for first in vectors[::together]:
            own, state = vectors[first : first + together], Carried(self.builder)
            for row, (total, factor) in enumerate(zip(self._totals, factors, strict=True)):
                for at in own:
                    state[f"{row} {at}"] = total.after(at * lanes).load(lanes) * factor
            with state.count(0, count) as key:
                value = v.moved(key * self._shape.v_row)
                parts = {at: value.after(self._starts[at]).load(lanes) for at in own}
                for row, scores in enumerate(self._scores):
                    weight = scores.after(key).load(1)
                    for at, part in parts.items():
                        state[f"{row} {at}"] = part.multiply_add(weight, state[f"{row} {at}"])
            for row, total in enumerate(self._totals):
                for at in own:
                    total.after(at * lanes).store(state[f"{row} {at}"])

    def _scale_query(self, source: Row, target: Row) -> None:
        lanes, features = self._lanes, self._form.features
        scale = self._shape.scale_bits.from_bits().resized(4)
        for at in range(0, features, lanes):
            start = min(at, features - lanes)
            target.after(start).store(source.after(start).load(lanes) * scale)

    def _length(self, batch: Lanes) -> Lanes:
        """With no dtype, the word holds the length itself, as a double."""
        word, dtype = self._lengths, self._form.lengths
        if dtype is None:
            length = word.from_bits()
        else:
            place = memory.advanced(memory.pointer(word), batch * self._shape.lengths_batch)
            (length,) = converted(memory.load(place, dtype, 1), dtype, FLOAT64)
        keys = self._shape.keys.cast("sitofp", DOUBLE)
        return length.at_least(0).at_most(keys).cast("fptosi", INT64)

    def _prefetch(self, row: Row, count: int) -> None:
        for at in range(0, count, _CACHE_LINE // row.dtype.itemsize):
            memory.prefetch(row.after(at).address)

    def _float(self, number: float) -> Lanes:
        return Lanes(self.builder, FLOAT(number))


def _divided(number: Lanes, divisor: Lanes) -> tuple[Lanes, Lanes]:
    quotient = number / divisor
    return quotient, number - quotient * divisor


def write_attention(form: AttentionForm) -> Any:
    writer = _Writer(form)
    writer.write()
    writer.builder.ret(INT32(0))
    return writer.builder.function
