"""Kernels on NumPy arrays. Every result is new and compact."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cpu import contraction, lookup, neural, structure, vectors
from tensact.backends.cpu.conversion import convert, convert_into
from tensact.backends.threads import ThreadPolicy
from tensact.tensors import dtypes, ops
from tensact.tensors.contraction import ContractionCache
from tensact.tensors.dtypes import KINDS, DType, HostArray
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.rules.creation import arange_spacing

_UFUNCS: dict[ops.Op, np.ufunc] = {
    ops.ADD: np.add,
    ops.SUBTRACT: np.subtract,
    ops.MULTIPLY: np.multiply,
    ops.DIVIDE: np.divide,
    ops.NEGATIVE: np.negative,
    ops.SQRT: np.sqrt,
}


def _elementwise(ufunc: np.ufunc, plan: Plan) -> Kernel:
    shape, result, dtype, empty = plan.result.shape, plan.result.dtype, plan.dtype, np.empty
    arrays = {spec.dtype for spec in plan.inputs if not spec.is_number}
    if arrays == {dtype} and dtypes.NAMES[dtype] != "bfloat16":  # NumPy picks this loop unaided.
        if plan.has_out:
            return ufunc
        if ufunc.nin == 1:
            return lambda x: ufunc(x, empty(shape, result))
        return lambda x, y: ufunc(x, y, empty(shape, result))
    numbers = [spec.is_number for spec in plan.inputs]
    signature = (dtype,) * ufunc.nin + (result,)

    def promoting(*operands: Any) -> Any:
        pairs = zip(operands, numbers, strict=False)
        inputs = [np.array(x, dtype) if is_number else x for x, is_number in pairs]
        out = operands[-1] if plan.has_out else empty(shape, result)
        return ufunc(*inputs, out=out, signature=signature, casting="unsafe")

    return promoting


def bind_compact(plan: Plan) -> Kernel | None:
    """A bare ufunc, where compact operands make its own result compact and of the right dtype."""
    result = plan.result
    alike = all((x.shape, x.dtype) == (result.shape, result.dtype) for x in plan.operands)
    if alike and result.shape and dtypes.NAMES[result.dtype] != "bfloat16":
        return _UFUNCS.get(plan.op)
    return None


def _full(plan: Plan) -> Kernel:
    shape, dtype = plan.result.shape, plan.dtype

    def full(value: Any = 1) -> HostArray:
        result = np.empty(shape, dtype)
        result.fill(value)
        return result

    return full


def _arange(plan: Plan) -> Kernel:
    start, _, step, dtype = plan.attributes
    size = plan.result.size

    def integers() -> HostArray:
        # Arithmetic modulo 2**64 is exact for every integer dtype.
        values = np.arange(size, dtype=np.uint64)
        values *= step % 2**64
        values += start % 2**64
        return values.view(dtype) if dtype.itemsize == 8 else values.astype(dtype)

    def floats() -> HostArray:
        values = np.arange(size, dtype=np.float64)
        values *= arange_spacing(start, step)
        values += start
        return _as(values, dtype)

    return integers if KINDS[dtype] in "iu" else floats


def _as(array: HostArray, dtype: DType) -> HostArray:
    return array if array.dtype == dtype else convert(array, dtype)


def _assign(plan: Plan, threads: ThreadPolicy) -> Kernel:
    if plan.inputs[1].is_number:
        return np.ndarray.fill
    return lambda destination, value: convert_into(value, destination, threads)


def _get_element(plan: Plan) -> Kernel:
    dtype = plan.dtype
    return lambda x, position: np.array(x.flat[position], dtype)


def _set_element(plan: Plan) -> Kernel:
    dtype, is_number = plan.dtype, plan.inputs[2].is_number

    def set_element(destination: HostArray, position: int, value: Any) -> None:
        destination.flat[position] = value if is_number else _as(value, dtype)[()]

    return set_element


def _sum(plan: Plan) -> Kernel:
    axis, _, keepdims = plan.attributes
    shape, dtype, source = plan.result.shape, plan.dtype, plan.inputs[0].dtype
    working = dtypes.working_dtype(dtype)
    reduce: Callable[..., HostArray] = np.add.reduce
    if working == dtype and (source == dtype or (KINDS[source] in "biu" and KINDS[dtype] in "iu")):
        return lambda x: reduce(x, axis, dtype, np.empty(shape, dtype), keepdims)
    return lambda x: _as(
        reduce(_as(x, dtype), axis, working, np.empty(shape, working), keepdims), dtype
    )


_BINDERS: dict[ops.Op, Callable[[Plan], Kernel]] = {
    ops.UPLOAD: lambda plan: lambda array: array,  # The op already carries a private copy.
    ops.ZEROS: lambda plan: partial(np.zeros, plan.result.shape, plan.dtype),
    ops.ONES: _full,
    ops.FULL: _full,
    ops.ARANGE: _arange,
    **{op: partial(_elementwise, ufunc) for op, ufunc in _UFUNCS.items()},
    ops.GET_ELEMENT: _get_element,
    ops.SET_ELEMENT: _set_element,
    ops.SUM: _sum,
}
_THREADED_BINDERS: dict[ops.Op, Callable[[Plan, ThreadPolicy], Kernel]] = {
    ops.ASTYPE: lambda plan, threads: partial(convert, dtype=plan.dtype, threads=threads),
    ops.ASSIGN: _assign,
    ops.VDOT: vectors.bind_vdot,
    ops.NORM_SQUARED: vectors.bind_norm_squared,
    ops.AXPBY: vectors.bind_axpby,
    **structure.BINDERS,
    **lookup.BINDERS,
    **neural.BINDERS,
}


def bind(plan: Plan, threads: ThreadPolicy, cache: ContractionCache | None = None) -> Kernel:
    if plan.op in contraction.BINDERS:
        return contraction.BINDERS[plan.op](plan, threads, cache or ContractionCache())
    if plan.op in _THREADED_BINDERS:
        return _THREADED_BINDERS[plan.op](plan, threads)
    return _BINDERS[plan.op](plan)
