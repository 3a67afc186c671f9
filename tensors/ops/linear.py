"""A layer's product with its weight, which may be stored in a smaller dtype than the result."""

from numbers import Number
from typing import Any

from tensact.tensors import dtypes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import ShapeMismatch
from tensact.tensors.ops.checks import (
    Outcome,
    Specs,
    promoted,
    require_real,
    require_real_floats,
    require_tensors,
)
from tensact.tensors.ops.definition import OPS, Dispatch, Op, T, Value


def _linear(op: str, specs: Specs) -> Outcome:
    x, weight, bias, scale = specs
    require_tensors(op, x, weight)
    is_float8 = dtypes.NAMES[weight.dtype] in dtypes.FLOAT8S
    promoting = (x, bias) if is_float8 else (x, weight, bias)
    require_real_floats(op, *(spec for spec in (*promoting, scale) if not spec.is_number))
    for spec in (bias, scale):
        require_real(op, spec.dtype)
    if len(weight.shape) != 2:
        raise ShapeMismatch(f"{op}: weight has shape {weight.shape}, but must be (outputs, inputs)")
    outputs, inputs = weight.shape
    if x.shape[-1:] != (inputs,):
        raise ShapeMismatch(
            f"{op}: x has shape {x.shape}, but a weight of shape {weight.shape} "
            f"takes {inputs} inputs along the last axis"
        )
    if bias.shape not in ((), (outputs,)):
        raise ShapeMismatch(
            f"{op}: bias has shape {bias.shape}, but a weight of shape {weight.shape} "
            f"takes () or ({outputs},)"
        )
    # A vector is refused, because `dequantize` would apply it to the columns.
    if scale.shape not in ((), (1,), (1, 1), (outputs, 1)):
        raise ShapeMismatch(
            f"{op}: scale has shape {scale.shape}, but a weight of shape {weight.shape} "
            f"takes one scale, or one for each row in shape ({outputs}, 1)"
        )
    dtype = promoted(op, promoting)
    return Outcome((*x.shape[:-1], outputs), dtype, dtypes.working_dtype(dtype))


def _composed_linear(s: Any, x: Any, weight: Any, bias: Any, scale: Any) -> Any:
    factors = scale if isinstance(scale, Number) else s.reshape(scale, (-1,))
    return s.add(s.multiply(s.matmul(x, s.permute_dims(weight, (1, 0))), factors), bias)


class Linear(Dispatch[T]):
    @Op(_linear, composite=_composed_linear, last_keyword="scale")
    def linear(
        self,
        x: T | HostArray,
        weight: T | HostArray,
        /,
        bias: T | Value | None = None,
        *,
        scale: T | Value | None = None,
    ) -> T:
        """x @ (weight * scale).T + bias, with `weight` read in the dtype that it is stored in.

        `weight` is (outputs, inputs), and may be float8. `scale` is one number, or one for each
        row, as `load(quantize=...)` gives it. Sums are float32 or wider.
        """
        operands = (x, weight, 0 if bias is None else bias, 1 if scale is None else scale)
        return self._apply(OPS["linear"], operands)
