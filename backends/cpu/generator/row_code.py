"""Writes softmax and the norms as LLVM instructions. A `Loop` cannot pass over a row twice.

They take compact float32 or float64 arrays, and the result overlaps no input. Sums are float64, and
their order depends only on the row's length.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from tensact.backends.cpu.generator import lane_memory as memory
from tensact.backends.cpu.generator.code_cache import RowForm
from tensact.backends.cpu.generator.lane_flow import Carried
from tensact.backends.cpu.generator.lane_values import DOUBLE, INT32, INT64, converted
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.backends.cpu.generator.machine_code import VECTOR_BYTES, new_function
from tensact.backends.cpu.generator.vector_math import lifted_exp
from tensact.tensors.dtypes import FLOAT64, DType

# Elements that softmax takes through each stage at a time. They stay in the first-level cache.
_BLOCK = 2048


class _Row(NamedTuple):
    address: Lanes
    dtype: DType

    def after(self, count: Lanes) -> "_Row":
        return _Row(memory.advanced(self.address, count * self.dtype.itemsize), self.dtype)

    def load(self, at: Lanes, lanes: int) -> Lanes:
        return memory.load(self.after(at).address, self.dtype, lanes)[0]

    def store(self, at: Lanes, value: Lanes) -> None:
        memory.store(self.after(at).address, self.dtype, (value,))


class _Writer:
    """Each public method writes one function. It takes the addresses of x and the result first."""

    def __init__(self, form: RowForm) -> None:
        self._dtype, self._lanes, self._weight_dtype = form.dtype, form.lanes, form.weight
        self.builder, self._word = new_function()
        self._state, self._zero = Carried(self.builder), Lanes(self.builder, INT64(0))
        self._x, self._out = self._row(form.dtype), self._row(form.dtype)

    def softmax_rows(self) -> None:
        """Short rows go through each stage together, so that one's latency hides another's."""
        size, length, state = self._word(), self._word(), self._state
        block_size = (size.like(_BLOCK) / length + 1) * length
        with state.count(0, size, block_size) as first:
            x, block = self._x.after(first), self._out.after(first)
            count = block_size.at_most(size - first)
            with state.count(0, count, length) as start:
                self._subtract_peak(x.after(start), block.after(start), length)
            for at, lanes in self._each(count):
                block.store(at, lifted_exp(block.load(at, lanes)))
            with state.count(0, count, length) as start:
                self._divide_by_sum(block.after(start), length)

    def softmax_columns(self) -> None:
        """Down the columns of a stack of matrices, for a range of its bands of columns."""
        scratch = self._row(self._dtype), self._row(FLOAT64)
        size, columns, band_width, first, last = (self._word() for _ in range(5))
        bands = (columns + band_width - 1) / band_width
        with self._state.count(first, last) as band:
            column = (band - band / bands * bands) * band_width
            x, out = (each.after(band / bands * size + column) for each in (self._x, self._out))
            self._band(x, out, scratch, (size, columns, band_width.at_most(columns - column)))

    def layer_norm(self) -> None:
        weight, bias, lanes = self._row(self._dtype), self._row(self._dtype), self._lanes
        size, length, eps = self._word(), self._word(), self._word().from_bits()
        itemsize = self._dtype.itemsize
        with self._state.count(0, size, length) as start:
            x, out = self._x.after(start), self._out.after(start)
            # Moments about one of the row's values cancel little. float64 has no digits to spare
            # for even that, and takes them about a first estimate of the mean.
            origin = x.load(self._zero, 1).resized(8)
            if itemsize == 8:
                origin += self._moments(x, length, origin)[0]
            offset, square = self._moments(x, length, origin)
            spread = (abs(square - offset * offset) + eps).call("sqrt")
            factor = (self._double(1) / spread).resized(itemsize)
            mean = (origin + offset).resized(itemsize)
            rest = (origin - mean.resized(8) + offset).resized(itemsize)
            for at, _ in self._sweep(length):
                value = (x.load(at, lanes) - mean - rest) * factor
                out.store(at, value.multiply_add(weight.load(at, lanes), bias.load(at, lanes)))

    def rms_norm(self) -> None:
        """Its weight is an address, or else a double."""
        weight, size, length, eps = (self._word() for _ in range(4))
        itemsize, lanes, stored = self._dtype.itemsize, self._lanes, self._weight_dtype
        with self._state.count(0, size, length) as start:
            x, out = self._x.after(start), self._out.after(start)
            square = self._moments(x, length, self._double(0))[1]
            factor = (self._double(1) / (square + eps.from_bits()).call("sqrt")).resized(itemsize)
            for at, _ in self._sweep(length):
                if stored is None:
                    gain = weight.from_bits().resized(itemsize)
                else:
                    loaded = _Row(memory.pointer(weight), stored).load(at, lanes)
                    (gain,) = converted((loaded,), stored, self._dtype)
                out.store(at, x.load(at, lanes) * factor * gain)

    def _band(
        self, x: _Row, out: _Row, scratch: tuple[_Row, _Row], extent: tuple[Lanes, Lanes, Lanes]
    ) -> None:
        (peaks, sums), (size, columns, width), state = scratch, extent, self._state
        for at, lanes in self._each(width):
            peaks.store(at, x.load(at, lanes))
            sums.store(at, self._double(0).repeated(lanes))
        with state.count(0, size, columns) as row:
            for at, lanes in self._each(width):
                peaks.store(at, peaks.load(at, lanes).at_least(x.load(row + at, lanes)))
        with state.count(0, size, columns) as row:
            for at, lanes in self._each(width):
                power = lifted_exp(x.load(row + at, lanes) - peaks.load(at, lanes))
                out.store(row + at, power)
                sums.store(at, sums.load(at, lanes) + power.resized(8))
        for at, lanes in self._each(width):
            inverse = self._double(1).repeated(lanes) / sums.load(at, lanes)
            peaks.store(at, inverse.resized(self._dtype.itemsize))
        with state.count(0, size, columns) as row:
            for at, lanes in self._each(width):
                out.store(row + at, out.load(row + at, lanes) * peaks.load(at, lanes))

    def _subtract_peak(self, x: _Row, out: _Row, length: Lanes) -> None:
        """A NaN need not be the peak, as it spoils the row's sum in any case."""
        state, lanes = self._state, self._lanes
        state["peaks"] = x.load(self._zero, lanes)
        for at, _ in self._sweep(length):
            state["peaks"] = state["peaks"].at_least(x.load(at, lanes))
        peak = state.pop("peaks").folded(Lanes.at_least)
        for at, _ in self._sweep(length):
            out.store(at, x.load(at, lanes) - peak)

    def _divide_by_sum(self, x: _Row, length: Lanes) -> None:
        state, lanes = self._state, self._lanes
        state["sums"] = self._double(0).repeated(lanes)
        for at, repeats in self._sweep(length):
            state["sums"] += _once(x.load(at, lanes).resized(8), repeats)
        factor = (self._double(1) / state.pop("sums").folded(operator.add)).resized(
            x.dtype.itemsize
        )
        last = x.load(length - lanes, lanes)  # Before the store that it overlaps.
        with state.count(0, length & -lanes, lanes) as at:
            x.store(at, x.load(at, lanes) * factor)
        x.store(length - lanes, last * factor)

    def _moments(self, x: _Row, length: Lanes, origin: Lanes) -> list[Lanes]:
        """The means of x - origin and of its square."""
        state, lanes = self._state, self._lanes
        state["sums"] = state["squares"] = self._double(0).repeated(lanes)
        for at, repeats in self._sweep(length):
            deviation = _once(x.load(at, lanes).resized(8) - origin, repeats)
            state["sums"] += deviation
            state["squares"] += deviation * deviation
        count = length.cast("sitofp", DOUBLE)
        return [state.pop(name).folded(operator.add) / count for name in ("sums", "squares")]

    def _sweep(self, length: Lanes) -> Iterator[tuple[Lanes, Lanes | None]]:
        """Loops over a row in vectors, with the caller's loop body. Gives each vector's start.

        The last vector overlaps the one before it, and comes with the number of lanes that repeat.
        Finishing one element at a time would be most of the time that a short row takes.
        """
        whole = length & -self._lanes
        with self._state.count(0, whole, self._lanes) as at:
            yield at, None
        if self._lanes > 1:
            with self._state.count(whole, length, self._lanes):
                yield length - self._lanes, whole + self._lanes - length

    def _each(self, length: Lanes) -> Iterator[tuple[Lanes, int]]:
        """As `_sweep`, but it visits each element once. Gives each start, and how many lanes."""
        widest = VECTOR_BYTES // self._dtype.itemsize
        whole = length & -widest
        for first, last, lanes in ((self._zero, whole, widest), (whole, length, 1)):
            with self._state.count(first, last, lanes) as at:
                yield at, lanes

    def _row(self, dtype: DType) -> _Row:
        return _Row(memory.pointer(self._word()), dtype)

    def _double(self, number: float) -> Lanes:
        return Lanes(self.builder, DOUBLE(number))


def _once(value: Lanes, repeats: Lanes | None) -> Lanes:
    """`value`, but zero in the lanes that a sweep has passed already."""
    if repeats is None:
        return value
    ramp = Lanes(value.builder, ir.VectorType(INT64, value.count)(list(range(value.count))))
    return value.unless(ramp < repeats, 0)


def write_rows(form: RowForm) -> Any:
    writer = _Writer(form)
    getattr(writer, form.name)()
    writer.builder.ret(INT32(0))
    return writer.builder.function
