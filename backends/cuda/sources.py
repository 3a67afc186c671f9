"""Generates the source of the elementwise and the reducing CUDA kernels.

A source depends on a formula and on dtypes, given by name. Shapes, strides, scalars and the dtypes
that are converted on loading are arguments, so the number of sources is small and fixed.
"""

from collections.abc import Callable
from functools import cache

from tensact.backends.cuda.formulas import COPY, Fold, Formula
from tensact.backends.cuda.launch import Program
from tensact.backends.cuda.prelude import DTYPE_CODES
from tensact.tensors.dtypes import FLOAT8S, HALVES


def number_type(dtype: str) -> str:
    """The type in which a CUDA kernel takes a scalar of `dtype`."""
    return "float32" if dtype in HALVES + FLOAT8S else dtype


def _each(formula: Formula | Fold, separator: str = " ") -> Callable[[str], str]:
    """Repeats a text for each operand, with its name for `$` and its position for `@`."""
    return lambda text: separator.join(
        text.replace("$", name).replace("@", str(at)) for at, name in enumerate(formula.operands)
    )


def program(name: str, parameters: str, body: str, helper: str = "") -> Program:
    return Program(name, f'{helper}\nextern "C" __global__ void {name}({parameters}) {{{body}}}\n')


def element_function(name: str, formula: Formula, dtype: str, result: str) -> str:
    return f"""
INLINE {result} {name}_of({_each(formula, ", ")(f"{dtype} $_stored")}) {{
    {_each(formula)("[[maybe_unused]] const auto $ = widen($_stored);")}
    return cast<{result}>({formula.expression});
}}"""


@cache
def packed_map(formula: Formula, dtype: str, result: str, width: int) -> Program:
    """Elementwise over aligned, compact operands of one dtype, `width` elements a load."""
    name = f"{formula.name}_packed_{dtype}_{result}"
    each, listed = _each(formula), _each(formula, ", ")
    operands = listed(f"const {dtype}* $, {number_type(dtype)} $_number, int $_moves")
    body = f"""
    {each(f"const {dtype} $_same = uniform($, $_moves, $_number);")}
    const int64 packs = size / {width};
    for (int64 i = THREAD; i < packs; i += THREADS) {{
        {each(f"const auto $_pack = load_pack<{width}>($, $_moves, $_same, i);")}
        Pack<{result}, {width}> pack;
        UNROLL for (int n = 0; n < {width}; ++n) pack.at[n] = {name}_of({listed("$_pack.at[n]")});
        ((Pack<{result}, {width}>*)out)[i] = pack;
    }}
    const int64 rest = packs * {width} + THREAD;
    if (rest < size) out[rest] = {name}_of({listed("$_moves ? $[rest] : $_same")});
"""
    helper = element_function(name, formula, dtype, result)
    return program(name, f"{result}* out, int64 size, {operands}", body, helper)


@cache
def strided_map(formula: Formula, dtype: str, result: str) -> Program:
    """Elementwise over any strides, converting each operand to `dtype`."""
    name = f"{formula.name}_strided_{dtype}_{result}"
    listed, count = _each(formula, ", "), len(formula.operands) + 1
    operands = listed(f"const void* $, {number_type(dtype)} $_number, int $_code")
    load = "convert" if formula is COPY else "load"  # A copy is often there to convert.
    values = listed(f"$ ? {load}<{dtype}>($, $_code, at[1 + @]) : cast<{dtype}>($_number)")
    body = f"""
    for (int64 i = THREAD; i < size; i += THREADS) {{
        int64 at[{count}] = {{}};
        advance(at, walk, i);
        out[at[0]] = {name}_of({values});
    }}
"""
    parameters = f"{result}* out, int64 size, {operands}, const Walk<{count}> walk"
    return program(name, parameters, body, element_function(name, formula, dtype, result))


def update_function(name: str, fold: Fold, dtype: str, total: str) -> str:
    operands = _each(fold, ", ")(f"{dtype} $")
    return f"""
INLINE {total} {name}_update({total} total, [[maybe_unused]] int64 position, {operands}) {{
    return {fold.update};
}}"""


def whole_fold(fold: Fold, total: str, result: str, terms: str) -> str:
    """The body of a reduction of `size` terms to one. `terms` adds a thread's share to `total`.

    A grid of one block writes the result. In a larger grid, each block writes its own total.
    """
    return f"""
    typedef {total} Total;
    __shared__ Total shared[BLOCK];
    Total total = {fold.start};{terms}
    total = block_total<Total, {fold.combine}>(shared, total, threadIdx.x, BLOCK, 1);
    if (threadIdx.x != 0) return;
    [[maybe_unused]] const int64 count = size;
    if (gridDim.x == 1) *({result}*)out = cast<{result}>({fold.finish});
    else ((Total*)out)[blockIdx.x] = total;
"""


def fold_parameters(walk: str) -> str:
    """The parameters of a `strided_fold`. `reduction.share_out` gives their values."""
    counts = "int64 outputs, int64 terms, int64 count, int team, int gap, int splits"
    return f"{counts}, const {walk} kept, const {walk} reduced"


def strided_fold(fold: Fold, total: str, result: str, operands: int, terms: str) -> str:
    """The body of a reduction over any axes. `terms` adds each `jump`th term from `i` to `total`.

    A block works on `width` outputs at a time. Each is shared by a `team` of threads that lie `gap`
    apart. With `splits` above 1, that many blocks share an output, and `out` gets a total from each
    in place of the result.
    """
    return f"""
    typedef {total} Total;
    __shared__ Total shared[BLOCK];
    const int width = BLOCK / team, member = threadIdx.x / gap % team;
    const int slot = gap == 1 ? threadIdx.x / team : threadIdx.x % gap;
    const int64 jobs = (outputs + width - 1) / width * splits, jump = (int64)team * splits;
    for (int64 job = blockIdx.x; job < jobs; job += gridDim.x) {{
        const int64 output = job / splits * width + slot, split = job % splits;
        Total total = {fold.start};
        if (output < outputs) {{
            int64 first[{operands}] = {{}}, i = split * team + member;
            advance(first, kept, output);{terms}
        }}
        total = block_total<Total, {fold.combine}>(shared, total, member, team, gap);
        if (member != 0 || output >= outputs) continue;
        if (splits == 1) (({result}*)out)[output] = cast<{result}>({fold.finish});
        else ((Total*)out)[output * splits + split] = total;
    }}
"""


@cache
def packed_reduction(fold: Fold, dtype: str, total: str, result: str, width: int) -> Program:
    """A `whole_fold` over aligned, compact operands."""
    name = f"{fold.name}_packed_{dtype}_{result}"
    each, listed = _each(fold), _each(fold, ", ")
    pack = f"Pack<{dtype}, {width}>"
    terms = f"""
    const int64 packs = size / {width};
    int64 i = THREAD;
    for (; i + 3 * THREADS < packs; i += 4 * THREADS) {{  // Loads in flight hide the latency.
        {each(f"{pack} $_packs[4];")}
        UNROLL for (int k = 0; k < 4; ++k) {{
            {each(f"$_packs[k] = ((const {pack}*)$)[i + k * THREADS];")}
        }}
        UNROLL for (int k = 0; k < 4; ++k)
            UNROLL for (int n = 0; n < {width}; ++n)
                total = {name}_update(total, 0, {listed("$_packs[k].at[n]")});
    }}
    for (; i < packs; i += THREADS) {{
        {each(f"const {pack} $_pack = ((const {pack}*)$)[i];")}
        UNROLL for (int n = 0; n < {width}; ++n)
            total = {name}_update(total, 0, {listed("$_pack.at[n]")});
    }}
    const int64 rest = packs * {width} + THREAD;
    if (rest < size) total = {name}_update(total, 0, {listed("$[rest]")});"""
    body = whole_fold(fold, total, result, terms)
    parameters = f"void* out, {listed(f'const {dtype}* $')}, int64 size"
    return program(name, parameters, body, update_function(name, fold, dtype, total))


@cache
def strided_reduction(fold: Fold, dtype: str, total: str, result: str) -> Program:
    """A `strided_fold` that converts each operand to `dtype`."""
    name = f"{fold.name}_strided_{dtype}_{result}"
    each, listed, count = _each(fold), _each(fold, ", "), len(fold.operands)
    loaded, unconverted = f"((const {dtype}*)$)[at[@]]", ""
    if dtype in DTYPE_CODES:  # Or else the operand holds totals that have no dtype.
        loaded = f"load<{dtype}>($, $_code, at[@])"
        unconverted = each(f"&& $_code == {DTYPE_CODES[dtype]}")
    direct = f"((const {dtype}*)$)[first[@] + (i + k * jump) * reduced.strides[@][0]]"
    terms = f"""
            const bool is_plain = reduced.rank == 1 {unconverted};
            for (; is_plain && i + 3 * jump < terms; i += 4 * jump)
                UNROLL for (int k = 0; k < 4; ++k)
                    total = {name}_update(total, i + k * jump, {listed(direct)});
            for (; i < terms; i += jump) {{
                int64 at[{count}] = {{{listed("first[@]")}}};
                advance(at, reduced, i);
                total = {name}_update(total, i, {listed(loaded)});
            }}"""
    operands = f"{listed('const void* $')}, {listed('int $_code')}"
    parameters = f"void* out, {operands}, {fold_parameters(f'Walk<{count}>')}"
    body = strided_fold(fold, total, result, count, terms)
    return program(name, parameters, body, update_function(name, fold, dtype, total))


def finishing_reduction(fold: Fold, total: str, result: str) -> Program:
    """The second pass, which combines the totals that the blocks of the first left."""
    return strided_reduction(fold.over_totals or fold, total, total, result)
