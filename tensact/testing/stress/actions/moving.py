"""Actions that carry values between sessions, and to and from the host."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tensact import copies
from tensact.tensors.errors import Overloaded, TensactError
from tensact.testing.stress.causes import ENDINGS
from tensact.testing.stress.program import Program, Variable


def transfer(p: Program, x: Variable) -> None:
    target = p.choose_session()
    text, moved = f"{x}.to({target.name})", x.tensor.to(target)
    if moved is x.tensor:
        p.define_view(text, moved, x.twin, x)
    else:
        p.define(text, moved, x.twin, x).twin.flags.writeable = x.twin.flags.writeable


def snapshot(p: Program, x: Variable) -> None:
    p.expect(x.name, x.tensor.fetch(), x.cell.last, x.twin)


def drop(p: Program, x: Variable) -> None:
    """Its memory must outlive the handle for as long as queued ops and views need it."""
    if len(p.variables) > 1:
        p.variables.remove(x)
        p.lines.append(f"del {x}")


def copy_in_context(p: Program, x: Variable) -> None:
    y = _destination(p, x)
    copies.copy(x.tensor, y.tensor, x.session)
    y.twin[...] = x.twin.copy()
    p.write(f"copy({x}, {y}, {x.session.name})", y, x, overwrites=True)


def copy_and_wait(p: Program, x: Variable) -> None:
    y = _destination(p, x)
    outcome = _outcome(lambda: copies.copy(x.tensor, y.tensor))
    error = outcome.exception()
    # The end of a session in x's past is no refusal, but the result, and is checked as such.
    if error is not None and type(error) in (*ENDINGS, Overloaded) and p.is_refusal(error):
        if not isinstance(error, Overloaded):  # Nothing says whether the write was queued.
            p.variables = [v for v in p.variables if v.cell is not y.cell]
        raise error
    y.twin[...] = x.twin.copy()
    p.write(f"copy({x}, {y})", y, x, overwrites=True)
    p.expect(f"copy({x}, {y}) is None", outcome, y.cell.last, True)


def copy_from_host(p: Program, x: Variable) -> None:
    if x.twin.flags.writeable:
        data = p.noise(x.twin.shape, x.twin.dtype)
        copies.copy(data, x.tensor, x.session)
        x.twin[...], data[...] = data, 0
        p.write(f"copy(random, {x}, {x.session.name})", x, overwrites=True)


def to_host(p: Program, x: Variable) -> None:
    outcome = _outcome(lambda: copies.to_host(x.tensor, "float64"))
    p.expect(f"to_host({x}, float64)", outcome, x.cell.last, x.twin.astype("float64"))


def add_and_wait(p: Program, x: Variable) -> None:
    """While its session is idle, the caller writes each op and reads its answer itself."""
    x = p.tame(x)
    for _ in range(p.rng.randint(2, 8)):
        y = p.tame(p.partner(x))
        outcome = _outcome((x.tensor + y.tensor).get)
        p.expect(f"({x} + {y}).get()", outcome, p.origin(x.session, x, y), x.twin + y.twin)


def _destination(p: Program, x: Variable) -> Variable:
    y = p.partner(x, same_dtype=True)
    if y.twin.flags.writeable and p.rng.random() < 0.3:
        return y
    return p.upload(p.choose_session(), x.twin.shape, p.choose([x.twin.dtype, "float64"]))


def _outcome(call: Callable[[], Any]) -> Future[Any]:
    """A blocking call's value or error, to be checked like any other. None becomes True."""
    future: Future[Any] = Future()
    try:
        value = call()
    except TensactError as error:
        future.set_exception(error.with_traceback(None))
    else:
        future.set_result(True if value is None else value)
    return future


ACTIONS = {
    transfer: 12, snapshot: 2, drop: 3, copy_in_context: 2, copy_and_wait: 1, copy_from_host: 1,
    to_host: 1, add_and_wait: 1,
}  # fmt: skip
