"""Measures the selector's cost table on this machine."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cpu.backend import CpuSession
from tensact.backends.lists import kernels as list_kernels
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import dtypes, ops
from tensact.tensors.costs import CostTable, Price, work_of
from tensact.tensors.dtypes import DType
from tensact.tensors.errors import Unsupported
from tensact.tensors.plan import example_plan
from tensact.tensors.spec import Shape, spec_of
from tensact.tensors.storage import to_list, to_strided

_GROUPS = (dtypes.FLOAT64, dtypes.FLOAT32, dtypes.INT64, dtypes.COMPLEX128)
# Each price is a straight line through two sizes, one where lists win and one where they lose.
_LENGTHS = (1, 64)
_MATRIX_SIDES = (1, 3)
_CALLS, _REPEATS = 40, 7


def calibrate() -> CostTable:
    prices = {}
    for dtype in _GROUPS:
        prices[dtype.name, "convert"] = _line([_time_conversion(dtype, n) for n in _LENGTHS])
        for row in {op.priced_as for op in ops.OPS.values() if op.priced_as} - {ops.UPLOAD.name}:
            op = ops.OPS[row]
            shapes = [(n, n) for n in _MATRIX_SIDES] if op is ops.MATMUL else zip(_LENGTHS)
            try:
                prices[dtype.name, row] = _line([_time_op(op, shape, dtype) for shape in shapes])
            except Unsupported:
                continue
    return CostTable(dict(sorted(prices.items())))


def _nanoseconds(call: Callable[[], Any]) -> float:
    # The quickest repeat is the one that other threads disturbed least.
    return min(_time_calls(call) for _ in range(_REPEATS)) / _CALLS


def _time_calls(call: Callable[[], Any]) -> int:
    start = time.perf_counter_ns()
    for _ in range(_CALLS):
        call()
    return time.perf_counter_ns() - start


def _time_conversion(dtype: DType, length: int) -> tuple[int, float, float]:
    array = np.ones(length, dtype)
    to_array = partial(to_strided, to_list(array), spec_of(array.shape, dtype))
    return length, _nanoseconds(partial(to_list, array)), _nanoseconds(to_array)


def _time_op(op: ops.Op, shape: Shape, dtype: DType) -> tuple[int, float, float]:
    plan = example_plan(op, shape, dtype)
    arrays: list[Any] = [0 if x.is_number else np.ones(x.shape, dtype) for x in plan.operands]
    plan.convert_scalars(arrays)
    lists = [to_list(value) if isinstance(value, np.ndarray) else value for value in arrays]
    as_list = _nanoseconds(partial(list_kernels.bind(plan), *lists))
    as_strided = _nanoseconds(partial(CpuSession(ThreadPolicy(1)).bind(plan), *arrays))
    return work_of(plan), as_list, as_strided


def _line(samples: list[tuple[int, float, float]]) -> Price:
    (little, *at_little), (much, *at_much) = samples
    terms = []
    for low, high in zip(at_little, at_much, strict=True):
        each = max(0.0, (high - low) / (much - little)) if much > little else 0.0
        terms += [round(max(0.0, low - each * little)), round(each, 1)]
    return Price(*terms)
