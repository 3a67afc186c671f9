"""Elementwise steps: exact ones, whose results are reused, and analytic ones, which are not."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensact.testing.stress.checks import Array, error_bound
from tensact.testing.stress.program import Program, Variable

ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
PREDICATES = (
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_and", "logical_or", "logical_xor"),
)
erf = np.vectorize(math.erf, otypes=[np.float64])
ANALYTIC: dict[str, Callable[[Array], Array]] = {
    **{name: getattr(np, name) for name in ("exp", "log", "sin", "cos", "tanh", "expm1", "log1p")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": erf,
}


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


# Few, because each may be compiled for every dtype and layout. The flag says that some op in it
# has only one of the operands in its past.
CHAINS: tuple[tuple[str, Callable[[Any, Any], Any], bool], ...] = (
    ("({0} + {1}) * {0} - {1}", lambda x, y: (x + y) * x - y, False),
    ("3 * {0} + {1} * {1} - {0}", lambda x, y: 3 * x + y * y - x, True),
)


def scale(p: Program, x: Variable) -> None:
    factor: Any = p.choose([3, 0.1])
    p.define(f"{factor} * {x}", factor * x.tensor, factor * x.twin, x)


def unary(p: Program, x: Variable) -> None:
    roots = ["sqrt"] if x.twin.dtype.kind == "f" else []
    name = p.choose(["negative", "abs", "conj", "real", "imag", *roots])
    p.define(f"{name}({x})", getattr(x.session, name)(x.tensor), getattr(np, name)(x.twin), x)


def floored(p: Program, x: Variable) -> None:
    if x.twin.dtype.kind == "f":
        x = p.upload(x.session, x.twin.shape, "int32")
    name, y = p.choose(["floor_divide", "remainder"]), p.partner(x, same_dtype=True)
    tensor = getattr(x.session, name)(x.tensor, y.tensor)
    p.define(f"{name}({x}, {y})", tensor, getattr(np, name)(x.twin, y.twin), x, y)


def extreme(p: Program, x: Variable) -> None:
    """Either zero may come out, so these are compared as numbers."""
    name, y = p.choose(["maximum", "minimum", "clip", "sign"]), p.partner(x, same_dtype=True)
    reads = [x, y] if name in ("maximum", "minimum") else [x]
    bounds = (1, 9) if name == "clip" else ()
    tensor = getattr(x.session, name)(*(v.tensor for v in reads), *bounds)
    expected = getattr(np, name)(*(v.twin for v in reads), *bounds)
    p.expect_close(f"{name}({', '.join(map(str, reads))})", tensor, expected, 0, *reads)


def select(p: Program, x: Variable) -> None:
    s, name, y = x.session, p.choose(PREDICATES), p.partner(x, same_dtype=True)
    mask, twin = getattr(s, name)(x.tensor, y.tensor), getattr(np, name)(x.twin, y.twin)
    if p.rng.random() < 0.3:
        mask, twin, name = s.logical_not(mask), np.logical_not(twin), f"not {name}"
    text = f"where({name}({x}, {y}), {x}, {y})"
    p.define(text, s.where(mask, x.tensor, y.tensor), np.where(twin, x.twin, y.twin), x, y)


def cast(p: Program, x: Variable) -> None:
    # NumPy leaves float to integer undefined out of range, and rounds to float16 in one step.
    dtype = p.choose(["float32", "float64"] + ([] if x.twin.dtype.kind == "f" else ["int8"]))
    p.define(f"{x}.astype({dtype})", x.tensor.astype(dtype), x.twin.astype(dtype), x)


def analytic(p: Program, x: Variable) -> None:
    x, name = p.tame(x, 50), p.choose([*ANALYTIC, "pow"])
    wide = x.twin.astype(np.float64)
    if name == "pow":
        tensor, expected = x.session.pow(x.tensor, 3.0), wide**3
    else:
        tensor, expected = getattr(x.session, name)(x.tensor), ANALYTIC[name](wide)
    bound = error_bound(x.twin.dtype, 8, np.abs(expected))
    p.expect_close(f"{name}({x})", tensor, expected.astype(x.twin.dtype), bound, x)


def rotate(p: Program, x: Variable) -> None:
    x = p.tame(x)
    expected = x.twin * (0.6 + 0.8j)
    bound = error_bound(x.twin.dtype, 8, np.abs(expected))
    p.expect_close(f"{x} * (0.6+0.8j)", x.tensor * (0.6 + 0.8j), expected, bound, x)


STEPS = {
    arithmetic: 8, chain: 4, scale: 2, unary: 3, floored: 1, extreme: 2, select: 4, cast: 2,
    analytic: 4, rotate: 1,
}  # fmt: skip
