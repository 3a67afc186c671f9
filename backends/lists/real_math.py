"""Functions of Python floats that give IEEE's result where `math` and the operators raise."""

import math
from collections.abc import Callable
from math import copysign, inf

# The NaN that this processor's invalid operations give; math.nan can differ in its sign bit.
INVALID = inf - inf


def divide(a: float, b: float) -> float:
    return a / b if b else a * copysign(inf, b)


def remainder(a: float, b: float) -> float:
    return a % b if b else INVALID


def floor_divide(step: Callable[[float], float], a: float, b: float) -> float:
    """Python's `//`, with each step rounded by `step` to the precision that arrays work in."""
    if not b:
        return divide(a, b)
    if not math.isfinite(a):
        return INVALID
    left = math.fmod(a, b)
    quotient = step(step(a - left) / b)
    if left and (left < 0) != (b < 0):
        quotient = step(quotient - 1)
    if not quotient:
        return copysign(0.0, a / b)
    if not math.isfinite(quotient):
        return quotient
    whole = math.floor(quotient)
    return float(whole + (quotient - whole > 0.5))


def sign(x: float) -> float:
    return 1.0 if x > 0 else -1.0 if x < 0 else x if x else 0.0


def sqrt(x: float) -> float:
    return INVALID if x < 0 else math.sqrt(x)


def rsqrt(x: float) -> float:
    return divide(1.0, sqrt(x))


def exp(x: float) -> float:
    try:
        return math.exp(x)
    except OverflowError:
        return inf


def expm1(x: float) -> float:
    try:
        return math.expm1(x)
    except OverflowError:
        return inf


def log(x: float) -> float:
    return INVALID if x < 0 else math.log(x) if x else -inf


def log1p(x: float) -> float:
    return INVALID if x < -1 else -inf if x == -1 else math.log1p(x)


def sin(x: float) -> float:
    return INVALID if math.isinf(x) else math.sin(x)


def cos(x: float) -> float:
    return INVALID if math.isinf(x) else math.cos(x)


def power(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except (OverflowError, ValueError):
        if base < 0 and exponent % 1:
            return INVALID
        return copysign(inf, base) if exponent % 2 == 1 else inf
