"""Folds the ops queued just before and after a kernel into its FusedInput and FusedOutput hooks."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from tensact.backends.execution.executor import Executor
from tensact.backends.fusion.groups import Queued, storages_of
from tensact.backends.fusion.holders import unheld_ids
from tensact.backends.kernels.call_state import ReadAt, WriteAt
from tensact.backends.kernels.invocation import KernelCall, run_kernel
from tensact.backends.loops.expression import is_step
from tensact.backends.loops.traced import Traced, apply_plan
from tensact.tensors.spec import Role
from tensact.tensors.storage import Ref, Storage, View, storage_of


def foldable_before(executor: Executor, ops: Sequence[Queued], call: KernelCall) -> int:
    """How many of the last `ops` give results that only the kernel's fused inputs need."""
    unheld, written = unheld_ids(ops, call.refs), call.written()
    pairs = list(zip(call.refs, call.io_specs, strict=True))
    # The storages that a hook could compute, and those that something needs in memory.
    wanted = {x for x, io in pairs if io.fused and io.readable and type(x) is Storage}
    needed = {storage_of(x) for x, io in pairs if not io.fused or io.mut or type(x) is View}
    for count, op in enumerate(reversed(ops)):
        is_private = op.target in wanted and op.target not in needed and id(op.target) in unheld
        if not (is_private and _is_foldable(executor, op)):
            return count
        if any(x in written for x in storages_of(op.operands)):
            return count
        for x in op.operands:
            if type(x) is Storage and x.spec.shape == op.plan.result.shape:
                wanted.add(x)
            else:  # A view, or a broadcast, whose elements would each be computed many times.
                needed.update(storages_of([x]))
    return len(ops)


def foldable_after(executor: Executor, call: KernelCall, ops: Sequence[Queued]) -> int:
    """How many of the first `ops` compute element by element from one of the fused outputs."""
    at = _output_read_by(call, ops)
    if at is None:
        return 0
    derived: set[Any] = {call.refs[at]}
    written = call.written()
    for count, op in enumerate(ops):
        if not _is_foldable(executor, op) or op.plan.result.shape != call.refs[at].spec.shape:
            return count
        others = storages_of([x for x in op.operands if type(x) is View or x not in derived])
        if len(others) == len(storages_of(op.operands)):
            return count
        if any(x in derived or x in written for x in others):
            return count
        derived.add(op.target)
    return len(ops)


def _is_foldable(executor: Executor, op: Queued) -> bool:
    plan = op.plan
    uploads = any(spec.role is Role.HOST for spec in plan.operands)
    return is_step(plan.op) and not plan.has_out and not uploads and executor.can_fuse(plan)


def _output_read_by(call: KernelCall, ops: Sequence[Queued]) -> int | None:
    read = [x for op in ops[:1] for x in op.operands]
    fused = (at for at in range(call.made) if call.io_specs[at].fused)
    return next((at for at in fused if any(x is call.refs[at] for x in read)), None)


class Fold:
    """A kernel's call, with the ops that `foldable_before` and `foldable_after` have counted."""

    def __init__(self, before: list[Queued], call: KernelCall, after: list[Queued]) -> None:
        self._before, self._call, self._after = before, call, after
        self.ops = before + after
        self._unheld = unheld_ids(self.ops, call.refs)
        self._output = _output_read_by(call, after)
        self.size = max(ref.spec.size for ref in call.refs)

    def made(self) -> list[Storage]:
        """The new storages, which are claimed together."""
        outputs = map(storage_of, self._call.refs[: self._call.made])
        return [*outputs, *(op.target for op in self.ops)]

    def written(self) -> list[Storage]:
        """What fails if the kernel does."""
        return [*self._call.written(), *(op.target for op in self._after)]

    def key(self) -> Hashable:
        """Differs between folds that compile differently. It keeps no tensor or kernel alive."""
        ops = tuple((op.plan.op, op.plan.dtype, id(op.target) in self._unheld) for op in self.ops)
        kinds = tuple((x.spec.dtype, len(x.spec.shape)) for x in self._call.refs)
        return self._call.kernel.name, id(self._call.kernel), len(self._before), ops, kinds

    def traffic(self) -> tuple[int, int]:
        """The bytes that are read and written without folding, and with it."""
        uses = [*self._call.refs, *(x for op in self.ops for x in (*op.operands, op.target))]
        tensors = [x for x in uses if type(x) is Storage or type(x) is View]
        unstored = {x for x in self._hooked() if id(x) in self._unheld}
        apart = sum(x.spec.nbytes for x in tensors)
        return apart, sum(x.spec.nbytes for x in set(tensors) - unstored)

    def can_run(self) -> bool:
        """Whether nothing that is read has failed, and something that is written will be read."""
        made = set(self.made())
        read = storages_of([*self._call.refs, *(x for op in self.ops for x in op.operands)])
        is_wanted = not self._after or bool(self._stored())
        return is_wanted and all(x.data is not None or x in made for x in read)

    def run(self, executor: Executor) -> None:
        producers = {op.target: op for op in self.ops}
        folds: dict[int, Any] = {
            at: partial(_input_hook, ref, producers)
            for at, ref in enumerate(self._call.refs)
            if ref in producers
        }
        stored = self._stored()
        if self._output is not None:
            output = self._call.refs[self._output]
            folds[self._output] = partial(_output_hook, output, stored, producers)
        run_kernel(executor, self._call, folds, stored)

    def _hooked(self) -> list[Storage]:
        """The results that the hooks compute."""
        outputs = [] if self._output is None else [storage_of(self._call.refs[self._output])]
        return [*outputs, *(op.target for op in self.ops)]

    def _stored(self) -> list[Storage]:
        return [x for x in self._hooked() if id(x) not in self._unheld]


def _input_hook(ref: Ref, producers: Mapping[Any, Queued], read: ReadAt) -> Traced:
    return _value(ref, producers, read, {})


def _output_hook(
    output: Ref,
    stored: Sequence[Storage],
    producers: Mapping[Any, Queued],
    value: Traced,
    read: ReadAt,
    write: WriteAt,
) -> None:
    known = {output: value}
    for storage, result in [(x, _value(x, producers, read, known)) for x in stored]:
        write(storage, result)


def _value(
    ref: Ref, producers: Mapping[Any, Queued], read: ReadAt, known: dict[Ref, Traced]
) -> Traced:
    if ref not in known:
        op = producers.get(ref)
        if op is None:
            known[ref] = read(ref)
        else:
            pairs = zip(op.operands, op.plan.operands, strict=True)
            inputs = [x if s.is_number else _value(x, producers, read, known) for x, s in pairs]
            known[ref] = apply_plan(op.plan, inputs)
    return known[ref]
