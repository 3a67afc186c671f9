"""Exact arithmetic, comparison and selection on bools, integers and floats."""

REAL_ARITHMETIC = r"""
// Each of these rounds once and is never fused. CuPy forces -ftz=true, under which even the
// float32 intrinsics flush subnormals to zero; an instruction that is spelled out does not.
#ifdef __CUDACC_RTC__
#define UNARY(To, name, From, instruction, to, from, portable) \
    INLINE To name(From x) { To r; asm(instruction " %0, %1;" : to(r) : from(x)); return r; }
#define BINARY(name, instruction, portable) INLINE float name(float x, float y) { \
    float r; asm(instruction " %0, %1, %2;" : "=f"(r) : "f"(x), "f"(y)); return r; }
#define COMPARE(name, instruction, portable) INLINE bool name(float x, float y) { \
    uint32 r; asm(instruction " %0, %1, %2;" : "=r"(r) : "f"(x), "f"(y)); return r; }
#else  // A host compiler, which must be told not to contract.
#define UNARY(To, name, From, instruction, to, from, portable) \
    INLINE To name(From x) { return portable(x); }
#define BINARY(name, instruction, portable) \
    INLINE float name(float x, float y) { return x portable y; }
#define COMPARE(name, instruction, portable) \
    INLINE bool name(float x, float y) { return x portable y; }
#endif
BINARY(add, "add.rn.f32", +)
BINARY(subtract, "sub.rn.f32", -)
BINARY(multiply, "mul.rn.f32", *)
BINARY(divide, "div.rn.f32", /)
UNARY(float, root, float, "sqrt.rn.f32", "=f", "f", sqrtf)
UNARY(double, to_double, float, "cvt.f64.f32", "=d", "f", double)
UNARY(float, to_single, double, "cvt.rn.f32.f64", "=f", "d", float)
UNARY(float, negative, float, "neg.f32", "=f", "f", -)
UNARY(float, magnitude, float, "abs.f32", "=f", "f", fabsf)
COMPARE(equal, "set.eq.u32.f32", ==)
COMPARE(less, "set.lt.u32.f32", <)
COMPARE(less_equal, "set.le.u32.f32", <=)

INLINE double add(double x, double y) { return __dadd_rn(x, y); }
INLINE double subtract(double x, double y) { return __dsub_rn(x, y); }
INLINE double multiply(double x, double y) { return __dmul_rn(x, y); }
INLINE double divide(double x, double y) { return __ddiv_rn(x, y); }
INLINE double root(double x) { return __dsqrt_rn(x); }
INLINE double negative(double x) { return -x; }
INLINE double magnitude(double x) { return fabs(x); }

// Unsigned arithmetic wraps, where signed overflow is undefined. For bool these are or and and.
template <class T> INLINE T add(T x, T y) { return (T)((uint64)x + (uint64)y); }
template <class T> INLINE T subtract(T x, T y) { return (T)((uint64)x - (uint64)y); }
template <class T> INLINE T multiply(T x, T y) { return (T)((uint64)x * (uint64)y); }
template <class T> INLINE T negative(T x) { return (T)(0 - (uint64)x); }

template <class T> INLINE bool equal(T x, T y) { return x == y; }
template <class T> INLINE bool less(T x, T y) { return x < y; }
template <class T> INLINE bool less_equal(T x, T y) { return x <= y; }
template <class T> INLINE bool not_equal(T x, T y) { return !equal(x, y); }
template <class T> INLINE bool greater(T x, T y) { return less(y, x); }
template <class T> INLINE bool greater_equal(T x, T y) { return less_equal(y, x); }
template <class T> INLINE bool is_nan(T x) { return !equal(x, x); }

INLINE bool logical_and(bool x, bool y) { return x && y; }
INLINE bool logical_or(bool x, bool y) { return x || y; }
INLINE bool logical_xor(bool x, bool y) { return x != y; }
INLINE bool logical_not(bool x) { return !x; }
// The condition may have been converted to the type of the values.
template <class C, class T> INLINE T where(C condition, T x, T y) {
    return equal(condition, C{}) ? y : x;
}

template <class T> INLINE T maximum(T x, T y) { return is_nan(x) || less(y, x) ? x : y; }
template <class T> INLINE T minimum(T x, T y) { return is_nan(x) || less(x, y) ? x : y; }
template <class T> INLINE T clip(T x, T low, T high) { return minimum(maximum(x, low), high); }

template <class T> INLINE T conjugate(T x) { return x; }
template <class T> INLINE T real_part(T x) { return x; }
template <class T> INLINE T imaginary_part(T) { return 0; }
template <class T> INLINE T magnitude(T x) { return less(x, T{}) ? negative(x) : x; }
template <class T> INLINE T squared_magnitude(T x) { return multiply(x, x); }
template <class T> INLINE T sign(T x) {
    return is_nan(x) ? x : less(x, T{}) ? negative((T)1) : less(T{}, x) ? (T)1 : T{};
}
"""
