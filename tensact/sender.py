"""The core of the handles: a session's Sender checks each op on the caller's thread, and queues it.

Session and Tensor add users' methods to the two base classes here. All other code reaches the core
through `sender_of` and `ref_of`, so it needs no member of theirs that users would see.
"""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from tensact.actors.core.replies import Waiter
from tensact.actors.session.joint_sends import send_pair
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import (
    Compute,
    ComputeSeveral,
    Freeze,
    Inspect,
    Produce,
    Receive,
    Send,
)
from tensact.actors.session.transfer import Transfer
from tensact.actors.supervision.supervisor import DeviceSlot
from tensact.backends.cpu.conversion import convert_into
from tensact.backends.library.routines import Unshaped
from tensact.pending_copies import PendingCopies
from tensact.recordings.assumptions import assume
from tensact.tensors import arguments, dtypes, foreign, ops
from tensact.tensors.aliasing import overlap
from tensact.tensors.dtypes import FLOAT64, DType, HostArray
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.host import Handle, host_array
from tensact.tensors.layout import LayoutFields, is_injective, row_major
from tensact.tensors.memory import MemoryKind
from tensact.tensors.ops.definition import Attributes
from tensact.tensors.plan import Plan, check_destination, overlap_error, plan_for
from tensact.tensors.policy import Held
from tensact.tensors.rank_zero import RankZero, ScalarSpec
from tensact.tensors.routines.templates import with_results
from tensact.tensors.spec import WEAK_SPECS, Role, Shape, Spec, spec_of
from tensact.tensors.storage import (
    Ref,
    Storage,
    View,
    layout_of,
    new_storage,
    new_view,
    storage_of,
    view_of_whole,
)

# Makes an object without calling its `__init__`, which is a tenth of the cost of sending an op.
_blank = object.__new__
_weak_spec = WEAK_SPECS.get
_RESHAPE = ops.VIEW_OPS["reshape"]
_UNCHECKED_RESHAPE = dataclasses.replace(_RESHAPE)


class BaseTensor(Handle):
    """A storage or a view of one, and the session that owns it. Only `Sender` makes these."""

    __slots__ = ("__weakref__", "_ref", "_sender", "_session")
    _ref: Ref
    _sender: "Sender[Any]"
    _session: Any

    def _readable(self) -> "BaseTensor":
        """A tensor with these values, for an op that only reads them."""
        return self

    @property
    def shape(self) -> Shape:
        return self._ref.spec.shape

    @property
    def dtype(self) -> DType:
        return self._ref.spec.dtype

    @property
    def size(self) -> int:
        return self._ref.spec.size

    @property
    def ndim(self) -> int:
        return len(self._ref.spec.shape)


T = TypeVar("T", bound=BaseTensor)


class BaseSession(ops.Operations[T]):
    """The ops' methods, joined to a Sender."""

    def __init__(self, tensor_type: type[T], mailbox: Mailbox, slot: DeviceSlot) -> None:
        self._mailbox = mailbox
        self._sender = sender = Sender(self, tensor_type, mailbox, slot)
        # Methods that forwarded to the sender would add a call to every op.
        self._apply, self._binary = sender.apply, sender.binary  # type: ignore[method-assign]
        self._apply_several, self._view = sender.apply_several, sender.view  # type: ignore[method-assign]
        mailbox.drain_when_dropped(self)

    def tensor(self, data: Any, dtype: DTypeLike | None = None) -> T:
        raise NotImplementedError

    def _require_valid(self, op: ops.Op, operands: Sequence[Any]) -> None:
        self._sender.plan(op, operands)


def sender_of(handle: BaseSession[T] | T) -> "Sender[T]":
    return handle._sender


session_of: Callable[[BaseTensor], Any] = operator.attrgetter("_session")


def ref_of(tensor: BaseTensor) -> Ref:
    return tensor._ref


def is_scalar(tensor: BaseTensor) -> bool:
    """Whether it stands for one of NumPy's scalars, and not for an array of rank 0."""
    return not tensor.shape and type(tensor._readable()._ref.spec) is ScalarSpec


def require_tensor(what: str, value: object) -> None:
    if not isinstance(value, BaseTensor):
        raise InvalidArgument(f"{what}: expected a Tensor, not {foreign.type_name(value)}")


class Sender(Generic[T]):
    """Checks and queues one session's ops. In each method, `what` names the call in errors."""

    def __init__(
        self, session: BaseSession[T], tensor_type: type[T], mailbox: Mailbox, slot: DeviceSlot
    ) -> None:
        # Weak, because a session closes when the app drops it and its tensors, with no collector.
        self.session = cast(Callable[[], BaseSession[T]], weakref.ref(session))
        self.mailbox = mailbox
        self.slot = slot
        self.copies = PendingCopies(mailbox.unseen)
        self.tensor_type = tensor_type

    def handle(self, ref: Ref) -> T:
        """A new Tensor of this session."""
        tensor = self.tensor_type()
        tensor._session, tensor._sender, tensor._ref = self.session(), self, ref
        return tensor

    def binary(self, op: ops.Op, x: Any, y: Any, out: T | None = None) -> T:
        """`apply`, with no loop for the commonest ops: on our tensor, and another or a number."""
        tensor_type = self.tensor_type
        if type(x) is not tensor_type or x._sender is not self:
            return self.apply(op, (x, y), (), out)
        ref = x._ref
        spec: Any
        if type(y) is tensor_type and y._sender is self:
            other = y._ref
            spec = other.spec
        elif (spec := _weak_spec(type(y))) is not None:
            other = y
        else:
            return self.apply(op, (x, y), (), out)
        values: Any
        if out is None:
            plan, values = plan_for(op, (), False, ref.spec, spec), (ref, other)
        elif out is x:
            plan, values = plan_for(op, (), True, ref.spec, spec, ref.spec), (ref, other, ref)
        else:
            return self.apply(op, (x, y), (), out)
        if plan.scalars and not (type(y) is float and plan.dtype is FLOAT64):
            plan.convert_scalars(values := list(values))
        if plan.destination is not None:
            self.send_in_place(plan, values, plan.destination)
            return x
        message, tensor = _blank(Compute), tensor_type()
        tensor._session, tensor._sender = x._session, self
        message.plan, message.operands = plan, values
        message.target = tensor._ref = storage = new_storage(plan.result)
        storage.ticket = self.mailbox.send(message, plan.cost)
        return tensor

    def reflected(self, op: ops.Op, x: Any, y: T) -> T:
        """The same as `binary`, for a number on the left."""
        if (spec := _weak_spec(type(x))) is None or type(y) is not self.tensor_type:
            return self.apply(op, (x, y))
        plan, values = plan_for(op, (), False, spec, y._ref.spec), [x, y._ref]
        if type(x) is not float or plan.dtype is not FLOAT64:
            plan.convert_scalars(values)
        return self.create(plan, values)

    def apply(
        self, op: ops.Op, operands: Sequence[Any], attributes: Attributes = (), out: T | None = None
    ) -> T:
        """Queue an op, and give its result: a new tensor, or the one that it writes."""
        tensor_type = self.tensor_type
        if out is not None:
            operands = (*operands, out)
        count = len(operands)
        x: Any = operands[0] if count else None
        is_ours = type(x) is tensor_type and x._sender is self
        if is_ours and count == 1:
            values: Any = ((ref := x._ref),)
            plan = plan_for(op, attributes, out is not None, ref.spec)
        elif is_ours and count == 2 and type(y := operands[1]) is tensor_type and y._sender is self:
            values = (ref := x._ref), (other := y._ref)
            plan = plan_for(op, attributes, out is not None, ref.spec, other.spec)
        else:
            key: list[Any] = [op, attributes, out is not None]
            values = []
            for y in operands:
                if type(y) is tensor_type and y._sender is self:
                    y = y._ref
                    spec: Spec | None = y.spec
                elif (spec := _weak_spec(type(y))) is None:
                    is_written = y is out or len(values) == op.destination
                    spec, y = self._any_operand(op.name, y, is_written)
                key.append(spec)
                values.append(y)
            plan = plan_for(*key)
        if plan.scalars:
            plan.convert_scalars(values)
        if plan.destination is not None:
            self.send_in_place(plan, values, plan.destination)
            destination: T = operands[plan.destination]
            return destination
        message, tensor = _blank(Compute), tensor_type()
        tensor._session, tensor._sender = x._session if is_ours else self.session(), self
        message.plan, message.operands = plan, values
        message.target = tensor._ref = storage = new_storage(plan.result)
        storage.ticket = self.mailbox.send(message, plan.cost)
        return tensor

    def apply_several(
        self, op: ops.Op, operands: Sequence[Any], attributes: Attributes = ()
    ) -> Sequence[T]:
        """`apply`, for an op with several results."""
        plan, values = self.plan(op, operands, attributes)
        plan.convert_scalars(values)
        targets = list(map(new_storage, plan.results))
        ticket = self.mailbox.send(ComputeSeveral(plan, values, targets), plan.cost)
        for storage in targets:
            storage.ticket = ticket
        return list(map(self.handle, targets))

    def produce(self, routine: Unshaped, operands: Sequence[T]) -> Any:
        """Run a routine whose results' shapes depend on data, and wait to learn them."""
        refs = [self._any_operand(routine.name, operand)[1] for operand in operands]
        waiter: Waiter[tuple[Any, list[Storage]]] = Waiter(routine.name)
        self.mailbox.send(Produce(waiter, routine, refs, [False] * len(refs)), 0)
        slots, storages = waiter.wait()
        return with_results(slots, list(map(self.handle, storages)))

    def view(self, op: ops.ViewOp, x: T, argument: Any) -> T:
        """A view is only a layout over the same storage, so no message is sent."""
        tensor_type = self.tensor_type
        ref: Any = x._ref if type(x) is tensor_type and x._sender is self else self.own(op.name, x)
        if self.mailbox.dead is not None:
            self.mailbox.require_open()
        layout: LayoutFields | None
        if type(ref) is View:
            storage, layout = ref.storage, op.rule(ref.layout, argument)
        elif op.takes_index:
            storage, layout = ref, op.rule(row_major(ref.spec.shape), argument)
        else:
            storage, layout = ref, view_of_whole(op, ref.spec, argument)
        if storage.failure is not None and op is _RESHAPE:  # It may be a recording's stand-in.
            return self._reshape_of_stand_in(x, layout, argument)
        if layout is None:
            return self.view(op, self.session().astype(x, x.dtype), argument)
        if not layout[0] and op.rank_zero.gives_scalar(ref.spec):
            return self.apply(ops.GET_ELEMENT, (x, 0))
        if type(ref.spec) is ScalarSpec:  # As in NumPy, a scalar has no views.
            storage = ref = storage_of(self.session().copy(x)._ref)
        tensor = tensor_type()
        tensor._session, tensor._sender = x._session, self
        tensor._ref = view = new_view(storage, layout)
        view.pin = ref.pin
        return tensor

    def _reshape_of_stand_in(self, x: T, layout: LayoutFields | None, shape: Shape) -> T:
        source = self.session().astype(x, x.dtype) if layout is None else x
        result = self.view(_UNCHECKED_RESHAPE, source, shape)
        assume("reshape", x._ref, lambda own: _RESHAPE.rule(own, shape) is None, result._ref)
        return result

    def plan(
        self, op: ops.Op, operands: Sequence[Any], attributes: Attributes = ()
    ) -> tuple[Plan, list[Any]]:
        """Check an op without sending it. Gives its plan, and the operands for its message."""
        described = [self._any_operand(op.name, operand) for operand in operands]
        plan = plan_for(op, attributes, False, *(spec for spec, _ in described))
        return plan, [value for _, value in described]

    def create(self, plan: Plan, values: list[Any], memory: MemoryKind | None = None) -> T:
        """Queue a plan whose result is a new tensor, in that kind of memory."""
        message = _blank(Compute)
        message.plan, message.operands = plan, values
        message.target = storage = new_storage(plan.result)
        storage.memory = memory
        storage.ticket = self.mailbox.send(message, plan.cost)
        return self.handle(storage)

    def send_in_place(self, plan: Plan, values: Sequence[Any], index: int) -> None:
        """Queue a plan that writes `values[index]`."""
        storage, disjoint = values[index], plan.op.disjoint
        if (
            type(storage) is View
            and disjoint is None
            and is_injective(storage.spec.shape, storage.strides)
        ):
            storage = storage.storage
        # A whole tensor that is not frozen can be written, and no other whole tensor overlaps it.
        if (
            type(storage) is not Storage
            or storage.frozen
            or (disjoint is not None and (type(x := values[disjoint]) is View or x is storage))
        ):
            storage = _check_in_place(plan, values, index)
        message = _blank(Compute)
        message.plan, message.operands, message.target = plan, values, storage
        ticket = self.mailbox.send(message, plan.cost)
        # `note_write`, spelled out to save a call.
        storage.ticket = ticket if ticket > storage.ticket else storage.ticket
        storage.rewritten = True

    def transfer(self, tensor: T, session: object, dtype: DTypeLike | None) -> T:
        """Queue a copy of one of our tensors to `session`."""
        if not isinstance(session, BaseSession):
            raise InvalidArgument(f"to: expected a Session, not {type(session).__name__}")
        target: Sender[T] = session._sender
        wanted = arguments.dtype_argument("to", dtype, tensor.dtype)
        dtypes.require_convertible("to", tensor.dtype, wanted)
        source, frozen = tensor._ref, storage_of(tensor._ref).frozen
        shares = frozen and wanted == tensor.dtype and target.slot is self.slot
        if target is self:
            self.mailbox.require_open()
            copy = tensor if shares else self.session().astype(tensor, wanted)
            if frozen:
                self.freeze(storage_of(copy._ref))
            return copy
        spec = RankZero.LIKE_OPERAND.result(tensor.shape, wanted, source.spec)
        storage = new_storage(storage_of(source).spec if shares else spec)
        storage.frozen = frozen
        if shares:
            storage.memory = storage_of(source).memory
        transfer = Transfer(storage.spec, target.mailbox, shares, self.mailbox.name)
        send, receive = Send(source, transfer), Receive(transfer, storage)
        storage.ticket = send_pair(self.mailbox, send, target.mailbox, receive, transfer.cost)
        if frozen:
            target.mailbox.post(Freeze(storage))
        is_view = shares and isinstance(source, View)
        return target.handle(new_view(storage, layout_of(source)) if is_view else storage)

    def freeze(self, storage: Storage) -> None:
        self.mailbox.require_open()
        if not storage.frozen:
            storage.frozen = True
            self.mailbox.post(Freeze(storage))

    def inspect(self, what: str, ref: Ref) -> Held:
        """Wait for the ops sent so far, and give how the session then holds a storage."""
        waiter: Waiter[Held] = Waiter(what)
        self.mailbox.post(Inspect(waiter, storage_of(ref)))
        return waiter.wait()

    def staged(self, source: HostArray, dtype: DType) -> HostArray:
        """A copy of the caller's array, which the session can take over without another copy."""
        copy = self.mailbox.stage(spec_of(source.shape, dtype))
        convert_into(source, copy)
        return copy

    def view_behind(self, value: object) -> Ref | None:
        """The storage or view of a plain Tensor of ours, which never has to be waited for."""
        if type(value) is self.tensor_type and value._sender is self:
            return value._ref
        return None

    def readable(self, tensor: BaseTensor, what: str) -> Ref:
        """`own`, for a tensor that is only read, which never has to be waited for."""
        return self.own(what, tensor._readable())

    def own(self, what: str, tensor: BaseTensor) -> Ref:
        """The storage or view behind `tensor`, which must belong to this session."""
        require_tensor(what, tensor)
        if tensor._sender is not self:
            raise InvalidArgument(
                f"{what}: a {tensor._ref.spec} operand belongs to {tensor._sender.mailbox.name}, "
                f"not to {self.mailbox.name}; move it with .to(session)"
            )
        return tensor._ref

    def _any_operand(self, what: str, operand: Any, is_written: bool = False) -> tuple[Spec, Any]:
        if isinstance(operand, BaseTensor):
            ref = self.own(what, operand if is_written else operand._readable())
            return ref.spec, ref
        scalar = arguments.as_scalar(what, operand)
        if scalar is not None:
            return scalar
        if not isinstance(operand, (np.ndarray, list, tuple, range, *foreign.torch_types())):
            raise InvalidArgument(
                f"{what}: expected a Tensor, a number or an array, not {type(operand).__name__}"
            )
        source = host_array(what, operand)
        array = self.staged(source, source.dtype)
        return spec_of(array.shape, array.dtype, Role.HOST), array


def check_writable(what: str, ref: Ref, *, compact: bool = False) -> Storage:
    """Refuse a destination that is frozen or broadcast, or else give its storage."""
    if isinstance(ref, View):
        if compact or not is_injective(ref.spec.shape, ref.strides):
            check_destination(what, ref.layout, compact=compact)
        ref = ref.storage
    if ref.frozen:
        raise InvalidArgument(f"{what}: the destination {ref.spec} is frozen")
    return ref


def _check_in_place(plan: Plan, values: Sequence[Any], index: int) -> Storage:
    op, destination = plan.op, values[index]
    if plan.operands[index].role is not Role.TENSOR:
        raise InvalidArgument(f"{op.name}: the destination must be a Tensor")
    storage = check_writable(op.name, destination, compact=op.disjoint is not None)
    if op.disjoint is not None and plan.operands[op.disjoint].role is Role.TENSOR:
        source = values[op.disjoint]
        if storage_of(source) is storage:
            layouts = layout_of(source), layout_of(destination)
            if overlap(*layouts):
                raise overlap_error(op, *layouts)
    return storage
