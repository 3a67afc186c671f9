"""The CSR ops on CUDA. One thread adds each element's terms, in the CPU's order."""

import math
from functools import cache, partial
from typing import Any

import numpy as np

from tensact.backends.cuda import launch
from tensact.backends.cuda.library import CupyLibrary
from tensact.backends.cuda.prelude import BLOCK
from tensact.backends.cuda.scatter import add_in_order
from tensact.tensors import ops
from tensact.tensors.ops.sparse import densified, entry_rows
from tensact.tensors.plan import OpFunction, Plan


@cache
def row_sums(dtype: str, index: str) -> launch.Program:
    """Every index is checked as it is read, so no contents of the arrays lead outside them."""
    parameters = (
        f"{dtype}* out, const {dtype}* data, const {index}* indices, const {index}* indptr,"
        f" const {dtype}* x, int64 size, int64 width, int64 count, int64 columns"
    )
    body = f"""
    for (int64 i = THREAD; i < size; i += THREADS) {{
        const int64 row = i / width, start = indptr[row], stop = indptr[row + 1];
        {dtype} total{{}};
        for (int64 n = start < 0 ? 0 : start; n < stop && n < count; ++n) {{
            const int64 column = indices[n];
            if (column >= 0 && column < columns)
                total = add(total, multiply(data[n], x[column * width + i % width]));
        }}
        out[i] = total;
    }}
"""
    return launch.kernel_program(f"row_sums_{dtype}_{index}", parameters, body)


def _product(
    xp: Any, data: Any, indices: Any, indptr: Any, x: Any, columns: int, transposed: bool
) -> Any:
    shape = (columns if transposed else indptr.size - 1, *x.shape[1:])
    if not data.size or not x.size:
        return xp.zeros(shape, x.dtype)
    data, indices, indptr, x = map(xp.ascontiguousarray, (data, indices, indptr, x))
    if transposed:  # Atomic additions would need no sort, but would vary from run to run.
        order = xp.argsort(indices, kind="stable")
        starts = xp.searchsorted(indices[order], xp.arange(columns + 1, dtype=np.int64))
        data, indices, indptr = data[order], entry_rows(xp, indptr, data.size)[order], starts
    out = xp.empty(shape, x.dtype)
    sizes = map(np.int64, (out.size, math.prod(shape[1:]), data.size, x.shape[0]))
    grid = launch.grid_of(launch.ceil_div(out.size, BLOCK))
    program = row_sums(x.dtype.name, indices.dtype.name)
    program.launch(grid, (out, data, indices, indptr, x, *sizes))
    return out


def only_launches(plan: Plan) -> bool:
    """Whether a product of compact operands leaves CuPy nothing to compute."""
    _, transposed = plan.attributes
    return not transposed and all(spec.size for spec in (*plan.inputs, plan.result))


def _bind(call: Any, plan: Plan) -> OpFunction:
    return CupyLibrary().bind_call(plan, call)


BINDERS = {
    ops.CSR_MATMUL: partial(_bind, _product),
    ops.CSR_TO_DENSE: partial(_bind, partial(densified, add_at=add_in_order)),
}
