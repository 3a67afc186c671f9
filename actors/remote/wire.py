"""The msgpack records that cross a link. docs/placement.md lists them.

Both ends run the same release, which `HELLO` checks, and nothing here is ever stored.
"""

import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import numpy as np

from tensact.tensors import dtypes
from tensact.tensors.conversion import as_bytes
from tensact.tensors.costs import CostTable, Price
from tensact.tensors.dtypes import HostArray
from tensact.tensors.plan import Plan, plan_for, sent_from
from tensact.tensors.policy import Policy
from tensact.tensors.routines.definition import op_named
from tensact.tensors.selection import TensorConfig
from tensact.tensors.spec import Role, Spec, spec_of

# A packet to a worker is (session, records). A record is a tuple that starts with one of these,
# or a bare integer, which frees that storage.
(
    COMPUTE,
    SKIPPED,
    PLAN,
    FETCH,
    SYNC,
    SUBMIT,
    SEND,
    RECEIVE,
    DISCARD,
    FREEZE,
    CONVERT,
    INSPECT,
    POLICY,
    HELLO,
    OPEN,
    CLOSE,
    MEMORY,
    REVIVE,
    KERNEL,
    CALL,
    TRACE,
    LOG_LEVELS,
    LOGS_HANDLED,
    PRODUCE,
    PROGRAM,
    RUN,
    CANCEL,
    WIND_DOWN,
    INTERRUPT,
    HOST,
) = range(30)

# The session number of records for the device itself, and of the answer to HELLO.
DEVICE = 0
# In a session number's place, on a packet that brings the app a trace's spans or a log record.
SPANS, LOGS = -1, -2
# In a request's place, on the answer with which a worker says that a session has died.
UNASKED = 0

# A snapshot of up to so many bytes travels in the body, which is quicker than an attachment.
MAX_IN_BODY = 32 << 10

_ARRAY = np.ndarray
_COMPLEX, _DTYPE, _LONG_INTEGER = range(3)
_TWO_DOUBLES = struct.Struct("<dd")


def _to_extension(value: Any) -> Any:
    if isinstance(value, complex):
        return msgpack.ExtType(_COMPLEX, _TWO_DOUBLES.pack(value.real, value.imag))
    if isinstance(value, np.dtype):
        return msgpack.ExtType(_DTYPE, dtypes.NAMES[value].encode())
    return msgpack.ExtType(_LONG_INTEGER, hex(value).encode())


def _from_extension(code: int, data: bytes) -> Any:
    if code == _COMPLEX:
        return complex(*_TWO_DOUBLES.unpack(data))
    return dtypes.by_name(data.decode()) if code == _DTYPE else int(data, 16)


_OPTIONS = {"default": _to_extension, "unicode_errors": "surrogatepass", "buf_size": 4096}


class _Packers(threading.local):
    """One for each thread, because a shared Packer corrupts its output."""

    def __init__(self) -> None:
        self.pack: Callable[[Any], bytes] = msgpack.Packer(**_OPTIONS).pack


_packers, _unpack = _Packers(), msgpack.unpackb


def pack(value: Any) -> bytes:
    return _packers.pack(value)


def pack_reentrantly(value: Any) -> bytes:
    """For code that a finalizer may run while this thread is in `pack`."""
    body: bytes = msgpack.packb(value, **_OPTIONS)
    return body


def unpack(body: bytes) -> Any:
    return _unpack(body, use_list=False, ext_hook=_from_extension, unicode_errors="surrogatepass")


def describe_plan(plan: Plan) -> tuple[Any, ...]:
    specs = [(spec.shape, spec.dtype, int(spec.role)) for spec in plan.operands]
    return plan.op.name, plan.attributes, plan.has_out, specs, plan.origin


def rebuild_plan(
    name: str, attributes: Any, has_out: bool, specs: Sequence[Any], origin: str
) -> Plan:
    operands = [spec_of(shape, dtype, Role(role)) for shape, dtype, role in specs]
    plan = plan_for(op_named(name), attributes, has_out, *operands)
    return sent_from(plan, origin) if origin else plan


def describe_policy(policy: Policy) -> tuple[Any, ...]:
    config = None if policy.config is None else tuple(vars(policy.config).values())
    return config, list(policy.costs.prices.items())


def rebuild_policy(config: Any, prices: Sequence[Any]) -> Policy:
    costs = CostTable({row: Price(*map(float, price)) for row, price in prices})
    return Policy(None if config is None else TensorConfig(*config), costs)


def attach(attachments: list[Any], data: Any) -> int:
    """Add a compact array, bytes or a Parcel to a packet, and give its place."""
    if isinstance(data, bytes):
        data = np.frombuffer(data, np.uint8)
    attachments.append(as_bytes(data) if isinstance(data, np.ndarray) else data)
    return len(attachments) - 1


def array_of(data: bytes, spec: Spec) -> HostArray:
    """A private copy of a payload that came in a body."""
    return _ARRAY(spec.shape, spec.dtype, data).copy()


def as_array(attachment: HostArray, spec: Spec) -> HostArray:
    return attachment.view(spec.dtype).reshape(spec.shape)
