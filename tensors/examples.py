"""A typical plan for each op on a given tensor, which the selector measures and explains."""

import math
from typing import TypeAlias

from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import DType
from tensact.tensors.plan import Attributes, Plan
from tensact.tensors.spec import WEAK_SPECS, Shape, Spec, spec_of

_Examples: TypeAlias = dict[ops.Op, tuple[tuple[Spec, ...], Attributes]]

_NUMBER = WEAK_SPECS[int]
_UNARY = (
    *(ops.UPLOAD, ops.COPY, ops.NORM_SQUARED, ops.LOGICAL_NOT),
    *(ops.NEGATIVE, ops.CONJ, ops.REAL, ops.IMAG, ops.ABS, ops.SIGN),
    *(ops.SQRT, ops.RSQRT, ops.EXP, ops.EXPM1, ops.LOG, ops.LOG1P),
    *(ops.SIN, ops.COS, ops.TANH, ops.ERF),
)
_REDUCTIONS = (ops.MAX, ops.MIN, ops.MEAN, ops.SUM_SQUARES, ops.ARGMAX, ops.ARGMIN)
_ON_MATRICES = (ops.DIAGONAL, ops.TRIL, ops.TRIU)


def example_plan(op: ops.Op, shape: Shape, dtype: DType) -> Plan:
    """Its other tensors are like the given one, and its scalars are Python integers.

    A tensor of too low a rank for the op is given leading axes of length 1.
    """
    x = spec_of(shape, dtype)
    examples = _of_any_rank(x) | _along_an_axis(spec_of(shape or (1,), dtype))
    if op in _ON_MATRICES:
        matrix = spec_of((1,) * (2 - len(shape)) + shape, dtype)
        examples[op] = (matrix,), (0, -2, -1)[: len(op.attributes)]
    operands, attributes = examples.get(op, ((x, x), ()))
    return Plan(op, attributes, False, *operands)


def _of_any_rank(x: Spec) -> _Examples:
    shape, dtype, rank = x.shape, x.dtype, len(x.shape)
    starts = (_NUMBER,) * rank
    return {
        **dict.fromkeys(_UNARY, ((x,), ())),
        **dict.fromkeys(_REDUCTIONS, ((x,), (None, False))),
        **dict.fromkeys((ops.SUM, ops.PROD), ((x,), (None, None, False))),
        **dict.fromkeys((ops.ZEROS, ops.ONES), ((), (shape, dtype))),
        ops.FULL: ((_NUMBER,), (shape, dtype)),
        ops.ARANGE: ((), (0, math.prod(shape), 1, dtype)),
        ops.ASTYPE: ((x,), (dtype,)),
        ops.WHERE: ((spec_of(shape, dtypes.BOOL), x, x), ()),
        ops.CLIP: ((x, _NUMBER, _NUMBER), ()),
        ops.AXPBY: ((_NUMBER, x, _NUMBER, x), ()),
        ops.GET_ELEMENT: ((x, _NUMBER), ()),
        ops.SET_ELEMENT: ((x, _NUMBER, _NUMBER), ()),
        ops.STACK: ((x, x), (0,)),
        ops.PAD: ((x, WEAK_SPECS[bool]), ((1,) * rank, (1,) * rank, (0,) * rank)),
        ops.DYNAMIC_SLICE: ((x, *starts), (shape,)),
        ops.DYNAMIC_UPDATE_SLICE: ((x, x, *starts), ()),
        ops.GELU: ((x,), ("none",)),
    }


def _along_an_axis(x: Spec) -> _Examples:
    shape, last = x.shape, len(x.shape) - 1
    # One index for each row, and StableHLO's dimension numbers for picking whole rows by them.
    indices = spec_of(shape[:1], dtypes.INT64)
    rows = (tuple(range(1, last + 1)), (0,), (0,), 1, (), ())
    batch = tuple(range(last - 1))
    return {
        ops.MATMUL: ((x, spec_of(shape[:-2] + shape[:-3:-1], x.dtype)), ()),
        ops.DOT_GENERAL: ((x, x), ((((last,), (last,)), (batch, batch)), False, False, 1, 0)),
        ops.EMBED_DIAGONAL: ((x,), (0, -2, -1)),
        ops.CONCAT: ((x, x), (0,)),
        ops.TAKE: ((x, indices), (0,)),
        ops.GATHER: ((x, indices), (*rows, (1, *shape[1:]))),
        ops.SCATTER_ADD: ((x, indices, x), rows),
        ops.SOFTMAX: ((x,), (-1,)),
        ops.LAYER_NORM: ((x, _NUMBER, _NUMBER), (1e-5,)),
    }
