"""Writes a `Loop` as LLVM instructions on vectors.

Writing the vectors out leaves nothing to LLVM's vectoriser, which gives up on arrays that may
overlap. Each row runs in whole vectors, perhaps in short ones, and then in single elements. All
give the same bits, but for a float's power: single elements take a uniform exponent's shortcuts.
"""

import enum
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate, pairwise
from typing import Any

from llvmlite import ir

from tensact.backends.cpu.generator import lane_memory as memory
from tensact.backends.cpu.generator.lane_flow import Carried, any_lane
from tensact.backends.cpu.generator.lane_ops import applied
from tensact.backends.cpu.generator.lane_totals import Totals
from tensact.backends.cpu.generator.lane_values import INT32, INT64, Value, converted
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.backends.cpu.generator.loop_rules import is_masked_write, total_dtype
from tensact.backends.cpu.generator.loop_walk import Form, Pace, cursors_of
from tensact.backends.cpu.generator.machine_code import VECTOR_BYTES, new_function
from tensact.backends.loops.expression import Apply, Index, Load, Lookup, Scalar, Step
from tensact.tensors import dtypes
from tensact.tensors.dtypes import KINDS, DType

_MAX_LANES = 32
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "negative"}


class _Varies(enum.IntEnum):
    """How often a step's value changes, and so where it is computed."""

    NEVER = 0
    BY_ROW = 1
    BY_ELEMENT = 2


class _Writer:
    def __init__(self, form: Form) -> None:
        self._form, self._loop, self._cursors = form, form.loop, cursors_of(form.loop)
        self._builder, self._word = new_function()
        self._state = Carried(self._builder)
        self._lanes = _lane_count(form)
        self._values: dict[int, Value] = {}
        self._varies: list[_Varies] = []
        for step in self._loop.steps:
            self._varies.append(self._variation(step))
        # In the order that generated.py packs them.
        self._starts = [self._word() for _ in form.paces]
        axes = [[self._word() for _ in range(1 + len(form.paces))] for _ in range(form.rank)]
        self._lengths, self._strides = [axis[0] for axis in axes], [axis[1:] for axis in axes]
        self._tile, self._terms = self._word(), self._word()
        steps = list(enumerate(self._loop.steps))
        self._tables = {
            step: memory.pointer(self._word()) for _, step in steps if isinstance(step, Lookup)
        }
        for at, step in steps:
            if isinstance(step, Scalar):
                self._values[at] = self._scalar(step.dtype)

    def write(self) -> Any:
        form, reduction, state = self._form, self._loop.reduction, self._state
        # The entry block stays free of loops, for what `each_lane` puts on the stack.
        self._builder.branch(start := self._builder.append_basic_block())
        self._builder.position_at_end(start)
        self._compute(_Varies.NEVER, [], 1)
        no_check = Lanes(self._builder, INT32(len(self._loop.checks)))
        if self._loop.checks:
            state.update({f"check {n}": no_check.repeated(n) for n in (1, self._lanes)})
        indices = range(len(self._cursors.arrays), sum(map(len, self._cursors)))
        starts = [x if n in indices else memory.pointer(x) for n, x in enumerate(self._starts)]
        with self._nest(starts, range(form.kept)) as places:
            if reduction:
                self._totals = Totals(state, reduction, no_check, self._lanes)
            self._rows(places)
            if reduction and form.kept:
                memory.store(places[-1], reduction.dtype, self._totals.result(self._terms))
            elif reduction:
                memory.store(places[-1], total_dtype(reduction), self._totals.total())
        if self._loop.checks:
            no_check = state[f"check {self._lanes}"].folded(Lanes.at_most).at_most(state["check 1"])
        self._builder.ret(no_check.value)
        return self._builder.function

    def _scalar(self, dtype: DType) -> Value:
        if KINDS[dtype] in "biu":
            return converted((self._word(),), dtypes.INT64, dtype)
        if KINDS[dtype] == "f":
            return converted((self._word().from_bits(),), dtypes.FLOAT64, dtype)
        parts = self._word().from_bits(), self._word().from_bits()
        return converted(parts, dtypes.COMPLEX128, dtype)

    def _cursor(self, step: Index | Load) -> int:
        if isinstance(step, Load):
            return self._cursors.arrays.index(step.array)
        return len(self._cursors.arrays) + self._cursors.axes.index(step.axis)

    def _variation(self, step: Step) -> _Varies:
        if isinstance(step, Scalar):
            return _Varies.NEVER
        if isinstance(step, Apply):
            return max(self._varies[operand] for operand in step.operands)
        if isinstance(step, Lookup):
            return self._varies[step.position]
        is_still = self._form.paces[self._cursor(step)] is Pace.STILL
        return _Varies.BY_ROW if is_still else _Varies.BY_ELEMENT

    @contextmanager
    def _nest(self, places: list[Lanes], axes: range) -> Iterator[list[Lanes]]:
        """Loops over `axes`, and gives where each cursor is inside them."""
        if not axes:
            yield places
            return
        with self._state.count(0, self._lengths[axes[0]]) as index:
            moved = [
                _moved(x, index * n) for x, n in zip(places, self._strides[axes[0]], strict=True)
            ]
            with self._nest(moved, axes[1:]) as inner:
                yield inner

    def _rows(self, places: list[Lanes]) -> None:
        form, length = self._form, self._lengths[-1]
        axes = range(form.kept, form.rank - 1)
        if Pace.STRIDED not in form.paces or not axes:
            with self._nest(places, axes) as row:
                self._row(row, length.like(0), length)
            return
        with (
            self._nest(places, axes[:-1]) as plane,
            self._state.count(0, length, self._tile) as start,
            self._nest(plane, axes[-1:]) as row,
        ):
            self._row(row, start, (start + self._tile).at_most(length))

    def _row(self, row: list[Lanes], start: Lanes, stop: Lanes) -> None:
        self._compute(_Varies.BY_ROW, row, 1)
        widths = [self._lanes, *[self._lanes // 4] * _has_short_vectors(self._form), 1]
        ends = [stop - ((stop - start) & lanes - 1) for lanes in widths]
        for (first, last), lanes in zip(pairwise([start, *ends]), widths, strict=True):
            with self._state.count(first, last, lanes) as index:
                places = [_moved(x, index * self._stride(n)) for n, x in enumerate(row)]
                with self._unless_masked_out(places, lanes):
                    self._compute(_Varies.BY_ELEMENT, places, lanes)
                    self._conclude(places, lanes)

    def _unless_masked_out(self, places: list[Lanes], lanes: int) -> AbstractContextManager[Any]:
        """Skips a vector of a masked write whose mask is all false, so a sparse one is quick."""
        mask = self._loop.steps[0]
        if lanes == 1 or not is_masked_write(self._loop):
            return nullcontext()
        assert isinstance(mask, Load)
        is_still = self._varies[0] is not _Varies.BY_ELEMENT
        (bits,) = self._values[0] if is_still else self._value(mask, places, lanes)
        branch: AbstractContextManager[Any] = self._builder.if_then(any_lane(bits).value)
        return branch

    def _stride(self, cursor: int) -> Lanes:
        """Along a row: a constant, where the form fixes it."""
        stride, pace = self._strides[-1][cursor], self._form.paces[cursor]
        if pace is not Pace.UNIT:
            return stride if pace is Pace.STRIDED else stride.like(0)
        if cursor >= len(self._cursors.arrays):
            return stride.like(1)
        slot, steps = self._cursors.arrays[cursor], self._loop.steps
        uses = [step for step in steps if isinstance(step, Load) and step.array == slot]
        stored = [steps[value] for array, value in self._loop.stores if array == slot]
        return stride.like((uses or stored)[0].dtype.itemsize)

    def _addresses(self, cursor: int, places: list[Lanes], lanes: int) -> list[Lanes]:
        strides = [self._stride(cursor)] * (lanes - 1)
        return list(accumulate(strides, memory.advanced, initial=places[cursor]))

    def _compute(self, varies: _Varies, places: list[Lanes], lanes: int) -> None:
        for at, step in enumerate(self._loop.steps):
            if self._varies[at] is varies and not isinstance(step, Scalar):
                self._values[at] = self._value(step, places, lanes)

    def _value(self, step: Index | Load | Lookup | Apply, places: list[Lanes], lanes: int) -> Value:
        if isinstance(step, Apply):
            operands = [self._values[operand] for operand in step.operands]
            return applied(step.op, operands, self._loop.steps[step.operands[-1]].dtype, step.dtype)
        if isinstance(step, Lookup):
            offsets = memory.lanes_of(self._values[step.position][0] * step.dtype.itemsize)
            table = self._tables[step]
            return memory.gather([memory.advanced(table, n) for n in offsets], step.dtype)
        cursor = self._cursor(step)
        if isinstance(step, Index):
            if lanes == 1:
                return (places[cursor],)
            ramp = ir.VectorType(INT64, lanes)(list(range(lanes)))
            return (Lanes(self._builder, ramp) + places[cursor],)
        if self._form.paces[cursor] is Pace.STRIDED:
            return memory.gather(self._addresses(cursor, places, lanes), step.dtype)
        return memory.load(places[cursor], step.dtype, lanes, looks_ahead=lanes == self._lanes)

    def _conclude(self, places: list[Lanes], lanes: int) -> None:
        """The stores, the reduction's terms and the checks."""
        loop, state = self._loop, self._state

        def spread(step: int) -> Value:
            return tuple(part.repeated(lanes) for part in self._values[step])

        for array, step in loop.stores:
            cursor, dtype = self._cursors.arrays.index(array), loop.steps[step].dtype
            if self._form.paces[cursor] is Pace.UNIT:
                memory.store(places[cursor], dtype, spread(step))
            else:
                memory.scatter(self._addresses(cursor, places, lanes), dtype, spread(step))
        if loop.reduction:
            self._totals.add(spread(loop.reduction.value), loop.steps[loop.reduction.value].dtype)
        for number, step in enumerate(loop.checks):
            first = state[f"check {lanes}"]
            state[f"check {lanes}"] = first.unless(spread(step)[0], first.at_most(number))


def _moved(place: Lanes, offset: Lanes) -> Lanes:
    """A cursor's place is an address, or an index."""
    return place + offset if place.element == INT64 else memory.advanced(place, offset)


def _has_short_vectors(form: Form) -> bool:
    """Whether a row's end runs in quarter vectors, which pays for plain arithmetic on floats.

    A stencil's rows are two short of a power of two, so nearly a whole vector is left over.
    """
    loop = form.loop
    return (
        not (loop.reduction or loop.checks or Pace.STRIDED in form.paces)
        and all(step.dtype in (dtypes.FLOAT32, dtypes.FLOAT64) for step in loop.steps)
        and all(step.op.name in _ARITHMETIC for step in loop.steps if isinstance(step, Apply))
    )


def _lane_count(form: Form) -> int:
    if is_masked_write(form.loop) and Pace.STRIDED not in form.paces:
        return _MAX_LANES  # It then reads a whole register of the mask for each branch.
    widest = max((dtypes.working_dtype(x.dtype).itemsize for x in form.loop.steps), default=1)
    return min(VECTOR_BYTES // widest, _MAX_LANES)


def write_loop(form: Form) -> Any:
    """The function that generated.py calls."""
    return _Writer(form).write()
