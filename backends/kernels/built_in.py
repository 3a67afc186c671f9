"""The kernels that can be called by name without being registered."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensact.backends.kernels.foreach import foreach
from tensact.backends.kernels.slices import FusedInputTensor, FusedOutputTensor
from tensact.backends.loops.composed_ufuncs import rounded_once
from tensact.tensors.dtypes import KINDS
from tensact.tensors.errors import DTypeMismatch


def relu(out: FusedOutputTensor, x: FusedInputTensor) -> None:
    foreach(lambda i: np.maximum(x[i], 0), out)


def sigmoid(out: FusedOutputTensor, x: FusedInputTensor) -> None:
    _activate(lambda value: 1 / (1 + np.exp(-value)), out, x)


def silu(out: FusedOutputTensor, x: FusedInputTensor) -> None:
    _activate(lambda value: value / (1 + np.exp(-value)), out, x)


def _activate(formula: Callable[[Any], Any], out: FusedOutputTensor, x: FusedInputTensor) -> None:
    if KINDS[x.dtype] != "f":
        raise DTypeMismatch(f"argument 'x' must be a real floating type, not {x.dtype}")
    foreach(lambda i: rounded_once(formula)(x[i]), out)


FUNCTIONS = (relu, sigmoid, silu)
