// The part of CUDA C++ that our kernels use, for g++. It includes nothing, to compile quickly.

// As in fibres.cpp.
struct ShimState { unsigned thread, block, threads, blocks; int fault; void (*barrier)(); };
ShimState shim;
struct ShimIndex { unsigned x; };

#define threadIdx (ShimIndex{shim.thread})
#define blockIdx (ShimIndex{shim.block})
#define blockDim (ShimIndex{shim.threads})
#define gridDim (ShimIndex{shim.blocks})
#define __syncthreads() shim.barrier()
#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static

// What -fsanitize=alignment calls. A GPU faults where this processor would carry on.
extern "C" void __ubsan_handle_type_mismatch_v1(void *, void *) { shim.fault = 1; }

template <class To, class From> inline To shim_bits(From x) {
    To y;
    __builtin_memcpy(&y, &x, sizeof y);
    return y;
}
inline unsigned __float_as_uint(float x) { return shim_bits<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return shim_bits<float>(x); }
inline long long __double_as_longlong(double x) { return shim_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return shim_bits<double>(x); }

// CuPy compiles with -ftz=true.
inline float shim_flush(float x) {
    return __builtin_fabsf(x) < __FLT_MIN__ ? __builtin_copysignf(0, x) : x;
}
#define SHIM_ARITHMETIC(name, op)                                \
    inline float __f##name##_rn(float a, float b) {              \
        return shim_flush(shim_flush(a) op shim_flush(b));       \
    }                                                            \
    inline double __d##name##_rn(double a, double b) { return a op b; }
SHIM_ARITHMETIC(add, +) SHIM_ARITHMETIC(sub, -) SHIM_ARITHMETIC(mul, *) SHIM_ARITHMETIC(div, /)
inline float __fsqrt_rn(float x) { return __builtin_sqrtf(shim_flush(x)); }
inline double __dsqrt_rn(double x) { return __builtin_sqrt(x); }

#define SHIM_UNARY(name)                                         \
    extern "C" double name(double);                              \
    extern "C" float name##f(float);                             \
    inline float name(float x) { return shim_flush(name##f(shim_flush(x))); }
#define SHIM_BINARY(name)                                        \
    extern "C" double name(double, double);                      \
    extern "C" float name##f(float, float);                      \
    inline float name(float x, float y) { return name##f(x, y); }
SHIM_UNARY(fabs) SHIM_UNARY(sqrt) SHIM_UNARY(exp) SHIM_UNARY(expm1)
SHIM_UNARY(log1p) SHIM_UNARY(sin) SHIM_UNARY(cos) SHIM_UNARY(tan) SHIM_UNARY(sinh)
SHIM_UNARY(cosh) SHIM_UNARY(tanh) SHIM_UNARY(floor) SHIM_UNARY(ceil) SHIM_UNARY(trunc)
SHIM_UNARY(rint) SHIM_UNARY(erf) SHIM_UNARY(erfc) SHIM_UNARY(log2) SHIM_UNARY(log10)
SHIM_BINARY(hypot) SHIM_BINARY(atan2) SHIM_BINARY(copysign) SHIM_BINARY(fmax) SHIM_BINARY(fmin)
SHIM_BINARY(fmod) SHIM_BINARY(pow)
// -ftz reaches CUDA's log of a double too, which takes the smallest negative numbers for zero.
extern "C" double shim_log(double) asm("log");
inline double log(double x) { return shim_log(-0x1p-1069 < x && x < 0 ? 0 : x); }
inline float log(float x) { return __builtin_logf(shim_flush(x)); }
extern "C" double ldexp(double, int), frexp(double, int *), fma(double, double, double);
template <class T> inline bool isnan(T x) { return __builtin_isnan(x); }
template <class T> inline bool isinf(T x) { return __builtin_isinf(x); }
template <class T> inline bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> inline bool signbit(T x) { return __builtin_signbit(x); }

template <class T> inline T shim_load(char *bytes) {
    T value;
    __builtin_memcpy((void *)&value, bytes, sizeof value);
    return value;
}
// Braces evaluate their arguments in order, which a call does not.
template <class... T> struct ShimCall {
    ShimCall(void (*kernel)(T...), T... values) { kernel(values...); }
};
template <class... T> inline void shim_call(void (*kernel)(T...), char **values) {
    ShimCall<T...>{kernel, shim_load<T>(*values++)...};
}
template <class... T> inline int shim_sizes(void (*)(T...), int *sizes) {
    ((*sizes++ = sizeof(T)), ...);
    return sizeof...(T);
}
#define SHIM_EXPORT(kernel)                                                     \
    extern "C" void kernel##_thread(char **values) { shim_call(kernel, values); } \
    extern "C" int kernel##_parameter_sizes(int *sizes) { return shim_sizes(kernel, sizes); }
