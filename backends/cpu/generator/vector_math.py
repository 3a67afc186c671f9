"""Branch-free maths for generated code.

Each formula in `FORMULAS` takes a float32 or a float64 and gives the same type, within 4
epsilons of the true value, and the same bits in a vector lane as in a scalar. The exceptions are
float64's sin and cos, which call the C library: reducing a huge argument takes a table."""

import math
from fractions import Fraction
from typing import NamedTuple

from tensact.backends.cpu.generator.lanes import Lanes, polynomial
from tensact.backends.cpu.polynomials import FITS, SIN_FIT
from tensact.tensors.ops import neural

_LN2 = Fraction("0.69314718055994530941723212145817656807")
_LN10 = Fraction("2.30258509299404568401799145468436420760")
_TURNS_A_RADIAN = Fraction(0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F94, 2**208)


class _Format(NamedTuple):
    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, which then stands in the sum's low bits."""
        return 1.5 * 2.0**self.fraction_bits

    def in_two_parts(self, value: Fraction) -> tuple[float, float]:
        """The first times any exponent is exact."""
        steps = 2 ** (self.fraction_bits // 2)
        high = Fraction(round(value * steps), steps)
        return float(high), float(value - high)

    @property
    def ln2(self) -> tuple[float, float]:
        return self.in_two_parts(_LN2)

    @property
    def underflow(self) -> float:
        """exp rounds to zero from here down."""
        return -(self.bias + self.fraction_bits + 1) * math.log(2)

    @property
    def lift(self) -> int:
        """A power of two that makes every subnormal normal, and leaves room for sums."""
        return self.bias // 2


_FORMATS = {4: _Format(23, 127), 8: _Format(52, 1023)}


def _nearest_exponent(x: Lanes, offset: int) -> tuple[Lanes, Lanes]:
    """n, the integer nearest to x / ln 2, and bits that end in n + offset."""
    rounder = _FORMATS[x.itemsize].rounder + offset
    rounded = x.multiply_add(1 / math.log(2), rounder)
    return rounded - rounder, rounded.bits()


def _reduced(x: Lanes, offset: int) -> tuple[Lanes, Lanes]:
    """x - n ln 2, and bits that end in n + offset."""
    high, low = _FORMATS[x.itemsize].ln2
    n, exponent = _nearest_exponent(x, offset)
    return n.multiply_add(-low, n.multiply_add(-high, x)), exponent


def _two_to(biased: Lanes) -> Lanes:
    return (biased << _FORMATS[biased.itemsize].fraction_bits).from_bits()


def _exp_near_zero(r: Lanes) -> Lanes:
    return polynomial(r, FITS[r.itemsize].exp).multiply_add(r, 1).multiply_add(r, 1)


def _expm1_near_zero(r: Lanes) -> Lanes:
    return polynomial(r, FITS[r.itemsize].exp).multiply_add(r * r, r)


def _exp(x: Lanes) -> Lanes:
    form = _FORMATS[x.itemsize]
    x = x.at_least(form.underflow).at_most((form.bias + 2) * math.log(2))
    r, exponent = _reduced(x, 2 * form.bias)
    # 2**n in two factors, so that only the last product can overflow or be subnormal.
    half = exponent >> 1
    return _exp_near_zero(r) * _two_to(half) * _two_to(exponent - half)


def lifted_exp(x: Lanes) -> Lanes:
    """exp(x) * 2**lift, for x <= 0. It meets no subnormal, which many processors are slow on."""
    form = _FORMATS[x.itemsize]
    r, exponent = _reduced(x, form.bias + form.lift)
    return (_exp_near_zero(r) * _two_to(exponent)).unless(x < form.underflow, 0)


def _expm1(x: Lanes) -> Lanes:
    form = _FORMATS[x.itemsize]
    r, exponent = _reduced(x.at_least(-40).at_most((form.bias + 1.25) * math.log(2)), form.bias - 1)
    half = _two_to(exponent)  # 2**n itself can overflow where the result does not.
    result = half.multiply_add(_expm1_near_zero(r), half - 0.5) * 2
    return result.unless(abs(x) < 2.0**-60, x)


def _tanh(x: Lanes) -> Lanes:
    r, exponent = _reduced(abs(x).at_most(20) * 2, _FORMATS[x.itemsize].bias)
    scale = _two_to(exponent)
    growth = scale.multiply_add(_expm1_near_zero(r), scale - 1)
    return (growth / (growth + 2)).call("copysign", x)


def _log_parts(x: Lanes, exponent_offset: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """n, f, s and t, where log(x * 2**exponent_offset) is n ln 2 + f + s t. x is normal and > 0."""
    form = _FORMATS[x.itemsize]
    # x = 2**n * (1 + f), with 1 + f between the roots of a half and of two.
    root_half = x.like(math.sqrt(0.5)).bits()
    moved = x.bits() + (x.like(1).bits() - root_half)
    f = ((moved & (1 << form.fraction_bits) - 1) + root_half).from_bits() - 1
    biased = ((moved >> form.fraction_bits) + x.like(form.rounder).bits()).from_bits()
    n = biased - (exponent_offset.like(form.rounder + form.bias) - exponent_offset)
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    s = f / (f + 2)
    square = s * s
    return n, f, s, square.multiply_add(polynomial(square, FITS[x.itemsize].log), -f)


def _log_of_normal(x: Lanes, exponent_offset: Lanes, term: Lanes | None = None) -> Lanes:
    """log(x * 2**exponent_offset) + term, for a normal x > 0 and a tiny term."""
    n, f, s, t = _log_parts(x, exponent_offset)
    high, low = _FORMATS[x.itemsize].ln2
    small = n * low if term is None else n.multiply_add(low, term)
    return n.multiply_add(high, f + s.multiply_add(t, small))


def _with_log_limits(result: Lanes, x: Lanes) -> Lanes:
    outside = x.like(-math.inf).unless(x < 0, math.nan)
    return x.unless(x < math.inf, outside.unless(x > 0, result))


def _normalized(x: Lanes) -> tuple[Lanes, Lanes]:
    """x as a normal number, and the power of two that this must be multiplied by."""
    form = _FORMATS[x.itemsize]
    subnormal = x < 2.0 ** (1 - form.bias)
    return x.unless(subnormal, x * 2.0**form.lift), x.like(0).unless(subnormal, -form.lift)


def _log(x: Lanes) -> Lanes:
    return _with_log_limits(_log_of_normal(*_normalized(x)), x)


def _log_to_base(x: Lanes, ln_base: Fraction) -> Lanes:
    """The large term is exact and added last, so that a power of the base gives a whole number."""
    n, f, s, t = _log_parts(*_normalized(x))
    high, low = _FORMATS[x.itemsize].in_two_parts(_LN2 / ln_base)
    scale = float(1 / ln_base)
    small = f.multiply_add(scale, (s * t).multiply_add(scale, n * low))
    return _with_log_limits(n.multiply_add(high, small), x)


def _log2(x: Lanes) -> Lanes:
    return _log_to_base(x, _LN2)


def _log10(x: Lanes) -> Lanes:
    return _log_to_base(x, _LN10)


def _log1p(x: Lanes) -> Lanes:
    total = x + 1
    lost = (x - (total - 1)) / total  # What rounding the sum took from its logarithm.
    result = _with_log_limits(_log_of_normal(total, x.like(0), lost), total)
    return result.unless(abs(x) < 2.0**-60, x)


def _tail_ratio(a: Lanes) -> Lanes:
    """The normal distribution's upper tail at `a`, over exp(-a**2 / 2)."""
    fits = FITS[a.itemsize]
    inverse = a.like(1) / (a + fits.tail_centre)
    return polynomial((a - fits.tail_centre) * inverse, fits.tail) * inverse


def _erf(x: Lanes) -> Lanes:
    a = abs(x).at_most(6)
    square = a * a
    near = a * polynomial(square, FITS[x.itemsize].erf)
    r, exponent = _reduced(-square, _FORMATS[x.itemsize].bias + 1)
    far = (-_tail_ratio(a * math.sqrt(2))).multiply_add(_exp_near_zero(r) * _two_to(exponent), 1)
    return far.unless(a < 1, near).call("copysign", x)


def _gelu(x: Lanes) -> Lanes:
    """max(x, 0) - |x| Q(|x|), with Q the normal tail. Nothing cancels, as 1 + erf would."""
    form = _FORMATS[x.itemsize]
    a = abs(x).at_most(FITS[x.itemsize].tail_end)
    high, low = form.ln2
    minus_half = a * -0.5
    n, exponent = _nearest_exponent(a * minus_half, form.bias + form.lift)
    # Always fused, in software if need be, because exp would magnify the rounding of a**2.
    r = n.multiply_add(-low, a.call("fma", minus_half, n * -high))
    loss = _exp_near_zero(r) * (_tail_ratio(a) * (a * _two_to(exponent)))
    return loss.multiply_add(-(2.0**-form.lift), x.unless(x < 0, -0.0))


def _gelu_tanh(x: Lanes) -> Lanes:
    x = x.at_least(neural.GELU_FLOOR)
    exponent = (x * x).multiply_add(neural.GELU_CUBIC, neural.GELU_LINEAR) * x
    return x / (_exp(exponent) + 1)


def _silu(x: Lanes) -> Lanes:
    x = x.at_least(neural.SILU_FLOOR)
    return x / (_exp(-x) + 1)


def _single_sine(x: Lanes, quarter_turns: int) -> Lanes:
    """sin(|x| + quarter_turns * pi / 2) for a float32 of any size, worked out in float64."""
    wide, rest, parts = abs(x).resized(8), _TURNS_A_RADIAN, []
    # 24 bits times 29 are exact, so whole turns can be dropped from each product without loss.
    for place in range(31, 31 + 5 * 29, 29):
        piece = Fraction(math.floor(rest * 2**place), 2**place)
        product, rest = wide * float(piece), rest - piece
        parts.append(product - product.call("rint"))
    parts.append(wide * float(rest))
    rounder = _FORMATS[8].rounder
    half_turns = sum(parts[1:], parts[0]).multiply_add(2, quarter_turns / 2) + rounder
    # Summed again from the nearest zero of the sine, so that what cancels does so exactly.
    r = sum(parts, (half_turns - rounder).multiply_add(-0.5, quarter_turns / 4)) * 2
    sine = polynomial(r * r, (*SIN_FIT, math.pi)) * r
    return (sine.bits() ^ (half_turns.bits() << 63)).from_bits().resized(4)


def _sin(x: Lanes) -> Lanes:
    if x.itemsize == 8:
        return x.call("sin")
    return _single_sine(x, 0) * x.like(1).call("copysign", x)


def _cos(x: Lanes) -> Lanes:
    return x.call("cos") if x.itemsize == 8 else _single_sine(x, 1)


# By the name of the op.
FORMULAS = {
    formula.__name__.lstrip("_"): formula
    for formula in (
        *(_exp, _expm1, _log, _log1p, _log2, _log10, _tanh, _erf, _sin, _cos),
        *(_gelu, _gelu_tanh, _silu),
    )
}
