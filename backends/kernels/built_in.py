"""The kernels that can be called by name without being registered."""

from typing import Any

import numpy as np

from tensact.backends.kernels.foreach import foreach
from tensact.backends.kernels.slices import FusedInputTensor, FusedOutputTensor
from tensact.tensors.dtypes import KINDS
from tensact.tensors.errors import DTypeMismatch


def relu(out: FusedOutputTensor, x: FusedInputTensor) -> None:
    foreach(lambda i: np.maximum(x[i], 0), out)


def sigmoid(out: FusedOutputTensor, x: FusedInputTensor) -> None:
    foreach(lambda i: _logistic(x[i]), out)


def silu(out: FusedOutputTensor, x: FusedInputTensor) -> None:
    foreach(lambda i: x[i] * _logistic(x[i]), out)


def _logistic(value: Any) -> Any:
    if KINDS[value.dtype] != "f":
        raise DTypeMismatch(f"argument 'x' must be a real floating type, not {value.dtype}")
    return 1 / (1 + np.exp(-value))


FUNCTIONS = (relu, sigmoid, silu)
