"""The bitwise ops, and those on a float's whole number, sign and class."""

BITS = r"""
template <class T> INLINE T bitwise_and(T x, T y) { return (T)(x & y); }
template <class T> INLINE T bitwise_or(T x, T y) { return (T)(x | y); }
template <class T> INLINE T bitwise_xor(T x, T y) { return (T)(x ^ y); }
template <class T> INLINE T bitwise_invert(T x) { return (T)~x; }
INLINE bool bitwise_invert(bool x) { return !x; }

// C++ leaves a shift by the width or more undefined. A negative count converts to a huge one.
template <class T> INLINE T shift_left(T x, T count) {
    return (uint64)count < 8 * sizeof(T) ? (T)((uint64)x << count) : T{};
}
template <class T> INLINE T shift_right(T x, T count) {
    return (uint64)count < 8 * sizeof(T) ? (T)(x >> count) : less(x, T{}) ? negative((T)1) : T{};
}

// The float32 instruction is spelled out, or a subnormal would be taken for zero.
#define ROUNDING(name, library, instruction) \
    template <class T> INLINE T name(T x) { return x; } \
    INLINE double name(double x) { return library(x); } \
    UNARY(float, name, float, instruction, "=f", "f", library##f)
ROUNDING(round_down, floor, "cvt.rmi.f32.f32")
ROUNDING(round_up, ceil, "cvt.rpi.f32.f32")
ROUNDING(round_to_zero, trunc, "cvt.rzi.f32.f32")
ROUNDING(round_to_even, rint, "cvt.rni.f32.f32")
template <class R> INLINE Complex<R> round_to_even(Complex<R> x) {
    return {round_to_even(x.re), round_to_even(x.im)};
}

template <class T> INLINE bool is_infinite(T) { return false; }
INLINE bool is_infinite(float x) { return (__float_as_uint(x) & 0x7FFFFFFF) == 0x7F800000; }
INLINE bool is_infinite(double x) { return isinf(x); }
template <class R> INLINE bool is_infinite(Complex<R> x) {
    return is_infinite(x.re) || is_infinite(x.im);
}
template <class T> INLINE bool is_finite(T x) { return !is_nan(x) && !is_infinite(x); }

INLINE bool sign_bit(float x) { return __float_as_uint(x) >> 31; }
INLINE bool sign_bit(double x) { return signbit(x); }
INLINE float with_sign(float x, float y) {
    return __uint_as_float((__float_as_uint(x) & 0x7FFFFFFF) | (__float_as_uint(y) & 0x80000000));
}
INLINE double with_sign(double x, double y) { return copysign(x, y); }
"""
