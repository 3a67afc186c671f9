"""Elementwise actions. Exact results are reused, and rounded ones only checked.

The ops come from their definitions, so a new one that NumPy has needs no edit here.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensact.tensors.ops import Kind, Op
from tensact.testing.stress.actions.oracles import ops_with_oracle, oracle, result_kind
from tensact.testing.stress.checks import error_bound
from tensact.testing.stress.program import Program, Variable


def _is_exact(op: Op, dtype: Any) -> bool:
    """Whether the op must give NumPy's result for `dtype`, bit for bit."""
    kind = result_kind(op, dtype)
    if kind is None or op.name == "pow":  # NumPy refuses an integer's negative powers.
        return False
    if np.dtype(dtype).kind != "f":
        return kind != "f"
    return op.is_exact or (not op.is_costly and _is_exact(op, "int32"))


# An op with an `example` takes more than tensors of one dtype, and has an action of its own.
_OPS = [op for op in ops_with_oracle(Kind.ELEMENTWISE) if op.example is None]
EXACT = [op for op in _OPS if _is_exact(op, "int32") or _is_exact(op, "float32")]
ROUNDED = [op for op in _OPS if op not in EXACT]
PREDICATES = [op.name for op in _OPS if op.arity == 2 and result_kind(op, "float32") == "b"]
# These may give 0.0 where NumPy gives -0.0, so they are compared as numbers and not reused.
EITHER_ZERO = ("maximum", "minimum", "sign")
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


def arithmetic(p: Program, x: Variable) -> None:
    op, y = p.choose(ARITHMETIC), p.partner(x)
    p.define(f"{op.__name__}({x}, {y})", op(x.tensor, y.tensor), op(x.twin, y.twin), x, y)


def chain(p: Program, x: Variable) -> None:
    """Nobody holds the values in between, so the session may fuse it into one loop."""
    y = p.partner(x, same_dtype=True)
    text, formula, has_lone_terms = p.choose(CHAINS)
    tensor = formula(x.tensor, y.tensor)
    # A term of one operand can run out of memory, though the other operand has failed.
    reads = [p.origin(x.session, operand) if has_lone_terms else operand for operand in (x, y)]
    p.define(text.format(x, y), tensor, formula(x.twin, y.twin), *reads)


# There are few, because each may be compiled for every dtype and layout. The flag says that one of
# the chain's ops depends on only one of the two operands.
CHAINS: tuple[tuple[str, Callable[[Any, Any], Any], bool], ...] = (
    ("({0} + {1}) * {0} - {1}", lambda x, y: (x + y) * x - y, False),
    ("3 * {0} + {1} * {1} - {0}", lambda x, y: 3 * x + y * y - x, True),
)


def scale(p: Program, x: Variable) -> None:
    factor: Any = p.choose([3, 0.1])
    p.define(f"{factor} * {x}", factor * x.tensor, factor * x.twin, x)


def exact(p: Program, x: Variable) -> None:
    op = p.choose(EXACT)
    if not _is_exact(op, x.twin.dtype):
        x = p.upload(x.session, x.twin.shape, "int32" if _is_exact(op, "int32") else "float32")
    reads = [x, *(p.partner(x, same_dtype=True) for _ in range(op.arity - 1))]
    text = f"{op.name}({', '.join(map(str, reads))})"
    tensor = getattr(x.session, op.name)(*(v.tensor for v in reads))
    twin = oracle(op)(*(v.twin for v in reads))
    if op.name in EITHER_ZERO or twin.dtype == bool:  # Other actions take no bools.
        p.expect_close(text, tensor, twin, 0, *reads)
    else:
        p.define(text, tensor, twin, *reads)


def clip(p: Program, x: Variable) -> None:
    p.expect_close(f"clip({x}, 1, 9)", x.session.clip(x.tensor, 1, 9), np.clip(x.twin, 1, 9), 0, x)


def select(p: Program, x: Variable) -> None:
    s, name, y = x.session, p.choose(PREDICATES), p.partner(x, same_dtype=True)
    mask, twin = getattr(s, name)(x.tensor, y.tensor), getattr(np, name)(x.twin, y.twin)
    if p.rng.random() < 0.3:
        mask, twin, name = s.logical_not(mask), np.logical_not(twin), f"not {name}"
    text = f"where({name}({x}, {y}), {x}, {y})"
    p.define(text, s.where(mask, x.tensor, y.tensor), np.where(twin, x.twin, y.twin), x, y)


def cast(p: Program, x: Variable) -> None:
    # NumPy leaves float to integer undefined out of range, and rounds to float16 only once.
    dtype = p.choose(["float32", "float64"] + ([] if x.twin.dtype.kind == "f" else ["int8"]))
    p.define(f"{x}.astype({dtype})", x.tensor.astype(dtype), x.twin.astype(dtype), x)


def rounded(p: Program, x: Variable) -> None:
    op, x = p.choose(ROUNDED), p.tame(x, 50)
    numbers = [3.0] if op.arity > 1 and p.rng.random() < 0.5 else []
    others = range(op.arity - 1 - len(numbers))
    reads = [x, *(p.upload(x.session, x.twin.shape, x.twin.dtype) for _ in others)]
    text = f"{op.name}({', '.join(map(str, reads + numbers))})"
    tensor = getattr(x.session, op.name)(*(v.tensor for v in reads), *numbers)
    expected = oracle(op)(*(v.twin.astype(np.float64) for v in reads), *numbers)
    bound = error_bound(x.twin.dtype, 8, np.abs(expected))
    p.expect_close(text, tensor, expected.astype(x.twin.dtype), bound, *reads)


def rotate(p: Program, x: Variable) -> None:
    x = p.tame(x)
    expected = x.twin * (0.6 + 0.8j)
    bound = error_bound(x.twin.dtype, 8, np.abs(expected))
    p.expect_close(f"{x} * (0.6+0.8j)", x.tensor * (0.6 + 0.8j), expected, bound, x)


ACTIONS = {
    arithmetic: 8, chain: 4, scale: 2, exact: 6, clip: 1, select: 4, cast: 2, rounded: 4, rotate: 1,
}  # fmt: skip
