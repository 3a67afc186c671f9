"""Functions of Python numbers that give IEEE's result where `math` and the operators raise."""

import math
from math import copysign, inf

# The NaN that this processor's invalid operations give; math.nan can differ in its sign bit.
INVALID = inf - inf


def divide(a: float, b: float) -> float:
    return a / b if b else a * copysign(inf, b)


def divide_complex(a: complex, b: complex) -> complex:
    return a / b if b else complex(divide(a.real, 0.0), divide(a.imag, 0.0))


def magnitude(z: complex) -> float:
    return math.hypot(z.real, z.imag)


def sqrt(x: float) -> float:
    return INVALID if x < 0 else math.sqrt(x)
