"""Floored division, powers and transcendental functions of real numbers."""

REAL_ANALYTIC = r"""
INLINE double not_a_number() { return __longlong_as_double(0x7FF8000000000000); }
INLINE double infinity() { return __longlong_as_double(0x7FF0000000000000); }

template <class T> struct Floored { T quotient, remainder; };

template <class T> CALLED Floored<T> divide_floored(T x, T y) {
    const T zero = 0, one = 1;
    if constexpr (Kind<T>::is == 'f') {
        // Exact, and in double so that no subnormal is flushed.
        T rest = cast<T>(fmod(cast<double>(x), cast<double>(y)));
        if (equal(y, zero)) return {divide(x, y), rest};
        T quotient = divide(subtract(x, rest), y);
        if (equal(rest, zero)) {
            rest = less(y, zero) ? negative(zero) : zero;
        } else if (less(y, zero) != less(rest, zero)) {
            rest = add(rest, y);
            quotient = subtract(quotient, one);
        }
        // The quotient is whole but for rounding.
        const double near = cast<double>(quotient), below = floor(near);
        if (near == 0) return {cast<T>(copysign(0.0, cast<double>(divide(x, y)))), rest};
        return {cast<T>(near - below > 0.5 ? below + 1 : below), rest};
    } else {
        if (y == zero) return {zero, zero};
        if (less(y, zero) && y == negative(one)) return {negative(x), zero};  // x / y may overflow.
        const T quotient = x / y, rest = x % y;
        if (rest == zero || less(rest, zero) == less(y, zero)) return {quotient, rest};
        return {subtract(quotient, one), add(rest, y)};
    }
}
template <class T> INLINE T floor_divide(T x, T y) { return divide_floored(x, y).quotient; }
template <class T> INLINE T floor_remainder(T x, T y) { return divide_floored(x, y).remainder; }

template <class T> INLINE T reciprocal_root(T x) { return divide((T)1, root(x)); }

// CUDA's log tells a double's sign by comparing half of it as a float32. Under -ftz=true it so
// takes the smallest negative numbers for zero.
#define CHECKED(library) \
    INLINE double checked_##library(double x) { return x < 0 ? not_a_number() : library(x); } \
    INLINE float checked_##library(float x) { return library(x); }
CHECKED(log) CHECKED(log2) CHECKED(log10)

// CUDA's float32 functions are good to 4 ulps, but flush subnormals. Those go through double.
INLINE bool is_subnormal(float x) { return (__float_as_uint(x) & 0x7FFFFFFF) - 1 < 0x7FFFFF; }
#define ANALYTIC(name, library, meets_subnormals) \
    INLINE double name(double x) { return library(x); } \
    CALLED float name##_in_double(float x) { return to_single(library(to_double(x))); } \
    INLINE float name(float x) { return meets_subnormals ? name##_in_double(x) : library(x); }
ANALYTIC(exponential, exp, less(x, -87.0f) && less(-105.0f, x))
ANALYTIC(exponential_minus_one, expm1, is_subnormal(x))
ANALYTIC(logarithm, checked_log, is_subnormal(x))
ANALYTIC(logarithm_of_one_plus, log1p, is_subnormal(x))
ANALYTIC(binary_logarithm, checked_log2, is_subnormal(x))
ANALYTIC(decimal_logarithm, checked_log10, is_subnormal(x))
ANALYTIC(sine, sin, is_subnormal(x))
ANALYTIC(cosine, cos, is_subnormal(x))
ANALYTIC(hyperbolic_tangent, tanh, is_subnormal(x))
ANALYTIC(error_function, erf, is_subnormal(x))

CALLED double power(double x, double y) { return y == 2 ? multiply(x, x) : pow(x, y); }
INLINE float power(float x, float y) {
    return equal(y, 2.0f) ? multiply(x, x) : to_single(power(to_double(x), to_double(y)));
}
template <class T> INLINE T power(T x, T y) {
    T result = 1;
    if (less(y, T{})) return magnitude(x) != result ? T{} : y & 1 ? x : result;
    for (; y; y >>= 1, x = multiply(x, x))
        if (y & 1) result = multiply(result, x);
    return result;
}

// The bound keeps -infinity from giving NaN.
template <class T> INLINE T silu(T x) {
    x = maximum(x, (T)-1000);
    return divide(x, add(exponential(negative(x)), (T)1));
}

// The step of rms_norm that follows the mean.
template <class T> INLINE T over_root(T x, T mean_square, T eps, T weight) {
    return multiply(divide(x, root(add(mean_square, eps))), weight);
}

// Both forms avoid the cancellation in 1 + erf and 1 + tanh. Below -40 both are zero, and the bound
// keeps -infinity from giving NaN.
template <class T> INLINE T gelu(T x) {
    x = maximum(x, (T)-40);
    // 1 / sqrt(2), as the nearest T and the rest.
    constexpr double wide = 0.70710678118654757, wide_rest = -4.8336466567264565e-17;
    constexpr T high = (T)wide, low = (T)(wide - (double)high + wide_rest);
    const T z = multiply(x, -high), result = multiply(multiply(x, (T)0.5), erfc(z));
    if (!less((T)1, z)) return result;
    // erfc falls like exp(-z * z), which magnifies the rounding of z. This takes that back.
    const T lost = fma(x, -low, fma(x, -high, negative(z)));
    return multiply(result, fma(multiply((T)-2, z), lost, (T)1));
}
CALLED float gelu_in_double(float x) { return to_single(gelu(to_double(x))); }
INLINE float gelu(float x) {  // Its tail would be flushed.
    return less(x, -12.5f) && less(-15.0f, x) ? gelu_in_double(x) : gelu<float>(x);
}
template <class T> INLINE T gelu_by_tanh(T x) {
    x = maximum(x, (T)-40);
    const T cubic = multiply(x, add((T)1, multiply((T)0.044715, multiply(x, x))));
    return divide(x, add((T)1, exp(multiply((T)-1.5957691216057307, cubic))));
}
"""
