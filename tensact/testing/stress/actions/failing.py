"""Actions that plant a fault. Each error holds its action's seed, to tell causes apart."""

from functools import partial
from typing import Any, NoReturn

import numpy as np

from tensact.backends.kernels.foreach import foreach
from tensact.backends.kernels.slices import InputTensor, MutableInputTensor, OutputTensor
from tensact.tensors.errors import BackendError, IndexOutOfRange
from tensact.testing.stress.actions.in_place import negate
from tensact.testing.stress.causes import CANCELLED, Cause, PlantedError, planted_text
from tensact.testing.stress.program import Program, Variable


def cancel(p: Program, x: Variable) -> None:
    """The newest op is the likeliest to be still queued."""
    x = p.choose([x, p.variables[-1], p.variables[-1]])
    p.touch(x.session)
    cancelled = x.tensor.cancel()
    p.lines.append(f"{x}.cancel()  # {cancelled}")
    if cancelled:
        x.cell.first.planted = CANCELLED
        p.faults["cancelled_op"] += 1
        # Its own handle says Cancelled without asking, so only a dependant shows if the op ran.
        p.define(f"{x}.copy()", x.tensor.copy(), x.twin, x)


def cancel_at_once(p: Program, x: Variable) -> None:
    """This races with the op's start."""
    cancel(p, p.define(f"{x}.copy()", x.tensor.copy(), x.twin, x))


def cancel_transfer(p: Program, x: Variable) -> None:
    target = p.choose_session()
    if target is not x.session:
        moved = p.define(f"{x}.to({target.name})", x.tensor.to(target), x.twin, x)
        moved.twin.flags.writeable = x.twin.flags.writeable
        cancel(p, moved)


def cancel_submit(p: Program, x: Variable) -> None:
    if x.twin.flags.writeable:
        cancelled = x.session.submit(negate, x.tensor, writes=x.tensor).cancel()
        np.negative(x.twin.copy(), out=x.twin)
        call = p.origin(x.session, planted=CANCELLED if cancelled else None)
        call.allocates = False
        p.write(f"submit(negate, {x}).cancel()  # {cancelled}", x, call)
        p.faults["cancelled_submit"] += cancelled


def cancel_fetch(p: Program, x: Variable) -> None:
    """This abandons only the snapshot, so it explains no error."""
    p.faults["cancelled_fetch"] += x.tensor.fetch().cancel()
    p.lines.append(f"{x}.fetch().cancel()")


def failing_submit(p: Program, x: Variable) -> None:
    text, writes = planted_text(p.action_seed), x.twin.flags.writeable and p.rng.random() < 0.8
    future = x.session.submit(partial(_fail, text), x.tensor, writes=[x.tensor] if writes else [])
    # Its own caller gets the exception itself, and whatever it wrote a BackendError.
    p.expect(
        f"submit(fail, {x})", future, p.origin(x.session, x, planted=Cause(PlantedError, text)), 0
    )
    if writes:
        p.write(f"# it writes {x}", x, p.origin(x.session, planted=Cause(BackendError, text)))
    p.faults["failing_submit"] += 1


def failing_op(p: Program, x: Variable) -> None:
    """An index in a tensor is found to be out of range only when the op runs."""
    if x.twin.size:
        index = (1 << 32) + p.action_seed
        indices = p.constant(x.session, np.array([0, index]))
        taken, cause = x.session.take(x.tensor, indices.tensor), Cause(IndexOutOfRange, str(index))
        p.define(
            f"take({x}, {indices})", taken, np.zeros(2, x.twin.dtype), x, indices, planted=cause
        )
        p.faults["failing_op"] += 1


def failing_kernel(p: Program, x: Variable) -> None:
    cause = Cause(BackendError, planted_text(p.action_seed))
    if x.twin.flags.writeable and p.rng.random() < 0.5:
        x.session.call(_fail_halfway, x.tensor, action=p.action_seed)
        p.write(f"call(fail_halfway, {x})", x, p.origin(x.session, planted=cause))
    else:
        tensor = x.session.call(_fail_at_once, x.tensor, action=p.action_seed)
        p.define(f"call(fail_at_once, {x})", tensor, x.twin, x, planted=cause)
    p.faults["failing_kernel"] += 1


def _fail_at_once(out: OutputTensor, x: InputTensor, *, action: int) -> None:
    raise PlantedError(planted_text(action))


def _fail_halfway(x: MutableInputTensor, *, action: int) -> None:
    foreach(lambda i: x[i] + x[i], x)
    raise PlantedError(planted_text(action))


def _fail(text: str, *_: Any) -> NoReturn:
    raise PlantedError(text)


ACTIONS = {
    cancel: 3, cancel_at_once: 3, cancel_transfer: 2, cancel_submit: 2, cancel_fetch: 1,
    failing_submit: 3, failing_op: 2, failing_kernel: 3,
}  # fmt: skip
