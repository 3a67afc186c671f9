"""The activations and norms of neural networks. Each keeps the shape of x."""

import math
from typing import Any, Literal

from tensact.tensors import arguments
from tensact.tensors.arguments import normalize_axes
from tensact.tensors.errors import (
    DTypeMismatch,
    InvalidArgument,
    ShapeMismatch,
)
from tensact.tensors.ops.checks import (
    Outcome,
    Specs,
    promoted,
    require_fitting_scalar,
    require_real,
    require_real_floats,
)
from tensact.tensors.ops.definition import (
    OPS,
    Dispatch,
    Op,
    T,
    Value,
)
from tensact.tensors.spec import Spec

# (1 + tanh(u)) / 2 is 1 / (1 + exp(-2 * u)), which does not cancel. These are the terms of -2 * u.
GELU_LINEAR = -2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
# From here down gelu is -0.0 in every dtype. Stopping here keeps -inf from giving NaN.
GELU_FLOOR = -40.0
SILU_FLOOR = -1000.0  # The same, for silu.


def _floats(op: str, x: Spec) -> Outcome:
    require_real_floats(op, x)
    return Outcome(x.shape, x.dtype)


def _softmax(op: str, specs: Specs, axis: int) -> Outcome:
    normalize_axes(op, (axis,), specs[0].shape)
    return _floats(op, specs[0])


def _check_norm(op: str, x: Spec, eps: float) -> None:
    require_real_floats(op, x)
    if not x.shape:
        raise ShapeMismatch(f"{op}: shape () has no last axis")
    if not eps >= 0:
        raise InvalidArgument(f"{op}: eps must not be negative, but is {eps}")


def _rms_norm(op: str, specs: Specs, eps: float) -> Outcome:
    x, weight = specs
    _check_norm(op, x, eps)
    if weight.is_number:
        require_real(op, weight.dtype)
    elif weight.shape != x.shape[-1:]:
        raise ShapeMismatch(f"{op}: weight has shape {weight.shape}, but x has {x.shape}")
    else:
        require_real_floats(op, weight)
    return Outcome(x.shape, promoted(op, specs))


def _layer_norm(op: str, specs: Specs, eps: float) -> Outcome:
    x, *terms = specs
    _check_norm(op, x, eps)
    for name, term in zip(("weight", "bias"), terms, strict=True):
        if term.is_number:
            require_fitting_scalar(op, name, term, x.dtype)
        elif term.shape != x.shape[-1:]:
            raise ShapeMismatch(f"{op}: {name} has shape {term.shape}, but x has {x.shape}")
        elif term.dtype != x.dtype:
            raise DTypeMismatch(f"{op}: {name} is {term.dtype}, but x is {x.dtype}")
    return Outcome(x.shape, x.dtype)


def _gelu(op: str, specs: Specs, approximate: str) -> Outcome:
    if approximate not in ("none", "tanh"):
        raise InvalidArgument(f"{op}: approximate is 'none' or 'tanh', not {approximate!r}")
    return _floats(op, specs[0])


def _composed_softmax(s: Any, x: Any, axis: int) -> Any:
    powers = s.exp(s.subtract(x, s.max(x, axis=axis, keepdims=True)))
    return s.divide(powers, s.sum(powers, axis=axis, keepdims=True))


def _composed_layer_norm(s: Any, x: Any, weight: Any, bias: Any, eps: float) -> Any:
    for _ in range(2):  # The second round removes the first mean's rounding error.
        x = s.subtract(x, s.mean(x, axis=-1, keepdims=True))
    variance = s.mean(s.multiply(x, x), axis=-1, keepdims=True)
    return s.add(s.multiply(s.divide(x, s.sqrt(s.add(variance, eps))), weight), bias)


def _composed_rms_norm(s: Any, x: Any, weight: Any, eps: float) -> Any:
    square = s.mean(s.multiply(x, x), axis=-1, keepdims=True)
    return s.multiply(s.divide(x, s.sqrt(s.add(square, eps))), weight)


def _composed_silu(s: Any, x: Any) -> Any:
    x = s.maximum(x, SILU_FLOOR)
    return s.divide(x, s.add(s.exp(s.negative(x)), 1))


def _composed_gelu(s: Any, x: Any, approximate: str) -> Any:
    x = s.maximum(x, GELU_FLOOR)
    if approximate == "none":
        return s.multiply(s.multiply(x, 0.5), s.add(s.erf(s.multiply(x, math.sqrt(0.5))), 1))
    exponent = s.multiply(s.add(s.multiply(s.multiply(x, x), GELU_CUBIC), GELU_LINEAR), x)
    return s.divide(x, s.add(s.exp(exponent), 1))


class Neural(Dispatch[T]):
    @Op(_softmax, attributes=("axis",), composite=_composed_softmax)
    def softmax(self, x: T, /, axis: int = -1) -> T:
        """exp(x - max(x)) over its sum, along `axis`."""
        return self._apply(OPS["softmax"], (x,), (arguments.integer("softmax", "axis", axis),))

    @Op(_layer_norm, attributes=("eps",), composite=_composed_layer_norm)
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
        return self._apply(OPS["layer_norm"], operands, (arguments.real("layer_norm", "eps", eps),))

    @Op(_rms_norm, attributes=("eps",), composite=_composed_rms_norm)
    def rms_norm(self, x: T, /, weight: T | Value | None = None, *, eps: float = 1e-5) -> T:
        """x / sqrt(mean(x**2) + eps) * weight, along the last axis."""
        operands = (x, 1 if weight is None else weight)
        return self._apply(OPS["rms_norm"], operands, (arguments.real("rms_norm", "eps", eps),))

    @Op(lambda op, specs: _floats(op, specs[0]), composite=_composed_silu)
    def silu(self, x: T, /) -> T:
        """x / (1 + exp(-x))."""
        return self._apply(OPS["silu"], (x,))

    @Op(_gelu, attributes=("approximate",), composite=_composed_gelu)
    def gelu(self, x: T, /, *, approximate: Literal["none", "tanh"] = "none") -> T:
        """x * (1 + erf(x / sqrt(2))) / 2, or its usual approximation by tanh."""
        return self._apply(OPS["gelu"], (x,), (str(approximate),))
