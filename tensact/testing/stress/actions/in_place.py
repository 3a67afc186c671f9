"""Actions that write a tensor that exists, often through an alias."""

import operator
from typing import Any

import numpy as np

from tensact.testing.stress.actions.views import is_scalar
from tensact.testing.stress.checks import is_tame
from tensact.testing.stress.program import Program, Variable

# One shape, because a series is compiled for each. It is too small for any session to hold.
_RELAXED = (7,)


def update(p: Program, x: Variable) -> None:
    if x.twin.flags.writeable:
        op: Any = p.choose([operator.iadd, operator.isub, operator.imul])
        y = p.partner(x, same_dtype=True)
        result = op(x.tensor, y.tensor)
        if is_scalar(x):  # Its own twin stays as it was, so a write to it would be found.
            p.define(f"{op.__name__}({x}, {y})", result, op(x.twin.copy(), y.twin), x, y)
            return
        op(x.twin, y.twin.copy())
        p.write(f"{op.__name__}({x}, {y})", x, y)


def relax(p: Program, x: Variable) -> None:
    """A loop that writes through a view, whose rounds a session may run together."""
    if not (x.twin.flags.writeable and x.twin.shape == _RELAXED and x.twin.dtype == np.float64):
        x = p.upload(x.session, _RELAXED, np.float64)
    y = p.partner(x, same_dtype=True)
    for factor in p.choose([(2, 2, 2, 2), (1, -1, 3, 0, 2)]):
        term = p.origin(x.session, y)
        x.tensor[1:] -= factor * y.tensor[:-1]
        x.twin[1:] -= factor * y.twin[:-1]
        p.write(f"{x}[1:] -= {factor} * {y}[:-1]", x, term)


def into(p: Program, x: Variable) -> None:
    if x.twin.flags.writeable:
        name = p.choose(["add", "subtract", "multiply"])
        a, b = p.partner(x, same_dtype=True), p.partner(x, same_dtype=True)
        getattr(x.session, name)(a.tensor, b.tensor, out=x.tensor)
        x.twin[...] = getattr(np, name)(a.twin, b.twin)
        p.write(f"{name}({a}, {b}, out={x})", x, a, b, overwrites=True)


def assign(p: Program, x: Variable) -> None:
    if x.twin.flags.writeable:
        y = p.partner(x, same_dtype=True)
        x.tensor[...] = y.tensor
        x.twin[...] = y.twin.copy()
        p.write(f"{x}[...] = {y}", x, y, overwrites=True)


def element(p: Program, x: Variable) -> None:
    if x.twin.size and x.twin.ndim:
        at = tuple(p.rng.randrange(n) for n in x.twin.shape)
        p.define(f"{x}[{at}]", x.tensor[at], x.twin[at], x)
        if x.twin.flags.writeable:
            x.tensor[at] = x.twin[at] = 5
            p.write(f"{x}[{at}] = 5", x, overwrites=x.twin.size == 1)


def axpby(p: Program, y: Variable) -> None:
    if y.twin.flags.writeable and y.twin.flags.c_contiguous and is_tame(y.twin):
        x = p.upload(y.session, y.twin.shape, y.twin.dtype)
        # These products are exact, so a fused multiply-add gives the same bits.
        alpha, beta = p.choose([2.0, -1.0]), p.choose([1.0, -2.0])
        y.session.axpby(alpha, x.tensor, beta, y.tensor)
        y.twin[...] = alpha * x.twin + beta * y.twin
        p.write(f"axpby({alpha}, {x}, {beta}, {y})", y, x)


def submit(p: Program, x: Variable) -> None:
    writes = [x.tensor] if x.twin.flags.writeable else []
    future = x.session.submit(negate if writes else _read, x.tensor, writes=writes)
    if writes:
        np.negative(x.twin.copy(), out=x.twin)
        p.write(f"submit(negate, {x})", x)
    p.expect(f"submit({'negate' if writes else 'read'}, {x})", future, x.cell.last, x.twin)


def negate(session: Any, x: Any) -> Any:
    session.assign(x, session.negative(x))
    return session.download(x)


def _read(session: Any, x: Any) -> Any:
    return session.download(x)


ACTIONS = {update: 9, relax: 1, into: 3, assign: 5, element: 3, axpby: 4, submit: 2}
