"""softmax, layer_norm and gelu in plain Python. They compute in float64 and round once."""

import math
from collections.abc import Callable
from typing import Any

from tensact.backends.cpu import gelu_math
from tensact.tensors import ops
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.rounding import Values, rounder


def _softmax(plan: Plan) -> Kernel:
    shape, finish = plan.result.shape, rounder(plan.dtype) or list
    axis = plan.attributes[0] % len(shape)
    step, span = math.prod(shape[axis + 1 :]), math.prod(shape[axis:])

    def softmax(x: Values) -> Values:
        result = list(x)
        for block in range(0, len(x), span or 1):
            for first in range(block, block + step):
                line = slice(first, block + span, step)
                peak = max(x[line])
                powers = [math.exp(value - peak) for value in x[line]]
                total = math.fsum(powers)
                result[line] = [power / total for power in powers]
        return finish(result)

    return softmax


def _centred(row: Values) -> Values:
    mean = sum(row) / len(row)
    return [value - mean for value in row]


def _layer_norm(plan: Plan) -> Kernel:
    length, finish = plan.result.shape[-1], rounder(plan.dtype) or list
    (eps,) = plan.attributes

    def layer_norm(x: Values, *terms: Any) -> Values:
        weight, bias = (term if type(term) is list else [term] * length for term in terms)
        result: Values = []
        for first in range(0, len(x), length or 1):
            # The second round removes the first mean's rounding error.
            row = _centred(_centred(x[first : first + length]))
            deviation = math.sqrt(sum([value * value for value in row]) / length + eps)
            scale = 1 / deviation if deviation else math.inf
            result += [v * scale * w + b for v, w, b in zip(row, weight, bias, strict=True)]
        return finish(result)

    return layer_norm


def _gelu(plan: Plan) -> Kernel:
    function = gelu_math.gelu_tanh if plan.attributes == ("tanh",) else gelu_math.gelu
    finish = rounder(plan.dtype) or list
    return lambda x: finish(list(map(function, x)))


BINDERS: dict[ops.Op, Callable[[Plan], Kernel]] = {
    ops.SOFTMAX: _softmax,
    ops.LAYER_NORM: _layer_norm,
    ops.GELU: _gelu,
}
