"""Writes the passes of scans.py as LLVM instructions. They read compact arrays of floats."""

from functools import partial
from typing import Any

from tensact.backends.cpu.generator.code_cache import ScanForm
from tensact.backends.cpu.generator.lane_flow import Carried
from tensact.backends.cpu.generator.lane_values import INT32, INT64, compare, stored_type
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.backends.cpu.generator.machine_code import new_function
from tensact.tensors.dtypes import FLOAT64


class _Array:
    def __init__(self, address: Lanes, kind: Any) -> None:
        self._builder = address.builder
        self._start = address.emit("inttoptr", kind.as_pointer()).value

    def __getitem__(self, at: Lanes) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._place(at), align=1))

    def __setitem__(self, at: Lanes, value: Lanes) -> None:
        self._builder.store(value.value, self._place(at), align=1)

    def _place(self, at: Lanes) -> Any:
        return self._builder.gep(self._start, [at.value])


def _running_sums(form: ScanForm, state: Carried, word: Any) -> None:
    """Its words are x, the result, and the number and the length of their rows."""
    kind = stored_type(form.dtype)
    x, result, rows, length = _Array(word(), kind), _Array(word(), kind), word(), word()
    with state.count(0, rows) as row:
        state["total"] = Lanes(rows.builder, kind(-0.0))
        with state.count(row * length, (row + 1) * length) as at:
            result[at] = state["total"] = state["total"] + x[at]


def _column_sums(is_double: bool, form: ScanForm, state: Carried, word: Any) -> None:
    """Its words are x, the totals that it adds to, and the number and the length of x's rows."""
    total_dtype = FLOAT64 if is_double else form.dtype
    x, totals = _Array(word(), stored_type(form.dtype)), _Array(word(), stored_type(total_dtype))
    rows, length = word(), word()
    with state.count(0, rows * length, length) as first, state.count(0, length) as column:
        totals[column] = totals[column] + x[first + column].resized(total_dtype.itemsize)


def _best_places(relation: str, form: ScanForm, state: Carried, word: Any) -> None:
    """Its words are as for running sums. The first NaN of a row wins, or else its first extreme."""
    x, result = _Array(word(), stored_type(form.dtype)), _Array(word(), INT64)
    rows, length = word(), word()
    with state.count(0, rows) as row:
        first = row * length
        state["best"], state["place"], state["sum"] = x[first], row.like(0), x[first]
        with state.count(1, length) as at:
            value = x[first + at]
            is_better = compare(value, relation, state["best"], "f")
            state["best"] = state["best"].unless(is_better, value)
            state["place"] = state["place"].unless(is_better, at)
            state["sum"] = state["sum"] + value
        # Only a row whose sum is NaN can hold one. It is searched from its end.
        state["left"] = row.like(0).unless(compare(state["sum"], "!=", state["sum"], "f"), length)
        with state.repeat(lambda: state["left"] > 0):
            state["left"] = at = state["left"] - 1
            value = x[first + at]
            state["place"] = state["place"].unless(compare(value, "!=", value, "f"), at)
        result[row] = state["place"]


def _bin_counts(form: ScanForm, state: Carried, word: Any) -> None:
    """Its words are x, the rising edges, the counts that it adds to, x's size and their number.

    It guesses each bin as if the edges were exactly even, and then moves to the right one.
    """
    kind = stored_type(form.dtype)
    x, edges, counts = _Array(word(), kind), _Array(word(), kind), _Array(word(), INT64)
    size, bins = word(), word()
    low, high, last = edges[bins.like(0)], edges[bins], bins - 1
    scale, top = bins.cast("sitofp", kind) / (high - low), last.cast("sitofp", kind)
    with state.count(0, size) as at:
        given = x[at]
        is_inside = compare(given, ">=", low, "f") & compare(given, "<=", high, "f")
        value = low.unless(is_inside, given)
        guess = (value - low) * scale
        state["bin"] = top.unless(guess < top, guess).cast("fptosi", INT64)
        with state.repeat(lambda: value < edges[state["bin"]]):
            state["bin"] = state["bin"] - 1
        with state.repeat(
            lambda: compare(value, ">=", edges[state["bin"] + 1], "f") & (state["bin"] < last)
        ):
            state["bin"] = state["bin"] + 1
        counts[state["bin"]] = counts[state["bin"]] + is_inside.cast("zext", INT64)


_WRITERS: dict[str, Any] = {
    "running_sums": _running_sums,
    "column_sums": partial(_column_sums, False),
    "double_column_sums": partial(_column_sums, True),
    "argmax": partial(_best_places, ">"),
    "argmin": partial(_best_places, "<"),
    "bin_counts": _bin_counts,
}


def write_scan(form: ScanForm) -> Any:
    builder, word = new_function()
    _WRITERS[form.name](form, Carried(builder), word)
    builder.ret(INT32(0))
    return builder.function
