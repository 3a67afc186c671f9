"""Functions of Python complex numbers that give C99's result where `cmath` raises."""

import cmath
import math
from math import copysign, inf, nan

from tensact.backends.lists import real_math

# Whole powers below this are multiplied out, as in NumPy, which keeps 1j ** 2 exact.
_MULTIPLIED_POWERS = 100
_INVALID = complex(nan, nan)


def divide(a: complex, b: complex) -> complex:
    return a / b if b else complex(real_math.divide(a.real, 0.0), real_math.divide(a.imag, 0.0))


def magnitude(z: complex) -> float:
    return math.hypot(z.real, z.imag)


def sign(z: complex) -> complex:
    if math.isinf(z.real):
        return _INVALID if math.isinf(z.imag) else complex(copysign(1, z.real), 0)
    if math.isinf(z.imag):
        return complex(0, copysign(1, z.imag))
    size = magnitude(z)
    return complex(z.real / size, z.imag / size) if size else 0j


def rsqrt(z: complex) -> complex:
    return divide(1 + 0j, cmath.sqrt(z))


def _grown(x: float, real: float, imag: float) -> complex:
    """e**x times each part, where e**x alone may overflow."""
    root = real_math.exp(x / 2)
    return complex(real and real * root * root, imag and imag * root * root)


def exp(z: complex) -> complex:
    try:
        return cmath.exp(z)
    except OverflowError:
        return _grown(z.real, math.cos(z.imag), math.sin(z.imag))
    except ValueError:
        return complex(inf if z.real == inf else nan, nan)


def expm1(z: complex) -> complex:
    x, y = z.real, z.imag
    half = real_math.sin(y / 2)
    real = real_math.expm1(x) * real_math.cos(y) - 2 * half * half
    return complex(real, real_math.exp(x) * real_math.sin(y))


def log(z: complex) -> complex:
    return cmath.log(z) if z else complex(-inf, math.atan2(z.imag, z.real))


def log1p(z: complex) -> complex:
    x, y = z.real, z.imag
    if magnitude(z) < 0.5:
        return complex(0.5 * math.log1p(x * (2 + x) + y * y), math.atan2(y, 1 + x))
    return log(complex(1 + x, y))


def sin(z: complex) -> complex:
    x, y = z.real, z.imag
    try:
        return cmath.sin(z)
    except OverflowError:
        return _grown(abs(y), math.sin(x) / 2, math.cos(x) * copysign(0.5, y))
    except ValueError:
        return complex(nan, y if not y or math.isinf(y) else nan)


def cos(z: complex) -> complex:
    x, y = z.real, z.imag
    try:
        return cmath.cos(z)
    except OverflowError:
        return _grown(abs(y), math.cos(x) / 2, -math.sin(x) * copysign(0.5, y))
    except ValueError:
        return complex(inf if math.isinf(y) else nan, nan if y else 0.0)


def tanh(z: complex) -> complex:
    try:
        return cmath.tanh(z)
    except ValueError:
        return _INVALID


def power(base: complex, exponent: complex) -> complex:
    if not exponent:
        return 1 + 0j
    if not base:
        return 0j if exponent.real > 0 else _INVALID
    count = abs(exponent.real)
    if exponent.imag or not count < _MULTIPLIED_POWERS or count % 1:
        return exp(exponent * log(base))
    result = base
    for bit in f"{int(count):b}"[1:]:
        result *= result
        if bit == "1":
            result *= base
    return result if exponent.real > 0 else divide(1 + 0j, result)
