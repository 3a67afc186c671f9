"""A C++ type for each dtype."""

TYPES = r"""
#define INLINE __device__ __forceinline__
// For what is long or rare, so that a kernel holds one copy of it and compiles sooner.
#define CALLED inline __device__ __noinline__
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
