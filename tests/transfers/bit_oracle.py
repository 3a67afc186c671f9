"""What conversion must give, from the formats' definitions. It casts to no narrow type."""

import functools

import ml_dtypes  # noqa: F401 (lets NumPy find its dtypes by name)
import numpy as np

# Exponent bits and fraction bits.
FORMATS = {"float16": (5, 10), "bfloat16": (8, 7), "float8_e4m3fn": (4, 3), "float8_e5m2": (5, 2)}
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
SOURCES = ["bool", "int8", "uint8", "int16", "uint16", *FORMATS]
TARGETS = ["bool", *INTEGERS, *FORMATS, "float32", "float64", "complex64", "complex128"]


def every_value(name):
    dtype = np.dtype(name)
    count = 2 if name == "bool" else 256**dtype.itemsize
    return np.arange(count).astype(f"u{dtype.itemsize}").view(dtype)


@functools.cache
def _magnitudes(name):
    """Of each code with no sign bit, as if no exponent were reserved."""
    exponent_bits, fraction_bits = FORMATS[name]
    exponent, fraction = np.divmod(
        np.arange(1 << exponent_bits + fraction_bits), 1 << fraction_bits
    )
    significand = fraction + (exponent > 0) * (1 << fraction_bits)
    bias = (1 << exponent_bits - 1) - 1
    return np.ldexp(significand.astype(np.float64), np.maximum(exponent, 1) - bias - fraction_bits)


def _top_code(name):
    """Where overflow ends: at infinity, or at 448 in the format that has none."""
    exponent_bits, fraction_bits = FORMATS[name]
    return 0x7E if name == "float8_e4m3fn" else (1 << exponent_bits) - 1 << fraction_bits


@functools.cache
def _meanings(name):
    values = _magnitudes(name).copy()
    values[_top_code(name) + 1 :] = np.nan
    if name != "float8_e4m3fn":
        values[_top_code(name)] = np.inf
    return np.concatenate([values, -values])


def decoded(array):
    """Narrow floats as float64, read from their bits. Any other array as it is."""
    name = array.dtype.name
    return _meanings(name)[array.view(f"u{array.itemsize}")] if name in FORMATS else array


def _nearest(values, name):
    grid, size = _magnitudes(name)[: _top_code(name) + 1], np.abs(values)
    above = np.clip(np.searchsorted(grid, size), 1, len(grid) - 1)
    middle = (grid[above - 1] + grid[above]) / 2
    code = np.where((size > middle) | ((size == middle) & (above % 2 == 0)), above, above - 1)
    return np.where(np.isnan(values), np.nan, np.copysign(_meanings(name)[code], values))


def _saturated(values, target):
    low, high = np.iinfo(target).min, np.iinfo(target).max
    whole = np.trunc(np.where(np.isnan(values), 0, values))
    result = np.where((whole >= low) & (whole < float(high + 1)), whole, 0).astype(target)
    result[whole < low], result[whole >= float(high + 1)] = low, high
    return result


@functools.cache
def expected(source, target):
    """For `every_value(source)`, in the form that `decoded` gives."""
    values = decoded(every_value(source)).astype(np.float64)  # Exact, as is float32 below.
    if target == "bool":
        return values != 0
    if target in FORMATS:
        return _nearest(values, target)
    if target not in INTEGERS:
        return values.astype(target)
    if source in FORMATS:
        return _saturated(values, target)
    little_endian = values.astype("<i8").view(np.uint8).reshape(-1, 8)
    return little_endian[:, : np.dtype(target).itemsize].copy().view(target).ravel()


def assert_converted(result, source, target):
    """Every row of `result` is `every_value(source)` as `target`. A NaN may be any NaN."""
    assert result.dtype == np.dtype(target)
    found, wanted = decoded(result), expected(source, target)
    with np.errstate(invalid="ignore"):  # Comparing a signalling NaN.
        right = found == wanted
    if wanted.dtype.kind in "fc":
        right &= np.signbit(found.real) == np.signbit(wanted.real)
        right |= np.isnan(found) & np.isnan(wanted)
    wrong = np.argwhere(~right)
    assert not len(wrong), (
        f"{source} to {target}: {len(wrong)} differ; pattern {wrong[0][-1]:#x} gives "
        f"{found[tuple(wrong[0])]}, not {wanted[wrong[0][-1]]}"
    )
