"""Dot products of a few rows with a few others, in generated code, summed in float32.

Each row is read once, in the dtype that it is stored in. The order of a sum depends only on its
length, so a result is the same in a tile of any shape.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from tensact.backends.cpu.generator import lane_memory as memory
from tensact.backends.cpu.generator import machine_code
from tensact.backends.cpu.generator.lane_flow import Carried, any_lane
from tensact.backends.cpu.generator.lane_values import FLOAT, INT32, INT64, compare, converted
from tensact.backends.cpu.generator.lanes import Lanes, declared
from tensact.tensors.dtypes import FLOAT32, NAMES, DType

_INT16 = ir.IntType(16)
_CACHE_LINE = 64
# The vectors that one pass of the main loop takes from each row.
_UNROLLED = 4
# Memory is asked for this many bytes before it is needed.
_AHEAD = 768
SHRUNK_BY = 256.0


def is_shrunk(dtype: DType) -> bool:
    """Whether `Row.quickly` gives 1/256 of each value, and takes NaN for a number.

    The bits of a float8_e4m3fn, moved into those of a float16, are that. Even subnormals come out
    right, and the processor widens eight or more at once.
    """
    return NAMES[dtype] == "float8_e4m3fn" and machine_code.CONVERTS_FLOAT16


def _from_float16(bits: Lanes) -> Lanes:
    return bits.cast("bitcast", ir.HalfType()).cast("fpext", FLOAT)


def _from_bfloat16(bits: Lanes) -> Lanes:
    """One instruction of AVX2, where LLVM would choose two that compete with the multiply-adds."""
    builder, kind = bits.builder, ir.VectorType(ir.IntType(8), 32)
    twice = bits.emit("bitcast", ir.VectorType(INT64, 2)).shuffled([0, 1, 0, 1])
    places = kind([at for lane in range(8) for at in (-1, -1, 2 * lane, 2 * lane + 1)])
    shuffle = declared(builder, "llvm.x86.avx2.pshuf.b", kind, 2)
    widened = builder.call(shuffle, [twice.emit("bitcast", kind).value, places])
    return Lanes(builder, builder.bitcast(widened, ir.VectorType(FLOAT, 8)))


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
        if machine_code.SHUFFLES_BYTES and lanes == 8 and NAMES[self.dtype] == "bfloat16":
            return _from_bfloat16(stored)
        return converted((stored,), self.dtype, FLOAT32)[0]

    def quickly(self, lanes: int) -> list[Lanes]:
        """Two vectors. See `is_shrunk`."""
        if not is_shrunk(self.dtype):
            return [self.load(lanes), self.after(lanes).load(lanes)]
        bits = self.stored(2 * lanes).cast("sext", _INT16) << 7 & 0xBF80
        return [_from_float16(bits.shuffled(range(at, at + lanes))) for at in (0, lanes)]

    def carefully(self, lanes: int) -> Lanes:
        """One vector, shrunk as those of `quickly` are, but with its NaNs."""
        return self.load(lanes) * (1 / SHRUNK_BY) if is_shrunk(self.dtype) else self.load(lanes)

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


def scratch_rows(builder: Any, count: int, length: int) -> list[Row]:
    """On the stack. Call it before any loop."""
    # The spare line keeps rows of a round length from competing for one set of the cache.
    blocks = [builder.alloca(FLOAT, length + _CACHE_LINE // 4) for _ in range(count)]
    for block in blocks:
        block.align = _CACHE_LINE
    return [Row(memory.as_bytes(Lanes(builder, block)), FLOAT32) for block in blocks]


def zeros(builder: object, lanes: int) -> Lanes:
    return Lanes(builder, ir.VectorType(FLOAT, lanes)(None))


def ramp(builder: object, lanes: int) -> Lanes:
    return Lanes(builder, ir.VectorType(INT32, lanes)(list(range(lanes))))


class DotTile:
    """The sums of `xs[i] * ws[j]`, shrunk if `ws` are. The rows hold at least `lanes` elements.

    Each of `ws` is left, as it was widened, in its row of `kept`.
    """

    def __init__(
        self, xs: Sequence[Row], ws: Sequence[Row], lanes: int, kept: Sequence[Row] | None = None
    ) -> None:
        self._xs, self._ws, self._lanes, self._kept = xs, ws, lanes, kept or ()
        self._builder = builder = xs[0].address.builder
        self._names = [[f"{i} {j}" for j in range(len(ws))] for i in range(len(xs))]
        self._state = Carried(builder, **{n: zeros(builder, lanes) for r in self._names for n in r})

    def over(self, length: Lanes, looks_ahead: bool) -> list[list[Lanes]]:
        state, lanes, step = self._state, self._lanes, _UNROLLED * self._lanes
        dtype, whole = self._ws[0].dtype, length & -step
        watch = NanWatch(state, self._ws[0], step)
        with state.count(0, whole, step) as at:
            xs, ws, kept = ([row.after(at) for row in x] for x in (self._xs, self._ws, self._kept))
            for w in ws:
                watch.look_at(w)
                for line in range(0, step * dtype.itemsize * looks_ahead, _CACHE_LINE):
                    memory.prefetch(w.moved(at.like(_AHEAD + line)).address)
            for start in range(0, step, 2 * lanes):
                self._add_two_vectors(*([row.after(start) for row in x] for x in (xs, ws, kept)))
        if (has_nan := watch.has_seen()) is not None:  # Then the careful loop does it all again.
            whole = whole.unless(has_nan, 0)
            state.update({name: total.unless(has_nan, 0) for name, total in state.items()})
        with state.count(whole, length, lanes) as at:
            first = at.at_most(length - lanes)
            self._add_vector(first, (at - first).cast("trunc", INT32))
        return self._sums()

    def over_few(self, length: int) -> list[list[Lanes]]:
        """With no loop."""
        for at in range(0, length, self._lanes):
            start = min(at, length - self._lanes)
            self._add_vector(start, Lanes(self._builder, INT32(at - start)) if at > start else None)
        return self._sums()

    def _add_two_vectors(self, xs: Sequence[Row], ws: Sequence[Row], kept: Sequence[Row]) -> None:
        pairs = [w.quickly(self._lanes) for w in ws]
        for half, at in enumerate((0, self._lanes)):
            for row, pair in zip(kept, pairs, strict=False):
                row.after(at).store(pair[half])
            self._add([x.after(at).load(self._lanes) for x in xs], [pair[half] for pair in pairs])

    def _add_vector(self, start: Lanes | int, repeats: Lanes | None) -> None:
        """The first `repeats` lanes overlap the vector before, and are left out."""
        xs = [x.after(start).load(self._lanes) for x in self._xs]
        ws = [w.after(start).carefully(self._lanes) for w in self._ws]
        for row, w in zip(self._kept, ws, strict=False):
            row.after(start).store(w)
        if repeats is not None:
            is_old = ramp(self._builder, self._lanes) < repeats
            xs, ws = ([x.unless(is_old, 0) for x in side] for side in (xs, ws))
        self._add(xs, ws)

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
