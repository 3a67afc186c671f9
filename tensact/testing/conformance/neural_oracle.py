"""What the composite ops must give, in extended precision."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensact.tensors.dtypes import DType, HostArray
from tensact.testing.conformance.elementwise_oracle import erf
from tensact.testing.conformance.expected import Expected
from tensact.testing.conformance.samples import epsilon


def extended(x: Any) -> Any:
    return np.asarray(x).astype(np.float64).astype(np.longdouble)


def near(exact: Any, dtype: DType) -> Expected:
    exact = np.asarray(exact)
    bound = epsilon(dtype) * (1 if dtype.itemsize == 2 else 16) * np.maximum(np.abs(exact), 1)
    return Expected(exact.astype(np.float64).astype(dtype), exact, bound, signed_zeros=False)


def true_softmax(x: HostArray, axis: int = -1) -> Any:
    wide = extended(x)
    powers = np.exp(wide - wide.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def true_layer_norm(x: HostArray, weight: Any = 1.0, bias: Any = 0.0, eps: float = 1e-5) -> Any:
    wide = extended(x)
    wide = wide - wide[..., :1]
    centred = wide - wide.mean(-1, keepdims=True)
    spread = np.sqrt(wide.var(-1, keepdims=True) + eps)
    return centred / spread * extended(weight) + extended(bias)


def plain_gelu(x: HostArray, approximate: str = "none") -> Any:
    """By its definition, so the error down the negative tail is small only beside x."""
    wide = np.maximum(extended(x), -100)
    if approximate == "tanh":
        return wide * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3))) / 2
    return wide * (1 + erf(wide / np.sqrt(np.longdouble(2)))) / 2


ORACLES: dict[str, Callable[..., Any]] = {
    "softmax": true_softmax,
    "layer_norm": true_layer_norm,
    "gelu": plain_gelu,
}
