"""gelu on Python floats, which for a few elements is quicker than NumPy."""

import math

from tensact.tensors.ops.neural import GELU_CUBIC, GELU_FLOOR, GELU_LINEAR

_ROOT_HALF = math.sqrt(0.5)


def _square_in_parts(x: float) -> tuple[float, float]:
    """x * x as the sum of an exact part and a small one, for |x| < 64."""
    high = round(x * 2**20) / 2**20
    return high * high, (x - high) * (x + high)


def gelu(x: float) -> float:
    if x < GELU_FLOOR:
        return -0.0
    z = -x * _ROOT_HALF
    result = 0.5 * x * math.erfc(z)
    if z > 1:  # erfc falls like exp(-z**2), which magnifies the rounding of z. Undo that.
        (z_high, z_low), (x_high, x_low) = _square_in_parts(z), _square_in_parts(x)
        result *= 1 + ((z_high - x_high / 2) + (z_low - x_low / 2))
    return result


def gelu_tanh(x: float) -> float:
    exponent = (x * x * GELU_CUBIC + GELU_LINEAR) * x
    return -0.0 if exponent > 709.78 else x / (1 + math.exp(exponent))
