"""Actions that make a tensor from nothing."""

from typing import Any

import numpy as np

from tensact.testing.stress.program import Program, Variable

DTYPES = ("float64", "float32", "float32", "float16", "int64", "int32", "int8", "uint8")
LENGTHS = (0, 1, 2, 3, 4, 4, 7, 7, 16)
LARGE_SHAPE = (600, 512)


def _shape(p: Program) -> tuple[int, ...]:
    shape = tuple(p.choose(LENGTHS) for _ in range(p.rng.randrange(4)))
    return LARGE_SHAPE if p.rng.random() < p.large_share else shape


def upload(p: Program, _: Variable | None) -> None:
    p.upload(p.choose_session(), _shape(p), p.choose(DTYPES))


def fill(p: Program, _: Variable) -> None:
    s, shape, dtype = p.choose_session(), _shape(p), p.choose(DTYPES)
    name = p.choose(["zeros", "ones", "full", "arange"])
    given: Any = {"full": (shape, 7), "arange": (1, p.choose(LENGTHS), 2)}.get(name, (shape,))
    text = f"{s.name}.{name}({', '.join(map(str, given))}, {dtype})"
    p.define(text, getattr(s, name)(*given, dtype=dtype), getattr(np, name)(*given, dtype=dtype))


ACTIONS = {upload: 4, fill: 2}
