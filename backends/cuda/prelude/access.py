"""Finding an element under any strides, and loading a pack."""

ACCESS = r"""
// Axes, innermost first, that N operands go through together. Strides count elements.
template <int N, int ROOM> struct Walk { int64 rank, shape[ROOM], strides[N][ROOM]; };
// A walk as a parameter. Unless told so, the compiler copies a small one to slow, local memory.
#if __CUDA_ARCH__ >= 700
#define WALK const __grid_constant__ Walk
#else
#define WALK const Walk
#endif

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

template <int N, class T> INLINE Pack<T, N> load_pack(const T* data, int moves, T same, int64 at) {
    Pack<T, N> pack;
    for (int n = 0; n < N; ++n) pack.at[n] = same;
    if (moves) pack = ((const Pack<T, N>*)data)[at];
    return pack;
}

#define THREAD ((int64)blockIdx.x * BLOCK + threadIdx.x)
#define THREADS ((int64)gridDim.x * BLOCK)
"""
