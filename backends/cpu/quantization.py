"""Scaled quantization to float8_e4m3fn on the CPU: NumPy when small, compiled when large."""

import numpy as np

from tensact.backends.cpu.conversion import COMPILED_FROM, WARM_FROM, scalar_of
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import conversion as reference
from tensact.tensors.dtypes import DType, HostArray

# The loops that have run, each by its source dtype and whether it scales row by row.
_warm: set[tuple[DType, bool]] = set()


def quantize_into(
    source: HostArray, values: HostArray, scale: HostArray, threads: ThreadPolicy
) -> None:
    """As `reference.quantize_into`, for compact arrays and a source of 16 bits or more."""
    case = source.dtype, scale.size > 1
    if source.size < (WARM_FROM if case in _warm else COMPILED_FROM):
        reference.quantize_into(source, values, scale)
    else:
        _compiled_passes(source, values, scale, threads)
        _warm.add(case)


def _compiled_passes(
    source: HostArray, values: HostArray, scale: HostArray, threads: ThreadPolicy
) -> None:
    from tensact.backends.cpu import conversion_loops as loops

    like, rule, width = scalar_of(source.dtype), scalar_of(values.dtype), source.shape[-1]

    # Each part takes its addresses from the arrays, and so keeps them alive.
    def rows(start: int, stop: int) -> None:
        reads, writes, scales = source.ctypes.data, values.ctypes.data, scale.reshape(-1)
        loops.quantize_rows(reads, like, writes, scales, width, rule, start // width, stop // width)

    def peak(start: int, stop: int) -> float:
        return float(loops.finite_peak(source.ctypes.data, like, start, stop))

    def part(start: int, stop: int) -> None:
        reads, writes = source.ctypes.data, values.ctypes.data
        loops.quantize_part(reads, like, writes, scale.flat[0], rule, start, stop)

    if scale.size > 1:
        threads.split(source.size, rows)
    else:
        scale.fill(loops.scale_for(np.float32(max(threads.split(source.size, peak)))))
        threads.split(source.size, part)
