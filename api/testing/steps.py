"""The steps of random programs. Each does one thing to a tensor, and the same to its twin.

To add one, write a function and give it a weight in STEPS. A step that does not suit its
variable returns. Inexact results are checked but never reused, so that twins stay exact.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensact.testing.program import Array, Program, Variable

DTYPES = ("float64", "float32", "float32", "float16", "int64", "int32", "int8", "uint8")
LARGE_SHAPE = (600, 512)
LARGE_SHARE = 0.01


def create(p: Program, _: Variable | None = None) -> None:
    shape = tuple(int(n) for n in p.rng.choice([0, 1, 2, 3, 4, 4, 7, 7, 16], p.rng.integers(4)))
    if p.rng.random() < LARGE_SHARE:
        shape = LARGE_SHAPE
    p.upload(p.choose(p.sessions), shape, p.choose(DTYPES))


def arithmetic(p: Program, x: Variable) -> None:
    op, y = p.choose([operator.add, operator.sub, operator.mul, operator.truediv]), p.partner(x)
    p.define(f"{op.__name__}({x.name}, {y.name})", op(x.tensor, y.tensor), op(x.twin, y.twin))


def scale(p: Program, x: Variable) -> None:
    factor: Any = p.choose([3, 0.1])
    p.define(f"{factor} * {x.name}", factor * x.tensor, factor * x.twin)


def root(p: Program, x: Variable) -> None:
    if x.twin.dtype.kind == "f":
        p.define(f"sqrt({x.name})", x.tensor.session.sqrt(x.tensor), np.sqrt(x.twin))


def cast(p: Program, x: Variable) -> None:
    # NumPy leaves float to integer undefined out of range, and rounds to float16 in one step.
    dtype = p.choose(["float32", "float64"] + ([] if x.twin.dtype.kind == "f" else ["int8"]))
    p.define(f"{x.name}.astype({dtype})", x.tensor.astype(dtype), x.twin.astype(dtype))


def view(p: Program, x: Variable) -> None:
    slices = [slice(None), slice(1, None), slice(-1), slice(None, None, 2), slice(None, None, -1)]
    key: Any = (*(p.choose(slices) for _ in x.twin.shape), ...)
    p.define(f"{x.name}[{key}]", x.tensor[key], x.twin[key], view=True)


def transpose(p: Program, x: Variable) -> None:
    p.define(f"{x.name}.T", x.tensor.T, x.twin.T, view=True)


def flatten(p: Program, x: Variable) -> None:
    size = x.twin.size
    if size:
        text = f"{x.name}.reshape(-1)"
        flat = p.define(text, x.tensor.reshape(size), x.twin.reshape(size), view=True)
        if not x.twin.flags.writeable:
            # A shared frozen view keeps its strides and its twin does not, so only one may copy.
            freeze(p, flat)


def update(p: Program, x: Variable) -> None:
    if x.twin.flags.writeable:
        op: Any = p.choose([operator.iadd, operator.isub, operator.imul])
        y = p.partner(x, lambda twin: twin.dtype == x.twin.dtype)
        p.lines.append(f"{op.__name__}({x.name}, {y.name})")
        op(x.tensor, y.tensor)
        op(x.twin, y.twin.copy())


def assign(p: Program, x: Variable) -> None:
    if x.twin.flags.writeable:
        y = p.partner(x, lambda twin: twin.dtype == x.twin.dtype)
        p.lines.append(f"{x.name}[...] = {y.name}")
        x.tensor[...] = y.tensor
        x.twin[...] = y.twin.copy()


def element(p: Program, x: Variable) -> None:
    if x.twin.size and x.twin.ndim:
        at = tuple(int(p.rng.integers(n)) for n in x.twin.shape)
        p.define(f"{x.name}[{at}]", x.tensor[at], x.twin[at])
        if x.twin.flags.writeable:
            p.lines.append(f"{x.name}[{at}] = 5")
            x.tensor[at] = x.twin[at] = 5


def axpby(p: Program, y: Variable) -> None:
    if y.twin.flags.writeable and y.twin.flags.c_contiguous and _is_tame(y.twin):
        x = p.upload(y.tensor.session, y.twin.shape, y.twin.dtype)
        # These products are exact, so a fused multiply-add gives the same bits.
        alpha, beta = p.choose([2.0, -1.0]), p.choose([1.0, -2.0])
        p.lines.append(f"axpby({alpha}, {x.name}, {beta}, {y.name})")
        y.tensor.session.axpby(alpha, x.tensor, beta, y.tensor)
        y.twin[...] = alpha * x.twin + beta * y.twin


def transfer(p: Program, x: Variable) -> None:
    target = p.choose(p.sessions)
    moved = p.define(f"{x.name}.to({target.name})", x.tensor.to(target), x.twin)
    if not x.twin.flags.writeable:
        moved.twin.flags.writeable = False


def freeze(p: Program, x: Variable) -> None:
    p.lines.append(f"{x.name}.freeze()")
    x.tensor.freeze()
    owner = _owner(x.twin)
    for variable in p.variables:
        if _owner(variable.twin) is owner:
            variable.twin.flags.writeable = False


def submit(p: Program, x: Variable) -> None:
    writes = [x.tensor] if x.twin.flags.writeable else []
    future = x.tensor.session.submit(_negate if writes else _read, x.tensor, writes=writes)
    if writes:
        np.negative(x.twin.copy(), out=x.twin)
    p.expect(f"submit({'negate' if writes else 'read'}, {x.name})", future, x.twin)


def snapshot(p: Program, x: Variable) -> None:
    p.expect(x.name, x.tensor.fetch(), x.twin)


def reduce(p: Program, x: Variable) -> None:
    if _is_tame(x.twin):
        s, t, wide = x.tensor.session, x.tensor, x.twin.astype(np.float64)
        name = p.choose(["sum", "norm_squared", "vdot"])
        terms = wide if name == "sum" else wide * wide
        result = s.vdot(t, t) if name == "vdot" else getattr(s, name)(t)
        bound = _bound(x.twin, x.twin.size, np.abs(terms).sum())
        p.expect(f"{name}({x.name})", result.fetch(), terms.sum().astype(x.twin.dtype), bound)


def matmul(p: Program, x: Variable) -> None:
    if x.twin.ndim and _is_tame(x.twin):
        inner = x.twin.shape[-1]
        y = p.upload(x.tensor.session, (inner, 3), x.twin.dtype)
        a, b = x.twin.astype(np.float64), y.twin.astype(np.float64)
        future, bound = (x.tensor @ y.tensor).fetch(), _bound(x.twin, inner, np.abs(a) @ np.abs(b))
        p.expect(f"{x.name} @ {y.name}", future, (a @ b).astype(x.twin.dtype), bound)


def rotate(p: Program, x: Variable) -> None:
    if _is_tame(x.twin):
        expected = x.twin * (0.6 + 0.8j)
        future, bound = (x.tensor * (0.6 + 0.8j)).fetch(), _bound(x.twin, 8, np.abs(expected))
        p.expect(f"{x.name} * (0.6+0.8j)", future, expected, bound)


def _negate(session: Any, x: Any) -> Any:
    session.assign(x, session.negative(x))
    return session.download(x)


def _read(session: Any, x: Any) -> Any:
    return session.download(x)


def _owner(twin: Array) -> object:
    return twin if twin.base is None else twin.base


def _is_tame(twin: Array) -> bool:
    """Whether it is single or double precision, and far enough from overflow for error bounds."""
    return twin.dtype.name in ("float32", "float64") and bool((np.abs(twin) < 1e12).all())


def _bound(twin: Array, terms: int, magnitude: Any) -> Any:
    info = np.finfo(twin.dtype)
    return terms * (float(info.eps) * magnitude + float(info.tiny))


STEPS: dict[Callable[[Program, Variable], None], int] = {
    create: 2, arithmetic: 5, scale: 1, root: 1, cast: 1, view: 4, transpose: 2, flatten: 1,
    update: 5, assign: 2, element: 2, axpby: 3, transfer: 5, freeze: 1, submit: 1, snapshot: 1,
    reduce: 2, matmul: 2, rotate: 1,
}  # fmt: skip


def send_steps(p: Program) -> Iterator[Variable]:
    """Send a whole program. Yields each step's variable first, so that a coroutine can wait."""
    weighted = [step for step, weight in STEPS.items() for _ in range(weight)]
    create(p)
    for _ in range(p.rng.integers(5, 30)):
        x = p.choose(p.variables)
        yield x
        p.choose(weighted)(p, x)
    for x in p.variables:
        snapshot(p, x)
