"""Conversion between dtypes, by the rules that every back end follows."""

CONVERSION = r"""
// The value in the type that arithmetic is done in.
template <class T> INLINE T widen(T x) { return x; }

template <class Bits, int E, int M, uint32 TOP, uint32 NOT_A_NUMBER>
INLINE float widen(Narrow<Bits, E, M, TOP, NOT_A_NUMBER> x) {
    if constexpr (E == 8) {
        return __uint_as_float((uint32)x.bits << 16);
    } else {
        constexpr uint32 bias = (1 << (E - 1)) - 1, fraction = (1 << M) - 1;
        constexpr bool has_infinity = (TOP & fraction) == 0;
        const uint32 magnitude = x.bits & ((1 << (E + M)) - 1);
        uint32 bits = (magnitude << (23 - M)) + ((127 - bias) << 23);
        if (magnitude > TOP) bits = 0x7FC00000;
        if (has_infinity && magnitude == TOP) bits = 0x7F800000;
        if (magnitude <= fraction) {
            const float unit = __uint_as_float((128 - bias - M) << 23);
            bits = __float_as_uint(multiply((float)magnitude, unit));
        }
        return __uint_as_float(bits | (uint32)(x.bits >> (E + M)) << 31);
    }
}

// To nearest, and ties to even.
template <class Bits, int E, int M, uint32 TOP, uint32 NOT_A_NUMBER>
INLINE void round_into(Narrow<Bits, E, M, TOP, NOT_A_NUMBER>& result, float x) {
    constexpr int least_normal = 129 - (1 << (E - 1));  // As a float32's exponent field.
    const uint32 bits = __float_as_uint(x), magnitude = bits & 0x7FFFFFFF;
    const int exponent = magnitude >> 23;
    uint32 exact = magnitude - ((least_normal - 1) << 23);
    int shift = 23 - M;
    if (E < 8 && exponent < least_normal) {
        exact = (magnitude & 0x7FFFFF) | 0x800000;
        shift += least_normal - exponent;
        if (shift > 25) shift = 25;
    }
    uint32 rounded = (exact + (1u << (shift - 1)) - 1 + ((exact >> shift) & 1)) >> shift;
    if (rounded > TOP) rounded = TOP;
    if (magnitude > 0x7F800000) rounded = NOT_A_NUMBER;
    result.bits = (Bits)(rounded | (bits >> 31) << (E + M));
}

template <class T> INLINE T saturate(double x) {
    constexpr bool is_signed = (T)-1 < (T)1;
    constexpr uint64 high = ~0ull >> (64 - 8 * sizeof(T) + is_signed);
    constexpr T low = (T)~high;
    if (x != x) return 0;
    if (x >= 2.0 * (double)(high / 2 + 1)) return (T)high;
    return x <= (double)low ? low : (T)x;
}

template <class To, class From> INLINE To cast(From x) {
    constexpr char to = Kind<To>::is, from = Kind<From>::is;
    if constexpr (Same<To, From>::yes) {
        return x;
    } else if constexpr (from == 'n') {
        return cast<To>(widen(x));
    } else if constexpr (to == 'c' && from == 'c') {
        return To{cast<decltype(To::re)>(x.re), cast<decltype(To::re)>(x.im)};
    } else if constexpr (to == 'c') {
        return To{cast<decltype(To::re)>(x), 0};
    } else if constexpr (to == 'n') {
        To result;
        round_into(result, cast<float>(x));
        return result;
    } else if constexpr (from != 'f') {
        return (To)x;
    } else if constexpr (to == 'b') {
        return cast<double>(x) != 0;
    } else if constexpr (to == 'i') {
        return saturate<To>(cast<double>(x));
    } else if constexpr (Same<To, double>::yes) {
        return to_double(x);
    } else {
        return to_single(x);
    }
}
"""
