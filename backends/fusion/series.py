"""Recognises a series of queued ops by one pass over its operands, and makes a program of it."""

import operator
import sys
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from tensact.backends.fusion.groups import Queued
from tensact.backends.fusion.payoff import Compilation, Payoff
from tensact.tensors.plan import Plan
from tensact.tensors.program import Operand, Program, Step
from tensact.tensors.spec import Spec, spec_of
from tensact.tensors.storage import Storage, View, new_storage

_MAX_COUNTS = 64
# A series is compiled once it has taken so many seconds op by op. Another thread does that.
_PRICE = 2e-3
# A series is so short that a lone retry, with cold caches, would lose to the other way's best time.
_RUNS_A_RETRY = 8
_ARRAY = np.ndarray  # Each use of `np.` is slow.


class Series:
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


def uploaded(array: Any) -> Storage:
    storage = new_storage(spec_of(array.shape, array.dtype))
    storage.data = array
    return storage


def describe(ops: Sequence[Queued]) -> tuple[tuple[Any, ...], dict[Any, int], list[Any]]:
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
                storages[uploaded(x)] = len(storages)
            else:
                numbers.append(x)
        storages.setdefault(op.target, len(storages))
    return tuple(key), storages, numbers


def program_of(
    ops: Sequence[Queued], storages: list[Any], series: Series, held: Sequence[bool]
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
