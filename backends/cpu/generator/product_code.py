"""Writes the product of a few rows with a weight matrix as a job, in LLVM instructions.

It computes out[b, m, n] = sum(x[b, m, :] * w[b, n, :]) * scale[n] + bias[n], and reads each weight
from memory once. Its words are x, w, out, bias and scale, and then `ProductGeometry`. The rows of
x are contiguous. An item is one band of one matrix's outputs.
"""

from collections.abc import Iterator
from typing import Any

from tensact.backends.cpu.generator import lane_memory as memory
from tensact.backends.cpu.generator import machine_code
from tensact.backends.cpu.generator.code_cache import ProductForm
from tensact.backends.cpu.generator.crew_code import new_job
from tensact.backends.cpu.generator.dot_tiles import (
    SHRUNK_BY,
    DotTile,
    NanWatch,
    Row,
    is_shrunk,
    scratch_rows,
    zeros,
)
from tensact.backends.cpu.generator.job_shapes import (
    MAX_BAND,
    MAX_KEPT,
    MAX_LANES,
    ProductGeometry,
    read_geometry,
)
from tensact.backends.cpu.generator.lane_flow import Carried, chosen
from tensact.backends.cpu.generator.lane_values import INT32, compare
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.tensors.dtypes import DType

# The rows of x, and of w, that are taken together.
_ROWS = 4


class _Writer:
    def __init__(self, form: ProductForm) -> None:
        self.builder, self._first, self._last, word = new_job()
        self._form, self._lanes = form, machine_code.FLOAT_LANES
        self._x, self._w, self._out = (
            Row(memory.pointer(word()), dtype) for dtype in (form.x, form.weight, form.out)
        )
        self._bias, self._scale = word(), word()
        self._shape = read_geometry(ProductGeometry, word)
        self._state = Carried(self.builder)

    def along_rows(self) -> None:
        """For a w whose inputs are contiguous."""
        shape = self._shape
        kept = scratch_rows(self.builder, _ROWS, MAX_KEPT) if self._form.keeps_widened else None
        for x, w, out, start, stop in self._bands(joined=True):
            # A tile's rows are far apart, so that each is part of a long stream through memory.
            apart = (stop - start + _ROWS - 1) / _ROWS
            with self._state.count(start, start + apart) as first:
                # Past the end, the last output is computed and stored again.
                outputs = [(first + apart * at).at_most(stop - 1) for at in range(_ROWS)]
                ws = [w.moved(n * shape.w_output) for n in outputs]
                if kept:
                    rows = [first.like(at) for at in range(_ROWS)]
                    self._tiles(x, rows, ws, out, outputs, kept)
                for rows in self._row_groups(_ROWS if kept else 0):
                    self._tiles(x, rows, kept or ws, out, outputs)

    def _tiles(
        self,
        x: Row,
        rows: list[Lanes],
        ws: list[Row],
        out: Row,
        outputs: list[Lanes],
        kept: list[Row] | None = None,
    ) -> None:
        xs = [x.moved(m * self._shape.x_row) for m in rows]
        # Widening a float8 takes registers too.
        room = machine_code.FLOAT_TOTALS - (is_shrunk(ws[0].dtype) and self._lanes < MAX_LANES)
        width = _ROWS if len(rows) * _ROWS <= room else _ROWS // 2
        for at in range(0, _ROWS, width):
            part = slice(at, at + width)
            tile = DotTile(xs, ws[part], self._lanes, kept and kept[part])
            sums = tile.over(self._shape.inputs, looks_ahead=ws[0].dtype == self._form.weight)
            for n, column in zip(outputs[part], zip(*sums, strict=True), strict=True):
                self._finish(out, rows, n, column)

    def along_columns(self) -> None:
        """For a w whose outputs are contiguous. A band's running totals stay in the cache."""
        shape, state, step = self._shape, self._state, 2 * self._lanes
        totals = scratch_rows(self.builder, _ROWS, MAX_BAND)
        for x, w, out, start, stop in self._bands(joined=False):
            for rows in self._row_groups():
                xs, own = [x.moved(m * shape.x_row) for m in rows], totals[: len(rows)]
                self._sum_columns(xs, w, own, start, stop)
                with state.count(start, stop, step) as first:
                    # The last vectors overlap those before them.
                    shift = first - first.at_most(shape.outputs - step) - start
                    with state.count(first, stop.at_most(first + step)) as n:
                        self._finish(out, rows, n, [row.after(n + shift).load(1) for row in own])

    def _sum_columns(
        self, xs: list[Row], w: Row, totals: list[Row], start: Lanes, stop: Lanes
    ) -> None:
        shape, state, lanes = self._shape, self._state, self._lanes
        step, whole = 2 * lanes, shape.inputs & -_ROWS

        def clear() -> Lanes:
            with state.count(0, stop - start + step - 1 & -step, lanes) as at:
                for total in totals:
                    total.after(at).store(zeros(self.builder, lanes))
            return start.like(0)

        def add(k: Lanes, count: int, watch: NanWatch | None) -> None:
            factors = [[x.after(k + at).load(1) for at in range(count)] for x in xs]
            ws = [w.moved((k + at) * shape.w_input) for at in range(count)]
            with state.count(start, stop, step) as first:
                parts = [row.after(first.at_most(shape.outputs - step)) for row in ws]
                pairs = [self._two_vectors(part, watch) for part in parts]
                for total, own in zip(totals, factors, strict=True):
                    for half in (0, 1):
                        place = total.after(first - start + half * lanes)
                        value = place.load(lanes)
                        for pair, factor in zip(pairs, own, strict=True):
                            value = pair[half].multiply_add(factor, value)
                        place.store(value)

        clear()
        watch = NanWatch(state, w, step)
        with state.count(0, whole, _ROWS) as k:
            add(k, _ROWS, watch)
        rest = whole
        if (has_nan := watch.has_seen()) is not None:  # Then the careful loop does it all again.
            rest = chosen([(has_nan, lambda: self._apart(clear))], lambda: whole)
        with state.count(rest, shape.inputs) as k:
            add(k, 1, None)

    def _apart(self, write: Any) -> Any:
        """Writes a branch's loops, whose values the code after the branch must not use."""
        before = dict(self._state)
        result = write()
        self._state.update(before)
        return result

    def _two_vectors(self, row: Row, watch: NanWatch | None) -> list[Lanes]:
        lanes = self._lanes
        if watch is None:
            return [row.carefully(lanes), row.after(lanes).carefully(lanes)]
        watch.look_at(row)
        memory.prefetch(row.moved(self._shape.w_input * (2 * _ROWS)).address)
        return row.quickly(lanes)

    def _bands(self, joined: bool) -> Iterator[tuple[Row, Row, Row, Lanes, Lanes]]:
        """Loops over the items, with the caller's loop body. Gives matrices, and their outputs.

        With `joined`, it takes all of one matrix's items at once.
        """
        shape, state = self._shape, self._state
        state["item"] = self._first
        with state.repeat(lambda: state["item"] < self._last):
            item = state["item"]
            batch = item / shape.bands
            base = batch * shape.bands
            following = self._last.at_most(base + shape.bands) if joined else item + 1
            yield (
                self._x.moved(batch * shape.x_batch),
                self._w.moved(batch * shape.w_batch),
                self._out.moved(batch * shape.out_batch),
                (item - base) * shape.band,
                ((following - base) * shape.band).at_most(shape.outputs),
            )
            state["item"] = following

    def _row_groups(self, start: int = 0) -> Iterator[list[Lanes]]:
        """Loops over x's rows. The caller's loop body is written once for each size of group."""
        count, state = self._shape.rows, self._state
        whole = count & -_ROWS
        with state.count(start, whole, _ROWS) as first:
            yield [first + at for at in range(_ROWS)]
        for size in range(1, _ROWS):
            stop = whole.unless(compare(count - whole, "==", size, "u"), count)
            with state.count(whole, stop, size) as first:
                yield [first + at for at in range(size)]

    def _finish(self, out: Row, rows: list[Lanes], n: Lanes, sums: Any) -> None:
        shape, form = self._shape, self._form
        scale = _term(self._scale, form.scale, n * shape.scale_output)
        bias = _term(self._bias, form.bias, n * shape.bias_output)
        for m, total in zip(rows, sums, strict=True):
            exact = total * SHRUNK_BY if is_shrunk(form.weight) else total
            out.moved(m * shape.out_row + n * shape.out_output).store(exact * scale + bias)


def _term(word: Lanes, dtype: DType | None, offset: Lanes) -> Lanes:
    """With no dtype, the word holds the number as a double."""
    if dtype is None:
        return word.from_bits().resized(4)
    return Row(memory.pointer(word), dtype).moved(offset).load(1)


def write_product(form: ProductForm) -> Any:
    writer = _Writer(form)
    writer.along_columns() if form.is_column_major else writer.along_rows()
    writer.builder.ret(INT32(0))
    return writer.builder.function
