"""Chooses how the CPU computes a plan: by a native kernel, or else by the op's library call.

Operands are NumPy arrays and Python numbers. Every result is new and compact.
"""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from tensact.backends.cpu import (
    attention,
    contraction,
    elementwise,
    neural,
    reduction,
    single_loops,
    sparse,
    vectors,
    weights,
)
from tensact.backends.cpu.conversion import WARM_FROM, convert, convert_into
from tensact.backends.cpu.library import NumpyLibrary
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import ops
from tensact.tensors.aliasing import COPIED_UP_TO, needs_copy_before
from tensact.tensors.contraction import ContractionCache
from tensact.tensors.dtypes import INT64, HostArray
from tensact.tensors.ops.creation import spaced
from tensact.tensors.plan import OpFunction, Plan

# Without the search for `__array_function__`, which is a third of a small call.
_concatenate = inspect.unwrap(np.concatenate)


def _full(plan: Plan) -> OpFunction:
    shape, dtype = plan.result.shape, plan.dtype

    def full(value: Any = 1) -> HostArray:
        result = np.empty(shape, dtype)
        result.fill(value)
        return result

    return full


def _arange(plan: Plan) -> OpFunction:
    if plan.dtype == INT64 and plan.attributes[0] == 0 and plan.attributes[2] == 1:
        return partial(np.arange, plan.result.size, dtype=INT64)

    def arange() -> HostArray:
        values: HostArray = spaced(plan.result.size, np, *plan.attributes)
        return values if values.dtype == plan.dtype else convert(values, plan.dtype)

    return arange


def _is_plain_copy(plan: Plan) -> bool:
    """Whether the op moves so few elements, with no conversion, that NumPy's copy is quickest."""
    for spec in plan.inputs:
        if spec.dtype != plan.dtype:
            return False
    return plan.result.size < WARM_FROM


def _joined(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    """concat and stack. NumPy's own use one thread, and keep a transposed operand's order."""
    shape, dtype = plan.result.shape, plan.dtype
    axis = plan.attributes[0] % len(shape)
    is_plain = _is_plain_copy(plan)
    if is_plain and plan.op is ops.CONCAT:
        concatenate, empty = _concatenate, np.empty
        if len(shape) == 1:
            return lambda *parts: concatenate(parts)
        return lambda *parts: concatenate(parts, axis, empty(shape, dtype))
    places: Iterable[int | slice] = range(len(plan.inputs))
    if plan.op is ops.CONCAT:
        ends = accumulate((spec.shape[axis] for spec in plan.inputs), initial=0)
        places = starmap(slice, pairwise(ends))
    keys: list[Any] = [(*[slice(None)] * axis, place, ...) for place in places]

    def join(*parts: HostArray) -> HostArray:
        result = np.empty(shape, dtype)
        for part, key in zip(parts, keys, strict=True):
            if is_plain:
                result[key] = part
            else:
                convert_into(part, result[key], threads)
        return result

    return join


def _converted(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    if _is_plain_copy(plan):
        return np.ndarray.copy
    return partial(convert, dtype=plan.dtype, threads=threads)


def _copy_into(destination: HostArray, value: HostArray) -> None:
    destination[...] = value.copy() if needs_copy_before(value, destination) else value


def _copy_short_into(destination: HostArray, value: HostArray) -> None:
    destination[...] = value.copy()


def _assign(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    if plan.inputs[1].is_number:
        return np.ndarray.fill
    if _is_plain_copy(plan):
        return _copy_short_into if plan.inputs[1].size <= COPIED_UP_TO else _copy_into
    return lambda destination, value: convert_into(value, destination, threads)


def _get_element(plan: Plan) -> OpFunction:
    array, dtype = np.array, plan.dtype
    return lambda x, position: array(x.flat[position], dtype)


def _set_element(plan: Plan) -> OpFunction:
    dtype, is_number = plan.dtype, plan.inputs[2].is_number
    converts = plan.inputs[2].dtype != dtype

    def set_element(destination: HostArray, position: int, value: Any) -> None:
        if not is_number:
            value = (convert(value, dtype) if converts else value)[()]
        destination.flat[position] = value

    return set_element


_BINDERS: dict[ops.Op, Callable[[Plan], OpFunction]] = {
    ops.UPLOAD: lambda plan: lambda array: array,  # The op already carries a private copy.
    ops.ZEROS: lambda plan: partial(np.zeros, plan.result.shape, plan.dtype),
    ops.ONES: _full,
    ops.FULL: _full,
    ops.ARANGE: _arange,
    ops.GET_ELEMENT: _get_element,
    ops.SET_ELEMENT: _set_element,
}
_THREADED_BINDERS: dict[ops.Op, Callable[[Plan, ThreadPolicy], OpFunction | None]] = {
    ops.ASTYPE: _converted,
    ops.ASSIGN: _assign,
    ops.VDOT: vectors.bind_vdot,
    ops.NORM_SQUARED: vectors.bind_norm_squared,
    ops.AXPBY: vectors.bind_axpby,
    ops.COPY: _converted,
    ops.CONCAT: _joined,
    ops.STACK: _joined,
    ops.LINEAR: weights.bind_linear,
    ops.ATTENTION: attention.bind_attention,
    **sparse.BINDERS,
    **reduction.BINDERS,
    **neural.BINDERS,
}


def bind(
    plan: Plan, threads: ThreadPolicy, cache: ContractionCache | None = None
) -> OpFunction | None:
    if plan.op in contraction.BINDERS:
        return contraction.BINDERS[plan.op](plan, threads, cache or ContractionCache())
    if plan.op in _THREADED_BINDERS:
        return _THREADED_BINDERS[plan.op](plan, threads)
    if plan.op in _BINDERS:
        return _BINDERS[plan.op](plan)
    if plan.op.has_only_composite:
        return None
    if plan.op.kind is ops.Kind.ELEMENTWISE and plan.op.library is None:
        return single_loops.bind(plan, threads, elementwise.bind(plan, threads))
    return NumpyLibrary(threads, plan.result.size).bind(plan)
