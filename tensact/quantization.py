"""Scaled float8: values in float8_e4m3fn, and the float32 scale that they are multiplied by."""

import math
from typing import Any, Literal, TypeAlias

from numpy.typing import DTypeLike

from tensact.sender import require_tensor, sender_of
from tensact.tensor import Tensor
from tensact.tensors import dtypes
from tensact.tensors.conversion import FLOAT8_E4M3FN_MAX
from tensact.tensors.dtypes import FLOAT32, KINDS, DType
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch
from tensact.tensors.spec import Shape

Per: TypeAlias = Literal["tensor", "row"]

QUANTIZED = "float8_e4m3fn"


def check_per(what: str, name: str, per: Any) -> None:
    if not isinstance(per, str) or per not in ("tensor", "row"):
        raise InvalidArgument(f"{what}: {name} is 'tensor' or 'row', not {per!r}")


def scale_shape(shape: Shape, per: Per) -> Shape:
    return (*shape[:-1], 1) if per == "row" and shape else ()


def floating_dtype(what: str, name: str, dtype: DTypeLike) -> DType:
    resolved = dtypes.resolve_dtype(what, dtype)
    if KINDS[resolved] != "f":
        raise DTypeMismatch(f"{what}: {name} must be a real floating type, not {resolved}")
    return resolved


def quantize(x: Tensor, *, per: Per = "tensor") -> tuple[Tensor, Tensor]:
    """`x / scale` as float8_e4m3fn, and `scale`, which is max|x| / 448, or 1 for all zeros.

    The maximum is over the finite elements of the whole tensor, or of each row along the last axis.
    """
    require_tensor("quantize", x)
    floating_dtype("quantize", "x", x.dtype)
    check_per("quantize", "per", per)
    s, shape = x.session, scale_shape(x.shape, per)
    if not x.size:
        return x.astype(QUANTIZED), s.ones(shape, dtype=FLOAT32)
    wide = x if x.dtype == FLOAT32 else x.astype(FLOAT32)
    magnitude = s.abs(wide)
    magnitude = s.where(s.less(magnitude, math.inf), magnitude, 0.0)
    peak = s.max(magnitude, axis=-1, keepdims=True) if shape else s.max(magnitude)
    scale = peak / FLOAT8_E4M3FN_MAX
    scale = s.where(s.greater(scale, 0.0), scale, 1.0)
    return (wide / scale).astype(QUANTIZED), scale


def dequantize(values: Tensor, scale: Tensor, dtype: DTypeLike = "float32") -> Tensor:
    """`values * scale`, computed in float32, as `dtype`. `scale` must broadcast to `values`."""
    for name, tensor in (("values", values), ("scale", scale)):
        require_tensor("dequantize", tensor)
        floating_dtype("dequantize", name, tensor.dtype)
    wanted = floating_dtype("dequantize", "dtype", dtype)
    sender_of(values).own("dequantize", scale)
    lengths = zip(scale.shape[::-1], values.shape[::-1], strict=False)
    if scale.ndim > values.ndim or any(own not in (1, full) for own, full in lengths):
        raise ShapeMismatch(
            f"dequantize: a scale of shape {scale.shape} does not fit values of {values.shape}"
        )
    result = values.astype(FLOAT32)
    result *= scale if scale.dtype == FLOAT32 else scale.astype(FLOAT32)
    return result if wanted == FLOAT32 else result.astype(wanted)
