"""softmax, layer_norm, gelu and erf, against SciPy and NumPy in higher precision."""

import subprocess
import sys
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import tensact as ta
from tensact.backends.cpu.neural import COMPILED_FROM
from tensact.testing.conformance.neural_oracle import true_layer_norm, true_softmax

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
INF, NAN = np.inf, np.nan


def normal(shape, dtype, scale=2.0):
    return (np.random.default_rng(3).standard_normal(shape) * scale).astype(dtype)


def true_gelu(x, approximate="none"):
    x = np.maximum(x.astype(np.float64), -100)
    if approximate == "tanh":
        return x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
    tail = special.erfcx(-x / np.sqrt(2)) / 2 * np.exp(-(x.astype(np.longdouble) ** 2) / 2)
    return x * np.where(x < -1, tail, special.ndtr(x))


def check(got, true, dtype, *, floor=None, epsilons=8):
    """The error is relative, down to results of the size of `floor`."""
    got, info = np.asarray(got), ml_dtypes.finfo(dtype)
    assert (got.shape, got.dtype) == (np.shape(true), dtype)
    bound = float(info.eps) * (1 if got.itemsize == 2 else epsilons)
    least = bound * (4 * float(info.tiny) if floor is None else floor)
    np.testing.assert_allclose(got.astype(np.float64), np.float64(true), bound, least)


def check_softmax(got, x, axis=-1):
    # Rounding x - max(x) costs up to half its size in epsilons, and a long sum some more.
    check(got, true_softmax(x, axis), x.dtype, epsilons=16 + x.shape[axis] ** 0.5 / 2)


def check_all_three(s, load, x):
    for axis in {0, 1 % x.ndim, -1}:
        check_softmax(s.softmax(load(x), axis), x, axis)
    weight, bias = normal((2, x.shape[-1]), x.dtype, 0.5)
    got = s.layer_norm(load(x), load(weight), load(bias))
    check(got, true_layer_norm(x, weight, bias), x.dtype, floor=1)
    for form in ("none", "tanh"):
        check(s.gelu(load(x), approximate=form), true_gelu(x, form), x.dtype, floor=1)


@pytest.fixture
def cpu():
    with ta.CpuBackend(threads=3).scope() as session:
        yield session


def test_every_float_dtype_and_axis(s):
    for dtype in FLOATS:
        check_all_three(s, s.tensor, normal((3, 5, 11), dtype))


def test_views_and_scalar_terms(s):
    x = normal((6, 10), np.float32)
    view, values = s.permute_dims(s.tensor(x), (1, 0))[::-2], x.T[::-2]
    check_softmax(s.softmax(view), values)
    check(s.gelu(view), true_gelu(values), np.float32)
    check(s.layer_norm(view), true_layer_norm(values), np.float32, floor=1)
    got = s.layer_norm(view, 2, np.float32(0.5), eps=0.25)
    check(got, true_layer_norm(values, 2, 0.5, 0.25), np.float32, floor=1)
    check(s.layer_norm(view, bias=x[:, 0]), true_layer_norm(values, 1, x[:, 0]), x.dtype, floor=1)


def check_edges(s, load, repeats):
    for dtype in (np.float32, np.float64):
        rows = [[1, -INF, 2], [-INF] * 3, [1, NAN, 2], [NAN, 1, 2], [1, INF, 2], [-3e38, 1e4, 1e4]]
        x = np.tile(np.array(rows, dtype), (repeats, min(repeats, 3)))
        check(s.softmax(load(x)), true_softmax(x), dtype, floor=0)
        check(s.softmax(load(x.T.copy()), 0), true_softmax(x).T, dtype, floor=0)
        x = x[np.arange(len(x)) % 6 != 5]
        check(s.layer_norm(load(x)), true_layer_norm(x), dtype, floor=1)

        x = normal((2 * repeats, 13), dtype) + dtype(0.01 / np.finfo(dtype).eps)
        x[0] = x[0, 0]
        check(s.layer_norm(load(x)), true_layer_norm(x), dtype, floor=1)

        x = np.tile(np.array([0.0, -0.0, INF, -INF, NAN, 3e38, -3e38, -50], dtype), 3 * repeats)
        for form in ("none", "tanh"):
            got = np.asarray(s.gelu(load(x), approximate=form))
            np.testing.assert_array_equal(got, np.maximum(x, 0))
            assert (np.signbit(got) == np.signbit(x))[~np.isnan(x)].all()


def test_masks_infinities_and_large_offsets(s):
    check_edges(s, s.tensor, 1)


def test_the_negative_tail_of_gelu_keeps_its_digits(s):
    for dtype, end in [(np.float32, -12), (np.float64, -37)]:
        x = np.linspace(end, 3, 200, dtype=dtype)
        check(s.gelu(s.tensor(x)), true_gelu(x), dtype)


def test_rank_zero_and_empty(s):
    x = np.array(-0.5, np.float32)
    check(s.gelu(s.tensor(x)), true_gelu(x), np.float32)
    for shape in [(0,), (0, 3), (3, 0)]:
        empty = s.zeros(shape, dtype=np.float16)
        for result in (s.softmax(empty), s.softmax(empty, 0), s.layer_norm(empty), s.gelu(empty)):
            check(result, np.zeros(shape), np.float16)


def test_bad_requests_are_refused_at_the_call(rt):
    s = rt.spawn("cpu").session()
    x, scalar, integers = s.ones((2, 3)), s.ones(()), s.arange(3)
    for error, words, request in [
        (ta.ValidationError, "softmax: axis 2", lambda: s.softmax(x, 2)),
        (ta.ValidationError, "softmax: axis -1", lambda: s.softmax(scalar)),
        (ta.InvalidArgument, "axis", lambda: s.softmax(x, 1.5)),
        (ta.Unsupported, "int64", lambda: s.softmax(integers)),
        (ta.Unsupported, "complex", lambda: s.gelu(s.tensor([1j]))),
        (ta.InvalidArgument, "'fast'", lambda: s.gelu(x, approximate="fast")),
        (ta.ShapeMismatch, "no last axis", lambda: s.layer_norm(scalar)),
        (ta.ShapeMismatch, r"weight has shape \(2,\)", lambda: s.layer_norm(x, s.ones((2,)))),
        (ta.DTypeMismatch, "bias is int64", lambda: s.layer_norm(x, bias=integers)),
        (ta.DTypeMismatch, "weight is complex", lambda: s.layer_norm(x, 1j)),
        (ta.InvalidArgument, "eps", lambda: s.layer_norm(x, eps=-1)),
        (ta.InvalidArgument, "eps", lambda: s.layer_norm(x, eps=NAN)),
    ]:
        with pytest.raises(error, match=words):
            request()


@pytest.mark.parametrize("dtype", FLOATS)
def test_compiled_loops_on_every_kind_of_row(cpu, dtype):
    for length in (1, 3, 8, 13, 32, 300, 2500):
        check_all_three(cpu, np.asarray, normal((COMPILED_FROM // length + 1, length), dtype))
    x = normal((40, 25, 50), dtype)
    for view in (x, x.transpose(2, 0, 1), x[::-1, :, ::2], np.broadcast_to(x[0], x.shape)):
        check_all_three(cpu, np.asarray, view)


def test_compiled_loops_at_the_edges(cpu):
    check_edges(cpu, np.asarray, 1000)
    x = normal((100, 200), np.float32)
    check(cpu.layer_norm(x, 2, 0.5), true_layer_norm(x, 2, 0.5), np.float32, floor=1)


@pytest.mark.parametrize("size", [100, 5000, 2 * COMPILED_FROM])
def test_gelu_and_erf_are_accurate_by_each_cpu_route(cpu, size):
    for dtype, end in [(np.float32, 15), (np.float64, 39)]:
        for x in (np.linspace(-end, end, size), -np.geomspace(np.finfo(dtype).tiny, 4, size)):
            x = x.astype(dtype)
            check(cpu.gelu(x), true_gelu(x), dtype)
            check(cpu.erf(x), special.erf(x.astype(np.float64)), dtype)
        x = np.resize(np.array([INF, -INF, NAN, 0], dtype), size)
        np.testing.assert_array_equal(cpu.erf(x), np.sign(x))
        np.testing.assert_array_equal(cpu.gelu(x), np.maximum(x, 0))


@pytest.mark.parametrize("size", [6, 2 * COMPILED_FROM])
def test_erf_writes_any_destination(cpu, size):
    for dtype in FLOATS:
        x = normal(size, dtype)
        true, same = special.erf(x.astype(np.float64)), x.copy()
        for source, out in [(x, x.copy()), (x, np.empty(2 * size, dtype)[::2]), (same, same)]:
            assert cpu.erf(source, out=out) is out
            check(out, true, dtype)
        check(cpu.erf(x[::-1], out=x), true[::-1], dtype)
    integers = np.broadcast_to(np.arange(-1, 2, dtype=np.int32), (size, 3))
    check(cpu.erf(integers), special.erf(integers), np.float64)


def test_threads_change_no_bit(cpu):
    def results(s):
        return [s.softmax(x), s.softmax(x, 1), s.layer_norm(x), s.gelu(x), s.erf(x)]

    x = normal((7, 379, 301), np.float32)
    with ta.CpuBackend(threads=1).scope() as alone:
        for got, expected in zip(results(cpu), results(alone), strict=True):
            assert np.array_equal(got, expected)


def test_small_tensors_never_import_the_compiler():
    program = f"""
import sys, numpy as np, tensact as ta
with ta.CpuBackend().scope() as s:
    for op in (s.softmax, s.layer_norm, s.gelu, s.erf):
        op(np.ones({COMPILED_FROM - 1}, np.float16))
assert "llvmlite" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


class Primitives(ta.BackendSession):
    """NumPy's functions under the names of the ops, and no composite."""

    def __init__(self):
        self.upload = self.download = np.array
        self.erf, self.astype = special.erf, lambda x, dtype: x.astype(dtype)
        for name in ("add", "subtract", "multiply", "divide", "maximum", "sqrt", "exp"):
            setattr(self, name, getattr(np, name))
        self.max, self.sum, self.mean = np.max, np.sum, np.mean


class Scoped(ta.Backend):
    def __init__(self, make):
        self.make = make

    @contextmanager
    def scope(self):
        with ta.CpuBackend().scope() as cpu:
            yield self.make(cpu)


@pytest.mark.parametrize("make", [lambda cpu: Primitives(), ta.BackendSession])
def test_a_back_end_gets_the_composites_from_its_other_ops(rt, make):
    s = rt.spawn(Scoped(make)).session()
    for dtype in FLOATS:
        check_all_three(s, s.tensor, normal((3, 5, 11), dtype))
    check_edges(s, s.tensor, 1)
    assert s.softmax(s.tensor(np.ones((2, 0)))).get().shape == (2, 0)


def test_a_wrapper_is_not_bypassed_and_may_replace_a_composite(cpu):
    class BaseTwo(ta.BackendSession):
        def exp(self, x, /, *, out=None):
            return np.exp2(x)

        def gelu(self, x, /, *, approximate="none"):
            return np.maximum(x, 0)

    x = np.array([-1.0, 0.0, 0.0])
    np.testing.assert_allclose(BaseTwo(cpu).softmax(x), [0.2, 0.4, 0.4])
    assert not BaseTwo(cpu).gelu(x).any()


def test_a_default_names_what_it_lacks_and_checks_a_direct_call():
    x = np.ones(3)
    with pytest.raises(ta.Unsupported, match="softmax: its default needs max: BackendSession"):
        ta.BackendSession().softmax(x)
    with pytest.raises(ta.InvalidArgument, match="approximate"):
        Primitives().gelu(x, approximate="fast")
    check_softmax(Primitives().softmax(x.tolist()), x)
