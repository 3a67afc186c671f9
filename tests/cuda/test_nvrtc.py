"""Every CUDA source that can be generated is compiled by the real NVRTC, which needs no GPU."""

import contextlib
import itertools
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from all_programs import all_programs, batches

from tensact.backends.cuda import launch
from tensact.backends.cuda.prelude import PRELUDE
from tensact.tensors import dtypes

pytestmark = [
    pytest.mark.skipif(
        sys.platform != "linux", reason="CuPy and NVRTC are installed on Linux only"
    ),
    pytest.mark.timeout(600),
]

OLDEST, RECENT = "compute_75", "sm_90"
OTHER_FAMILIES = r"ordered_sum_complex64|argmax_strided_float32_int64|pow_packed_complex64_\w+"
# These call CUDA's own functions. test_cuda_analytic.py shows that subnormals go round them.
TRANSCENDENTAL = re.compile(r"(exp|expm1|log|log1p|sin|cos|tanh|erf|gelu)_|pow_\w+_[bfc]")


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
    return all_programs(mixing_dtypes=True)


@pytest.fixture(scope="module")
def ptx(programs):
    """Each kernel's PTX, by name. Many share a program, so that the prelude is parsed seldom."""
    units = [PRELUDE + "".join(program.body for program in batch) for batch in batches(programs)]
    with ThreadPoolExecutor(2) as pool:
        texts = list(pool.map(compile_source, units, itertools.repeat(OLDEST)))
    return {name: code for text in texts for name, code in kernels_in(text)}


def test_every_source_compiles(programs, ptx):
    assert ptx.keys() == programs.keys()
    for name in dtypes.ALL_NAMES:
        assert {f"copy_{layout}_{name}_{name}" for layout in ("packed", "strided")} <= ptx.keys()


def test_each_family_assembles_as_cupy_would_be_given_it(programs, ptx):
    """Only the assembler reads the instructions that the prelude spells out."""
    alone = ["copy_strided_float32_float32", "sum_strided_float64_float32", "ordered_sum_float32"]
    together = [p.body for name, p in programs.items() if re.search("_packed_float32_", name)]
    together += [p.body for name, p in programs.items() if re.fullmatch(OTHER_FAMILIES, name)]
    units = [*(programs[name].source for name in alone), PRELUDE + "".join(together)]
    assembled = "".join(compile_source(unit, RECENT) for unit in units)
    spelled_out = re.findall(r'"(\w+(?:\.\w+)+)"', PRELUDE)
    assert len(spelled_out) >= 8
    for instruction in spelled_out:
        assert f"{instruction} " in assembled


@pytest.mark.parametrize(
    ("good", "bad", "complaint"),
    [
        ("add(x, y)", "add(x, z)", '"z" is undefined'),
        ("typedef float float32;", "", '"float32" is undefined'),
        ("add.rn.f32", "add.rn.f33", "f33"),
    ],
)
def test_broken_source_is_refused(programs, good, bad, complaint):
    source = programs["add_packed_float32_float32"].source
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
    assert fusable.search(ptx["vdot_packed_float64_float64"])


def test_packed_kernels_load_sixteen_bytes_at_a_time(ptx):
    wide_load = re.compile(r"ld\.global\.(nc\.)?(v4\.[a-z]32|v2\.[a-z]64)")
    packed = [name for name in ptx if "_packed_" in name and not name.startswith("imag_")]
    assert packed
    assert [name for name in packed if not wide_load.search(ptx[name])] == []


def test_no_kernel_copies_its_arguments_to_local_memory(ptx):
    # CUDA's sin and cos keep a table there, for huge angles.
    turns = re.compile(r"(sin|cos)_|(exp|expm1|tanh|pow)_\w+_complex")
    assert [name for name, text in ptx.items() if ".local" in text and not turns.match(name)] == []
