"""matmul in plain Python. Floats accumulate in double and are rounded once."""

import math
import operator

from tensact.backends.lists.loading import gather, loader, rounding, zero_of
from tensact.tensors.contraction import Matrices, product_of
from tensact.tensors.dtypes import DType
from tensact.tensors.layout import permuted, row_major
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.rounding import ListMap, Values
from tensact.tensors.spec import Shape, Spec, spec_of


def _matrices(spec: Spec, matrices: Matrices, batch: Shape, dtype: DType) -> ListMap:
    """Gives an operand as one row-major matrix for each index of `batch`."""
    load = loader(spec_of(matrices.shape, spec.dtype), dtype, batch + matrices.shape[-2:])
    layout = permuted(row_major(spec.shape), matrices.order)
    return load if layout.is_compact else lambda values: load(gather(values, layout))


def bind_matmul(plan: Plan) -> OpFunction:
    """Lists are always compact, so the product is worked out once, here, and needs no cache."""
    x, y = plan.inputs
    if not plan.result.size:
        return lambda left, right: []
    product = product_of(None, *row_major(x.shape)[:2], *row_major(y.shape)[:2])
    batch, (rows, columns), inner = product.shape[:-2], product.shape[-2:], product.inner
    load_x = _matrices(x, product.left, batch, plan.dtype)
    load_y = _matrices(y, product.right, batch, plan.dtype)
    count, zero, multiply = math.prod(batch), zero_of(plan.dtype), operator.mul
    finish = rounding(plan.dtype)

    def matmul(left: Values, right: Values) -> Values:
        left, right = load_x(left), load_y(right)
        result: Values = []
        for matrix in range(count):
            block = right[matrix * inner * columns : (matrix + 1) * inner * columns]
            by_column = [block[column::columns] for column in range(columns)]
            for at in range(matrix * rows, (matrix + 1) * rows):
                row = left[at * inner : (at + 1) * inner]
                result += [sum(map(multiply, row, column), zero) for column in by_column]
        return finish(result)

    return matmul
