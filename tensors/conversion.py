"""Dtype conversion for NumPy arrays. Every back end converts as this module does."""

import numpy as np

from tensact.tensors import dtypes
from tensact.tensors.aliasing import needs_copy_before
from tensact.tensors.dtypes import KINDS, NAMES, DType, HostArray

_NARROW = (*dtypes.HALVES, *dtypes.FLOAT8S)
FLOAT8_E4M3FN_MAX = 448.0


def convert(source: HostArray, dtype: DType) -> HostArray:
    """A new, compact array that holds `source` as `dtype`."""
    if source.dtype == dtype:
        return np.array(source, dtype, order="C")
    result = np.empty(source.shape, dtype)
    convert_into(source, result)
    return result


def convert_into(source: HostArray, destination: HostArray) -> None:
    """Broadcast and convert `source` into `destination`, as if through a temporary."""
    target = destination.dtype
    if needs_copy_before(source, destination):
        # NumPy's own guard misses overlapping vectors whose strides differ.
        source = source.copy()
    if source.dtype == target:
        np.copyto(destination, source)
        return
    with np.errstate(all="ignore"):
        # Going through float32 fixes the rounding, which ml_dtypes' versions disagree on.
        if NAMES[source.dtype] in _NARROW or NAMES[target] in _NARROW:
            source = source.astype(np.float32, copy=False)
        if NAMES[target] == "float8_e4m3fn":
            source = np.clip(source, -FLOAT8_E4M3FN_MAX, FLOAT8_E4M3FN_MAX)
        elif source.dtype.kind == "f" and KINDS[target] in "iu":
            source = _saturate(source, target)
        np.copyto(destination, source, casting="unsafe")


def _saturate(source: HostArray, target: DType) -> HostArray:
    low, high = dtypes.integer_range(target)
    result = source.astype(target)
    # Both bounds are powers of two, or zero, so every float type holds them exactly.
    np.copyto(result, high, where=source >= float(high + 1))
    np.copyto(result, low, where=source <= float(low))
    np.copyto(result, result.dtype.type(0), where=np.isnan(source))
    return result


def quantize_into(source: HostArray, values: HostArray, scale: HostArray) -> None:
    """Scaled quantization, in float32. `scale` has rank 0, or length 1 on the last axis."""
    wide = convert(source, dtypes.FLOAT32)
    with np.errstate(all="ignore"):
        # One infinity or NaN must not spoil its neighbours.
        magnitude = np.where(np.isfinite(wide), np.abs(wide), 0)
        magnitude.max(-1 if scale.ndim else None, scale, keepdims=bool(scale.ndim), initial=0)
        peaks_to_scales(scale)
        wide /= scale
    convert_into(wide, values)


def peaks_to_scales(peaks: HostArray) -> None:
    """In place."""
    with np.errstate(under="ignore"):
        peaks /= FLOAT8_E4M3FN_MAX
    peaks[peaks == 0] = 1


def as_bytes(array: HostArray) -> HostArray:
    """The bytes of a compact array, uncopied. The ml_dtypes types have no buffer protocol."""
    return array.reshape(-1).view(np.uint8)
