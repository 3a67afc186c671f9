"""Writes the CSR ops as LLVM instructions.

A function takes these words: the addresses of data, indices, indptr, x and the result, which are
all compact; the number of entries; the matrix's columns; x's columns; and the first row and the one
after the last. The result must start as zeros, but for that of `product`. `whole` and `diagonal`
have no x, and the diagonal's offset stands in the place of its columns.

Every index is checked as it is read, so no contents of the arrays lead outside them.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from tensact.backends.cpu.generator import lane_memory as memory
from tensact.backends.cpu.generator.lane_flow import Carried, chosen
from tensact.backends.cpu.generator.lane_values import INT32, INT64, compare, stored_type
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.backends.cpu.generator.machine_code import new_function
from tensact.tensors.dtypes import KINDS, DType


class _Writer:
    """Each public method writes one function."""

    def __init__(self, dtype: DType, index: DType, lanes: int) -> None:
        self._dtype, self._index, self._lanes = dtype, index, lanes
        self._parts = 2 if KINDS[dtype] == "c" else 1
        self.builder, word = new_function()
        self._state, self._zero = Carried(self.builder), Lanes(self.builder, INT64(0))
        addresses = [memory.pointer(word()) for _ in range(5)]
        self._data, self._indices, self._indptr, self._x, self._out = addresses
        self._count, self._columns, width, self._first, self._last = (word() for _ in range(5))
        self._width, self._offset = width if lanes > 1 else width.like(1), width

    def product(self) -> None:
        self._over_tiles(self._gather)

    def transposed_product(self) -> None:
        self._over_tiles(self._spread)

    def whole(self) -> None:
        for row, start, stop in self._rows():
            with self._state.count(start, stop) as entry:
                place, is_inside = self._partner(entry, row * self._columns)
                with self.builder.if_then(is_inside.value, likely=True):
                    self._add_entry(place, entry)

    def diagonal(self) -> None:
        for row, start, stop in self._rows():
            column = row + self._offset
            with self._state.count(start, stop) as entry:
                is_wanted = compare(self._load_index(self._indices, entry), "==", column, "i")
                with self.builder.if_then(is_wanted.value):
                    self._add_entry(row.at_most(column), entry)

    def _rows(self) -> Iterator[tuple[Lanes, Lanes, Lanes]]:
        """Loops over the rows, with the caller's loop body. Gives each, and its entries' range."""
        state = self._state
        state["start"] = self._entry_at(self._first)
        with state.count(self._first, self._last) as row:
            stop = self._entry_at(row + 1)
            yield row, state["start"], stop
            state["start"] = stop

    def _over_tiles(self, tile: Callable[[Lanes, Lanes, int, Lanes, Lanes], None]) -> None:
        for row, start, stop in self._rows():
            for column, lanes in self._tiles():
                tile(row * self._width + column, column, lanes, start, stop)

    def _add_entry(self, place: Lanes, entry: Lanes) -> None:
        old, value = self._load(self._out, place, 1), self._load(self._data, entry, 1)
        self._store(place, old | value if KINDS[self._dtype] == "b" else old + value)

    def _tiles(self) -> Iterator[tuple[Lanes, int]]:
        """Loops over x's columns in the widest vectors, and over the rest in ever narrower ones."""
        if self._lanes == 1:
            yield self._zero, 1
            return
        done, lanes = self._zero, self._lanes
        while lanes:
            whole = self._width & -lanes
            with self._state.count(done, whole, lanes) as column:
                yield column, lanes
            done, lanes = whole, lanes // 2

    def _gather(self, place: Lanes, column: Lanes, lanes: int, start: Lanes, stop: Lanes) -> None:
        """Sums one row's terms in registers."""
        state = self._state
        state["total"] = Lanes(self.builder, self._type(lanes)(None))
        with state.count(start, stop) as entry:
            total, (other, is_inside) = state["total"], self._partner(entry, column)

            def with_term() -> Lanes:
                return self._add_product(total, entry, self._load(self._x, other, lanes))

            state["total"] = chosen([(is_inside, with_term)], lambda: total)
        self._store(place, state.pop("total"))

    def _spread(self, place: Lanes, column: Lanes, lanes: int, start: Lanes, stop: Lanes) -> None:
        """Adds a multiple of one row of x to the result, for each of that row's entries."""
        x = self._load(self._x, place, lanes)
        with self._state.count(start, stop) as entry:
            other, is_inside = self._partner(entry, column)
            with self.builder.if_then(is_inside.value, likely=True):
                self._store(other, self._add_product(self._load(self._out, other, lanes), entry, x))

    def _partner(self, entry: Lanes, column: Lanes) -> tuple[Lanes, Lanes]:
        """Where an entry's index leads in a dense operand, and whether that is inside it."""
        index = self._load_index(self._indices, entry)
        return index * self._width + column, compare(index, "<", self._columns, "u")

    def _entry_at(self, row: Lanes) -> Lanes:
        return self._load_index(self._indptr, row).at_least(0).at_most(self._count)

    def _add_product(self, total: Lanes, entry: Lanes, x: Lanes) -> Lanes:
        """Never fused, so that the result is that of the op's library call."""
        value = self._load(self._data, entry, 1)
        if KINDS[self._dtype] == "b":
            both = compare(x, "!=", 0, "u") & compare(value, "!=", 0, "u")
            return total | both.cast("zext", total.element)
        if self._parts == 1:
            return total + x * value
        real, imaginary = value.alternate()
        signs = Lanes(self.builder, x.value.type([-1.0, 1.0] * (x.count // 2)))
        swapped = x.shuffled([lane ^ 1 for lane in range(x.count)])
        return total + (x * real + swapped * (signs * imaginary))

    def _type(self, lanes: int) -> Any:
        """A complex number's parts lie side by side in it, as they do in memory."""
        element, count = stored_type(self._dtype), lanes * self._parts
        return element if count == 1 else ir.VectorType(element, count)

    def _load(self, array: Lanes, at: Lanes, lanes: int) -> Lanes:
        """`memory.load` would prefetch what follows, which a sparse product seldom reads next."""
        return self._address(array, at, self._type(lanes)).emit("load", align=1)

    def _store(self, at: Lanes, x: Lanes) -> None:
        self.builder.store(x.value, self._address(self._out, at, x.value.type).value, align=1)

    def _address(self, array: Lanes, at: Lanes, kind: Any) -> Lanes:
        return memory.advanced(array, at * self._dtype.itemsize).emit("bitcast", kind.as_pointer())

    def _load_index(self, array: Lanes, at: Lanes) -> Lanes:
        address = memory.advanced(array, at * self._index.itemsize)
        return memory.load(address, self._index, 1)[0].cast("sext", INT64)


def write_sparse(name: str, dtype: DType, index: DType, lanes: int) -> Any:
    """`lanes` is the most columns of x to take at a time: a power of two, and 1 only for one."""
    writer = _Writer(dtype, index, lanes)
    getattr(writer, name)()
    writer.builder.ret(INT32(0))
    return writer.builder.function
