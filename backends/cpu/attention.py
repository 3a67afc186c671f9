"""attention on the CPU: its composite when small, and one native pass over the keys when large."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from tensact.backends.cpu.conversion import convert
from tensact.backends.cpu.crew import Job, run_job
from tensact.backends.cpu.generator.code_cache import AttentionForm, address_of, double_bits
from tensact.backends.cpu.generator.job_shapes import AttentionGeometry
from tensact.backends.cpu.weights import layout_of
from tensact.backends.loops.array_checks import ArrayLayout
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors.dtypes import FLOAT32, HostArray
from tensact.tensors.ops.attention import scale_of
from tensact.tensors.plan import OpFunction, Plan

# With fewer multiply-adds than this, it never waits for a compiler.
_COMPILED_FROM = 1 << 15
# A head must fill a vector. The code is written out for its features, so they are bounded.
_FEATURES = range(4, 513)
_MAX_TILE_ROWS = 4


def has_native_form(plan: Plan) -> bool:
    _, k, v, _ = plan.inputs
    fits = k.shape[-1] in _FEATURES and v.shape[-1] in _FEATURES
    return fits and plan.dtype == FLOAT32 and plan.result.size > 0


def batch_of(plan: Plan) -> int:
    return math.prod(plan.result.shape[:-3])


@lru_cache(maxsize=4096)
def attention_job(
    plan: Plan,
    q: ArrayLayout,
    k: ArrayLayout,
    v: ArrayLayout,
    out: ArrayLayout,
    lengths: ArrayLayout | None,
) -> Job:
    """For arrays with one batch axis and contiguous features. None stands for a number."""
    (batch, heads, queries, features), (_, groups, keys, value_features) = q[0], v[0]
    rows, (causal, scale) = heads // groups * queries, plan.attributes
    tiles = -(-rows // _MAX_TILE_ROWS)
    form = AttentionForm(
        *(q[2], k[2], v[2], out[2], lengths and lengths[2]),
        features,
        value_features,
        rows=-(-rows // tiles),
        # Further tiles find the keys in the cache.
        looks_ahead=tiles <= 2,
    )
    geometry = AttentionGeometry(
        *(groups, heads // groups, tiles, queries, keys, int(causal)),
        double_bits(scale_of(scale, features)),
        *(stride for x in (q, k, v, out) for stride in x[1][:3]),
        *(lengths[1] if lengths and lengths[0] else (0,)),
    )
    work = batch * heads * queries * keys * (features + value_features)
    return Job(form, batch * groups * tiles, work, geometry)


def bind_attention(plan: Plan, threads: ThreadPolicy) -> OpFunction | None:
    q_shape, k_shape = (spec.shape for spec in plan.inputs[:2])
    keys, batch = k_shape[-2], batch_of(plan)
    if not has_native_form(plan) or 2 * math.prod(q_shape) * keys < _COMPILED_FROM:
        return None

    def arranged(x: HostArray) -> HostArray:
        x = x if x.strides[-1] == x.itemsize else convert(x, x.dtype, threads)
        return x.reshape(batch, *x.shape[-3:])

    def attention(q: HostArray, k: HostArray, v: HostArray, lengths: Any) -> HostArray:
        out = np.empty(plan.result.shape, plan.result.dtype)
        arrays = [arranged(x) for x in (q, k, v, out)]
        if type(lengths) is np.ndarray:
            lengths = lengths.reshape(-1) if lengths.ndim else lengths
            length = address_of(lengths)
        else:
            length = double_bits(min(max(lengths, 0), keys))
        job = attention_job(plan, *map(layout_of, (*arrays, lengths)))
        run_job(job, [*map(address_of, arrays), length], threads)
        return out

    return attention
