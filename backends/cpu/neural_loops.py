"""Compiled softmax, layer_norm, gelu and erf. Importing this module imports Numba.

They take flat float32 or float64 arrays, and `out` overlaps no input.
"""

from typing import Any

import numpy as np

from tensact.backends.cpu import row_passes, row_sweeps, vector_math
from tensact.backends.cpu.jit import compiled
from tensact.backends.cpu.row_passes import moments, scale, standardize, subtract_peak, total
from tensact.backends.cpu.vector_math import lifted_exp

# Elements that softmax takes through each stage at a time. They stay in the first-level cache.
_BLOCK = 2048
# Columns that softmax takes together along any axis but the last.
BAND = 256

_loop = compiled(
    *vector_math.SOURCES, row_passes.__file__, row_sweeps.__file__, error_model="numpy"
)


@_loop
def erf(x: Any, out: Any) -> None:
    for i in range(x.size):
        out[i] = vector_math.erf(x[i])


@_loop
def gelu(x: Any, out: Any) -> None:
    for i in range(x.size):
        out[i] = vector_math.gelu(x[i])


@_loop
def gelu_tanh(x: Any, out: Any) -> None:
    for i in range(x.size):
        out[i] = vector_math.gelu_tanh(x[i])


@_loop
def softmax_rows(x: Any, out: Any, length: int) -> None:
    """Short rows go through each stage together, so that one's latency hides another's."""
    block_size = (_BLOCK // length + 1) * length
    for first in range(0, x.size, block_size):
        block = out[first : first + block_size]
        for at in range(0, block.size, length):
            subtract_peak(length, ((x, first + at), (block, at)), ())
        for i in range(block.size):
            block[i] = lifted_exp(block[i])
        for at in range(0, block.size, length):
            scale(length, ((block, at),), (1 / total(length, ((block, at),), ())[0],))


@_loop
def softmax_columns(x: Any, out: Any, bands: Any, peaks: Any, sums: Any) -> None:
    """Along the middle of three axes, for a range of the bands. The last two are scratch."""
    length, columns = x.shape[1:]
    bands_a_matrix = (columns + BAND - 1) // BAND
    for band in range(bands[0], bands[1]):
        matrix, first = band // bands_a_matrix, band % bands_a_matrix * BAND
        width = min(BAND, columns - first)
        for i in range(width):
            peaks[i], sums[i] = -np.inf, 0
        for row in range(length):
            source = x[matrix, row, first:]
            for i in range(width):
                peaks[i] = source[i] if source[i] > peaks[i] else peaks[i]
        for row in range(length):
            source, target = x[matrix, row, first:], out[matrix, row, first:]
            for i in range(width):
                target[i] = lifted_exp(source[i] - peaks[i])
            for i in range(width):
                sums[i] += target[i]
        for i in range(width):
            peaks[i] = 1 / sums[i]
        for row in range(length):
            target = out[matrix, row, first:]
            for i in range(width):
                target[i] *= peaks[i]


@_loop
def layer_norm(x: Any, out: Any, weight: Any, bias: Any, eps: float) -> None:
    length = weight.size
    for at in range(0, x.size, length):
        # Moments about one of the row's values cancel little. float64 has no digits to spare for
        # even that, and takes them about a first estimate of the mean.
        origin = np.float64(x[at])
        if x.itemsize == 8:
            origin += moments(length, ((x, at),), (origin,))[0] / length
        first, second = moments(length, ((x, at),), (origin,))
        offset = first / length
        factor = 1 / np.sqrt(abs(second / length - offset * offset) + eps)
        mean = np.float64(x.dtype.type(origin + offset))
        rows = (x, at), (weight, 0), (bias, 0), (out, at)
        standardize(length, rows, (mean, origin - mean + offset, factor))
