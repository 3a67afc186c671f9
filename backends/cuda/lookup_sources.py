"""The kernels that find their elements by indices, and the sort behind scatter_add.

Those that only move elements go by the element's size, and so serve every dtype.
"""

from functools import cache

from tensact.backends.cuda.launch import Program
from tensact.backends.cuda.sources import program
from tensact.tensors.dtypes import DType

# How many sorted runs one pass of the sort merges.
MERGED_RUNS = 4


def carrier(dtype: DType) -> str:
    """A type as wide as `dtype`."""
    return f"uint{8 * dtype.itemsize}" if dtype.itemsize <= 8 else "complex128"


def _each_element(name: str, parameters: str, body: str) -> Program:
    loop = f"\n    for (int64 i = THREAD; i < size; i += THREADS) {{{body}    }}\n"
    return program(name, f"int64 size, {parameters}", loop)


@cache
def band(element: str) -> Program:
    """x on the diagonals from `low` to `high` of its matrices, and zero elsewhere."""
    parameters = (
        f"{element}* out, const {element}* x, int64 rows, int64 columns, int64 low, int64 high,"
        " const Walk<1> walk"
    )
    body = f"""
        int64 at[1] = {{}};
        advance(at, walk, i);
        const int64 diagonal = i % columns - i / columns % rows;
        out[i] = low <= diagonal && diagonal <= high ? x[at[0]] : {element}{{}};
"""
    return _each_element(f"band_{element}", parameters, body)


@cache
def check_indices() -> Program:
    """Raises the flag if any index lies outside [-length, length)."""
    parameters = "int* flag, const void* indices, int code, int64 length, const Walk<1> walk"
    body = """
        int64 at[1] = {};
        advance(at, walk, i);
        const int64 index = load_index(indices, code, at[0]);
        if (index < -length || index >= length) *flag = 1;
"""
    return _each_element("check_indices", parameters, body)


@cache
def take(element: str) -> Program:
    """`walk` goes over x and the indices, and an index counts along `along`. None can leave x."""
    parameters = (
        f"{element}* out, const {element}* x, const void* indices, int code, int64 length,"
        " const Walk<2> walk, const Walk<1> along"
    )
    body = """
        int64 at[2] = {};
        advance(at, walk, i);
        const int64 index = load_index(indices, code, at[1]);
        int64 from[1] = {at[0]};
        advance(from, along, clip(index < 0 ? index + length : index, 0ll, length - 1));
        out[i] = x[from[0]];
"""
    return _each_element(f"take_{element}", parameters, body)


@cache
def move_windows(element: str) -> Program:
    """Copies between `windows` and `whole`, at clamped starts. `walk` has those and the indices."""
    parameters = (
        f"{element}* windows, {element}* whole, int into_whole, const Walk<3> walk,"
        " const Starts starts"
    )
    body = """
        int64 at[3] = {};
        advance(at, walk, i);
        for (int n = 0; n < starts.count; ++n) {
            const Start& start = starts.at[n];
            at[1] += clip(read_start(start, at[2]), 0ll, start.last) * start.stride;
        }
        if (into_whole) whole[at[1]] = windows[at[0]];
        else windows[at[0]] = whole[at[1]];
"""
    return _each_element(f"move_windows_{element}", parameters, body)


@cache
def aim_updates() -> Program:
    """Each row's place in the result, or -1. `walk` has the result, the updates and the indices."""
    parameters = "Aim* aims, const Walk<3> walk, const Starts starts"
    body = """
        int64 at[3] = {};
        advance(at, walk, i);
        bool is_inside = true;
        for (int n = 0; n < starts.count; ++n) {
            const Start& start = starts.at[n];
            const int64 place = read_start(start, at[2]) + i / start.period % start.width;
            if (place < 0 || place > start.last) is_inside = false;
            else at[0] += place * start.stride;
        }
        aims[i] = {is_inside ? at[0] : -1, at[1]};
"""
    return _each_element("aim_updates", parameters, body)


@cache
def merge_aims() -> Program:
    """One pass of a stable sort by target: each aim counts those before it in the nearby runs."""
    body = f"""
        const Aim own = aims[i];
        const int64 own_run = i - i % run, group = i - i % ({MERGED_RUNS} * run);
        const int64 end = minimum(group + {MERGED_RUNS} * run, size);
        int64 place = group + i - own_run;
        for (int64 first = group; first < end; first += run) {{
            if (first == own_run) continue;
            const int64 bound = own.target + (first < own_run);  // Ties keep their order.
            int64 low = first, high = minimum(first + run, end);
            while (low < high) {{
                const int64 middle = low + (high - low) / 2;
                if (aims[middle].target < bound) low = middle + 1;
                else high = middle;
            }}
            place += low - first;
        }}
        merged[place] = own;
"""
    return _each_element("merge_aims", "Aim* merged, const Aim* aims, int64 run", body)


@cache
def add_rows(dtype: str) -> Program:
    """The first of the sorted aims at a target adds them all, so each element has one writer."""
    parameters = (
        f"{dtype}* out, const {dtype}* updates, const Aim* aims, int64 rows, int64 width,"
        " const Walk<2> within"
    )
    body = f"""
        int64 row = i / width, at[2] = {{}};
        const int64 target = aims[row].target;
        if (target < 0 || (row && aims[row - 1].target == target)) continue;
        advance(at, within, i - row * width);
        auto total = widen(out[target + at[0]]);
        for (; row < rows && aims[row].target == target; ++row)
            total = add(total, widen(updates[aims[row].source + at[1]]));
        out[target + at[0]] = cast<{dtype}>(total);
"""
    return _each_element(f"add_rows_{dtype}", parameters, body)
