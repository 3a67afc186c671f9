"""Finds how often the queue repeats a series that has just run, as a loop in the app makes it.

Each repeat is a *round*. All rounds are checked together, one operand of the series at a time, so
that the loops over them run in C.
"""

import sys
from collections.abc import Sequence
from itertools import compress, count
from operator import attrgetter, itemgetter, ne
from typing import Any, NamedTuple

from tensact.backends.fusion.groups import Queued
from tensact.backends.fusion.series import Series, Variant, uploaded
from tensact.backends.fusion.settings import MAX_JOINED_OPS, MAX_REPEATED_OPS
from tensact.tensors.program import Program
from tensact.tensors.spec import Role
from tensact.tensors.storage import Storage, View

# Rounds give back their room in the queue together, so a sender must not have to wait for many.
_MAX_BYTES = 64 << 20
_FEWEST_ROUNDS, _GROWTH = 2, 8
_operands_of, _target_of = attrgetter("operands"), attrgetter("target")
_storage_of, _place_of = attrgetter("storage"), attrgetter("storage.spec", "strides", "offset")


class Rounds(NamedTuple):
    """For each input, number and new storage of the series, what each round has there."""

    count_: int
    inputs: list[list[Storage]]
    numbers: list[list[Any]]
    made: list[list[Storage]]


class Repeat:
    """A series whose program has run, and which may come again."""

    def __init__(self, series: Series, variant: Variant, program: Program) -> None:
        self.series, self.variant, self.program = series, variant, program
        self.plans: list[Any] = [step.action for step in program.steps]
        has_upload = any(x.role is Role.HOST for plan in self.plans for x in plan.operands)
        # Uploads and stored results stay in memory until the last round has run.
        most_ops = MAX_JOINED_OPS if variant.targets or has_upload else MAX_REPEATED_OPS
        self._most = min(most_ops // len(self.plans), _MAX_BYTES // (series.cost or 1))
        self.wanted = self._most  # How many rounds to take next.

    def rounds_in(self, ops: Sequence[Queued]) -> Rounds:
        """The rounds at the start of `ops`, which are whole rounds that have the right plans."""
        given = len(ops) // len(self.plans)
        matching, inputs, numbers = self._match_operands(ops, given)
        made: list[list[Any]] = []
        places = (at for at, step in enumerate(self.program.steps) if step.made)
        for at, own, is_held in zip(places, self.series.own, self.variant.held, strict=True):
            # The first is an object that nobody else holds, as in `describe`.
            targets = [object(), *map(_target_of, ops[at :: len(self.plans)])]
            unheld, *counts = map(sys.getrefcount, targets)
            held = map((unheld + own).__lt__, counts)
            matching = min(matching, _first_difference([*held], [is_held] * given))
            made.append(targets[1:])
        # A tape takes its buffers to be apart.
        distinct = [*map(len, map(set, zip(*inputs, *made, strict=False)))]
        matching = min(matching, _first_difference(distinct, [len(inputs) + len(made)] * given))
        return Rounds(matching, *([x[:matching] for x in xs] for xs in (inputs, numbers, made)))

    def note_outcome(self, given: int, done: int) -> None:
        """Fewer rounds are taken after some that only looked alike, or could not run."""
        wanted = self.wanted * _GROWTH if done == given else max(done, _FEWEST_ROUNDS)
        self.wanted = min(wanted, self._most)

    def _match_operands(
        self, ops: Sequence[Queued], matching: int
    ) -> tuple[int, list[list[Storage]], list[list[Any]]]:
        """How many rounds use their storages as the series does, and their inputs and numbers."""
        program, numbers = self.program, []
        buffers: dict[int, list[Storage]] = {}
        for at, step in enumerate(program.steps):
            alike = ops[at :: len(self.plans)]
            operands = [*map(_operands_of, alike)]
            for index, operand in enumerate(step.operands):
                values = [*map(itemgetter(index), operands)]
                if isinstance(operand, int):
                    numbers.append(values)
                    continue
                buffer, layout = operand
                if self.plans[at].operands[index].role is Role.HOST:
                    values = [*map(uploaded, values)]
                kinds = [Storage if layout is None else View] * len(values)
                matching = min(matching, _first_difference([*map(type, values)], kinds))
                del values[matching:]
                if layout is not None:
                    places = [(program.specs[buffer], layout.strides, layout.offset)] * matching
                    matching = _first_difference([*map(_place_of, values)], places)
                    values = [*map(_storage_of, values)]
                earlier = buffers.setdefault(buffer, values)
                matching = min(matching, _first_difference(values, earlier))
            for buffer in step.made:
                buffers[buffer] = [*map(_target_of, alike)]
        return matching, [buffers[buffer] for buffer in range(program.inputs)], numbers


def _first_difference(these: list[Any], those: list[Any]) -> int:
    """If one list starts with the other, the length of the shorter."""
    if these == those:
        return len(these)
    return next(compress(count(), map(ne, these, those)), min(len(these), len(those)))
