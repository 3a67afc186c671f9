"""Generated loops are compiled by the real NVRTC: a few large ones, which cover every dtype."""

import contextlib
import itertools
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from all_programs import arity
from loop_cases import ALL
from test_nvrtc import OLDEST, RECENT, compile_source

import tensact as ta
from tensact.backends.cuda import formulas
from tensact.backends.cuda.loop_sources import LoopWriter
from tensact.backends.loops.builder import LoopBuilder
from tensact.backends.loops.expression import is_step
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import BOOL, FLOAT32, FLOAT64, KINDS
from tensact.tensors.plan import plan_for
from tensact.tensors.spec import spec_of

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="CuPy and NVRTC are installed on Linux only"
)

SHAPE = (3, 3)
# Each takes long to compile, and a loop calls it just as it calls the others.
LONG = {ops.SIN, ops.COS, ops.ERF, ops.TANH, ops.POW}
LONG |= {ops.LOG, ops.LOG1P, ops.LOG2, ops.LOG10, ops.EXPM1}


def close_with(builder, op, value):
    attributes = tuple({"keepdims": False}.get(name) for name in op.attributes)
    builder.reduce(plan_for(op, attributes, False, spec_of(SHAPE, value.dtype)), "total", value)


def every_step(dtype, reduction):
    """A loop with each kind of step, and each op and cast that takes `dtype`."""
    builder = LoopBuilder(SHAPE)
    x, mask = builder.load("x", dtype), builder.load("mask", BOOL)
    operands = [x, builder.lookup("table", builder.index(1), dtype), builder.scalar(1, dtype)]
    values = [builder.cast(x, to) for to in ALL if KINDS[dtype] != "c" or KINDS[to] == "c"]
    for op in filter(is_step, ops.OPS.values()):
        given = [mask, *operands[1:]] if op is ops.WHERE else operands[: arity(op)]
        if op not in (*LONG, ops.ASTYPE):
            with contextlib.suppress(ta.TensactError):
                values.append(builder.apply(op, given))
    for number, value in enumerate(values):
        builder.store(number, value, number)
    builder.check(mask)
    with contextlib.suppress(ta.TensactError):
        close_with(builder, reduction, x)
    return LoopWriter(builder.finish().loop)


def test_loops_compile_for_every_dtype():
    reductions = itertools.cycle(formulas.REDUCTIONS)
    writers = [every_step(*pair) for pair in zip(ALL, reductions, strict=False)]
    programs = [w.program(4 if n % 2 else None) for n, w in enumerate(writers)]
    with ThreadPoolExecutor(2) as pool:
        texts = list(pool.map(lambda program: compile_source(program.source, OLDEST), programs))
    for program, text in zip(programs, texts, strict=True):
        assert f".entry {program.name}(" in text


@pytest.mark.parametrize("closed", [False, True])
def test_a_chain_is_not_contracted_or_flushed_and_stays_in_registers(closed):
    builder = LoopBuilder(SHAPE)
    for dtype in (dtypes.FLOAT16, FLOAT32, FLOAT64):
        x, y = (builder.load(name, dtype, (name, dtype)) for name in "xy")
        value = builder.apply(ops.ADD, [builder.apply(ops.MULTIPLY, [x, y]), 0.5])
        builder.store(dtype, builder.apply(ops.MAXIMUM, [value, x]))
    if closed:
        close_with(builder, ops.SUM_SQUARES, value)
    writer = LoopWriter(builder.finish().loop)
    packed, strided = (
        compile_source(p.source, RECENT) for p in (writer.program(None), writer.program(4))
    )
    for text in (packed, strided):
        assert "mul.rn.f32" in text
        assert not re.search(r"\b(fma|mad)\.\S*f(32|64)|\b(add|sub|mul)\.f(32|64)|\.ftz", text)
        assert ".local" not in text
    for access in ("ld", "st"):
        assert re.search(rf"{access}\.global\.(nc\.)?(v4\.[a-z]32|v2\.[a-z]64)", packed)
