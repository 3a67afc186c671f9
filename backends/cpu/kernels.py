"""Kernels on NumPy arrays. Every result is new and compact."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cpu import (
    contraction,
    elementwise,
    neural,
    reduction,
    vectors,
)
from tensact.backends.cpu.conversion import convert, convert_into
from tensact.backends.cpu.library import NumpyLibrary
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import ops
from tensact.tensors.contraction import ContractionCache
from tensact.tensors.dtypes import KINDS, DType, HostArray
from tensact.tensors.ops.creation import arange_spacing
from tensact.tensors.plan import Kernel, Plan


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


def _converted(plan: Plan, threads: ThreadPolicy) -> Kernel:
    return partial(convert, dtype=plan.dtype, threads=threads)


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


_BINDERS: dict[ops.Op, Callable[[Plan], Kernel]] = {
    ops.UPLOAD: lambda plan: lambda array: array,  # The op already carries a private copy.
    ops.ZEROS: lambda plan: partial(np.zeros, plan.result.shape, plan.dtype),
    ops.ONES: _full,
    ops.FULL: _full,
    ops.ARANGE: _arange,
    ops.GET_ELEMENT: _get_element,
    ops.SET_ELEMENT: _set_element,
}
_THREADED_BINDERS: dict[ops.Op, Callable[[Plan, ThreadPolicy], Kernel]] = {
    ops.ASTYPE: _converted,
    ops.ASSIGN: _assign,
    ops.VDOT: vectors.bind_vdot,
    ops.NORM_SQUARED: vectors.bind_norm_squared,
    ops.AXPBY: vectors.bind_axpby,
    ops.COPY: _converted,
    **reduction.BINDERS,
    **neural.BINDERS,
}


def bind(plan: Plan, threads: ThreadPolicy, cache: ContractionCache | None = None) -> Kernel:
    if plan.op in contraction.BINDERS:
        return contraction.BINDERS[plan.op](plan, threads, cache or ContractionCache())
    if plan.op in _THREADED_BINDERS:
        return _THREADED_BINDERS[plan.op](plan, threads)
    if plan.op in _BINDERS:
        return _BINDERS[plan.op](plan)
    if plan.op.kind is ops.Kind.ELEMENTWISE and plan.op.library is None:
        return elementwise.bind(plan, threads)
    return NumpyLibrary(threads).bind(plan)
