"""Runs plans on the CPU's native kernels, each in the representation that the policy picks."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensact.backends.cpu.backend import CpuSession
from tensact.backends.cpu.conversion import convert, convert_into
from tensact.backends.execution.executor import Executor, Tally
from tensact.backends.execution.ledger import MAX_TOKEN_BYTES, SessionMemory
from tensact.backends.execution.shortcuts import binder_for
from tensact.backends.interface.session import BackendSession
from tensact.backends.lists import kernels as list_kernels
from tensact.tensors import ops
from tensact.tensors.dtypes import BOOL, DType, HostArray
from tensact.tensors.ops import Kind
from tensact.tensors.plan import MAX_PLANS, OpFunction, Plan
from tensact.tensors.policy import Held, Policy, PolicyBoard
from tensact.tensors.spec import spec_of
from tensact.tensors.storage import (
    Ref,
    Storage,
    View,
    new_storage,
    storage_of,
    strided_view,
    to_list,
    to_strided,
)

# About what it costs, in nanoseconds, to keep account of an op that is not in its preferred form.
_REGRET_COST = 500.0
_ARRAY = np.ndarray  # NumPy has a module `__getattr__`, which makes each use of `np.` slow.
# Shows the reference count of an array that only its storage holds.
_ALONE = new_storage(spec_of((), BOOL))
_ALONE.data = np.empty((), BOOL)


class _Choice:
    """What one policy prefers for a plan: a form (list or ndarray), and its native kernel."""

    __slots__ = (
        "costs",
        "form",
        "has_upload",
        "is_list",
        "kernel",
        "loss",
        "other_kernel",
        "patience",
        "runs",
    )

    def __init__(
        self, plan: Plan, policy: Policy, bind: Callable[[Plan, type], OpFunction]
    ) -> None:
        has_choice = list_kernels.has_kernel(plan.op)
        prefers_list, self.costs = policy.preference(plan) if has_choice else (False, None)
        self.form: type = list if prefers_list else np.ndarray
        self.is_list = prefers_list
        self.kernel = bind(plan, self.form)
        self.runs = 0
        self.other_kernel: OpFunction | None = None
        # Only a list kernel needs an upload converted.
        self.has_upload = prefers_list and any(spec.is_host for spec in plan.operands)
        # `loss` is the time that each op wastes in the other form. Operands in that form collect it
        # as regret, and moving them into lists is weighed only once that reaches `patience`.
        self.loss, self.patience = 0.0, math.inf
        if self.costs is not None:
            self.loss = abs(self.costs[0] - self.costs[1]) + _REGRET_COST
            if prefers_list:
                held = [Held(x, False, False, 0.0) for x in plan.operands if not x.is_number]
                as_list, as_strided = policy.weigh(self.costs, held)
                self.patience = as_list - as_strided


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
        self.threads = native.thread_policy
        self._board = board
        self._policy: Policy = board.policy
        self._tally = tally
        self._picks = tally.picks
        self._choices: dict[Plan, _Choice] = {}

    def run(self, plan: Plan, operands: Sequence[Any], target: Storage) -> None:
        choice = self._choices.get(plan)
        if choice is None or self._policy is not self._board.policy:
            choice = self._new_choice(plan)
        if (shortcut := self.shortcuts.get(plan)) and shortcut(operands, target):
            return
        if plan.destination is not None and (target.sealed or target.failure is not None):
            self._prepare_destination(plan, operands, target)
        form, kernel = choice.form, choice.kernel
        values: list[Any] = []
        for x in operands:
            if type(x) is Storage:
                if type(x := x.data) is not form:
                    break
            elif type(x) is View:
                if form is list or type(data := x.storage.data) is not _ARRAY:
                    break
                # A kernel sees at once that an array which it gets twice is the same view.
                if values and x is operands[0]:
                    x = values[0]
                else:
                    x = strided_view(data, x.spec.shape, x.strides, x.offset)
            elif choice.has_upload:
                break
            values.append(x)
        if len(values) != len(operands):
            stay = self._stay(choice, operands)
            form, kernel, values = stay or self._arrange(plan, choice, operands, target)
        result = kernel(*values)
        self._picks[1 if form is list else 0] += 1
        if plan.destination is None:
            self.store(target, result)
        # Only now, so that a shape which never comes again does not pay for it.
        if choice.runs == 1:
            self._add_shortcut(plan, choice)
        choice.runs += 1

    def _add_shortcut(self, plan: Plan, choice: _Choice) -> None:
        # Under a limit, each result has an entry before it is made.
        is_small = plan.result.nbytes <= MAX_TOKEN_BYTES and not self.memory.is_limited
        ending = "in place" if plan.destination is not None else "token" if is_small else "entry"
        if bind := binder_for(plan, choice.is_list, self._policy.config is None, ending):
            self.shortcuts[plan] = bind(
                choice.kernel, plan, self._board, self._policy, self._picks, self.memory.own
            )

    def store_unreserved(self, target: Storage, data: HostArray) -> None:
        """`store`, for a new storage on a session that has no memory limit."""
        if (nbytes := target.spec.nbytes) <= MAX_TOKEN_BYTES:
            target.data, target.token = data, self.memory.own.tokens[nbytes]
        else:
            self.store(target, data)

    def can_fuse(self, plan: Plan) -> bool:
        choice = self._choices.get(plan)
        if choice is None or self._policy is not self._board.policy:
            choice = self._new_choice(plan)
        return not choice.is_list

    def strided_kernel(self, plan: Plan) -> OpFunction:
        """The plan's function of NumPy arrays and numbers."""
        return self._bind(plan, np.ndarray)

    def truth_of(self, ref: Ref) -> bool:
        return bool(self.read(ref))

    def is_spare(self, storage: Storage) -> bool:
        if type(storage.data) is not np.ndarray or storage.frozen or storage.shared is not None:
            return False
        # Memory that it does not own may be a link's, and an array that is kept may be on loan.
        flags = storage.data.flags
        is_own = flags.owndata and flags.writeable
        del flags  # It refers to the array.
        return is_own and sys.getrefcount(storage.data) == sys.getrefcount(_ALONE.data)

    def can_run_over(self, plan: Plan) -> bool:
        return plan.op.kind is Kind.ELEMENTWISE and plan.op is not ops.ASTYPE and not plan.has_out

    def read(self, ref: Ref) -> HostArray:
        storage = storage_of(ref)
        data: Any = self._data(storage)
        if type(data) is list:
            data = storage.data = to_strided(data, storage.spec)
            storage.regret = 0.0
            self._tally.to_strided += 1
        return (
            strided_view(data, ref.spec.shape, ref.strides, ref.offset)
            if type(ref) is View
            else data
        )

    def snapshot(self, ref: Ref) -> HostArray:
        if isinstance(ref, Storage) and type(ref.data) is list:
            return to_strided(ref.data, ref.spec)
        return self.read(ref).copy()

    def snapshot_into(self, ref: Ref, into: HostArray) -> HostArray:
        is_list = type(storage_of(ref).data) is list
        source = self.snapshot(ref) if is_list else self.read(ref)
        convert_into(source, into, self._native.thread_policy)
        return into

    def export(self, ref: Ref, dtype: DType) -> HostArray:
        if dtype == ref.spec.dtype:
            return self.snapshot(ref)
        return convert(self.read(ref), dtype, self._native.thread_policy)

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

    def _new_choice(self, plan: Plan) -> _Choice:
        if self._policy is not self._board.policy or len(self._choices) >= MAX_PLANS:
            self._policy = self._board.policy
            self._choices.clear()
            self.shortcuts.clear()
        choice = self._choices[plan] = _Choice(plan, self._policy, self._bind)
        return choice

    def _bind(self, plan: Plan, form: type) -> OpFunction:
        if plan.op.is_routine:
            return self._routine(plan)
        return list_kernels.bind(plan) if form is list else self._native.bind(plan)

    def _stay(
        self, choice: _Choice, operands: Sequence[Any]
    ) -> tuple[type, OpFunction, list[Any]] | None:
        """A shortcut for strided operands whose regret does not yet justify a move into lists.

        Most are results that will be read once, for which weighing would cost more than the op.
        For the same reason a list of one element simply joins them.
        """
        kernel = choice.other_kernel if choice.is_list else choice.kernel
        if kernel is None or choice.costs is None:
            return None
        values, regret = [], 0.0
        for operand in operands:
            if type(operand) is Storage:
                data = operand.data
                if type(data) is not _ARRAY:
                    if data is None or len(data) != 1:
                        return None
                    data = self.read(operand)
                elif choice.is_list and not (operand.frozen or (operand.pin and operand.views)):
                    regret += operand.regret
                    operand.regret += choice.loss
                operand = data
            elif type(operand) is View:
                operand = self.read(operand)
            values.append(operand)
        return (_ARRAY, kernel, values) if regret < choice.patience else None

    def _arrange(
        self, plan: Plan, choice: _Choice, operands: Sequence[Any], target: Storage
    ) -> tuple[type, OpFunction, list[Any]]:
        """Pick the form with conversions counted, and bring every operand into it."""
        form = choice.form
        if plan.destination is not None and target.pinned:
            form = np.ndarray
        elif choice.costs is not None:
            form = self._weigh(plan, choice, choice.costs, operands)
        if form is choice.form:
            kernel = choice.kernel
        else:
            kernel = choice.other_kernel = choice.other_kernel or self._bind(plan, form)
        if form is list:
            values = [self._read_list(x) for x in operands]
            if plan.destination is not None and values[plan.destination] is not target.data:
                # A caller viewed or froze the destination just now, so that list is only a copy.
                return self._arrange(plan, choice, operands, target)
            return form, kernel, values
        return form, kernel, [self.read(x) if type(x) in (Storage, View) else x for x in operands]

    def _weigh(
        self, plan: Plan, choice: _Choice, costs: tuple[float, float], operands: Sequence[Any]
    ) -> type:
        storages = [x for x in operands if type(x) is Storage and not x.pinned]
        if not any(type(storage.data) is list for storage in storages) and (
            choice.form is not list or not storages or plan.op is ops.UPLOAD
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
        if form is not choice.form:
            for storage in storages:
                if type(storage.data) is not choice.form:
                    storage.regret += choice.loss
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
