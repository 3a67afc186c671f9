"""A loop over one row in vectors, written as LLVM instructions. Importing this imports Numba."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from tensact.backends.cpu.generator.lanes import LANE_INDEX, Lanes, Operand


class Variable:
    """A value that a loop updates."""

    def __init__(self, initial: Lanes) -> None:
        self._slot = Lanes(
            initial.builder, cgutils.alloca_once(initial.builder, initial.value.type)
        )
        self.set(initial)

    def get(self) -> Lanes:
        return Lanes(self._slot.builder, self._slot.builder.load(self._slot.value))

    def set(self, value: Lanes) -> None:
        value.builder.store(value.value, self._slot.value)


class Place:
    """Where a sweep is in its row. A row is given as a pointer to its first element."""

    def __init__(self, index: Lanes, count: int, repeats: Lanes | None = None) -> None:
        self._index, self._count, self._repeats = index, count, repeats

    def load(self, row: Any) -> Lanes:
        builder = self._index.builder
        return Lanes(builder, builder.load(self._address(row), align=4))

    def store(self, row: Any, value: Lanes) -> None:
        value.builder.store(value.value, self._address(row), align=4)

    def once(self, value: Lanes, otherwise: Operand) -> Lanes:
        """`value`, but `otherwise` in the lanes that the sweep has already passed."""
        return value if self._repeats is None else value.unless(self._repeats, otherwise)

    def _address(self, row: Any) -> Any:
        builder, element = self._index.builder, row.type.pointee
        kind = element if self._count == 1 else ir.VectorType(element, self._count)
        return builder.bitcast(builder.gep(row, [self._index.value]), kind.as_pointer())


def sweep(length: Lanes, count: int) -> Iterator[Place]:
    """Builds a loop over a row of at least `count` elements, with the caller's loop body in it.

    The last vector overlaps the one before it. LLVM's own loops finish a row one element at a
    time, which would be most of the time that a short row takes.
    """
    builder = length.builder
    with cgutils.for_range(builder, (length / count).value) as loop:
        yield Place(Lanes(builder, loop.index) * count, count)
    if count > 1:
        rest = length & (count - 1)
        with builder.if_then((rest > 0).value):
            lanes = Lanes(builder, ir.VectorType(LANE_INDEX, count)(list(range(count))))
            repeats = lanes < (length.like(count) - rest).emit("trunc", LANE_INDEX)
            yield Place(length - count, count, repeats)
