"""What each reduction must give, worked out by NumPy in higher precision."""

import math

import ml_dtypes
import numpy as np
from op_samples import BFLOAT16, COMPLEXES, INEXACT, assert_same, epsilon, wide

PICKING = ["max", "min", "argmax", "argmin"]
REDUCTIONS = ["sum", "prod", "mean", "sum_squares", *PICKING]


def _last_axis(name, terms):
    if name == "sum_squares":
        terms = terms if terms.dtype in INEXACT else terms.astype(terms.sum().dtype)
        return (terms.real**2 + terms.imag**2).sum(-1)
    if name == "mean":
        return terms.sum(-1) / np.float64(terms.shape[-1])
    return getattr(np, name)(terms, -1)


def _result_dtype(name, dtype):
    if dtype == BFLOAT16:
        return np.dtype(np.int64) if name.startswith("arg") else dtype
    one = np.ones(1, dtype)
    return (np.sum(np.abs(one)) if name == "sum_squares" else getattr(np, name)(one)).dtype


def assert_reduced(tensor, name, a, axis=None, keepdims=False):
    note, dtype = (name, a.dtype, a.shape, axis), _result_dtype(name, a.dtype)
    axes = sorted(range(a.ndim) if axis is None else (at % a.ndim for at in np.ravel(axis)))
    kept = [at for at in range(a.ndim) if at not in axes]
    count = math.prod(a.shape[at] for at in axes)
    shape = np.zeros(a.shape, bool).sum(axis, keepdims=keepdims).shape
    terms = a.transpose(kept + axes).reshape(*shape, count)
    if a.dtype in INEXACT or name == "mean":
        terms = wide(terms)
    exact = np.asarray(_last_axis(name, terms))
    if dtype not in INEXACT:
        assert_same(tensor, exact.astype(dtype), note)
        return
    actual = tensor.get(timeout=30)
    assert tensor.shape == actual.shape == shape, note
    assert tensor.dtype == actual.dtype == dtype, note
    actual, bound = wide(actual), 0
    if name not in PICKING:
        # 16-bit floats are carried in float32, so only their last rounding is that coarse.
        carried = min(epsilon(dtype), epsilon(np.float32)) * (2 if a.dtype in COMPLEXES else 1)
        bound = (count * carried + epsilon(dtype)) * _last_axis(name, np.abs(terms))
        bound = np.where(np.isfinite(bound), bound, 0) + float(ml_dtypes.finfo(dtype).tiny)
    good = (np.abs(actual - exact) <= bound) | (actual == wide(exact.astype(dtype)))
    good |= np.isnan(actual) & np.isnan(exact)
    assert good.all(), (note, actual[~good][:6], exact[~good][:6])
