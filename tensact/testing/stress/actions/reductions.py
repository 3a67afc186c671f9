"""Actions that sum or search over axes. The reductions come from the ops' definitions."""

import math
from typing import Any

import numpy as np

from tensact.tensors.ops import Kind
from tensact.testing.stress.actions.oracles import erf, ops_with_oracle, oracle, result_kind
from tensact.testing.stress.checks import error_bound
from tensact.testing.stress.program import Program, Variable

_OPS = ops_with_oracle(Kind.REDUCTION)
# A reduction that refuses an empty axis picks one of the elements, and so is exact.
SEARCHES = [op for op in _OPS if result_kind(op, "float32", length=0) is None]
OF_INTEGERS = [op for op in _OPS if op not in SEARCHES and result_kind(op, "int8") == "i"]
# A product of floats may overflow in one order and not in another.
OF_FLOATS = [
    op
    for op in _OPS
    if op not in SEARCHES and result_kind(op, "float32") == "f" and op.name != "prod"
]
_MAX_FACTORED = 512


def _axis(p: Program, x: Variable) -> int | None:
    return p.choose([None, *range(x.twin.ndim)])


def reduce_floats(p: Program, x: Variable) -> None:
    x = p.tame(x)
    op, axis, wide = p.choose(OF_FLOATS), _axis(p, x), x.twin.astype(np.float64)
    tensor, expected = getattr(x.session, op.name)(x.tensor, axis), oracle(op)(wide, axis)
    bound = error_bound(x.twin.dtype, np.size(wide, axis) + 1, oracle(op)(np.abs(wide), axis))
    p.expect_close(f"{op.name}({x}, {axis})", tensor, expected.astype(x.twin.dtype), bound, x)


def reduce_integers(p: Program, x: Variable) -> None:
    """Integers wrap, so the order of the terms does not matter."""
    if x.twin.dtype.kind != "i":
        x = p.upload(x.session, x.twin.shape, "int8")
    op, axis = p.choose(OF_INTEGERS), _axis(p, x)
    tensor, twin = getattr(x.session, op.name)(x.tensor, axis), oracle(op)(x.twin, axis)
    p.define(f"{op.name}({x}, {axis})", tensor, twin, x)


def search(p: Program, x: Variable) -> None:
    if x.twin.size:
        op, axis = p.choose(SEARCHES), _axis(p, x)
        tensor, expected = getattr(x.session, op.name)(x.tensor, axis), oracle(op)(x.twin, axis)
        p.expect_close(f"{op.name}({x}, {axis})", tensor, expected, 0, x)


def running_total(p: Program, x: Variable) -> None:
    if x.twin.ndim and x.twin.dtype.kind == "i":
        axis = p.rng.randrange(x.twin.ndim)
        tensor = x.session.cumulative_sum(x.tensor, axis=axis)
        p.define(f"cumulative_sum({x}, {axis})", tensor, x.twin.cumsum(axis), x)


def factor(p: Program, x: Variable) -> None:
    """Q and R are not unique, so only their product is checked."""
    if x.twin.ndim >= 2 and 0 < x.twin.size <= _MAX_FACTORED:
        x = p.tame(x)
        bound = error_bound(x.twin.dtype, 8 * x.twin.size, np.abs(x.twin).max())
        p.expect_close(
            f"matmul(*qr({x}))", x.session.matmul(*x.session.qr(x.tensor)), x.twin, bound, x
        )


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


ACTIONS = {
    reduce_floats: 3, reduce_integers: 2, search: 2, running_total: 1, factor: 1, dot: 2,
    contract: 3, neural: 2,
}  # fmt: skip
