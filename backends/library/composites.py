"""The composite ops in terms of a session's other ops, for a back end that lacks its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensact.backends.cpu.gelu_math import GELU_CUBIC, GELU_FLOOR, GELU_LINEAR
from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.errors import Unsupported
from tensact.tensors.operations import Operations
from tensact.tensors.plan import Attributes, plan_for
from tensact.tensors.spec import Spec, spec_of


def _softmax(s: Operations[Any], x: Any, axis: int) -> Any:
    powers = s.exp(s.subtract(x, s.max(x, axis=axis, keepdims=True)))
    return s.divide(powers, s.sum(powers, axis=axis, keepdims=True))


def _layer_norm(s: Operations[Any], x: Any, weight: Any, bias: Any, eps: float) -> Any:
    for _ in range(2):  # The second round removes the first mean's rounding error.
        x = s.subtract(x, s.mean(x, axis=-1, keepdims=True))
    variance = s.mean(s.multiply(x, x), axis=-1, keepdims=True)
    return s.add(s.multiply(s.divide(x, s.sqrt(s.add(variance, eps))), weight), bias)


def _gelu(s: Operations[Any], x: Any, approximate: str) -> Any:
    x = s.maximum(x, GELU_FLOOR)
    if approximate == "none":
        return s.multiply(s.multiply(x, 0.5), s.add(s.erf(s.multiply(x, math.sqrt(0.5))), 1))
    exponent = s.multiply(s.add(s.multiply(s.multiply(x, x), GELU_CUBIC), GELU_LINEAR), x)
    return s.divide(x, s.add(s.exp(exponent), 1))


COMPOSITIONS: dict[ops.Op, Callable[..., Any]] = {
    ops.SOFTMAX: _softmax,
    ops.LAYER_NORM: _layer_norm,
    ops.GELU: _gelu,
}


def compose(s: Operations[Any], op: ops.Op, operands: Sequence[Any], attributes: Attributes) -> Any:
    try:
        return _compose(s, op, operands, attributes)
    except Unsupported as error:
        if str(error).startswith(f"{op.name}:"):
            raise
        raise Unsupported(f"{op.name}: its default needs {error}") from error


def _compose(
    s: Operations[Any], op: ops.Op, operands: Sequence[Any], attributes: Attributes
) -> Any:
    composition, specs = COMPOSITIONS[op], [_described(op.name, x) for x in operands]
    if None in specs:
        return composition(s, *operands, *attributes)
    plan = plan_for(op, attributes, False, *specs)
    values, working = list(operands), dtypes.working_dtype(plan.dtype)
    plan.convert_scalars(values)
    if not plan.result.size:  # An empty axis has no maximum.
        return s.astype(values[0], dtype=plan.dtype)
    if working == plan.dtype:
        return composition(s, *values, *attributes)
    pairs = zip(values, plan.operands, strict=True)
    wide = [x if spec.is_number else s.astype(x, dtype=working) for x, spec in pairs]
    return s.astype(composition(s, *wide, *attributes), dtype=plan.dtype)


def _described(what: str, x: Any) -> Spec | None:
    """A back end's values need not have a shape and a NumPy dtype."""
    if scalar := arguments.as_scalar(what, x):
        return scalar[0]
    if hasattr(x, "shape") and isinstance(getattr(x, "dtype", None), np.dtype):
        return spec_of(tuple(x.shape), dtypes.resolve_dtype(what, x.dtype))
    return None
