"""Runs plans on the CPU's kernels directly, each in the representation that the policy picks."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensact.backends import list_kernels
from tensact.backends.cpu_backend import CpuSession
from tensact.backends.executor import Executor, Tally
from tensact.backends.ledger import SessionMemory
from tensact.backends.session import BackendSession
from tensact.tensors import ops
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.policy import Held, Policy, PolicyBoard
from tensact.tensors.spec import Role
from tensact.tensors.storage import (
    Ref,
    Storage,
    View,
    storage_of,
    strided_view,
    to_list,
    to_strided,
)

_MAX_STEPS = 4096
# About what weighing an op's forms costs, in nanoseconds. Converting its operands ends that too.
_WEIGHING_COST = 2500.0


class _Step:
    """A plan under one policy: the form it prefers, and that form's kernel."""

    __slots__ = ("costs", "form", "is_list", "is_pair", "kernel", "other_kernel", "travelling")

    def __init__(self, form: type, kernel: Kernel, plan: Plan) -> None:
        self.form = form
        self.is_list = int(form is list)
        # Two tensors in and a new one out: the commonest op, which `run` does without a loop.
        roles = [spec.role for spec in plan.operands]
        self.is_pair = roles == [Role.TENSOR] * 2 and plan.destination is None
        self.kernel = kernel
        self.other_kernel: Kernel | None = None
        self.costs: tuple[float, float] | None = None
        self.travelling = Role.HOST in roles


class CpuExecutor(Executor):
    def __init__(
        self,
        session: BackendSession,
        native: CpuSession,
        memory: SessionMemory,
        board: PolicyBoard,
        tally: Tally,
    ) -> None:
        super().__init__(session, memory)
        self._native = native
        self._board = board
        self._policy: Policy = board.policy
        self._tally = tally
        self._steps: dict[Plan, _Step] = {}
        # Ledger.record, spelled out in `run` to save a call for each op.
        self._entries, self._forget = memory.own.entries, memory.own.forget

    def run(self, plan: Plan, operands: Sequence[Any], target: Storage) -> None:
        # The hot path: every tensor is whole, and already in the form that the op prefers.
        step = self._steps.get(plan)
        if step is None or self._policy is not self._board.policy:
            step = self._new_step(plan)
        if step.is_pair:
            x, y = operands
            if type(x) is Storage is type(y):
                x, y = x.data, y.data
                if type(x) is step.form is type(y):
                    target.data = step.kernel(x, y)
                    self._tally.picks[step.is_list] += 1
                    self._entries[weakref.ref(target, self._forget)] = plan.result.nbytes
                    return
        in_place = plan.destination is not None
        if in_place and (target.sealed or target.failure is not None):
            self._prepare_destination(plan, operands, target)
        form, kernel = step.form, step.kernel
        values = []
        for operand in operands:
            if type(operand) is Storage:
                operand = operand.data
                if type(operand) is not form:
                    break
            elif type(operand) is View or (step.travelling and form is list):
                break
            values.append(operand)
        if len(values) != len(operands):
            form, kernel, values = self._arrange(plan, step, operands, target)
        result = kernel(*values)
        self._tally.picks[form is list] += 1
        if not in_place:
            target.data = result
            self._entries[weakref.ref(target, self._forget)] = plan.result.nbytes

    def read(self, ref: Ref) -> HostArray:
        storage = storage_of(ref)
        data: Any = self._data(storage)
        if type(data) is list:
            data = storage.data = to_strided(data, storage.spec)
            storage.regret = 0.0
            self._tally.to_strided += 1
        return strided_view(data, ref.layout) if isinstance(ref, View) else data

    def snapshot(self, ref: Ref) -> HostArray:
        if isinstance(ref, Storage) and type(ref.data) is list:
            return to_strided(ref.data, ref.spec)
        return self.read(ref).copy()

    def export(self, ref: Ref, dtype: DType) -> HostArray:
        return self.snapshot(ref) if dtype == ref.spec.dtype else convert(self.read(ref), dtype)

    def freeze(self, storage: Storage) -> None:
        super().freeze(storage)
        self.convert(storage, strided=True)

    def convert(self, storage: Storage, strided: bool) -> None:
        if storage.data is None:
            return
        if strided or storage.pinned:
            self.read(storage)
        else:
            self._read_list(storage)

    def inspect(self, storage: Storage) -> Held:
        if storage.pinned:
            self.read(storage)
        return Held(storage.spec, type(self._data(storage)) is list, storage.pinned, storage.regret)

    def _new_step(self, plan: Plan) -> _Step:
        if self._policy is not self._board.policy or len(self._steps) >= _MAX_STEPS:
            self._policy = self._board.policy
            self._steps.clear()
        prefers_list, costs = self._policy.preference(plan)
        form = list if prefers_list else np.ndarray
        step = self._steps[plan] = _Step(form, self._bind(plan, form), plan)
        step.costs = costs
        return step

    def _bind(self, plan: Plan, form: type) -> Kernel:
        return list_kernels.bind(plan) if form is list else self._native._bind(plan)

    def _arrange(
        self, plan: Plan, step: _Step, operands: Sequence[Any], target: Storage
    ) -> tuple[type, Kernel, list[Any]]:
        """Pick the form with conversions counted, and bring every operand into it."""
        form = step.form
        if plan.destination is not None and target.pinned:
            form = np.ndarray
        elif step.costs is not None:
            form = self._weigh(plan, step, step.costs, operands)
        if form is step.form:
            kernel = step.kernel
        else:
            kernel = step.other_kernel = step.other_kernel or self._bind(plan, form)
        if form is list:
            values = [self._read_list(x) for x in operands]
            if plan.destination is not None and values[plan.destination] is not target.data:
                # A caller viewed or froze the destination just now, so that list is only a copy.
                return self._arrange(plan, step, operands, target)
            return form, kernel, values
        return form, kernel, [self.read(x) if type(x) in (Storage, View) else x for x in operands]

    def _weigh(
        self, plan: Plan, step: _Step, costs: tuple[float, float], operands: Sequence[Any]
    ) -> type:
        storages = [x for x in operands if type(x) is Storage and not x.pinned]
        if not any(type(storage.data) is list for storage in storages) and (
            step.form is not list or not storages or plan.op is ops.UPLOAD
        ):
            return np.ndarray
        held = [
            Held(spec, type(x.data) is list, x.pinned, x.regret)
            if type(x) is Storage
            else Held(spec, False, True, 0.0)
            for x, spec in zip(operands, plan.operands, strict=True)
            if not spec.is_number
        ]
        as_list, as_strided = self._policy.weigh(costs, held)
        form = list if as_list < as_strided else np.ndarray
        if form is not step.form:
            for storage in storages:
                if type(storage.data) is not step.form:
                    storage.regret += abs(costs[0] - costs[1]) + _WEIGHING_COST
        return form

    def _read_list(self, operand: Any) -> Any:
        if type(operand) is Storage and not operand.pinned:
            if type(self._data(operand)) is not list:
                operand.data = to_list(operand.data)
                operand.regret = 0.0
                self._tally.to_list += 1
            return operand.data
        if type(operand) in (Storage, View):
            operand = self.read(operand)
        if type(operand) is not np.ndarray:
            return operand
        self._tally.to_list += 1
        return to_list(operand)
