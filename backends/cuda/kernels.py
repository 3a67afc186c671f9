"""Binds a plan to CUDA's native kernel for its op, or else to the op's library call.

What is bound launches on the current stream, and each result is new and compact. Only a take
waits for the stream, and only if the host has not seen its indices.
"""

from collections.abc import Callable
from functools import partial

from tensact.backends.cuda import formulas, linear, matmul, sparse
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.attention import bind_attention
from tensact.backends.cuda.library import CupyLibrary
from tensact.backends.cuda.lookup import bind_take
from tensact.backends.cuda.norms import bind_rms_norm
from tensact.backends.cuda.scatter import add_in_order
from tensact.backends.cuda.single_ops import SingleOp, converted, copier
from tensact.tensors import dtypes, ops
from tensact.tensors.contraction import ContractionCache
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.layout import element_of
from tensact.tensors.ops.creation import spaced
from tensact.tensors.ops.gather import scattered
from tensact.tensors.ops.reduction import reduced_axes
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.spec import WEAK_SPECS, spec_of

_LONGEST_JOINED_STRIDE = 2**31


def _elementwise(plan: Plan) -> OpFunction:
    if formulas.is_left_to_cupy(plan.op, plan.dtype):
        return CupyLibrary().bind(plan)
    op = formulas.GELU_FORMS[plan.attributes[0]] if plan.op is ops.GELU else plan.op
    compute = SingleOp(op, plan.inputs, plan.dtype, plan.result, disjoint=op.disjoint)
    destination = plan.destination
    if destination is None:
        return compute.new
    count, into = len(plan.inputs), compute.into
    return lambda *operands: into(operands[destination], operands[:count])


def _copy(plan: Plan) -> OpFunction:
    return copier(plan.inputs[0], plan.result).new


def _constant(value: int, plan: Plan) -> OpFunction:
    return partial(copier(WEAK_SPECS[int], plan.result).new, value)


def _assign(plan: Plan) -> OpFunction:
    into = copier(plan.inputs[1], plan.result).into
    return lambda destination, value: into(destination, (value,))


def _arange(plan: Plan) -> OpFunction:
    return CupyLibrary().bind_call(plan, partial(spaced, plan.result.size))


def _join(plan: Plan) -> OpFunction:
    """Given many parts, CuPy cuts strides to 32 bits. So a part with longer ones is copied."""
    join = CupyLibrary().bind(plan)

    def within_reach(x: DeviceArray) -> DeviceArray:
        longest = max(map(abs, x.layout.strides), default=0) * x.dtype.itemsize
        return x if longest < _LONGEST_JOINED_STRIDE else converted(x, x.dtype)

    return lambda *parts: join(*map(within_reach, parts))


def _scatter_add(plan: Plan) -> OpFunction:
    return CupyLibrary().bind_call(plan, partial(scattered, add_at=add_in_order))


def _element(array: DeviceArray, position: int) -> DeviceArray:
    """The rank-0 view at a row-major position."""
    return array.under(element_of(array.layout, position))


def _get_element(plan: Plan) -> OpFunction:
    new = copier(plan.result, plan.result).new
    return lambda x, position: new(_element(x, position))


def _set_element(plan: Plan) -> OpFunction:
    into = copier(plan.inputs[2], spec_of((), plan.dtype)).into
    return lambda destination, position, value: into(_element(destination, position), (value,))


def _reduction(plan: Plan) -> OpFunction:
    shape, axis = plan.inputs[0].shape, plan.attributes[0] if plan.attributes else None
    reduce = plan.op, shape, reduced_axes(plan.op.name, shape, axis)
    return SingleOp(ops.COPY, plan.inputs, plan.dtype, plan.result, reduce=reduce).new


def _vdot(plan: Plan) -> OpFunction:
    shape = plan.inputs[0].shape
    double = dtypes.COMPLEX128 if KINDS[plan.dtype] == "c" else dtypes.FLOAT64
    reduce = ops.SUM, shape, range(len(shape))
    return SingleOp(formulas.VDOT_TERM, plan.inputs, double, plan.result, reduce=reduce).new


_BINDERS: dict[ops.Op, Callable[[Plan], OpFunction]] = {
    **dict.fromkeys(formulas.ELEMENTWISE, _elementwise),
    **dict.fromkeys(formulas.REDUCTIONS, _reduction),
    ops.GELU: _elementwise,
    ops.UPLOAD: lambda plan: lambda array: array,  # The executor has copied it to the GPU.
    ops.ZEROS: partial(_constant, 0),
    ops.ONES: partial(_constant, 1),
    ops.FULL: _copy,
    ops.ASTYPE: _copy,
    ops.COPY: _copy,
    ops.ASSIGN: _assign,
    ops.GET_ELEMENT: _get_element,
    ops.SET_ELEMENT: _set_element,
    ops.VDOT: _vdot,
    ops.NORM_SQUARED: _reduction,
    ops.LINEAR: linear.bind_linear,
    ops.RMS_NORM: bind_rms_norm,
    ops.ATTENTION: bind_attention,
    **sparse.BINDERS,
    # These go to CuPy, with a correction.
    ops.ARANGE: _arange,
    ops.CONCAT: _join,
    ops.STACK: _join,
    ops.TAKE: bind_take,
    ops.SCATTER_ADD: _scatter_add,
}


def only_launches(plan: Plan, is_compact: bool) -> bool:
    """Whether the op is known to queue nothing but our own kernels, and not to wait.

    `is_compact` says that all its operands are.
    """
    op = plan.op
    if op in (ops.MATMUL, ops.DOT_GENERAL):
        return matmul.only_launches(plan)
    if op is ops.LINEAR:
        return linear.only_launches(plan)
    if op is ops.CSR_MATMUL:
        return is_compact and sparse.only_launches(plan)
    if _BINDERS.get(op) is _elementwise:
        return not formulas.is_left_to_cupy(op, plan.dtype)
    return _BINDERS.get(op) in (_reduction, _vdot, _copy, _assign, bind_rms_norm, bind_attention)


def lasting_operands(plan: Plan) -> tuple[int, ...]:
    """The positions of its weights and caches, which most callers give again at each call."""
    if plan.op in (ops.MATMUL, ops.DOT_GENERAL):
        position = matmul.weight_position(plan)
        return () if position is None else (position,)
    return {ops.LINEAR: (1, 2, 3), ops.RMS_NORM: (1,), ops.ATTENTION: (1, 2)}.get(plan.op, ())


def number_dtype(plan: Plan) -> DType | None:
    """If the op takes an array of rank 0 in place of each number, that array's dtype."""
    if plan.op is ops.ATTENTION:
        return dtypes.INT64
    return dtypes.working_dtype(plan.dtype) if plan.op in (ops.LINEAR, ops.RMS_NORM) else None


def bind(plan: Plan, contractions: ContractionCache | None = None) -> OpFunction | None:
    """A function of DeviceArrays and numbers. None if the op has only a composite here."""
    if plan.op in (ops.MATMUL, ops.DOT_GENERAL):
        return matmul.bind_contraction(plan, contractions or ContractionCache())
    if plan.op in _BINDERS:
        return _BINDERS[plan.op](plan)
    return None if plan.op.has_only_composite else CupyLibrary().bind(plan)
