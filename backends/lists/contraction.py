"""matmul and dot_general in plain Python. Floats accumulate in double and are rounded once."""

import math
import operator
from collections.abc import Callable

from tensact.backends.lists.loading import gather, loader, rounding, zero_of
from tensact.tensors import ops
from tensact.tensors.contraction import Matrices, product_of
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.layout import permuted, row_major
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.rounding import ListMap, Values
from tensact.tensors.spec import Shape, Spec, spec_of


def _matrices(spec: Spec, matrices: Matrices, batch: Shape, dtype: DType) -> ListMap:
    """Gives an operand as one row-major matrix for each index of `batch`."""
    load = loader(spec_of(matrices.shape, spec.dtype), dtype, batch + matrices.shape[-2:])
    layout = permuted(row_major(spec.shape), matrices.order)
    return load if layout.is_compact else lambda values: load(gather(values, layout))


def _sums(plan: Plan) -> Callable[[Values, Values], Values]:
    """The product, unrounded. Lists are always compact, so one contraction plan serves."""
    x, y = plan.inputs
    if not plan.result.size:
        return lambda left, right: []
    numbers = plan.attributes[0] if plan.op is ops.DOT_GENERAL else None
    product = product_of(numbers, *row_major(x.shape)[:2], *row_major(y.shape)[:2])
    batch, (rows, columns), inner = product.shape[:-2], product.shape[-2:], product.inner
    load_x = _matrices(x, product.left, batch, plan.dtype)
    load_y = _matrices(y, product.right, batch, plan.dtype)
    count, zero, multiply = math.prod(batch), zero_of(plan.dtype), operator.mul

    def sums(left: Values, right: Values) -> Values:
        left, right = load_x(left), load_y(right)
        result: Values = []
        for matrix in range(count):
            block = right[matrix * inner * columns : (matrix + 1) * inner * columns]
            by_column = [block[column::columns] for column in range(columns)]
            for at in range(matrix * rows, (matrix + 1) * rows):
                row = left[at * inner : (at + 1) * inner]
                result += [sum(map(multiply, row, column), zero) for column in by_column]
        return result

    return sums


def _matmul(plan: Plan) -> Kernel:
    sums, finish = _sums(plan), rounding(plan.dtype)
    return lambda x, y: finish(sums(x, y))


def _dot_general(plan: Plan) -> Kernel:
    sums, finish = _sums(plan), rounding(plan.dtype)
    _, conj_x, conj_y, alpha, beta = plan.attributes
    conj_x = conj_x and KINDS[plan.inputs[0].dtype] == "c"
    conj_y = conj_y and KINDS[plan.inputs[1].dtype] == "c"

    def dot_general(x: Values, y: Values, out: Values | None = None) -> Values:
        x = list(map(complex.conjugate, x)) if conj_x else x
        y = list(map(complex.conjugate, y)) if conj_y else y
        result = _scaled(alpha, sums(x, y))
        if out is None:
            return finish(result)
        if beta != 0:
            result = list(map(operator.add, result, _scaled(beta, out)))
        out[:] = finish(result)
        return out

    return dot_general


def _scaled(factor: complex, values: Values) -> Values:
    # Even 1 would turn a complex infinity into NaN.
    return values if factor == 1 else [factor * value for value in values]


BINDERS: dict[ops.Op, Callable[[Plan], Kernel]] = {
    ops.MATMUL: _matmul,
    ops.DOT_GENERAL: _dot_general,
}
