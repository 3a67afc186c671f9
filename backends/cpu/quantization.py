"""Scaled quantization to float8_e4m3fn on the CPU: NumPy when small, generated loops when large."""

import math
from functools import lru_cache

import numpy as np

from tensact.backends.cpu.conversion import COMPILED_FROM, WARM_FROM
from tensact.backends.cpu.generator.generated import has_compiled, run_loop
from tensact.backends.loops.builder import LoopBuilder
from tensact.backends.loops.expression import Loop, LoopCall, Reduce
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import conversion as reference
from tensact.tensors import ops
from tensact.tensors.dtypes import FLOAT32, DType, HostArray


def quantize_into(
    source: HostArray, values: HostArray, scale: HostArray, threads: ThreadPolicy
) -> None:
    """As `reference.quantize_into`, for compact arrays."""
    measure = _peaks_into(source, scale)
    if source.size < WARM_FROM or (source.size < COMPILED_FROM and not has_compiled(measure)):
        reference.quantize_into(source, values, scale)
        return
    run_loop(measure, threads)
    reference.peaks_to_scales(scale)
    divide_into(source, values, scale, threads)


def finite_peak(source: HostArray, threads: ThreadPolicy) -> float:
    peak = np.empty((), FLOAT32)
    run_loop(_peaks_into(source, peak), threads)
    return float(peak)


def divide_into(
    source: HostArray, values: HostArray, scale: HostArray, threads: ThreadPolicy
) -> None:
    loop = _dividing(source.dtype, values.dtype)
    run_loop(LoopCall(loop, source.shape, (source, scale, values), ()), threads)


def _peaks_into(source: HostArray, peaks: HostArray) -> LoopCall:
    axes = tuple(range(source.ndim))[-1 if peaks.size > 1 else 0 :]
    peaks = peaks if peaks.size > 1 else peaks.reshape(())
    return LoopCall(_measuring(source.dtype, axes), source.shape, (source, peaks), (math.inf, 0.0))


@lru_cache
def _measuring(dtype: DType, axes: tuple[int, ...]) -> Loop:
    build = LoopBuilder(())
    magnitude = build.apply(ops.ABS, [build.cast(build.load("source", dtype), FLOAT32)])
    is_finite = build.apply(ops.LESS, [magnitude, math.inf])
    finite = build.apply(ops.WHERE, [is_finite, magnitude, 0.0])
    return Loop(build.steps, (), Reduce(1, ops.MAX, finite.step, axes, FLOAT32))


@lru_cache
def _dividing(source: DType, target: DType) -> Loop:
    build = LoopBuilder(())
    terms = [build.cast(build.load("source", source), FLOAT32), build.load("scale", FLOAT32)]
    build.store("values", build.cast(build.apply(ops.DIVIDE, terms), target))
    return build.finish().loop
