"""Runs a series of queued ops as one native program, once the same series has come often enough.

A series is recognised by one pass over its operands and one look-up. That is cheap enough for
tensors that fit a cache, for which working out a loop at each run would cost more than it saves.
"""

import operator
import sys
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from tensact.backends.execution.cpu_executor import CpuExecutor
from tensact.backends.execution.executor import Tally
from tensact.backends.fusion.fuser import Host
from tensact.backends.fusion.groups import Queued
from tensact.backends.fusion.payoff import Compilation, Payoff
from tensact.backends.programs.runner import Runner
from tensact.tensors.plan import Plan
from tensact.tensors.program import Operand, Program, Step
from tensact.tensors.spec import Spec, spec_of
from tensact.tensors.storage import Storage, View, claim_all, new_storage, unclaim

_MAX_SERIES = 512
_MAX_COUNTS = 64
# A series is compiled once it has taken so many seconds op by op. Another thread does that.
_PRICE = 2e-3
# A series is so short that a lone retry, with cold caches, would lose to the other way's best time.
_RUNS_A_RETRY = 8
_ARRAY = np.ndarray  # Each use of `np.` is slow.


class _Series:
    """What is known of the series with one key. Storages are numbered in order of appearance."""

    def __init__(self, ops: Sequence[Queued], storages: dict[Any, int]) -> None:
        made = {op.target for op in ops if op.plan.destination is None}
        self.made = [number for x, number in storages.items() if x in made]
        self.inputs = [number for x, number in storages.items() if number and x not in made]
        self.counts_that_matter = operator.itemgetter(0, *self.made)
        self.cost = sum(op.plan.cost for op in ops)
        uses = [x for op in ops for x in (*op.operands, op.target) if type(x) is Storage]
        # How many references to each new storage the ops themselves hold.
        self.own = [uses.count(x) for x in storages if x in made]
        # For each choice of the new storages that somebody else holds too.
        self._variants: dict[tuple[bool, ...], Variant] = {}
        # The same, by the counts that were seen, which saves comparing each with its own.
        self.by_counts: dict[object, Variant] = {}

    def variant_for(self, counts: tuple[int, ...]) -> "Variant":
        """`counts` are the reference counts of the storages."""
        others = [counts[number] - counts[0] for number in self.made]
        held = tuple(map(operator.gt, others, self.own))
        if held not in self._variants:
            self._variants[held] = Variant(held, [*compress(self.made, held)])
        if len(self.by_counts) >= _MAX_COUNTS:
            self.by_counts.clear()
        variant = self.by_counts[self.counts_that_matter(counts)] = self._variants[held]
        return variant


class Variant:
    def __init__(self, held: tuple[bool, ...], targets: list[int]) -> None:
        self.held, self.targets = held, targets
        compilation = Compilation(0)
        compilation.price = _PRICE
        self.payoff = Payoff(compilation, _RUNS_A_RETRY)
        self.program: Program | None = None


def _describe(ops: Sequence[Queued]) -> tuple[tuple[Any, ...], dict[Any, int], list[Any]]:
    """A key that decides the program, the storages and NumPy arrays by number, and the numbers."""
    key: list[Any] = []
    numbers = []
    # The first is an object that nobody else holds, whose count shows what counting itself adds.
    storages: dict[Any, int] = {object(): 0}
    for op in ops:
        key.append(op.plan)
        for x in op.operands:
            kind = type(x)
            if kind is Storage:
                key.append(storages.setdefault(x, len(storages)))
            elif kind is View:
                number = storages.setdefault(x.storage, len(storages))
                key += number, x.storage.spec, x.strides, x.offset  # The plan has its shape.
            elif kind is _ARRAY:
                storages[upload := new_storage(spec_of(x.shape, x.dtype))] = len(storages)
                upload.data = x
            else:
                numbers.append(x)
        storages.setdefault(op.target, len(storages))
    return tuple(key), storages, numbers


def _program(
    ops: Sequence[Queued], storages: list[Any], series: _Series, held: Sequence[bool]
) -> Program:
    order = [storages[number] for number in (*series.inputs, *series.made)]
    buffers = {storage: buffer for buffer, storage in enumerate(order)}
    uploads = {id(x.data): x for x in order}
    slots = iter(range(sys.maxsize))

    def numbered(x: Any, spec: Spec) -> Operand:
        if spec.is_number:
            return next(slots)
        if type(x) is View:
            return buffers[x.storage], x.layout
        return buffers[x if type(x) is Storage else uploads[id(x)]], None

    def step(plan: Plan, operands: Sequence[Any], target: Storage) -> Step:
        made = (buffers[target],) if plan.destination is None else ()
        return Step(plan, tuple(map(numbered, operands, plan.operands)), made)

    kept = [len(series.inputs) + at for at, is_held in enumerate(held) if is_held]
    steps = [step(op.plan, op.operands, op.target) for op in ops]
    return Program([x.spec for x in order], len(series.inputs), steps, kept)


class Replayer:
    """Belongs to one CPU session's thread."""

    def __init__(
        self, executor: CpuExecutor, runner: Runner, tally: Tally, host: Host, eager: bool
    ) -> None:
        self._executor, self._runner, self._tally, self._host = executor, runner, tally, host
        self._is_eager = eager
        self._known: dict[tuple[Any, ...], _Series] = {}

    def run(self, ops: Sequence[Queued]) -> int | Payoff | None:
        """If they have run, their cost. If not, where to record how long they then take."""
        key, numbered, numbers = _describe(ops)
        series = self._known.get(key)
        if series is None:
            if len(self._known) >= _MAX_SERIES:
                self._known.clear()
            series = self._known[key] = _Series(ops, numbered)
        # This is one C call, so no other thread runs between two counts.
        counts = tuple(map(sys.getrefcount, numbered))
        variant = series.by_counts.get(series.counts_that_matter(counts))
        variant = variant or series.variant_for(counts)
        payoff, storages = variant.payoff, list(numbered)
        if not (self._is_eager or payoff.should_fuse()):
            return payoff
        if variant.program is None:
            variant.program = _program(ops, storages, series, variant.held)
        player = self._runner.player_of(variant.program)
        storage_of_number = storages.__getitem__
        inputs = list(map(storage_of_number, series.inputs))
        if player is None or not self._can_run(ops[0].plan, variant.program, inputs):
            return None
        made = list(map(storage_of_number, series.made))
        if not claim_all(made):
            return None
        targets = list(map(storage_of_number, variant.targets))
        start = self._host.now()
        try:
            with self._host.span(ops):
                has_run = self._runner.play(player, variant.program, inputs, numbers, targets)
        except BaseException as error:
            if variant.program.written:
                failure = self._host.failure(ops[0].plan, error)
                for op in ops:
                    self._executor.fail(op.target, failure)
                return series.cost
            has_run = False  # One by one, the right op gets the error.
        if not has_run:
            unclaim(made)
            return None
        payoff.record_fused(self._host.now() - start, 1, compiled=False)
        self._tally.picks[0] += len(ops)
        self._tally.fused_loops += 1
        self._tally.fused_ops += len(ops)
        return series.cost

    def _can_run(self, plan: Plan, program: Program, inputs: list[Storage]) -> bool:
        """Whether no operand has failed, no destination is frozen, and no config asks for lists."""
        for storage in inputs:
            if storage.data is None:
                return False
        for at in program.written:
            if inputs[at].sealed:
                return False
        return self._executor.can_fuse(plan)
