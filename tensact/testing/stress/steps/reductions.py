"""Steps that sum or search over axes. Their oracle is NumPy in float64."""

import math
from typing import Any

import numpy as np

from tensact.testing.stress.checks import error_bound
from tensact.testing.stress.program import Program, Variable
from tensact.testing.stress.steps.elementwise import erf


def _axis(p: Program, x: Variable) -> int | None:
    return p.choose([None, *range(x.twin.ndim)])


def total(p: Program, x: Variable) -> None:
    x = p.tame(x)
    name, axis = p.choose(["sum", "mean", "sum_squares"]), _axis(p, x)
    terms = x.twin.astype(np.float64) ** (2 if name == "sum_squares" else 1)
    count = terms.size if axis is None else terms.shape[axis]
    divisor = np.float64(count if name == "mean" else 1)
    expected = (terms.sum(axis) / divisor).astype(x.twin.dtype)
    bound = error_bound(x.twin.dtype, count + 1, np.abs(terms).sum(axis) / divisor)
    p.expect_close(
        f"{name}({x}, {axis})", getattr(x.session, name)(x.tensor, axis), expected, bound, x
    )


def product(p: Program, x: Variable) -> None:
    """Integers wrap, so the order of the factors does not matter."""
    if x.twin.dtype.kind != "i":
        x = p.upload(x.session, x.twin.shape, "int8")
    axis = _axis(p, x)
    p.define(f"prod({x}, {axis})", x.session.prod(x.tensor, axis), x.twin.prod(axis), x)


def search(p: Program, x: Variable) -> None:
    if x.twin.size:
        name, axis = p.choose(["max", "min", "argmax", "argmin"]), _axis(p, x)
        tensor, expected = getattr(x.session, name)(x.tensor, axis), getattr(np, name)(x.twin, axis)
        p.expect_close(f"{name}({x}, {axis})", tensor, expected, 0, x)


def dot(p: Program, x: Variable) -> None:
    x, name = p.tame(x), p.choose(["norm_squared", "vdot"])
    tensor = getattr(x.session, name)(*[x.tensor] * (2 if name == "vdot" else 1))
    exact = (x.twin.astype(np.float64) ** 2).sum()
    bound = error_bound(x.twin.dtype, x.twin.size + 1, exact)
    p.expect_close(f"{name}({x})", tensor, exact.astype(x.twin.dtype), bound, x)


def contract(p: Program, x: Variable) -> None:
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
    bound = error_bound(x.twin.dtype, inner + 1, np.abs(a) @ np.abs(b))
    p.expect_close(text, tensor, (a @ b).astype(x.twin.dtype), bound, x, y)


def neural(p: Program, x: Variable) -> None:
    if not x.twin.ndim or not x.twin.size:
        return
    x, name = p.tame(x, 10), p.choose(["softmax", "layer_norm", "gelu"])
    wide, length = x.twin.astype(np.float64), x.twin.shape[-1]
    magnitude: Any = 1 + np.abs(wide).max()
    if name == "softmax":
        expected = np.exp(wide) / np.exp(wide).sum(-1, keepdims=True)
    elif name == "gelu":
        expected = wide * (1 + erf(wide / math.sqrt(2))) / 2
    else:
        spread = np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
        expected = (wide - wide.mean(-1, keepdims=True)) / spread
        magnitude = magnitude / spread
    bound = error_bound(x.twin.dtype, length + 8, magnitude)
    tensor = getattr(x.session, name)(x.tensor)
    p.expect_close(f"{name}({x})", tensor, expected.astype(x.twin.dtype), bound, x)


STEPS = {total: 3, product: 1, search: 2, dot: 2, contract: 3, neural: 2}
