"""scatter_add's sums. CuPy's `add.at` uses atomics, so its result would vary from run to run."""

from functools import cache
from typing import Any

import numpy as np

from tensact.backends.cuda import launch
from tensact.backends.cuda.prelude import BLOCK
from tensact.backends.cuda.provider import cupy


@cache
def ordered_sum(dtype: str) -> launch.Program:
    """`order` sorts the updates by target. The thread at a target's first update adds them all."""
    parameters = (
        f"{dtype}* out, const {dtype}* values, const int64* targets, const int64* order,"
        " int64 size, int64 dropped"
    )
    body = f"""
    for (int64 i = THREAD; i < size; i += THREADS) {{
        const int64 target = targets[order[i]];
        if (target == dropped || (i && targets[order[i - 1]] == target)) continue;
        {dtype} total = out[target];
        for (int64 n = i; n < size && targets[order[n]] == target; ++n)
            total = add(total, values[order[n]]);
        out[target] = total;
    }}
"""
    return launch.kernel_program(f"ordered_sum_{dtype}", parameters, body)


def add_in_order(out: Any, targets: Any, values: Any) -> None:
    """NumPy's `add.at` for CuPy vectors, but that updates to the last element are dropped."""
    values, targets = map(cupy().ascontiguousarray, (values, targets))
    order = cupy().argsort(targets, kind="stable")
    grid = launch.grid_of(launch.ceil_div(order.size, BLOCK))
    sizes = np.int64(order.size), np.int64(out.size - 1)
    ordered_sum(out.dtype.name).launch(grid, (out, values, targets, order, *sizes))
