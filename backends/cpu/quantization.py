"""Scaled quantization to float8_e4m3fn on the CPU: NumPy when small, compiled when large."""

import numpy as np

from tensact.backends.cpu.conversion import COMPILED_FROM, WARM_FROM, narrow_rule
from tensact.backends.threads import ThreadPolicy
from tensact.tensors import conversion as reference
from tensact.tensors.dtypes import NAMES, DType, HostArray

_READ_AS = {"bfloat16": np.int16, "float16": np.uint16}
# The source dtypes, and whether by rows, whose loops have run.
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

    like = _READ_AS.get(NAMES[source.dtype], source.dtype.type)(0)
    reads, writes, rule = source.ctypes.data, values.ctypes.data, narrow_rule(values.dtype)
    if scale.size > 1:
        scales, width = scale.reshape(-1), source.shape[-1]
        threads.split(
            source.size,
            lambda a, b: loops.quantize_rows(
                reads, like, writes, scales, width, rule, a // width, b // width
            ),
        )
        return
    peak = max(threads.split(source.size, lambda a, b: loops.finite_peak(reads, like, a, b)))
    divisor = np.float32(loops.scale_for(np.float32(peak)))
    scale.fill(divisor)
    threads.split(
        source.size, lambda a, b: loops.quantize_run(reads, like, writes, divisor, rule, a, b)
    )
