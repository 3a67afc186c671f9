"""The kernels of linear and attention are compiled and assembled by the real NVRTC."""

import re
import sys

import pytest
from all_programs import joined
from test_nvrtc import OLDEST, RECENT, compile_source, kernels_in

from tensact.backends.cuda.attention_source import attention_program, merge_program
from tensact.backends.cuda.linear_source import Form, linear_program
from tensact.tensors.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64, by_name

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="CuPy and NVRTC are installed on Linux only"
)

BF16, E4M3, E5M2 = map(by_name, ("bfloat16", "float8_e4m3fn", "float8_e5m2"))


def test_linear_loads_whole_packs_stays_in_registers_and_flushes_nothing():
    cases = [
        (Form.INPUTS, 2, E4M3, r"v4\.[a-z]32"),
        (Form.INPUTS, 1, FLOAT16, r"v4\.[a-z]32"),
        (Form.OUTPUTS, 1, BF16, r"(v4\.[a-z]16|v2\.[a-z]32)"),
        (Form.NONE, 1, E5M2, "u8"),
    ]
    programs = [linear_program(f, n, FLOAT32, BF16, w, FLOAT32, FLOAT32) for f, n, w, _ in cases]
    ptx = dict(kernels_in(compile_source(joined(programs), RECENT)))
    for program, (*_, load) in zip(programs, cases, strict=True):
        code = ptx[program.name]
        assert len(re.findall(rf"ld\.global\.(nc\.)?{load}", code)) >= 4
        assert not re.search(r"\.local|\.ftz|atom\.", code)


def test_attention_stays_in_registers():
    programs = [attention_program(4, x, x, BF16, FLOAT16, INT64) for x in (FLOAT32, FLOAT64)]
    ptx = compile_source(joined([*programs, merge_program(BF16)]), OLDEST)
    assert len(kernels_in(ptx)) == 3
    assert not re.search(r"\.local|atom\.", ptx)
