"""Finding an element under any strides, and loading it from any dtype."""

from tensact.tensors.dtypes import ALL_NAMES

# How a kernel is told the dtype of an operand that it converts as it loads.
DTYPE_CODES = {name: code for code, name in enumerate(ALL_NAMES)}

_CODES = "template <class T> struct Code;\n" + "".join(
    f"template <> struct Code<{name}> {{ static constexpr int is = {code}; }};\n"
    for name, code in DTYPE_CODES.items()
)
_LOAD_CASES = " ".join(
    f"case {code}: return load_from<T, {name}>(data, at);" for name, code in DTYPE_CODES.items()
)

_ACCESS = r"""
// Axes, innermost first, that N operands go through together. Strides count elements.
template <int N, int ROOM = MAX_RANK> struct Walk { int64 rank, shape[ROOM], strides[N][ROOM]; };

// Moves each operand's place on by the offset of the walk's element number `index`.
template <int N, int ROOM>
INLINE void advance(int64 (&at)[N], const Walk<N, ROOM>& walk, uint64 index) {
    const int last = (int)walk.rank - 1;
    for (int axis = 0; axis < last; ++axis) {
        const uint64 outer = index / (uint64)walk.shape[axis];
        const int64 inner = index - outer * walk.shape[axis];
        for (int n = 0; n < N; ++n) at[n] += inner * walk.strides[n][axis];
        index = outer;
    }
    for (int n = 0; n < N; ++n) at[n] += (int64)index * walk.strides[n][last];
}

template <class T, class From> INLINE T load_from(const void* data, int64 at) {
    if constexpr (Kind<From>::is == 'c' && Kind<T>::is != 'c') return T{};  // The rules refuse it.
    else return cast<T>(((const From*)data)[at]);
}

// All threads take one branch, so one kernel serves every mix of dtypes at little cost.
template <class T> INLINE T convert(const void* data, int code, int64 at) {
    switch (code) { LOAD_CASES }
    return T{};
}
template <class T> CALLED T call_convert(const void* data, int code, int64 at) {
    return convert<T>(data, code, at);
}
template <class T> INLINE T load(const void* data, int code, int64 at) {
    return code == Code<T>::is ? ((const T*)data)[at] : call_convert<T>(data, code, at);
}

// An operand that is one value: a number if `data` is null, or else in memory unless it `moves`.
template <class T, class Number> INLINE T uniform(const T* data, int moves, Number number) {
    return data && !moves ? *data : cast<T>(number);
}

template <int N, class T> INLINE Pack<T, N> load_pack(const T* data, int moves, T same, int64 at) {
    Pack<T, N> pack;
    for (int n = 0; n < N; ++n) pack.at[n] = same;
    if (moves) pack = ((const Pack<T, N>*)data)[at];
    return pack;
}

#define THREAD ((int64)blockIdx.x * BLOCK + threadIdx.x)
#define THREADS ((int64)gridDim.x * BLOCK)
"""

ACCESS = f"{_CODES}#define LOAD_CASES {_LOAD_CASES}\n{_ACCESS}"
