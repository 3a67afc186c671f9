"""Dot products of a few rows with a few others, in generated code, summed in float32.

Each row is read once, in the dtype that it is stored in. The order of a sum depends only on its
length, so a result is the same in a tile of any shape.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from tensact.backends.cpu.generator import lane_memory as memory
from tensact.backends.cpu.generator import machine_code
from tensact.backends.cpu.generator.lane_flow import Carried, any_lane
from tensact.backends.cpu.generator.lane_values import FLOAT, INT32, INT64, compare, converted
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.tensors.dtypes import FLOAT32, NAMES, DType

_INT16 = ir.IntType(16)
_CACHE_LINE = 64
# The vectors that one pass of the main loop takes from each row.
_UNROLLED = 4


def is_shrunk(dtype: DType) -> bool:
    """Whether `Row.quickly` gives 1/256 of each value, and takes NaN for a number.

    The bits of a float8_e4m3fn, moved into those of a float16, are that. Even subnormals come out
    right, and the processor widens eight or more at once.
    """
    return NAMES[dtype] == "float8_e4m3fn" and machine_code.CONVERTS_FLOAT16


SHRUNK_BY = 256.0


def _from_float16(bits: Lanes) -> Lanes:
    return bits.cast("bitcast", ir.HalfType()).cast("fpext", FLOAT)


class Row(NamedTuple):
    """Consecutive elements, which are read as float32."""

    address: Lanes
    dtype: DType

    def after(self, count: Lanes | int) -> "Row":
        offset = count if isinstance(count, Lanes) else Lanes(self.address.builder, INT64(count))
        return Row(memory.advanced(self.address, offset * self.dtype.itemsize), self.dtype)

    def moved(self, offset: Lanes) -> "Row":
        """By so many bytes."""
        return Row(memory.advanced(self.address, offset), self.dtype)

    def stored(self, lanes: int) -> Lanes:
        return memory.load(self.address, self.dtype, lanes, looks_ahead=False)[0]

    def load(self, lanes: int) -> Lanes:
        stored = self.stored(lanes)
        if machine_code.CONVERTS_FLOAT16 and lanes > 1 and NAMES[self.dtype] == "float16":
            return _from_float16(stored)
        if machine_code.CONVERTS_FLOAT16 and lanes > 1 and NAMES[self.dtype] == "float8_e5m2":
            return _from_float16(stored.cast("zext", _INT16) << 8)
        return converted((stored,), self.dtype, FLOAT32)[0]

    def quickly(self, lanes: int) -> list[Lanes]:
        """Two vectors. See `is_shrunk`."""
        if not is_shrunk(self.dtype):
            return [self.load(lanes), self.after(lanes).load(lanes)]
        bits = self.stored(2 * lanes).cast("sext", _INT16) << 7 & 0xBF80
        return [_from_float16(bits.shuffled(range(at, at + lanes))) for at in (0, lanes)]

    def store(self, value: Lanes) -> None:
        memory.store(self.address, self.dtype, converted((value,), FLOAT32, self.dtype))


class NanWatch:
    """Notes whether any float8_e4m3fn that `Row.quickly` has read was NaN."""

    def __init__(self, state: Carried, row: Row, count: int) -> None:
        self._state, self._count, self._is_needed = state, count, is_shrunk(row.dtype)
        if self._is_needed:
            state["peak"] = Lanes(row.address.builder, ir.VectorType(ir.IntType(8), count)(None))

    def look_at(self, row: Row) -> None:
        if self._is_needed:
            peak, unsigned = self._state["peak"], row.stored(self._count) << 1
            self._state["peak"] = peak.unless(compare(unsigned, ">", peak, "u"), unsigned)

    def has_seen(self) -> Lanes | None:
        """None if there was nothing to watch for."""
        if not self._is_needed:
            return None
        return any_lane(compare(self._state.pop("peak"), "==", 0xFE, "u"))


def zeros(builder: object, lanes: int) -> Lanes:
    return Lanes(builder, ir.VectorType(FLOAT, lanes)(None))


def ramp(builder: object, lanes: int) -> Lanes:
    return Lanes(builder, ir.VectorType(INT32, lanes)(list(range(lanes))))


class DotTile:
    """The sums of `xs[i] * ws[j]`. The rows hold at least `lanes` elements."""

    def __init__(self, xs: Sequence[Row], ws: Sequence[Row], lanes: int) -> None:
        self._xs, self._ws, self._lanes = xs, ws, lanes
        self._builder = builder = xs[0].address.builder
        self._names = [[f"{i} {j}" for j in range(len(ws))] for i in range(len(xs))]
        self._state = Carried(builder, **{n: zeros(builder, lanes) for r in self._names for n in r})

    def over(self, length: Lanes, ahead: Lanes) -> list[list[Lanes]]:
        """Meanwhile it asks for the memory that lies `ahead` bytes beyond what it reads of `ws`."""
        state, lanes, step = self._state, self._lanes, _UNROLLED * self._lanes
        dtype, whole = self._ws[0].dtype, length & -step
        watch = NanWatch(state, self._ws[0], step)
        with state.count(0, whole, step) as at:
            xs, ws = ([row.after(at) for row in rows] for rows in (self._xs, self._ws))
            for w in ws:
                watch.look_at(w)
                for line in range(0, step * dtype.itemsize, _CACHE_LINE):
                    memory.prefetch(w.moved(ahead + line).address)
            for start in range(0, step, 2 * lanes):
                self._add_two_vectors([x.after(start) for x in xs], [w.after(start) for w in ws])
        if (has_nan := watch.has_seen()) is not None:  # Then the careful loop does it all again.
            whole = whole.unless(has_nan, 0)
            state.update({name: total.unless(has_nan, 0) for name, total in state.items()})
        with state.count(whole, length, lanes) as at:
            first = at.at_most(length - lanes)
            self._add_vector(first, (at - first).cast("trunc", INT32), is_shrunk(dtype))
        sums = self._sums()
        return [[x * SHRUNK_BY for x in row] for row in sums] if is_shrunk(dtype) else sums

    def over_few(self, length: int) -> list[list[Lanes]]:
        """With no loop."""
        for at in range(0, length, self._lanes):
            start = min(at, length - self._lanes)
            self._add_vector(start, Lanes(self._builder, INT32(at - start)) if at > start else None)
        return self._sums()

    def _add_two_vectors(self, xs: Sequence[Row], ws: Sequence[Row]) -> None:
        lanes = self._lanes
        pairs = [w.quickly(lanes) for w in ws]
        for half in (0, 1):
            self._add([x.after(half * lanes).load(lanes) for x in xs], [p[half] for p in pairs])

    def _add_vector(self, start: Lanes | int, repeats: Lanes | None, shrinks: bool = False) -> None:
        """The first `repeats` lanes overlap the vector before, and are left out."""
        sides = [[row.after(start).load(self._lanes) for row in x] for x in (self._xs, self._ws)]
        if repeats is not None:
            is_old = ramp(self._builder, self._lanes) < repeats
            sides = [[x.unless(is_old, 0) for x in side] for side in sides]
        self._add(sides[0], [w * (1 / SHRUNK_BY) if shrinks else w for w in sides[1]])

    def _add(self, xs: Sequence[Lanes], ws: Sequence[Lanes]) -> None:
        for x, names in zip(xs, self._names, strict=True):
            for w, name in zip(ws, names, strict=True):
                self._state[name] = w.multiply_add(x, self._state[name])

    def _sums(self) -> list[list[Lanes]]:
        totals = [self._state[name] for names in self._names for name in names]
        sums = [x for at in range(0, len(totals), 4) for x in _sums_of(totals[at : at + 4])]
        width = len(self._ws)
        return [sums[at : at + width] for at in range(0, len(totals), width)]


def _sums_of(vectors: list[Lanes]) -> list[Lanes]:
    """The sum of each of up to four. Lanes stay in their 16 bytes for long, which is cheapest."""
    a, b, c, d = (vectors * 4)[:4]
    total = _pair_sums(_pair_sums(a, b), _pair_sums(c, d))
    while (half := total.count // 2) >= 4:
        total = total.shuffled(range(half)) + total.shuffled(range(half, 2 * half))
    return memory.lanes_of(total)[: len(vectors)]


def _pair_sums(a: Lanes, b: Lanes) -> Lanes:
    """Of every four lanes: two sums of a's, and two of b's."""

    def picked(offsets: tuple[int, int]) -> Lanes:
        groups = range(0, a.count, 4)
        lanes = [at + side + x for at in groups for side in (0, a.count) for x in offsets]
        return a.emit("shuffle_vector", b.value, ir.VectorType(INT32, len(lanes))(lanes))

    return picked((0, 2)) + picked((1, 3))
