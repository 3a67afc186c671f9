"""Elementwise actions. Exact results are reused, and rounded ones only checked.

The ops come from their definitions, and what they must give from the conformance suite.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensact.testing.stress.program import LARGEST_FOR_ORACLE, Program, Variable

PREDICATES = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "logical_xor")
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)

# These sum a long series, or loop in Python.
_SLOW_ORACLES = ("erf", "log1p", "pow")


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


def any_op(p: Program, x: Variable) -> None:
    from tensact.testing.conformance.elementwise_oracle import ARITY, expected, is_defined

    name = p.choose([name for name in ARITY if name != "where"])
    if name in _SLOW_ORACLES and x.twin.size > math.prod(LARGEST_FOR_ORACLE):
        x = p.upload(x.session, LARGEST_FOR_ORACLE, x.twin.dtype)
    if not is_defined(name, x.twin.dtype):
        x = p.upload(x.session, x.twin.shape, "int32")
    numbers = [3] if ARITY[name] > 1 and p.rng.random() < 0.3 else []
    reads = [x, *(p.partner(x, same_dtype=True) for _ in range(ARITY[name] - 1 - len(numbers)))]
    text = f"{name}({', '.join(map(str, reads + numbers))})"
    tensor = getattr(x.session, name)(*(v.tensor for v in reads), *numbers)
    due = expected(name, *(v.twin for v in reads), *numbers)
    if due.exact is None and due.signed_zeros and tensor.dtype != bool:  # Actions take no bools.
        p.define(text, tensor, due.values, *reads)
    else:
        p.expect_close(text, tensor, due, *reads)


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


def rotate(p: Program, x: Variable) -> None:
    from tensact.testing.conformance.elementwise_oracle import expected

    x, turn = p.tame(x), 0.6 + 0.8j
    p.expect_close(f"{x} * {turn}", x.tensor * turn, expected("multiply", x.twin, turn), x)


ACTIONS = {arithmetic: 8, chain: 4, scale: 2, any_op: 11, select: 4, cast: 2, rotate: 1}
