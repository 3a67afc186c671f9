"""The CUDA kernels of attention, which store no scores and read no key past a length.

A *row* is one query of one head. A block takes ROWS rows that share their keys, and goes through
those KEYS at a time. It keeps each row's greatest score so far, its *peak*, and rescales its sums
when that rises. Where several blocks split the keys, a second kernel merges their sums.
"""

from functools import cache

from tensact.backends.cuda.launch import Program, kernel_program, type_names
from tensact.backends.cuda.prelude.products import PRODUCTS
from tensact.tensors.dtypes import NAMES, DType, working_dtype

ROWS, KEYS = 4, 32

_SHIFT = """
// What to subtract from scores. Subtracting a peak of -infinity would give NaN.
INLINE Real shift_for(Real peak) { return equal(peak, extreme<Real>(false)) ? (Real)0 : peak; }
"""

# `groups` walks the batch and the heads of k, for q, k, v and lengths. A block fills `width`
# features of the result. With `splits` above 1, `out` gets each split's sums, peak and weight.
_PARAMETERS = """
    void* out, const Q* q, const K* k, const V* v, const Length* lengths, int64 length_number,
    Real scale, int64 jobs, int64 rows, int64 queries, int64 keys, int64 features, int64 values,
    int64 q_head, int64 q_query, int64 q_feature, int64 k_key, int64 k_feature, int64 v_key,
    int64 v_feature, int causal, int width, int splits, WALK<4, RANK> groups"""

_BODY = """
    typedef Pack<Real, ROWS> Rows;
    constexpr int TEAM = BLOCK / KEYS;
    __shared__ Rows shared[BLOCK], scores[KEYS], weights[KEYS], rescales, peaks;
    const int thread = threadIdx.x, mixers = BLOCK / width, mixer = thread / width;
    const int64 tiles = (rows + ROWS - 1) / ROWS, strips = (values + width - 1) / width;
    for (int64 job = blockIdx.x; job < jobs; job += gridDim.x) {
        const int64 split = job % splits, value = job / splits % strips * width + thread % width;
        const int64 tile = job / splits / strips, group = tile / tiles, row = tile % tiles * ROWS;
        int64 at[4] = {};
        advance(at, groups, group);
        int64 length = length_number;
        if (lengths) {
            const Length given = lengths[at[3]];
            length = less(given, Length{}) ? 0 : (uint64)given < keys ? (int64)given : keys;
        }
        // A row sees the keys below its limit. Past the last row, that one is repeated.
        const Q* q_rows[ROWS];
        int64 limits[ROWS], end = 0;
        UNROLL for (int r = 0; r < ROWS; ++r) {
            const int64 own = least(row + r, rows - 1), query = own % queries;
            q_rows[r] = q + at[0] + own / queries * q_head + query * q_query;
            limits[r] = causal ? length - (queries - 1 - query) : length;
            end = maximum(end, limits[r]);
        }
        Rows sums = {};
        Real peak = extreme<Real>(false), total = 0;
        for (int64 first = split * KEYS; first < end; first += (int64)splits * KEYS) {
            // A team of threads scores each key.
            const int64 key = first + thread / TEAM;
            Rows dots = {};
            for (int64 f = thread % TEAM; key < end && f < features; f += TEAM) {
                const Real stored = factor<Real>(k[at[1] + key * k_key + f * k_feature]);
                UNROLL for (int r = 0; r < ROWS; ++r) {
                    const Real asked = factor<Real>(q_rows[r][f * q_feature]);
                    dots.at[r] = multiply_add(multiply(asked, scale), stored, dots.at[r]);
                }
            }
            dots = block_total<Rows, add_each>(shared, dots, thread % TEAM, TEAM, 1);
            UNROLL for (int r = 0; r < ROWS; ++r)
                if (key >= limits[r]) dots.at[r] = extreme<Real>(false);
            if (thread % TEAM == 0) scores[thread / TEAM] = dots;
            __syncthreads();

            // One thread turns each score into a weight.
            if (thread < KEYS * ROWS) {
                const int n = thread / ROWS, r = thread % ROWS;
                const Real before = peak;
                for (int m = 0; m < KEYS; ++m) peak = maximum(peak, scores[m].at[r]);
                const Real rescale = exponential(subtract(before, shift_for(peak)));
                const Real weight = exponential(subtract(scores[n].at[r], shift_for(peak)));
                total = multiply_add(total, rescale, weight);
                weights[n].at[r] = weight;
                if (n == 0) rescales.at[r] = rescale;
            }
            __syncthreads();

            // Neighbouring threads take neighbouring features of v, and `mixers` share the keys.
            UNROLL for (int r = 0; r < ROWS; ++r) sums.at[r] = multiply(sums.at[r], rescales.at[r]);
            for (int n = mixer; value < values && n < KEYS && first + n < end; n += mixers) {
                const V* line = v + at[2] + (first + n) * v_key;
                const Real stored = factor<Real>(line[value * v_feature]);
                UNROLL for (int r = 0; r < ROWS; ++r)
                    if (first + n < limits[r])  // A weight of zero would not remove a NaN.
                        sums.at[r] = multiply_add(weights[n].at[r], stored, sums.at[r]);
            }
        }
        sums = block_total<Rows, add_each>(shared, sums, mixer, mixers, width);
        if (thread < KEYS * ROWS) weights[thread / ROWS].at[thread % ROWS] = total;
        if (thread < ROWS) peaks.at[thread] = peak;
        __syncthreads();
        UNROLL for (int r = 0; r < ROWS; ++r) {
            if (mixer != 0 || value >= values || row + r >= rows) continue;
            // A row that sees no key gets a weight of 1 for its sums of zero.
            const bool is_blind = limits[r] <= 0;
            Real weight = is_blind ? 1 : 0;
            for (int n = 0; n < KEYS; ++n) weight = add(weight, weights[n].at[r]);
            const int64 line = group * rows + row + r;
            if (splits == 1) {
                ((Result*)out)[line * values + value] = cast<Result>(divide(sums.at[r], weight));
                continue;
            }
            Real* part = (Real*)out + (line * splits + split) * (values + 2);
            part[value] = sums.at[r];
            if (value != 0) continue;
            part[values] = is_blind ? 0 : peaks.at[r];
            part[values + 1] = weight;
        }
    }
"""

_MERGE_PARAMETERS = "Result* out, const Real* parts, int64 size, int64 values, int splits"

_MERGE_BODY = """
    for (int64 i = THREAD; i < size; i += THREADS) {
        const Real* first = parts + i / values * splits * (values + 2);
        Real peak = extreme<Real>(false), sum = 0, weight = 0;
        for (int n = 0; n < splits; ++n) peak = maximum(peak, first[n * (values + 2) + values]);
        for (int n = 0; n < splits; ++n) {
            const Real* part = first + n * (values + 2);
            const Real rescale = exponential(subtract(part[values], shift_for(peak)));
            sum = multiply_add(part[i % values], rescale, sum);
            weight = multiply_add(part[values + 1], rescale, weight);
        }
        out[i] = cast<Result>(divide(sum, weight));
    }
"""


@cache
def attention_program(
    rank: int, result: DType, q: DType, k: DType, v: DType, lengths: DType
) -> Program:
    """For a walk of up to `rank` axes. Null lengths mean their number, which is within 0..keys."""
    types = {"Result": result, "Q": q, "K": k, "V": v, "Length": lengths}
    name = "_".join(("attention", *(NAMES[dtype] for dtype in types.values()), str(rank)))
    constants = f"constexpr int ROWS = {ROWS}, KEYS = {KEYS}, RANK = {rank};"
    helper = PRODUCTS + type_names(Real=working_dtype(result), **types) + constants + _SHIFT
    return kernel_program(name, _PARAMETERS, _BODY, helper)


@cache
def merge_program(result: DType) -> Program:
    helper = PRODUCTS + type_names(Real=working_dtype(result), Result=result) + _SHIFT
    name = f"attention_merge_{NAMES[result]}"
    return kernel_program(name, _MERGE_PARAMETERS, _MERGE_BODY, helper)
