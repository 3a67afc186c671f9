"""Finds ops in the table of definitions, and the NumPy function that each is checked against."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tensact.tensors.errors import TensactError
from tensact.tensors.ops import OPS, Kind, Op
from tensact.tensors.plan import example_plan

erf = np.vectorize(math.erf, otypes=[np.float64])
# NumPy lacks these, except that its own `mean` warns of an empty axis.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "erf": erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sum_squares": lambda x, axis: np.square(x, dtype=np.result_type(x, np.int64)).sum(axis),
    "mean": lambda x, axis: x.sum(axis) / np.float64(np.size(x, axis)),
}


def oracle(op: Op) -> Any:
    """The op's name comes before its `ufunc`, so that a mistake in that is found."""
    return _FORMULAS.get(op.name) or getattr(np, op.name, None) or getattr(np, op.ufunc or "", None)


def ops_with_oracle(kind: Kind) -> list[Op]:
    return [op for op in OPS.values() if op.kind is kind and oracle(op)]


@cache
def result_kind(op: Op, dtype: Any, length: int = 1) -> str | None:
    """The kind of dtype that the op gives for vectors of `dtype`, or None if it refuses them."""
    try:
        return example_plan(op, (length,), np.dtype(dtype)).result.dtype.kind
    except TensactError:
        return None
