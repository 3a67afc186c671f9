"""softmax and layer_norm, each as one kernel in which some threads of a block share a row."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from tensact.backends.cuda import launch, sources
from tensact.backends.cuda.allocation import empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.launch import Program, Strides
from tensact.backends.cuda.prelude import BLOCK
from tensact.backends.cuda.reduction import lanes_and_gap
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import NAMES
from tensact.tensors.layout import row_major
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.spec import Shape

# Threads past the last row take no elements, but must still reach each barrier.
_EACH = "for (int64 i = lane; i < own_length; i += lanes)"


def _over_rows(op: str, dtype: str, parameters: str, passes: str) -> Program:
    body = f"""
    __shared__ double shared[BLOCK];
    {sources.LANES}
    for (int64 tile = blockIdx.x; tile * width < rows; tile += gridDim.x) {{
        const int64 number = tile * width + slot, own_length = number < rows ? length : 0;
        int64 at[2] = {{}};
        if (own_length) advance(at, walk, number);
        const {dtype}* row = x + at[0];
        {dtype}* result = out + at[1];{passes}    }}
"""
    common = (
        f"{dtype}* out, const {dtype}* x, int64 rows, int64 length, int64 step, int64 out_step,"
        " int lanes, int gap, const Walk<2> walk"
    )
    return sources.program(f"{op}_{dtype}", common + parameters, body)


@cache
def _softmax_program(dtype: str, working: str) -> Program:
    passes = f"""
        {working} top = extreme<{working}>(false);
        {_EACH} top = maximum(top, widen(row[i * step]));
        top = cast<{working}>(
            shared_total<double, maximum>(shared, cast<double>(top), lane, lanes, gap));
        double total = 0;
        {_EACH} total += cast<double>(exponential(subtract(widen(row[i * step]), top)));
        total = shared_total<double, add>(shared, total, lane, lanes, gap);
        const auto sum = cast<{working}>(total);
        {_EACH} result[i * out_step] =
            cast<{dtype}>(divide(exponential(subtract(widen(row[i * step]), top)), sum));
"""
    return _over_rows("softmax", dtype, "", passes)


@cache
def _layer_norm_program(dtype: str) -> Program:
    """In double, so that a mean far from zero costs the deviations no digits."""
    terms = "".join(
        f", const {dtype}* {name}, int64 {name}_step, double {name}_number"
        for name in ("weight", "bias")
    )
    passes = f"""
        double total = 0;
        {_EACH} total += cast<double>(row[i * step]);
        const double mean = shared_total<double, add>(shared, total, lane, lanes, gap) / length;
        double drift = 0, squares = 0;  // The drift is what rounding left out of the mean.
        {_EACH} {{
            const double deviation = cast<double>(row[i * step]) - mean;
            drift += deviation;
            squares = add_square(squares, deviation);
        }}
        drift = shared_total<double, add>(shared, drift, lane, lanes, gap) / length;
        squares = shared_total<double, add>(shared, squares, lane, lanes, gap) / length;
        const double scale = reciprocal_root(maximum(squares - drift * drift, 0.0) + eps);
        {_EACH} {{
            const double w = weight ? cast<double>(weight[i * weight_step]) : weight_number;
            const double b = bias ? cast<double>(bias[i * bias_step]) : bias_number;
            const double normal = (cast<double>(row[i * step]) - mean - drift) * scale;
            result[i * out_step] = cast<{dtype}>(normal * w + b);
        }}
"""
    return _over_rows("layer_norm", dtype, f"{terms}, double eps", passes)


@lru_cache(maxsize=1024)
def _rows(shape: Shape, strides: Strides, axis: int) -> tuple[tuple[int], tuple[Any, ...]]:
    """The grid, and the arguments that follow the addresses."""
    axes = launch.axes_of(shape, (strides, row_major(shape).strides))
    along = length, steps = axes.pop(axis)
    kept, rows = launch.merged(axes, 2), row_major(shape).size // length
    lanes, gap = lanes_and_gap(kept, [along])
    arguments = (
        *map(np.int64, (rows, length, *steps)),
        *map(np.int32, (lanes, gap)),
        launch.walk_argument(kept),
    )
    return launch.grid_of(launch.ceil_div(rows, BLOCK // lanes)), arguments


def _normalised(plan: Plan, program: Program, axis: int, x: DeviceArray, *more: Any) -> DeviceArray:
    out = empty(plan.result)
    if plan.result.size:
        grid, arguments = _rows(x.shape, x.layout.strides, axis)
        program.launch(grid, (np.uint64(out.address), np.uint64(x.address), *arguments, *more))
    return out


def _softmax(plan: Plan) -> Kernel:
    program = _softmax_program(NAMES[plan.dtype], NAMES[dtypes.working_dtype(plan.dtype)])
    return lambda x: _normalised(plan, program, plan.attributes[0], x)


def _term(value: Any) -> tuple[Any, ...]:
    if isinstance(value, DeviceArray):
        return np.uint64(value.address), np.int64(value.layout.strides[0]), np.float64(0)
    return np.uint64(0), np.int64(0), np.float64(value)


def _layer_norm(plan: Plan) -> Kernel:
    program, eps = _layer_norm_program(NAMES[plan.dtype]), np.float64(plan.attributes[0])
    return lambda x, weight, bias: _normalised(
        plan, program, -1, x, *_term(weight), *_term(bias), eps
    )


BINDERS: dict[ops.Op, Callable[[Plan], Kernel]] = {
    ops.SOFTMAX: _softmax,
    ops.LAYER_NORM: _layer_norm,
}
