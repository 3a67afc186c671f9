"""What reductions carry, and how the threads of a block combine it."""

TOTALS = r"""
template <class T> INLINE T conjugate_times(T x, T y) { return multiply(conjugate(x), y); }

// These add one term of norm_squared to a total in double precision.
template <class T> INLINE double add_square(double total, T x) {
    const double wide = cast<double>(x);
    return fma(wide, wide, total);
}
template <class R> INLINE double add_square(double total, Complex<R> x) {
    return add_square(add_square(total, x.re), x.im);
}

template <class T> INLINE T axpby(T a, T x, T b, T y) {
    return add(multiply(a, x), multiply(b, y));
}
// a * x + b * y for dot_general, in which a factor of 1 changes nothing, and b = 0 leaves y out.
template <class T> INLINE T accumulate(T a, T x, T b, T y) {
    if (!equal(a, cast<T>(1))) x = multiply(a, x);
    return equal(b, T{}) ? x : add(x, equal(b, cast<T>(1)) ? y : multiply(b, y));
}

// The least value of a real type, or its greatest.
template <class T> INLINE T extreme(bool greatest) {
    if constexpr (Kind<T>::is == 'b') return greatest;
    else return cast<T>(greatest ? infinity() : -infinity());
}

template <class T> INLINE T mean_of(T total, int64 count) {
    return cast<T>(divide(cast<double>(total), (double)count));
}
template <class R> INLINE Complex<R> mean_of(Complex<R> total, int64 count) {
    return {mean_of(total.re, count), mean_of(total.im, count)};
}

// For argmax and argmin. Merit orders the values of any real dtype, with NaN above all.
struct alignas(16) Candidate { uint64 merit; int64 position; };

template <bool GREATEST, class T> INLINE Candidate candidate(T x, int64 position) {
    const uint64 top = 1ull << 63;
    uint64 merit;
    if constexpr (Kind<T>::is == 'f') {
        if (is_nan(x)) return {~0ull, position};
        const uint64 bits = equal(x, T{}) ? 0 : __double_as_longlong(cast<double>(x));
        merit = bits & top ? ~bits : bits | top;
    } else {
        merit = Same<T, uint64>::yes ? (uint64)x : (uint64)x ^ top;
    }
    return {GREATEST ? merit : ~merit, position};
}
INLINE Candidate stored_candidate(complex128 bits) {
    return {(uint64)__double_as_longlong(bits.re), __double_as_longlong(bits.im)};
}
INLINE Candidate no_candidate() { return {0, 0x7FFFFFFFFFFFFFFF}; }
INLINE Candidate better(Candidate a, Candidate b) {
    return a.merit > b.merit || (a.merit == b.merit && a.position < b.position) ? a : b;
}

// Combines a `team` of threads that lie `gap` apart, in a fixed order. Member 0 gets the answer.
// Every thread of the block must call it.
template <class T, T (*combine)(T, T)>
INLINE T block_total(T* shared, T own, int member, int team, int gap) {
    for (int half = team / 2; half > 0; half /= 2) {
        if (member >= half && member < 2 * half) shared[threadIdx.x] = own;
        __syncthreads();
        if (member < half) own = combine(own, shared[threadIdx.x + half * gap]);
    }
    __syncthreads();
    return own;
}
"""
