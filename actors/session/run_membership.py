"""Which messages open a run of fusible ops, and which join one."""

from typing import Any

from tensact.actors.session.messages import Call, Compute
from tensact.backends.fusion.groups import loop_shape, storages_of
from tensact.tensors.ops import Kind
from tensact.tensors.spec import Role, Shape
from tensact.tensors.storage import Storage


def fusible_bytes(message: Any) -> int:
    """The bytes of the largest tensor of an op that can fuse, or of a kernel's fused arguments."""
    if type(message) is Compute:
        return message.plan.fusible_bytes
    if type(message) is not Call:
        return 0
    pairs = zip(message.call.refs, message.call.io_specs, strict=True)
    return max((ref.spec.nbytes for ref, io_spec in pairs if io_spec.fused), default=0)


def carries_upload(message: Any) -> bool:
    if type(message) is Call:
        return message.call.captured_bytes > 0
    return type(message) is Compute and any(x.role is Role.HOST for x in message.plan.operands)


def opens_run(message: Any, min_bytes: int) -> bool:
    """Whether it is large, and could be fused with what comes after it."""
    if type(message) is Compute:
        return (
            message.plan.fusible_bytes >= min_bytes and message.plan.op.kind is not Kind.REDUCTION
        )
    if fusible_bytes(message) < min_bytes:
        return False
    return any(io_spec.fused for io_spec in message.call.io_specs[: message.call.made])


def joins_run(message: Any, min_bytes: int, shape: Shape | None) -> bool:
    """Whether it is large, or is small only by its dtype: it has the shape of the op before."""
    nbytes = fusible_bytes(message)
    return nbytes >= min_bytes or (nbytes > 0 and shape_of(message) == shape)


def shape_of(message: Compute | Call) -> Shape:
    if isinstance(message, Call):
        return message.call.refs[0].spec.shape
    return loop_shape(message.plan)


def storages_read(message: Compute | Call) -> list[Storage]:
    return storages_of(message.call.refs if isinstance(message, Call) else message.operands)
