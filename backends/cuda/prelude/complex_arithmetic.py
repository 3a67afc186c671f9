"""Arithmetic on complex numbers."""

COMPLEX_ARITHMETIC = r"""
template <class R> INLINE Complex<R> add(Complex<R> x, Complex<R> y) {
    return {add(x.re, y.re), add(x.im, y.im)};
}
template <class R> INLINE Complex<R> subtract(Complex<R> x, Complex<R> y) {
    return {subtract(x.re, y.re), subtract(x.im, y.im)};
}
template <class R> INLINE Complex<R> multiply(Complex<R> x, Complex<R> y) {
    return {subtract(multiply(x.re, y.re), multiply(x.im, y.im)),
            add(multiply(x.re, y.im), multiply(x.im, y.re))};
}
template <class R> INLINE Complex<R> negative(Complex<R> x) {
    return {negative(x.re), negative(x.im)};
}
template <class R> INLINE Complex<R> conjugate(Complex<R> x) { return {x.re, negative(x.im)}; }
template <class R> INLINE R real_part(Complex<R> x) { return x.re; }
template <class R> INLINE R imaginary_part(Complex<R> x) { return x.im; }
template <class R> INLINE bool equal(Complex<R> x, Complex<R> y) {
    return equal(x.re, y.re) && equal(x.im, y.im);
}
template <class R> INLINE R squared_magnitude(Complex<R> x) {
    return add(multiply(x.re, x.re), multiply(x.im, x.im));
}
template <class R> INLINE R magnitude(Complex<R> x) {
    return cast<R>(hypot(cast<double>(x.re), cast<double>(x.im)));
}

// Defines a function of complex64 by the one of complex128.
#define THROUGH_COMPLEX128(name) \
    INLINE complex64 name(complex64 z) { return cast<complex64>(name(cast<complex128>(z))); }

CALLED complex128 sign(complex128 z) {
    if (isinf(z.re) && !isinf(z.im)) return {copysign(1.0, z.re), 0};
    if (isinf(z.im) && !isinf(z.re)) return {0, copysign(1.0, z.im)};
    if (z.re == 0 && z.im == 0) return {0, 0};
    const double size = fabs(z.re) + fabs(z.im);
    const double scale = size > 1e300 ? 0.25 : size < 1e-300 ? 0x1p60 : 1;
    const double re = z.re * scale, im = z.im * scale, length = hypot(re, im);
    return {re / length, im / length};
}
THROUGH_COMPLEX128(sign)

// Smith's method, which never squares the divisor.
CALLED complex128 divide(complex128 x, complex128 y) {
    if (y.re == 0 && y.im == 0) return {x.re / fabs(y.re), x.im / fabs(y.re)};
    if (fabs(y.re) < fabs(y.im)) {
        x = {x.im, -x.re};
        y = {y.im, -y.re};
    }
    const double ratio = y.im / y.re, scale = add(y.re, multiply(y.im, ratio));
    return {add(x.re, multiply(x.im, ratio)) / scale,
            subtract(x.im, multiply(x.re, ratio)) / scale};
}
INLINE complex64 divide(complex64 x, complex64 y) {
    return cast<complex64>(divide(cast<complex128>(x), cast<complex128>(y)));
}

// The principal root, with C99's answers for zeros, infinities and NaN.
CALLED complex128 root(complex128 z) {
    const double largest = 1.7976931348623157e308, re = fabs(z.re), im = fabs(z.im);
    if (im > largest) return {im, z.im};
    if (re == 0 && im == 0) return {0, z.im};
    // Scaling by an even power of two keeps the sum below from overflow and from subnormals.
    const double half = re > 1e300 || im > 1e300 ? 0.25 : re + im < 1e-300 ? 4294967296.0 : 1;
    const double a = multiply(re, half * half), b = multiply(im, half * half);
    const double major = re > largest ? re : root(0.5 * add(a, hypot(a, b))) / half;
    const double minor = im / (2 * major);
    if (z.re < 0) return {minor, copysign(major, z.im)};
    return {major, copysign(minor, z.im)};
}
THROUGH_COMPLEX128(root)
"""
