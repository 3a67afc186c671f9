"""Powers and transcendental functions of complex numbers, with C99's special values.

CuPy's are not accurate enough: its expm1 and log1p lose small values, its log overflows for the
largest and blurs subnormals, and its power goes through log even to square. Ours of those need exp.
"""

COMPLEX_ANALYTIC = r"""
// (cos(angle), sin(angle))
CALLED complex128 turn(double angle) { return {cos(angle), sin(angle)}; }

// z * exp(x), which may be finite where exp(x) is not.
CALLED complex128 times_exponential(complex128 z, double x) {
    if (!(x > 700)) return {z.re * exp(x), z.im * exp(x)};
    const double quarter = exp(x / 4);
    for (int n = 0; n < 4; ++n) z = {z.re * quarter, z.im * quarter};
    return z;
}

CALLED complex128 exponential(complex128 z) {
    if (z.im == 0) return {exp(z.re), z.im};
    if (isinf(z.re) && !isfinite(z.im))
        return z.re < 0 ? complex128{0, 0} : complex128{z.re, not_a_number()};
    return times_exponential(turn(z.im), z.re);
}

CALLED complex128 exponential_minus_one(complex128 z) {
    if (z.im == 0) return {expm1(z.re), z.im};
    const complex128 whole = exponential(z);
    if (!(fabs(z.re) < 1)) return {whole.re - 1, whole.im};
    const double half = turn(z.im / 2).im;
    return {expm1(z.re) * turn(z.im).re - 2 * half * half, whole.im};
}

CALLED complex128 logarithm(complex128 z) {
    const double angle = atan2(z.im, z.re), length = hypot(z.re, z.im);
    if (length > 0.71 && length < 1.41) {  // The length less one would keep few digits.
        const double a = fmax(fabs(z.re), fabs(z.im)), b = fmin(fabs(z.re), fabs(z.im));
        const double aa = multiply(a, a), bb = multiply(b, b);
        const double lost = add(fma(a, a, -aa), fma(b, b, -bb));
        return {log1p(add(add(subtract(aa, 1.0), bb), lost)) / 2, angle};
    }
    const int shift = length > 1e300 ? -2 : length < 1e-300 ? 60 : 0;
    const double scaled = hypot(ldexp(z.re, shift), ldexp(z.im, shift));
    return {log(scaled) - shift * 0.69314718055994531, angle};
}

CALLED complex128 logarithm_of_one_plus(complex128 z) {
    if (!(hypot(z.re, z.im) < 0.5)) return logarithm(complex128{1 + z.re, z.im});
    return {log1p(fma(z.re, 2 + z.re, z.im * z.im)) / 2, atan2(z.im, 1 + z.re)};
}

INLINE complex128 reciprocal_root(complex128 z) { return divide(complex128{1, 0}, root(z)); }

// Where z is infinite, a finite number that points the same way. Any NaN in it becomes zero.
INLINE complex128 heading(complex128 z) {
    if (isinf(z.re) || isinf(z.im))
        return {copysign(isinf(z.re) ? 1.0 : 0.0, z.re), copysign(isinf(z.im) ? 1.0 : 0.0, z.im)};
    return {isnan(z.re) ? 0 : z.re, isnan(z.im) ? 0 : z.im};
}

// C99's product, in which an infinite factor outweighs a NaN.
INLINE complex128 multiply_keeping_infinity(complex128 x, complex128 y) {
    const complex128 plain = multiply(x, y);
    const bool has_infinity = isinf(x.re) || isinf(x.im) || isinf(y.re) || isinf(y.im);
    if (!(has_infinity && isnan(plain.re) && isnan(plain.im))) return plain;
    const complex128 way = multiply(heading(x), heading(y));
    return {way.re * infinity(), way.im * infinity()};
}

// As in NumPy, a small whole exponent multiplies, so that 1j ** 2 is exactly -1.
CALLED complex128 power(complex128 z, complex128 y) {
    const complex128 one = {1, 0}, undefined = {not_a_number(), not_a_number()};
    if (y.re == 0 && y.im == 0) return one;
    if (z.re == 0 && z.im == 0) return y.re > 0 ? complex128{0, 0} : undefined;
    if (y.im != 0 || !(fabs(y.re) < 100) || y.re != floor(y.re))
        return exponential(multiply_keeping_infinity(y, logarithm(z)));
    int count = (int)fabs(y.re);
    for (; count % 2 == 0; count /= 2) z = multiply(z, z);
    // NumPy starts from one for all but the powers 1, 2 and 3, which shows at infinity.
    complex128 result = y.re > 0 && y.re < 4 ? z : multiply(one, z);
    while (count /= 2) {
        z = multiply(z, z);
        if (count % 2) result = multiply(result, z);
    }
    return y.re < 0 ? divide(one, result) : result;
}
INLINE complex64 power(complex64 z, complex64 y) {
    return cast<complex64>(power(cast<complex128>(z), cast<complex128>(y)));
}

THROUGH_COMPLEX128(exponential)
THROUGH_COMPLEX128(exponential_minus_one)
THROUGH_COMPLEX128(logarithm)
THROUGH_COMPLEX128(logarithm_of_one_plus)
THROUGH_COMPLEX128(reciprocal_root)
"""
