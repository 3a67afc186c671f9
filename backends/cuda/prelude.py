"""The CUDA C++ that every kernel starts with: a type for each dtype, conversion and arithmetic."""

from tensact.tensors.dtypes import ALL_NAMES
from tensact.tensors.spec import MAX_RANK

BLOCK = 256  # Threads in each block.
PACK_BYTES = 16  # The widest load that a thread can make.

# How a kernel is told the dtype of an operand that it converts as it loads.
DTYPE_CODES = {name: code for code, name in enumerate(ALL_NAMES)}

_TYPES = r"""
#define INLINE __device__ __forceinline__
#ifdef __CUDACC_RTC__
#define UNROLL _Pragma("unroll")
#else
#define UNROLL
#endif

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;

// A float of E exponent and M fraction bits. Overflow gives the bits TOP.
template <class Bits, int E, int M, uint32 TOP, uint32 NOT_A_NUMBER> struct Narrow { Bits bits; };
typedef Narrow<uint16, 5, 10, 0x7C00, 0x7E00> float16;
typedef Narrow<uint16, 8, 7, 0x7F80, 0x7FC0> bfloat16;
typedef Narrow<uint8, 4, 3, 0x7E, 0x7F> float8_e4m3fn;
typedef Narrow<uint8, 5, 2, 0x7C, 0x7E> float8_e5m2;

template <class Real> struct alignas(2 * sizeof(Real)) Complex { Real re, im; };
typedef Complex<float32> complex64;
typedef Complex<float64> complex128;

template <class T, int N> struct alignas(N * sizeof(T)) Pack { T at[N]; };

template <class A, class B> struct Same { static constexpr bool yes = false; };
template <class A> struct Same<A, A> { static constexpr bool yes = true; };

template <class T> struct Kind { static constexpr char is = 'i'; };
template <> struct Kind<bool> { static constexpr char is = 'b'; };
template <> struct Kind<float32> { static constexpr char is = 'f'; };
template <> struct Kind<float64> { static constexpr char is = 'f'; };
template <class Real> struct Kind<Complex<Real>> { static constexpr char is = 'c'; };
template <class Bits, int E, int M, uint32 TOP, uint32 NOT_A_NUMBER>
struct Kind<Narrow<Bits, E, M, TOP, NOT_A_NUMBER>> { static constexpr char is = 'n'; };
"""

_REAL_ARITHMETIC = r"""
// Each of these rounds once and is never fused. CuPy forces -ftz=true, under which even the
// float32 intrinsics flush subnormals to zero; an instruction that is spelled out does not.
#ifdef __CUDACC_RTC__
#define UNARY(To, name, From, instruction, to, from, portable) \
    INLINE To name(From x) { To r; asm(instruction " %0, %1;" : to(r) : from(x)); return r; }
#define BINARY(name, instruction, portable) INLINE float name(float x, float y) { \
    float r; asm(instruction " %0, %1, %2;" : "=f"(r) : "f"(x), "f"(y)); return r; }
#else  // A host compiler, which must be told not to contract.
#define UNARY(To, name, From, instruction, to, from, portable) \
    INLINE To name(From x) { return portable(x); }
#define BINARY(name, instruction, portable) \
    INLINE float name(float x, float y) { return x portable y; }
#endif
BINARY(add, "add.rn.f32", +)
BINARY(subtract, "sub.rn.f32", -)
BINARY(multiply, "mul.rn.f32", *)
BINARY(divide, "div.rn.f32", /)
UNARY(float, root, float, "sqrt.rn.f32", "=f", "f", sqrtf)
UNARY(double, to_double, float, "cvt.f64.f32", "=d", "f", double)
UNARY(float, to_single, double, "cvt.rn.f32.f64", "=f", "d", float)
UNARY(float, negative, float, "neg.f32", "=f", "f", -)

INLINE double add(double x, double y) { return __dadd_rn(x, y); }
INLINE double subtract(double x, double y) { return __dsub_rn(x, y); }
INLINE double multiply(double x, double y) { return __dmul_rn(x, y); }
INLINE double divide(double x, double y) { return __ddiv_rn(x, y); }
INLINE double root(double x) { return __dsqrt_rn(x); }
INLINE double negative(double x) { return -x; }

// Unsigned arithmetic wraps, where signed overflow is undefined. For bool these are or and and.
template <class T> INLINE T add(T x, T y) { return (T)((uint64)x + (uint64)y); }
template <class T> INLINE T subtract(T x, T y) { return (T)((uint64)x - (uint64)y); }
template <class T> INLINE T multiply(T x, T y) { return (T)((uint64)x * (uint64)y); }
template <class T> INLINE T negative(T x) { return (T)(0 - (uint64)x); }
"""

_CONVERSION = r"""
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
            const float step = __uint_as_float((128 - bias - M) << 23);
            bits = __float_as_uint(multiply((float)magnitude, step));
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

_COMPLEX_ARITHMETIC = r"""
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

// Smith's method, which never squares the divisor.
INLINE complex128 divide(complex128 x, complex128 y) {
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
INLINE complex128 root(complex128 z) {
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
INLINE complex64 root(complex64 z) { return cast<complex64>(root(cast<complex128>(z))); }

// These add one term of vdot or norm_squared to a total in double precision.
template <class T> INLINE double add_dot(double total, T x, T y) {
    return fma(cast<double>(x), cast<double>(y), total);
}
template <class R> INLINE complex128 add_dot(complex128 total, Complex<R> x, Complex<R> y) {
    x.im = negative(x.im);
    return add(total, multiply(cast<complex128>(x), cast<complex128>(y)));
}
template <class T> INLINE double add_square(double total, T x) {
    const double wide = cast<double>(x);
    return fma(wide, wide, total);
}
template <class R> INLINE double add_square(double total, Complex<R> x) {
    return add_square(add_square(total, x.re), x.im);
}
"""

_ACCESS = r"""
// Axes, innermost first, that N operands step through together. Strides count elements.
template <int N> struct Walk { int64 rank, shape[MAX_RANK], strides[N][MAX_RANK]; };

// Moves each operand's place on by the offset of the walk's element number `index`.
template <int N> INLINE void advance(int64 (&at)[N], const Walk<N>& walk, uint64 index) {
    const int last = (int)walk.rank - 1;
    for (int axis = 0; axis < last; ++axis) {
        const uint64 outer = index / (uint64)walk.shape[axis];
        const int64 step = index - outer * walk.shape[axis];
        for (int n = 0; n < N; ++n) at[n] += step * walk.strides[n][axis];
        index = outer;
    }
    for (int n = 0; n < N; ++n) at[n] += (int64)index * walk.strides[n][last];
}

template <class T, class From> INLINE T load_from(const void* data, int64 at) {
    if constexpr (Kind<From>::is == 'c' && Kind<T>::is != 'c') return T{};  // The rules refuse it.
    else return cast<T>(((const From*)data)[at]);
}

// All threads take one branch, so one kernel serves every mix of dtypes at little cost.
template <class T> INLINE T load(const void* data, int code, int64 at) {
    switch (code) { LOAD_CASES }
    return T{};
}

// An operand that is one value: a number if `data` is null, or else in memory unless it `steps`.
template <class T, class Number> INLINE T uniform(const T* data, int steps, Number number) {
    return data && !steps ? *data : cast<T>(number);
}

template <int N, class T> INLINE Pack<T, N> load_pack(const T* data, int steps, T same, int64 at) {
    Pack<T, N> pack;
    for (int n = 0; n < N; ++n) pack.at[n] = same;
    if (steps) pack = ((const Pack<T, N>*)data)[at];
    return pack;
}

// Adds up `lanes` threads that lie `gap` apart, in a fixed order. Lane 0 gets the answer.
// Every thread of the block must call it.
template <class T> INLINE T block_total(T* shared, T own, int lane, int lanes, int gap) {
    for (int half = lanes / 2; half > 0; half /= 2) {
        if (lane >= half && lane < 2 * half) shared[threadIdx.x] = own;
        __syncthreads();
        if (lane < half) own = add(own, shared[threadIdx.x + half * gap]);
    }
    __syncthreads();
    return own;
}

#define THREAD ((int64)blockIdx.x * BLOCK + threadIdx.x)
#define THREADS ((int64)gridDim.x * BLOCK)
"""

_LOAD_CASES = " ".join(
    f"case {code}: return load_from<T, {name}>(data, at);" for name, code in DTYPE_CODES.items()
)

PRELUDE = (
    f"#define BLOCK {BLOCK}\n#define MAX_RANK {MAX_RANK}\n#define LOAD_CASES {_LOAD_CASES}\n"
    + _TYPES
    + _REAL_ARITHMETIC
    + _CONVERSION
    + _COMPLEX_ARITHMETIC
    + _ACCESS
)
