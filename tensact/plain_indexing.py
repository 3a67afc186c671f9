"""`x[key]` and `x[key] = value` for the usual keys, in as few calls as they can take."""

from typing import Any

from tensact.sender import BaseTensor, check_writable
from tensact.tensors import ops
from tensact.tensors.dtypes import FLOAT64
from tensact.tensors.indexing import plainly_indexed
from tensact.tensors.plan import plan_for
from tensact.tensors.spec import WEAK_SPECS
from tensact.tensors.storage import Ref, View, new_view

_POSITION, _weak_spec = WEAK_SPECS[int], WEAK_SPECS.get
_ASSIGN, _GET_ELEMENT, _SET_ELEMENT = ops.ASSIGN, ops.GET_ELEMENT, ops.SET_ELEMENT


class PlainIndexing(BaseTensor):
    """Takes the keys that `plainly_indexed` does, on a plain Tensor. A subclass takes the rest."""

    __slots__ = ()
    _ref: Ref
    _sender: Any
    _session: Any

    def _read_any(self, key: Any) -> Any:
        raise NotImplementedError

    def _write_any(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def __getitem__(self, key: Any) -> Any:
        sender = self._sender
        if (tensor_type := type(self)) is not sender.tensor_type:
            return self._read_any(key)
        ref: Any = self._ref
        spec = ref.spec
        if type(ref) is View:
            part, storage = plainly_indexed(spec.shape, ref.strides, ref.offset, key), ref.storage
        else:
            part, storage = plainly_indexed(spec.shape, spec.strides, 0, key), ref
        if type(part) is not tuple:
            return self._read_any(key) if part is None else sender.binary(_GET_ELEMENT, self, part)
        if sender.mailbox.dead is not None:
            sender.mailbox.require_open()
        tensor = tensor_type()
        tensor._session, tensor._sender = self._session, sender
        tensor._ref = view = new_view(storage, part)
        view.pin = ref.pin
        return tensor

    def __setitem__(self, key: Any, value: Any) -> None:
        sender = self._sender
        tensor_type, source = sender.tensor_type, value
        if type(value) is tensor_type and value._sender is sender:
            source = value._ref
            spec = source.spec
        else:
            spec = _weak_spec(type(value))
        if spec is None or type(self) is not tensor_type:
            return self._write_any(key, value)
        ref: Any = self._ref
        shape = ref.spec.shape
        if type(ref) is View:
            storage, strides, offset = ref.storage, ref.strides, ref.offset
        else:
            storage, strides, offset = ref, ref.spec.strides, 0
        part = plainly_indexed(shape, strides, offset, key)
        if type(part) is tuple:
            if source is storage or len(spec.shape) > len(part[0]):
                return self._write_any(key, value)
            is_of_storage = type(source) is View and source.storage is storage
            if is_of_storage and (spec.shape, source.strides, source.offset) == part:
                # `x[1:] += y` ends by assigning the view to itself, which must need no more room.
                sender.mailbox.require_open()
                check_writable("assign", source)
                return None
            is_whole = part[0] == shape and part == (shape, strides, offset)
            destination = ref if is_whole else new_view(storage, part)
            destination.pin = ref.pin
            plan = plan_for(_ASSIGN, (), False, destination.spec, spec)
            values = [destination, source]
        elif part is None or spec.shape:
            return self._write_any(key, value)
        else:
            plan = plan_for(_SET_ELEMENT, (), False, ref.spec, _POSITION, spec)
            values = [ref, part, source]
        if plan.scalars and not (type(value) is float and plan.dtype is FLOAT64):
            plan.convert_scalars(values)
        sender.send_in_place(plan, values, 0)
        return None
