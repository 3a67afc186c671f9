"""A typical plan for each op on a given tensor, which the selector measures and explains."""

import math

from tensact.tensors import ops
from tensact.tensors.dtypes import DType
from tensact.tensors.plan import Attributes, Plan
from tensact.tensors.spec import WEAK_SPECS, Shape, Spec, spec_of


def example_plan(op: ops.Op, shape: Shape, dtype: DType) -> Plan:
    """Its other tensors are like the given one, and its scalars are Python integers."""
    x, number = spec_of(shape, dtype), WEAK_SPECS[int]
    if op is ops.MATMUL:
        x = spec_of(shape or (1,), dtype)
        return Plan(op, (), False, x, spec_of(x.shape[:-2] + x.shape[:-3:-1], dtype))
    unary: tuple[tuple[Spec, ...], Attributes] = ((x,), ())
    examples: dict[ops.Op, tuple[tuple[Spec, ...], Attributes]] = {
        **dict.fromkeys((ops.UPLOAD, ops.NEGATIVE, ops.SQRT, ops.NORM_SQUARED), unary),
        **dict.fromkeys((ops.ZEROS, ops.ONES), ((), (shape, dtype))),
        ops.FULL: ((number,), (shape, dtype)),
        ops.ARANGE: ((), (0, math.prod(shape), 1, dtype)),
        ops.ASTYPE: ((x,), (dtype,)),
        ops.SUM: ((x,), (None, None, False)),
        ops.AXPBY: ((number, x, number, x), ()),
        ops.GET_ELEMENT: ((x, number), ()),
        ops.SET_ELEMENT: ((x, number, number), ()),
    }
    operands, attributes = examples.get(op, ((x, x), ()))
    return Plan(op, attributes, False, *operands)
