"""Actions that record a function and call it, or send a short `while_loop`.

A call is one op: all that it makes or writes shares one origin, and so one fate.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.tensors.errors import IndexOutOfRange
from tensact.testing.stress.actions.failing import cancel
from tensact.testing.stress.actions.views import is_scalar
from tensact.testing.stress.causes import CANCELLED, Cause
from tensact.testing.stress.program import Program, Read, Variable


def _recorded(fn: Callable[..., Any], x: Variable, *others: Any) -> Callable[..., Any]:
    """The examples are compact and apart, whatever the arguments of the call will be."""
    return x.session.record(fn, np.zeros(x.twin.shape, x.twin.dtype), *others)


def _is_writable(x: Variable) -> bool:
    return x.twin.flags.writeable and not is_scalar(x)


def _two_results(x: Any, y: Any, k: Any) -> tuple[Any, Any]:
    product = x * y
    return product + x * k, y - product


def call(p: Program, x: Variable) -> None:
    y, k = p.partner(x, same_dtype=True), p.choose([2, 3])
    # A NumPy array travels with the call.
    given, reads = p.choose([(y.tensor, [x, y]), (y.tensor, [x, y]), (y.twin, [x])])
    tensors = _recorded(_two_results, x, y.twin, 1)(x.tensor, given, k)
    origin = p.origin(x.session, *reads)
    for at, twin in enumerate(_two_results(x.twin, y.twin, k)):
        p.define_by(f"recorded(two_results)({x}, {y}, {k})[{at}]", tensors[at], twin, origin)


def _update(closed_over: Any, x: Any, y: Any, k: Any) -> Any:
    x += y * k
    closed_over -= x
    return x * y


def call_in_place(p: Program, x: Variable) -> None:
    """Any of the three may be an alias of another."""
    y, closed_over = p.partner(x, same_dtype=True), p.partner(x, same_dtype=True)
    if not (_is_writable(x) and _is_writable(closed_over)):
        return
    k = p.choose([2, 3])
    tensor = _recorded(partial(_update, closed_over.tensor), x, y.twin, 1)(x.tensor, y.tensor, k)
    origin = p.origin(x.session, x, y, closed_over)
    twin = _update(closed_over.twin, x.twin, y.twin, k)
    p.define_by(f"recorded(update, over {closed_over})({x}, {y}, {k})", tensor, twin, origin)
    for written in x, closed_over:
        p.write(f"# it writes {written}", written, origin)


def _looped(p: Program, x: Variable) -> tuple[str, Any, Any, list[Read]]:
    y, rounds, twin = p.partner(x, same_dtype=True), p.rng.randint(1, 4), x.twin
    _, tensor = x.session.while_loop(
        lambda state: state[0] < rounds,
        lambda state: (state[0] + 1, y.tensor - state[1] * 2),
        (0, x.tensor),
    )
    for _ in range(rounds):
        twin = y.twin - twin * 2
    counter = p.origin(x.session)  # An op of its own makes it, and may meet a quota.
    return f"while_loop({rounds} times, {y} - it * 2, {x})", tensor, twin, [x, y, counter]


def loop(p: Program, x: Variable) -> None:
    """Only a copy of its result is named, so no later `cancel` can reach the loop itself.

    In a worker, what was sent before such a late cancel may succeed or not.
    """
    text, tensor, twin, reads = _looped(p, x)
    p.define(f"{text}.copy()", tensor.copy(), twin, p.origin(x.session, *reads))


def cancel_loop(p: Program, x: Variable) -> None:
    """This races with the loop's start and with its end."""
    text, tensor, twin, reads = _looped(p, x)
    cancelled = tensor.cancel()
    p.faults["cancelled_op"] += cancelled
    origins = [p.origin(x.session, *reads)]  # Even if cancelled, it may have failed first.
    if cancelled:
        origins.append(p.origin(x.session, planted=CANCELLED))
    p.define(f"{text}.copy()  # after cancel() gave {cancelled}", tensor.copy(), twin, *origins)


def cancel_call(p: Program, x: Variable) -> None:
    p.choose([call, call_in_place])(p, x)
    cancel(p, p.variables[-1])


def failing_call(p: Program, x: Variable) -> None:
    """The write before the step that fails must not show."""
    if not (x.twin.size and _is_writable(x)):
        return

    def write_and_take(x: Any, indices: Any) -> Any:
        x += x
        return x.session.take(x, indices)

    index = (1 << 32) + p.action_seed
    tensor = _recorded(write_and_take, x, np.array([0, 0]))(x.tensor, np.array([0, index]))
    origin = p.origin(x.session, x, planted=Cause(IndexOutOfRange, str(index)))
    p.define_by(f"recorded(write_and_take)({x})", tensor, np.zeros(2, x.twin.dtype), origin)
    p.write(f"# it writes {x}", x, origin)
    p.faults["failing_op"] += 1


ACTIONS = {call: 2, call_in_place: 2, loop: 1}
FAULT_ACTIONS = {cancel_call: 2, cancel_loop: 1, failing_call: 1}
