"""Actions that sum or search over axes. The conformance suite says what they must give."""

import math

import numpy as np

from tensact.testing.stress.program import LARGEST_FOR_ORACLE, Program, Variable

_MAX_FACTORED = 512


def reduce(p: Program, x: Variable) -> None:
    from tensact.testing.conformance.reduction_oracle import PICKING, REDUCTIONS, reduced

    name = p.choose(REDUCTIONS)
    if name in PICKING and not x.twin.size:
        return
    if x.twin.dtype.kind == "f" and name not in PICKING:
        # A product of floats may overflow in one order and not in another.
        x = p.upload(x.session, x.twin.shape, "int8") if name == "prod" else p.tame(x)
    axis = p.choose([None, *range(x.twin.ndim)])
    tensor, due = getattr(x.session, name)(x.tensor, axis), reduced(name, x.twin, axis)
    if tensor.dtype.kind == "i":
        p.define(f"{name}({x}, {axis})", tensor, due.values, x)
    else:
        p.expect_close(f"{name}({x}, {axis})", tensor, due, x)


def running_total(p: Program, x: Variable) -> None:
    if x.twin.ndim and x.twin.dtype.kind == "i":
        axis = p.rng.randrange(x.twin.ndim)
        tensor = x.session.cumulative_sum(x.tensor, axis=axis)
        p.define(f"cumulative_sum({x}, {axis})", tensor, x.twin.cumsum(axis), x)


def factor(p: Program, x: Variable) -> None:
    """Q and R are not unique, so only their product is checked."""
    from tensact.testing.conformance.expected import summed

    if x.twin.ndim >= 2 and 0 < x.twin.size <= _MAX_FACTORED:
        x = p.tame(x)
        due = summed(x.twin.copy(), x.twin.dtype, 8 * x.twin.size, np.abs(x.twin).max())
        p.expect_close(f"matmul(*qr({x}))", x.session.matmul(*x.session.qr(x.tensor)), due, x)


def dot(p: Program, x: Variable) -> None:
    from tensact.testing.conformance.reduction_oracle import reduced

    x, name = p.tame(x), p.choose(["norm_squared", "vdot"])
    tensor = getattr(x.session, name)(*[x.tensor] * (2 if name == "vdot" else 1))
    p.expect_close(f"{name}({x})", tensor, reduced("sum_squares", x.twin), x)


def contract(p: Program, x: Variable) -> None:
    from tensact.testing.conformance.expected import summed

    if not x.twin.ndim:
        return
    x, general = p.tame(x), p.rng.random() < 0.4
    axis = p.rng.randrange(x.twin.ndim) if general else x.twin.ndim - 1
    inner = x.twin.shape[axis]
    y = p.upload(x.session, (inner, 3), x.twin.dtype)
    if general:
        text = f"dot_general({x}, {y}, contracting {axis} and 0)"
        tensor = x.session.dot_general(x.tensor, y.tensor, ((axis, 0), ((), ())))
    else:
        text, tensor = f"{x} @ {y}", x.tensor @ y.tensor
    a, b = np.moveaxis(x.twin, axis, -1).astype(np.float64), y.twin.astype(np.float64)
    p.expect_close(text, tensor, summed(a @ b, x.twin.dtype, inner + 1, abs(a) @ abs(b)), x, y)


def neural(p: Program, x: Variable) -> None:
    from tensact.testing.conformance.neural_oracle import ORACLES, near

    if x.twin.size > math.prod(LARGEST_FOR_ORACLE):
        x = p.upload(x.session, LARGEST_FOR_ORACLE, x.twin.dtype)
    if x.twin.ndim and x.twin.size:
        x, name = p.tame(x, 10), p.choose(list(ORACLES))
        due = near(ORACLES[name](x.twin), x.twin.dtype)
        p.expect_close(f"{name}({x})", getattr(x.session, name)(x.tensor), due, x)


ACTIONS = {reduce: 7, running_total: 1, factor: 1, dot: 2, contract: 3, neural: 2}
