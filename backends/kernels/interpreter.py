"""Runs a loop op by op, through any BackendSession's own methods. It needs no compiler."""

from typing import Any

import numpy as np

from tensact.backends.interface.session import BackendSession, call_op
from tensact.backends.loops.expression import (
    Index,
    Load,
    Lookup,
    LoopCall,
    Reduce,
    Scalar,
    Step,
    operands_of,
)
from tensact.tensors import ops
from tensact.tensors.dtypes import INT64
from tensact.tensors.spec import Shape


def interpret(session: BackendSession, call: LoopCall) -> int | None:
    """What `run_loop` does. If a check fails, nothing is written."""
    loop = call.loop
    values = _evaluate(session, call)
    if all(call.shape):
        for number, step in enumerate(loop.checks):
            if session.download(session.max(_tensor(session, values[step]))):
                return number
    if loop.reduction is not None:
        _reduce(session, call, loop.reduction, values[loop.reduction.value])
    written = {store.array for store in loop.stores}
    for _, place in loop.stores:
        loaded = loop.steps[place]
        if isinstance(loaded, Load) and loaded.array in written:  # A store would change it.
            values[place] = session.copy(values[place])
    for array, place in loop.stores:
        session.assign(call.arrays[array], values[place])
    return None


def _evaluate(session: BackendSession, call: LoopCall) -> list[Any]:
    """The steps' values. An intermediate one is dropped after its last use."""
    loop = call.loop
    operands = list(map(operands_of, loop.steps))
    last_use = {x: place for place, used in enumerate(operands) for x in used}
    results = [store.value for store in loop.stores] + list(loop.checks)
    for place in results + ([loop.reduction.value] if loop.reduction else []):
        last_use[place] = len(loop.steps)
    values: list[Any] = []
    for place, step in enumerate(loop.steps):
        values.append(_value(session, call, step, [values[x] for x in operands[place]]))
        for operand in operands[place]:
            if last_use[operand] == place:
                values[operand] = None
    return values


def _value(session: BackendSession, call: LoopCall, step: Step, operands: list[Any]) -> Any:
    """A NumPy scalar, or a tensor that broadcasts to the loop's shape."""
    if isinstance(step, Load):
        return call.arrays[step.array]
    if isinstance(step, Scalar):
        return step.dtype.type(call.scalars[step.slot])
    if isinstance(step, Index):
        length, inner = call.shape[step.axis], len(call.shape) - step.axis - 1
        return session.reshape(session.arange(length, dtype=INT64), (length, *[1] * inner))
    if isinstance(step, Lookup):
        positions = _tensor(session, operands[0])
        if not all(call.shape):  # No position is in range of an empty table.
            positions = session.broadcast_to(positions, call.shape)
        return session.take(call.arrays[step.array], positions)
    if step.op is ops.WHERE or all(isinstance(x, np.generic) for x in operands):
        operands[0] = _tensor(session, operands[0])
    attributes = (step.dtype,) if "dtype" in step.op.attributes else ()
    return call_op(session, step.op, operands, attributes, None)


def _tensor(session: BackendSession, value: Any) -> Any:
    return session.full((), value, value.dtype) if isinstance(value, np.generic) else value


def _reduce(session: BackendSession, call: LoopCall, reduction: Reduce, value: Any) -> None:
    given = {"axis": reduction.axes, "dtype": reduction.dtype, "keepdims": False}
    attributes = tuple(given[name] for name in reduction.op.attributes)
    whole = session.broadcast_to(_tensor(session, value), call.shape)
    result = call_op(session, reduction.op, [whole], attributes, None)
    kept: Shape = tuple(n for axis, n in enumerate(call.shape) if axis not in reduction.axes)
    session.assign(session.reshape(call.arrays[reduction.array], kept), result)
