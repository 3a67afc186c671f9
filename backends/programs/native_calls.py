"""Finds the native call for a step that is no loop. NumPy's inner loops and CSR are here."""

import ctypes
import math
from functools import cache

import numpy as np
from numpy.linalg import _umath_linalg

from tensact.backends.cpu import scans, sparse
from tensact.backends.cpu.generator.code_cache import ScanForm, TapeForm, code_for
from tensact.backends.programs import neural_calls
from tensact.backends.programs.call_words import MAX_WORK, NativeCall, Word
from tensact.backends.programs.pick_calls import is_pick, pick_call
from tensact.backends.programs.pieces import Source, Window
from tensact.tensors import dtypes, ops
from tensact.tensors.layout import Layout, broadcast_strides
from tensact.tensors.plan import Plan
from tensact.tensors.routines.definition import function_named
from tensact.tensors.routines.templates import OPERAND

_BLAS_DTYPES = (dtypes.FLOAT32, dtypes.FLOAT64, dtypes.COMPLEX64, dtypes.COMPLEX128)


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`, which is part of NumPy's C ABI."""

    _fields_ = (
        ("header", ctypes.c_byte * object.__basicsize__),
        *((name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")),
        *((name, ctypes.POINTER(ctypes.c_ssize_t)) for name in ("functions", "data")),
        ("ntypes", ctypes.c_int),
    )


@cache
def _inner_loop(ufunc: np.ufunc, types: str) -> tuple[int, int] | None:
    """The address of the loop, which needs no GIL, and that of its data."""
    fields = _Ufunc.from_address(id(ufunc))
    is_as_known = (fields.nin, fields.nout, fields.ntypes) == (ufunc.nin, ufunc.nout, ufunc.ntypes)
    if not is_as_known or types not in ufunc.types or not fields.functions:
        return None
    at = ufunc.types.index(types)
    return (loop, fields.data[at] if fields.data else 0) if (loop := fields.functions[at]) else None


def _ufunc_call(
    ufunc: np.ufunc,
    plan: Plan,
    arrays: list[Window],
    lengths: list[int],
    strides: list[int],
    is_guarded: bool = False,
) -> NativeCall | None:
    """All the arrays have one dtype, and `strides` count its elements."""
    dtype = plan.result.dtype
    if any(spec.dtype != dtype for spec in plan.inputs):
        return None
    loop = _inner_loop(ufunc, f"{dtype.char * len(plan.inputs)}->{dtype.char}")
    if loop is None:
        return None
    head: list[Word] = [*loop, arrays[-1] if is_guarded else 0, len(arrays), len(lengths)]
    steps = [stride * dtype.itemsize for stride in strides]
    return NativeCall(code_for(TapeForm("ufunc_caller")), [*head, *arrays, *lengths, *steps])


def _matmul(plan: Plan, arrays: list[Window]) -> NativeCall | None:
    x, y, _ = (array.layout for array in arrays)
    if max(len(x.shape), len(y.shape)) > 3 or plan.dtype not in _BLAS_DTYPES:
        return None
    if len(y.shape) == 1:
        y = Layout((*y.shape, 1), (*y.strides, 0), 0)
    x_shape, y_shape = ((1,) * (3 - len(each.shape)) + each.shape for each in (x, y))
    (_, rows, inner), columns, batch = x_shape, y_shape[2], max(x_shape[0], y_shape[0])
    if batch * rows * inner * columns > MAX_WORK:
        return None
    left, right = (broadcast_strides(each.shape, each.strides, 3) for each in (x, y))
    strides = [left[0], right[0], rows * columns, *left[1:], *right[1:], columns, 1]
    return _ufunc_call(np.matmul, plan, arrays, [batch, rows, inner, columns], strides)


def _linear_algebra(name: str, plan: Plan, arrays: list[Window]) -> NativeCall | None:
    """A failure fills the result with NaN, which the guard finds."""
    matrix, *others = (array.layout for array in arrays)
    if len(matrix.shape) != 2 or matrix.size * matrix.shape[0] > MAX_WORK:
        return None
    if plan.result.dtype not in (dtypes.FLOAT64, dtypes.COMPLEX128) or len(others[0].shape) > 2:
        return None
    if name == "solve" and len(others[0].shape) == 1:
        name = "solve1"
    lengths = [1, matrix.shape[0], *(others[0].shape[1:] if name == "solve" else ())]
    strides = [0] * len(arrays) + [stride for x in (matrix, *others) for stride in x.strides]
    ufunc = getattr(_umath_linalg, "cholesky_lo" if name == "cholesky" else name)
    return _ufunc_call(ufunc, plan, arrays, lengths, strides, is_guarded=True)


def _elementwise(ufunc: np.ufunc, plan: Plan, arrays: list[Window]) -> NativeCall | None:
    size, runs = plan.result.size, [array.layout.runs() or [(1, 0)] for array in arrays]
    if size > MAX_WORK or plan.result.dtype not in _BLAS_DTYPES:
        return None
    if any(len(each) > 1 or each[0][0] not in (1, size) for each in runs):
        return None
    return _ufunc_call(ufunc, plan, arrays, [size], [each[0][1] for each in runs])


def _csr_product(plan: Plan, arrays: list[Window], has_threads: bool) -> NativeCall | None:
    form, (data, _, indptr, _) = sparse.product_form(plan), plan.inputs
    wanted = form.dtype, form.index_dtype, form.index_dtype, form.dtype, form.dtype
    if wanted != tuple(spec.dtype for spec in (*plan.inputs, plan.result)):
        return None
    rows, width = indptr.size - 1, math.prod(plan.result.shape[1:])
    is_split = has_threads and (data.size + rows) * width > MAX_WORK
    if is_split or not all(array.layout.is_compact for array in arrays):
        return None
    words: list[Word] = [*arrays, data.size, plan.attributes[0], width, 0, rows]
    return NativeCall(code_for(form), words, accumulates=plan.attributes[1])


def _running_sums(plan: Plan, arrays: list[Window]) -> NativeCall | None:
    (x,) = plan.inputs
    if not (scans.runs_along_rows(plan) and arrays[0].layout.is_compact):
        return None
    words: list[Word] = [*arrays, x.size // x.shape[-1], x.shape[-1]]
    return NativeCall(code_for(ScanForm("running_sums", x.dtype)), words)


def native_call(
    plan: Plan, sources: list[Source], result: Window | None, has_threads: bool
) -> NativeCall | None:
    """For a plan that makes one new result, or none. It compiles what the call needs."""
    if is_pick(plan):
        return pick_call(plan, sources, result)
    if result is None:
        return None
    op, arrays = plan.op, [*(x for x in sources if isinstance(x, Window)), result]
    if not all(array.layout.size for array in arrays):
        return None
    if op in neural_calls.CALLS and (call := neural_calls.CALLS[op](plan, sources, result)):
        return call
    if len(arrays) <= len(sources):
        return None
    if op is ops.DOT_GENERAL:
        numbers, *options = plan.attributes
        ranks = [len(spec.shape) for spec in plan.inputs]
        is_plain = numbers == (((ranks[0] - 1,), (0,)), ((), ())) and max(ranks) < 3
        return _matmul(plan, arrays) if is_plain and options == [0, 0, 1, 0] else None
    if op is ops.MATMUL:
        return _matmul(plan, arrays)
    if op is ops.CSR_MATMUL:
        return _csr_product(plan, arrays, has_threads)
    if op is ops.CUMULATIVE_SUM:
        return _running_sums(plan, arrays)
    if op is ops.ATAN2:
        return _elementwise(np.arctan2, plan, arrays)
    if not op.name.startswith("numpy.") or plan.attributes[0] != (
        (OPERAND,) * len(sources),
        (),
    ):
        return None
    package, _, name = op.name.rpartition(".")
    if package == "numpy.linalg" and name in ("cholesky", "inv", "solve"):
        return _linear_algebra(name, plan, arrays)
    function = function_named(op.name)
    is_elementwise = isinstance(function, np.ufunc) and not function.signature
    return _elementwise(function, plan, arrays) if is_elementwise else None
