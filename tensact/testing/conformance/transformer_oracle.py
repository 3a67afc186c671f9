"""What `linear`, `attention`, `rms_norm` and `silu` must give, in extended precision.

Each function takes its op's arguments. A bound allows any order of summing in float32, or in
float64 for a float64 result, and then one rounding to the result's dtype.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensact.tensors.dtypes import DType, HostArray
from tensact.testing.conformance.expected import Expected
from tensact.testing.conformance.neural_oracle import extended
from tensact.testing.conformance.samples import FLOATS, epsilon, tiny

# For exp, a square root and a few divisions and products, in epsilons.
_ANALYTIC = 16


def _result_dtype(*operands: Any) -> DType:
    """Python's numbers and float8 weights have no say."""
    found: set[DType] = {x.dtype for x in operands if hasattr(x, "dtype") and x.dtype in FLOATS}
    if len(found) == 1:
        return found.pop()
    return np.dtype(np.float64 if np.dtype(np.float64) in found else np.float32)


def _within(exact: Any, dtype: DType, epsilons: Any, underflows: Any = 1) -> Expected:
    """The error is at most that many epsilons and least normal numbers of the carrying dtype."""
    exact, carrier = np.asarray(exact), np.float64 if dtype.itemsize == 8 else np.float32
    bound = epsilons * epsilon(carrier) + underflows * tiny(carrier)
    bound = bound + epsilon(dtype) / 2 * np.maximum(np.abs(exact) + bound, tiny(dtype))
    bound = np.where(np.isfinite(bound), bound, 0)
    return Expected(exact.astype(np.float64).astype(dtype), exact, bound, signed_zeros=False)


def linear(x: HostArray, weight: HostArray, bias: Any = None, *, scale: Any = None) -> Expected:
    rows = extended(x)
    columns = (extended(weight) * extended(1 if scale is None else scale)).T
    added = extended(0 if bias is None else bias)
    magnitude = np.abs(rows) @ np.abs(columns) + np.abs(added)
    terms = x.shape[-1] + 3
    return _within(rows @ columns + added, _result_dtype(x, weight, bias), terms * magnitude, terms)


def rms_norm(x: HostArray, weight: Any = None, *, eps: float = 1e-5) -> Expected:
    wide, length = extended(x), x.shape[-1]
    root = np.sqrt((wide * wide).sum(-1, keepdims=True) / max(length, 1) + eps)
    exact = wide / root * extended(1 if weight is None else weight)
    return _within(exact, _result_dtype(x, weight), (length / 2 + _ANALYTIC) * np.abs(exact))


def silu(x: HostArray) -> Expected:
    """The error is relative, until the sigmoid is too small to be a normal number."""
    wide = np.maximum(extended(x), -2000)
    small = np.exp(-np.abs(wide))
    exact = wide * np.where(wide < 0, small, 1) / (1 + small)
    return _within(exact, x.dtype, _ANALYTIC * np.abs(exact), 1 + np.maximum(-wide, 0))


def attention(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    *,
    causal: bool = False,
    lengths: Any = None,
    scale: float | None = None,
) -> Expected:
    """One query at a time, over only the keys that it sees, so there is no mask to get wrong."""
    *batch, heads, queries, features = q.shape
    groups, positions = k.shape[-3:-1]
    counts = np.broadcast_to(np.array(positions if lengths is None else lengths, object), batch)
    factor = features**-0.5 if scale is None else scale
    exact, epsilons = np.zeros((2, *q.shape[:-1], v.shape[-1]), np.longdouble)
    for at in np.ndindex(q.shape[:-1]):
        *row, head, query = at
        seen = min(int(counts[tuple(row)]), positions) - causal * (queries - 1 - query)
        if seen > 0:
            shared: Any = (*row, head // (heads // groups), slice(seen))
            products = extended(k[shared]) * extended(q[at]) * factor
            exact[at], epsilons[at] = _attended(products, extended(v[shared]))
    return _within(exact, _result_dtype(q, k, v), epsilons, positions)


def _attended(products: Any, values: Any) -> tuple[Any, Any]:
    """One query's result, and its error in epsilons. `products` is (keys, features)."""
    keys, features = products.shape
    scores, sizes = products.sum(-1), np.abs(products).sum(-1)
    powers = np.exp(scores - scores.max())
    weights = powers / powers.sum()
    # A score's absolute error is its weight's relative one, above the line and again below it.
    of_a_score = (features + 4) * sizes.max(where=np.isfinite(sizes), initial=0)
    return weights @ values, 2 * (of_a_score + keys + _ANALYTIC) * (weights @ np.abs(values))


ORACLES: dict[str, Callable[..., Expected]] = {
    "linear": linear,
    "attention": attention,
    "rms_norm": rms_norm,
    "silu": silu,
}
