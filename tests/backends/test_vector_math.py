"""The vectorisable maths, against NumPy in higher precision and the C library's erf."""

import functools
import math
from fractions import Fraction

import numpy as np
import pytest
from scipy import special

from tensact.backends.cpu.generator import generated
from tensact.backends.cpu.generator.loop_code import write_loop
from tensact.backends.loops.expression import Apply, Load, Loop, LoopCall, Store
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import ops

each_function = pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "erf", "sin", "cos"]
)
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def call_of(name, x):
    loop = Loop((Load(0, x.dtype), Apply(ops.OPS[name], (0,), x.dtype)), (Store(1, 1),))
    return LoopCall(loop, x.shape, (x, np.empty(x.shape, x.dtype)), ())


def run(name, x):
    call = call_of(name, x)
    generated.run_loop(call, ThreadPolicy(1))
    return call.arrays[1]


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
    got, finite = run(name, x), np.isfinite(rounded)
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
    short_rows = np.stack([x, x, x], 1)[:, :2]  # Shorter than any vector, and they do not merge.
    assert same_bits(run(name, x), run(name, short_rows)[:, 0].copy())


@each_dtype
@pytest.mark.parametrize(("name", "base"), [("log2", 2), ("log10", 10)])
def test_a_power_of_the_base_gives_a_whole_number(name, base, dtype):
    most = int(-math.log(np.finfo(dtype).tiny, base))
    exponents = range(-most, most + 1)
    powers = np.array([float(Fraction(base) ** n) for n in exponents], dtype)
    assert run(name, powers).tolist() == list(exponents)


def test_log10_counts_digits():
    nines = 10.0 ** np.arange(1, 15) - 1
    assert np.floor(run("log10", nines)).tolist() == list(range(14))


@each_function
def test_the_loop_is_vectorised_and_calls_no_library(name):
    for dtype in [np.float32] if name in ("sin", "cos") else [np.float32, np.float64]:
        code = str(write_loop(generated._launch_for(call_of(name, arguments(dtype))).form).module)
        assert "fmul <" in code
        assert f'@"{name}' not in code
        assert f"llvm.{name}" not in code
