"""The vectorisable maths, against NumPy in higher precision and the C library's erf."""

import functools
import math
import platform
import re
import runpy

import numba
import numpy as np
import pytest
from scipy import special

from tensact.backends.cpu.generator.lanes import scalar_function
from tensact.backends.cpu.vector_math import FORMULAS

each_function = pytest.mark.parametrize("name", FORMULAS)
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@functools.cache
def loop_of(name, fastmath=()):
    function = scalar_function(FORMULAS[name])

    @numba.njit(nogil=True, fastmath=set(fastmath))
    def loop(x, out, step):
        for first in range(0, x.size, step):
            source, target = x[first : first + step], out[first : first + step]
            for i in range(source.size):
                target[i] = function(source[i])

    return loop


def run(loop, x, step=None):
    out = np.empty_like(x)
    loop(x, out, step or x.size)
    return out


@functools.cache
def arguments(dtype):
    """Every binade, the ranges where formulas change or overflow, and zeros of sin and cos."""
    rng, info = np.random.default_rng(5), np.finfo(dtype)
    edges = [0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, 2.0**-60]
    edges += [math.log(value) for value in (info.max, info.tiny, info.smallest_subnormal)]
    edges = np.array([*edges, 16367173 * 2.0**72, *np.arange(2000) * (math.pi / 2)], dtype)
    with np.errstate(all="ignore"):
        near = [edges, np.nextafter(edges, dtype(0)), np.nextafter(edges, dtype(np.inf))]
    patterns = np.frombuffer(rng.bytes(20_000 * info.bits // 8), dtype)
    ranges = [rng.uniform(0, end, 10_000).astype(dtype) for end in (1, 2, 7, 110, 750)]
    x = np.concatenate([*near, patterns, *ranges])
    return np.concatenate([x, -x])


def same_bits(left, right):
    bits = f"u{left.itemsize}"
    return ((left.view(bits) == right.view(bits)) | (np.isnan(left) & np.isnan(right))).all()


@each_function
@each_dtype
def test_within_four_epsilons_everywhere(name, dtype):
    x, info = arguments(dtype), np.finfo(dtype)
    with np.errstate(all="ignore"):
        if name != "erf":
            true = getattr(np, name)(x.astype(np.float64 if dtype is np.float32 else np.longdouble))
        elif dtype is np.float32:
            true = special.erf(x.astype(np.float64))
        else:
            true = np.array([math.erf(value) for value in x.tolist()])
        rounded = true.astype(dtype)
    got, finite = run(loop_of(name), x), np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    x, got, true = x[finite], got[finite], true[finite]
    errors = abs(got - true) / np.maximum(abs(true), info.tiny) / info.eps
    assert errors.max() <= 4, x[errors.argmax()]
    assert (np.signbit(got) == np.signbit(true)).all()
    assert (got[true == 0] == 0).all()


@each_function
@each_dtype
def test_a_lane_and_the_scalar_tail_give_the_same_bits(name, dtype):
    x = arguments(dtype)
    assert same_bits(run(loop_of(name), x), run(loop_of(name), x, step=1))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@each_function
def test_the_loop_is_vectorised_and_calls_no_library(name):
    loop = loop_of(name)
    for dtype in [np.float32] if name in ("sin", "cos") else [np.float32, np.float64]:
        x = arguments(dtype)
        run(loop, x)
        assembly = loop.inspect_asm((numba.typeof(x), numba.typeof(x), numba.int64))
        assert re.search(r"mulp[sd]", assembly)
        assert not re.search(rf"\${name}f?\b", assembly)


@pytest.mark.parametrize("name", ["exp", "log1p", "sin"])
def test_a_reduction_that_may_reassociate_leaves_the_formulas_alone(name):
    x = arguments(np.float32)
    assert same_bits(run(loop_of(name, ("reassoc", "contract")), x), run(loop_of(name), x))


def test_other_types_are_refused():
    with pytest.raises(numba.TypingError):
        run(loop_of("exp"), np.arange(3))


def test_a_cached_loop_is_compiled_again_when_a_file_that_it_calls_changes(tmp_path):
    callee, caller = tmp_path / "callee.py", tmp_path / "caller.py"
    caller.write_text(
        "import runpy\n"
        "from tensact.backends.cpu.jit import compiled\n"
        f"VALUE = runpy.run_path({str(callee)!r})['VALUE']\n"
        f"@compiled({str(callee)!r})\n"
        "def loop():\n"
        "    return VALUE\n"
    )
    for value, hits in [(1, 0), (1, 1), (2, 0)]:
        callee.write_text(f"VALUE = {value}")
        loop = runpy.run_path(str(caller), run_name=__name__)["loop"]
        assert loop() == value
        assert sum(loop.stats.cache_hits.values()) == hits
