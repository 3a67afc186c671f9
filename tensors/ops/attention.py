"""Scaled dot-product attention, over keys and values of which only some may be filled."""

import math
from numbers import Number
from typing import Any

import numpy as np

from tensact.tensors import arguments, dtypes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch
from tensact.tensors.ops.backend_values import shape_of
from tensact.tensors.ops.checks import Outcome, Specs, promoted, require_real_floats
from tensact.tensors.ops.definition import OPS, Dispatch, Op, T
from tensact.tensors.spec import MAX_BYTES


def _attention(op: str, specs: Specs, causal: bool, scale: float | None) -> Outcome:
    q, k, v, lengths = specs
    require_real_floats(op, q, k, v)
    if dtypes.KINDS[lengths.dtype] not in "iu":
        raise DTypeMismatch(f"{op}: lengths must be integers, not {lengths.dtype}")
    shapes = f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}"
    if len(q.shape) < 3 or len(k.shape) != len(q.shape):
        raise ShapeMismatch(f"{op}: {shapes}, but each must be (..., heads, positions, features)")
    if q.shape[:-3] != k.shape[:-3] or k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1]:
        raise ShapeMismatch(
            f"{op}: {shapes}. All must share the batch axes, q and k the features, "
            "and k and v the heads and positions"
        )
    if not (k.shape[-3] and k.shape[-1]):
        raise ShapeMismatch(f"{op}: {shapes}, but k needs a head and a feature")
    if q.shape[-3] % k.shape[-3]:
        raise ShapeMismatch(f"{op}: {shapes}, but q's heads must be a multiple of k's")
    if lengths.shape not in ((), q.shape[:-3]):
        raise ShapeMismatch(
            f"{op}: lengths has shape {lengths.shape}, but the batch axes are {q.shape[:-3]}"
        )
    if scale is not None and not math.isfinite(scale):
        raise InvalidArgument(f"{op}: scale must be finite, but is {scale}")
    dtype = promoted(op, (q, k, v))
    return Outcome((*q.shape[:-1], v.shape[-1]), dtype, dtypes.working_dtype(dtype))


def scale_of(scale: float | None, features: int) -> float:
    return 1 / math.sqrt(features) if scale is None else scale


def _composed_attention(
    s: Any, q: Any, k: Any, v: Any, lengths: Any, causal: bool, scale: float | None
) -> Any:
    *batch, heads, queries, features = shape_of(s, q)
    groups, keys, value_features = shape_of(s, v)[-3:]
    if isinstance(lengths, Number):
        filled = s.upload(np.array(min(max(lengths, 0), keys), np.float64))  # type: ignore[call-overload]
    else:
        # No integer dtype holds both a uint64 length and a negative difference.
        filled = s.minimum(s.astype(lengths, dtype=dtypes.FLOAT64), keys)
        filled = s.reshape(filled, (*shape_of(s, lengths), 1, 1, 1))
    # The queries of a group's heads are taken as one longer list.
    rows = heads // groups * queries
    later = np.tile(np.arange(queries)[::-1] * causal, heads // groups)
    limits = s.subtract(filled, s.upload(later.astype(np.float64).reshape(rows, 1)))
    places = s.upload(np.arange(keys, dtype=np.float64))
    grouped = s.reshape(s.multiply(q, scale_of(scale, features)), (*batch, groups, rows, features))
    rank = len(batch) + 3
    scores = s.matmul(grouped, s.permute_dims(k, (*range(rank - 2), rank - 1, rank - 2)))
    masked = s.where(s.less(places, limits), scores, -math.inf)
    weights = s.softmax(masked, axis=-1) if keys else masked
    # What lies past a length may be NaN, which a weight of zero would not remove.
    values = s.where(s.less(s.reshape(places, (keys, 1)), filled), v, 0.0)
    mixed = s.where(s.greater(limits, 0), s.matmul(weights, values), 0.0)
    return s.reshape(mixed, (*batch, heads, queries, value_features))


class Attention(Dispatch[T]):
    @Op(
        _attention,
        attributes=("causal", "scale"),
        composite=_composed_attention,
        indices=range(3, 4),
        last_keyword="lengths",
    )
    def attention(
        self,
        q: T | HostArray,
        k: T | HostArray,
        v: T | HostArray,
        /,
        *,
        causal: bool = False,
        lengths: T | HostArray | int | None = None,
        scale: float | None = None,
    ) -> T:
        """softmax(q @ k.T * scale) @ v, each of shape (..., heads, positions, features).

        Consecutive heads of q share each head of k and v. `lengths` says how many keys count, in
        each row of the batch. With `causal`, the queries are the last of those positions, and each
        sees none after its own. `scale` is 1 / sqrt(features) by default.
        """
        what = "attention"
        factor = None if scale is None else arguments.real(what, "scale", scale)
        operands = (q, k, v, MAX_BYTES if lengths is None else lengths)
        return self._apply(OPS[what], operands, (arguments.flag(what, "causal", causal), factor))
