"""Each single op's source, for each dtype, is compiled by the real NVRTC, which needs no GPU."""

import contextlib
import itertools
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from all_programs import all_programs, batches, joined

from tensact.backends.cuda import formulas, launch
from tensact.backends.cuda.prelude import PRELUDE
from tensact.tensors import dtypes

pytestmark = [
    pytest.mark.skipif(
        sys.platform != "linux", reason="CuPy and NVRTC are installed on Linux only"
    ),
    pytest.mark.timeout(600),
]

OLDEST, RECENT = "compute_75", "sm_90"
DTYPE = "_(" + "|".join(dtypes.ALL_NAMES) + ")"
# These differ from another kernel only by a cast, and test_nvrtc_loops.py compiles every cast.
REPEATS = re.compile(r"(?<!float32)(?<!copy)_number|_(bool|uint\d+|int(8|32|64))_float")
OTHER_FAMILIES = r"ordered_sum_complex64|argmax_float32_int64_strided|pow(_complex64){3}_packed"
# These call CUDA's own functions. test_cuda_analytic.py shows that subnormals go round them.
TRANSCENDENTAL = re.compile(
    r"(exp|expm1|log|log1p|log2|log10|sin|cos|tanh|erf|gelu|silu)_|pow_\w+_(b?float|complex)"
)


class CompileError(Exception):
    pass


def compile_source(source, architecture):
    """The PTX. For an `sm_` architecture it is assembled too. A warning counts as an error."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        # CuPy adds -ftz=true to every compilation.
        with contextlib.suppress(nvrtc.NVRTCError):
            nvrtc.compileProgram(program, (*launch.OPTIONS, "-ftz=true", f"-arch={architecture}"))
        if log := nvrtc.getProgramLog(program).strip():
            raise CompileError(log)
        return nvrtc.getPTX(program).decode()
    finally:
        nvrtc.destroyProgram(program)


def kernels_in(text):
    """Each kernel's name and PTX, with that of the functions that it calls."""
    pattern = r"\.(entry|func)\s+(?:\([^)]*\)\s*)?(\w+)\s*\([^;{]*\{(.*?)^\}$"
    parts = re.findall(pattern, text, re.DOTALL | re.MULTILINE)
    functions = {name: code for kind, name, code in parts if kind == "func"}

    def with_callees(code):
        called = functions.keys() & re.findall(r"\b_\w+", code)
        return code + "".join(with_callees(functions[name].replace(name, "")) for name in called)

    return [(name, with_callees(code)) for kind, name, code in parts if kind == "entry"]


@pytest.fixture(scope="module")
def programs():
    every = all_programs(mixes=[(dtypes.by_name("int16"), dtypes.FLOAT32)])
    return {name: every[name] for name in every if not REPEATS.search(name)}


@pytest.fixture(scope="module")
def ptx(programs):
    """Each kernel's PTX, by name. Many share a program, so that the prelude is parsed seldom."""
    units = map(joined, batches(programs))
    with ThreadPoolExecutor(2) as pool:
        texts = list(pool.map(compile_source, units, itertools.repeat(OLDEST)))
    return {name: code for text in texts for name, code in kernels_in(text)}


def test_every_source_compiles(programs, ptx):
    assert ptx.keys() == programs.keys()
    for name in dtypes.ALL_NAMES:
        assert {f"copy_{name}_{name}_{layout}" for layout in ("packed", "strided")} <= ptx.keys()


def test_each_family_assembles_as_cupy_would_be_given_it(programs, ptx):
    """Only the assembler reads the instructions that the prelude spells out."""
    alone = [
        "copy_float32_float32_strided",
        "finish_sum_float64_float32_strided",
        "ordered_sum_float32",
    ]
    together = [
        p
        for name, p in programs.items()
        if re.fullmatch(r"[a-z_1]+(_float32)+(_bool)?_packed", name)
    ]
    together += [p for name, p in programs.items() if re.fullmatch(OTHER_FAMILIES, name)]
    units = [*(programs[name].source for name in alone), joined(together)]
    assembled = "".join(compile_source(unit, RECENT) for unit in units)
    spelled_out = re.findall(r'"(\w+(?:\.\w+)+)"', PRELUDE)
    assert len(spelled_out) >= 8
    for instruction in spelled_out:
        assert f"{instruction} " in assembled


@pytest.mark.parametrize(
    ("good", "bad", "complaint"),
    [
        ("add(widen(v2), widen(v3))", "add(widen(v2), z)", '"z" is undefined'),
        ("typedef float float32;", "", '"float32" is undefined'),
        ("add.rn.f32", "add.rn.f33", "f33"),
    ],
)
def test_broken_source_is_refused(programs, good, bad, complaint):
    source = programs["add_float32_float32_float32_packed"].source
    with pytest.raises(CompileError, match=complaint):
        compile_source(source.replace(good, bad), RECENT)


def test_no_kernel_flushes_subnormals(ptx):
    flushing = re.compile(r"\.ftz\S*\.f32")
    found = [name for name, text in ptx.items() if flushing.search(text)]
    assert [name for name in found if not TRANSCENDENTAL.match(name)] == []
    plain = 'extern "C" __global__ void twice(float* x) { *x = __fadd_rn(*x, *x); }'
    assert flushing.search(compile_source(plain, OLDEST))


def test_elementwise_arithmetic_cannot_be_fused(ptx):
    # The assembler may fuse any add or multiply that names no rounding.
    fusable = re.compile(r"\b(fma|mad)\.\S*f(32|64)|\b(add|sub|mul)\.f(32|64)")
    exact = re.compile(r"(add|subtract|multiply|axpby|ordered_sum)_")
    assert [name for name, text in ptx.items() if exact.match(name) and fusable.search(text)] == []
    assert fusable.search(ptx["norm_squared_float64_float64_packed"])


def loads_its_widest(name):
    """A pack is sixteen bytes of the widest array. A reduction's result does not count."""
    *inputs, result = (dtypes.by_name(x).itemsize for x in re.findall(DTYPE, name))
    is_reduction = name.startswith(tuple(f"{op.name}_" for op in formulas.FOLDS))
    return inputs and not name.startswith("imag_") and (is_reduction or max(inputs) >= result)


def test_packed_kernels_load_sixteen_bytes_at_a_time(ptx):
    wide_load = re.compile(r"ld\.global\.(nc\.)?(v4\.[a-z]32|v2\.[a-z]64)")
    packed = [name for name in ptx if name.endswith("_packed") and loads_its_widest(name)]
    assert packed
    # An integer is never NaN or infinite, so these load nothing.
    packed = [name for name in packed if not re.match(r"is(nan|inf|finite)_(bool|u?int)", name)]
    assert [name for name in packed if not wide_load.search(ptx[name])] == []


@pytest.mark.parametrize("name", ["sum_float32_float32", "norm_squared_float32_float32"])
def test_a_whole_reduction_loads_four_packs_before_it_adds_any(ptx, name):
    first_load, *later = re.split(r"ld\.global\.(?:nc\.)?v4", ptx[f"{name}_packed"])[1:]
    assert len(later) >= 3
    assert not re.search(r"(add|fma)\.rn\.f", "".join([first_load, *later[:2]]))


def test_no_kernel_copies_its_arguments_to_local_memory(ptx):
    # CUDA's sin and cos keep a table there, for huge angles.
    turns = re.compile(r"(sin|cos)_|(exp|expm1|pow)_\w+_complex")
    assert [name for name, text in ptx.items() if ".local" in text and not turns.match(name)] == []
