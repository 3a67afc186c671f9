"""What the kernels of `linear` and `attention` add to the prelude."""

PRODUCTS = r"""
// As in the prelude, the instructions are spelled out so that no subnormal is flushed.
#ifdef __CUDACC_RTC__
INLINE float multiply_add(float x, float y, float z) {
    float r;
    asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(r) : "f"(x), "f"(y), "f"(z));
    return r;
}
INLINE float from_half(uint16 bits) {
    float r;
    asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(bits));
    return r;
}
#else
INLINE float multiply_add(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
INLINE float from_half(uint16 bits) { return widen(float16{bits}); }
#endif
INLINE double multiply_add(double x, double y, double z) { return fma(x, y, z); }

// As `cast<Real>`, whose dozen instructions for a narrow float would be slower than memory.
template <class Real, class T> INLINE Real factor(T x) {
    if constexpr (Same<T, float16>::yes) {
        return cast<Real>(from_half(x.bits));
    } else if constexpr (Same<T, float8_e5m2>::yes) {
        return cast<Real>(from_half((uint16)(x.bits << 8)));
    } else if constexpr (Same<T, float8_e4m3fn>::yes) {
        // Moved into a float16's fields, it is 256 times too small.
        const uint16 moved = (uint16)((uint32)(int8)x.bits << 7 & 0xBFFF);
        const bool is_number = (x.bits & 0x7F) != 0x7F;
        return cast<Real>(multiply(from_half(is_number ? moved : (uint16)0x7E00), 256.0f));
    } else {
        return cast<Real>(x);
    }
}

template <class T, int N> INLINE Pack<T, N> add_each(Pack<T, N> x, Pack<T, N> y) {
    UNROLL for (int n = 0; n < N; ++n) x.at[n] = add(x.at[n], y.at[n]);
    return x;
}

INLINE int64 least(int64 x, int64 y) { return x < y ? x : y; }
"""
