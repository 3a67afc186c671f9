"""Runs a series of queued ops as one native program, once the same series has come often enough.

A series is recognised by one look-up. That is cheap enough for tensors that fit a cache, for which
working out a loop at each run would cost more than it saves.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, compress
from typing import Any

from tensact.backends.execution.cpu_executor import CpuExecutor
from tensact.backends.execution.executor import Tally
from tensact.backends.fusion.fuser import Host
from tensact.backends.fusion.groups import Queued
from tensact.backends.fusion.payoff import Payoff
from tensact.backends.fusion.repeats import Repeat
from tensact.backends.fusion.series import Series, describe, program_of
from tensact.backends.programs.runner import Runner
from tensact.tensors.program import Program
from tensact.tensors.storage import Storage, claim_all, unclaim

_MAX_SERIES = 512


class _Declined(Exception):
    """It leaves a trace's span as an error would, so that the span is not recorded."""


class Replayer:
    """Belongs to one CPU session's thread."""

    def __init__(
        self, executor: CpuExecutor, runner: Runner, tally: Tally, host: Host, eager: bool
    ) -> None:
        self._executor, self._runner, self._tally, self._host = executor, runner, tally, host
        self._is_eager = eager
        self._known: dict[tuple[Any, ...], Series] = {}
        # The last series that ran and may be the body of a loop.
        self.repeat: Repeat | None = None

    def run(self, ops: Sequence[Queued], may_repeat: bool = False) -> int | Payoff | None:
        """If they have run, their cost. If not, where to record how long they then take."""
        key, numbered, numbers = describe(ops)
        series = self._known.get(key)
        if series is None:
            if len(self._known) >= _MAX_SERIES:
                self._known.clear()
            series = self._known[key] = Series(ops, numbered)
        # This is one C call, so no other thread runs between two counts.
        counts = tuple(map(sys.getrefcount, numbered))
        variant = series.by_counts.get(series.counts_that_matter(counts))
        variant = variant or series.variant_for(counts)
        payoff, storages = variant.payoff, list(numbered)
        if not (self._is_eager or payoff.should_fuse()):
            return payoff
        if (program := variant.program) is None:
            program = variant.program = program_of(ops, storages, series, variant.held)
        if (player := self._runner.player_of(program)) is None:
            return None
        storage_of_number = storages.__getitem__
        inputs = list(map(storage_of_number, series.inputs))
        made = list(map(storage_of_number, series.made))
        targets = list(map(storage_of_number, variant.targets))
        play = partial(self._runner.play, player, program, inputs, numbers, targets)
        if not self._can_run(ops[0], inputs, map(inputs.__getitem__, program.written)):
            return None
        if not self._play(play, ops, program, made, payoff):
            return None
        is_known = self.repeat is not None and self.repeat.variant is variant
        if may_repeat and player.never_returns_early and not is_known:
            self.repeat = Repeat(series, variant, program)
        return series.cost

    def run_rounds(self, repeat: Repeat, ops: list[Queued]) -> int:
        """Run the rounds at the start of `ops`, and give their number."""
        variant, program, length = repeat.variant, repeat.program, len(repeat.plans)
        if not (self._is_eager or variant.payoff.should_fuse()):
            self.repeat = None
            return 0
        player = self._runner.player_of(program)
        assert player is not None
        count, inputs, numbers, made = repeat.rounds_in(ops)
        targets = [*compress(made, variant.held)]
        play = partial(self._runner.play_rounds, player, inputs, numbers, targets)
        older = set().union(*inputs).difference(*targets)
        written = set().union(*map(inputs.__getitem__, program.written))
        has_run = (
            count > 0
            and self._can_run(ops[0], older, written)
            and self._play(play, ops[: count * length], program, [*chain(*made)], variant.payoff)
        )
        repeat.note_outcome(len(ops) // length, count * has_run)
        return count * has_run

    def _play(
        self,
        play: Callable[[], bool],
        ops: Sequence[Queued],
        program: Program,
        made: Sequence[Storage],
        payoff: Payoff,
    ) -> bool:
        """False, with nothing changed, if the ops have to run one by one."""
        if not claim_all(made):
            return False
        start = self._host.now()
        try:
            with self._host.span(ops):
                if not play():
                    raise _Declined
        except BaseException as error:
            if type(error) is _Declined or not program.written:
                unclaim(made)  # One by one, the right op gets any error.
                return False
            failure = self._host.failure(ops[0].plan, error)
            for op in ops:
                self._executor.fail(op.target, failure)
            return True
        rounds = len(ops) // len(program.steps)
        payoff.record_fused(self._host.now() - start, rounds, compiled=False)
        self._tally.picks[0] += len(ops)
        self._tally.fused_loops += 1
        self._tally.fused_ops += len(ops)
        return True

    def _can_run(
        self, first: Queued, inputs: Iterable[Storage], written: Iterable[Storage]
    ) -> bool:
        """Whether no operand has failed, no destination is frozen, and no config asks for lists."""
        for storage in inputs:
            if storage.data is None:
                return False
        for storage in written:
            if storage.sealed:
                return False
        return self._executor.can_fuse(first.plan)
