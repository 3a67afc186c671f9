"""The composite ops of neural networks. 16-bit floats are computed in float32."""

from typing import Literal

from tensact.tensors import arguments, ops
from tensact.tensors.operations.base import Dispatch, T, Value


class Neural(Dispatch[T]):
    def softmax(self, x: T, /, axis: int = -1) -> T:
        """exp(x - max(x)) over its sum, along `axis`."""
        return self._apply(ops.SOFTMAX, (x,), (arguments.integer("softmax", "axis", axis),))

    def layer_norm(
        self,
        x: T,
        /,
        weight: T | Value | None = None,
        bias: T | Value | None = None,
        *,
        eps: float = 1e-5,
    ) -> T:
        """(x - mean) / sqrt(variance + eps) * weight + bias, along the last axis."""
        operands = (x, 1 if weight is None else weight, 0 if bias is None else bias)
        return self._apply(ops.LAYER_NORM, operands, (arguments.real("layer_norm", "eps", eps),))

    def gelu(self, x: T, /, *, approximate: Literal["none", "tanh"] = "none") -> T:
        """x * (1 + erf(x / sqrt(2))) / 2, or its usual approximation by tanh."""
        return self._apply(ops.GELU, (x,), (str(approximate),))
