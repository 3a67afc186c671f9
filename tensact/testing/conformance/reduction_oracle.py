"""What each reduction must give, worked out by NumPy in higher precision."""

import math
from typing import Any

import numpy as np

from tensact.tensors.dtypes import DType, HostArray
from tensact.testing.conformance.expected import Expected, summed
from tensact.testing.conformance.samples import BFLOAT16, INEXACT, wide

PICKING = ["max", "min", "argmax", "argmin"]
REDUCTIONS = ["sum", "prod", "mean", "sum_squares", *PICKING]


def _last_axis(name: str, terms: HostArray) -> Any:
    if name == "sum_squares":
        terms = terms if terms.dtype in INEXACT else terms.astype(terms.sum().dtype)
        return (terms.real**2 + terms.imag**2).sum(-1)
    if name == "mean":
        return terms.sum(-1) / np.float64(terms.shape[-1])
    return getattr(np, name)(terms, -1)


def _result_dtype(name: str, dtype: DType) -> DType:
    if dtype == BFLOAT16:
        return np.dtype(np.int64) if name.startswith("arg") else dtype
    one = np.ones(1, dtype)
    return np.asarray(np.sum(abs(one)) if name == "sum_squares" else getattr(np, name)(one)).dtype


def reduced(name: str, a: HostArray, axis: Any = None, keepdims: bool = False) -> Expected:
    dtype = _result_dtype(name, a.dtype)
    axes = sorted(range(a.ndim) if axis is None else (at % a.ndim for at in np.ravel(axis)))
    kept = [at for at in range(a.ndim) if at not in axes]
    count = math.prod(a.shape[at] for at in axes)
    shape = np.zeros(a.shape, bool).sum(axis, keepdims=keepdims).shape
    terms = a.transpose(kept + axes).reshape(*shape, count)
    if a.dtype in INEXACT or name == "mean":
        terms = wide(terms)
    exact = np.asarray(_last_axis(name, terms))
    if name in PICKING:
        return Expected(exact.astype(dtype), signed_zeros=False)
    squares_complex = name == "sum_squares" and a.dtype.kind == "c"
    return summed(exact, dtype, count * (1 + squares_complex), _last_axis(name, np.abs(terms)))
