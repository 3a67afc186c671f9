"""The CPU's products with weights in their stored dtype, against float64 NumPy."""

import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

from tensact.backends.cpu import weights
from tensact.backends.cpu.backend import CpuBackend

STORED = [np.float32, np.float16, bfloat16, float8_e4m3fn, float8_e5m2]
EPS = float(np.finfo(np.float32).eps)


@pytest.fixture
def cpu():
    with CpuBackend(threads=3).scope() as session:
        yield session


def fenced(values, order="C"):
    """The values, with NaN on every side, which shows any read past their edges."""
    shape = [length + 2 for length in values.shape]
    inner = np.full(shape, np.nan, values.dtype, order)[(slice(1, -1),) * values.ndim]
    inner[...] = values
    return inner


def check(result, x, w, bias=0.0, scale=1.0, eps=EPS):
    x, w = x.astype(np.float64), w.astype(np.float64) * np.asarray(scale, np.float64)
    bias = np.asarray(bias, np.float64)
    with np.errstate(invalid="ignore"):
        exact, size = x @ w.mT + bias, np.abs(x) @ np.abs(w).mT + np.abs(bias)
        finite, result = np.isfinite(exact), result.astype(np.float64)
        bound = 16 * EPS * size + eps * np.abs(exact)
        assert np.array_equal(result[~finite], exact[~finite], equal_nan=True)
        assert np.all((np.abs(result - exact) <= bound)[finite])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", STORED)
def test_every_count_of_rows_and_every_remainder(cpu, dtype, order):
    rng = np.random.default_rng(0)
    for rows, (outputs, inputs) in enumerate(
        [(2051, 16), (700, 47), (33, 1000), (2309, 129), (515, 64), (37, 899), (300, 131)], 1
    ):
        x = fenced(rng.standard_normal((rows, inputs), np.float32))
        w = fenced(rng.standard_normal((outputs, inputs)).astype(dtype), order)
        bias = fenced(rng.standard_normal(2 * outputs).astype(bfloat16))[::2]
        scale = fenced(rng.random((outputs, 1), np.float32))
        check(cpu.linear(x, w, bias, scale=scale), x, w, bias, scale)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [float8_e4m3fn, float8_e5m2, np.float16])
def test_every_stored_value_on_each_kind_of_processor(cpu, processor, dtype, order):
    codes = np.arange(256, dtype=np.uint16)
    values = (codes.astype(np.uint8) if dtype is not np.float16 else codes * 257).view(dtype)
    w = np.zeros((256, 139), dtype, order)
    w[codes, codes * 7 % 139] = values
    x = np.random.default_rng(1).integers(1, 9, (5, 139)).astype(np.float32)
    with np.errstate(invalid="ignore"):
        expected = x[:, codes * 7 % 139] * values.astype(np.float32)
    assert np.array_equal(cpu.linear(x, w), expected, equal_nan=True)


@pytest.mark.parametrize("order", "CF")
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(cpu, order):
    rng = np.random.default_rng(2)
    x = rng.standard_normal((11, 333), np.float32)
    w = rng.standard_normal((1500, 333)).astype(float8_e4m3fn, order)
    with CpuBackend(threads=1).scope() as alone:
        each = np.stack([alone.linear(row, w) for row in x])
    for rows in (2, 3, 4, 11):
        assert np.array_equal(cpu.linear(x[:rows], w), each[:rows])


def test_an_infinite_input_is_not_counted_twice_or_times_zero(cpu):
    x, w = np.ones((1, 35), np.float32), np.ones((1024, 35), bfloat16)
    x[0, 30], w[3, 29] = np.inf, -np.inf
    check(cpu.linear(x, w), x, w)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "layout", [np.s_[::-1], np.s_[:, ::-1], np.s_[::2], np.s_[:, ::2], np.s_[::2, ::2]]
)
def test_weights_with_any_strides(cpu, order, layout):
    rng = np.random.default_rng(3)
    w = rng.standard_normal((600, 300)).astype(bfloat16, order)[layout]
    x = rng.standard_normal((w.shape[1], 3)).astype(bfloat16).T
    check(cpu.linear(x, w, 0.5, scale=0.3), x, w, 0.5, 0.3, eps=2.0**-8)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("working", [np.float32, np.float64])
def test_many_rows_go_by_blocks(cpu, monkeypatch, working, order):
    monkeypatch.setattr(weights, "_BLOCK", 5000)
    monkeypatch.setattr(weights, "_BLOCK_INPUTS", 64)
    rng = np.random.default_rng(4)
    x = rng.standard_normal((2, 70, 201)).astype(working)
    w = rng.standard_normal((303, 201)).astype(float8_e4m3fn, order)
    bias, scale = rng.random(303, np.float32), rng.random((303, 1)).astype(bfloat16)
    result = cpu.linear(x, w, bias, scale=scale)
    assert result.dtype == working
    check(result, x, w, bias, scale)


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("call", ["linear", "matmul", "transposed", "dot_general"])
def test_the_weights_are_never_widened_whole(cpu, call, rows):
    x, w = np.ones((rows, 4096), np.float32), np.ones((4096, 4096), bfloat16)
    run = {
        "linear": lambda: cpu.linear(x, w),
        "matmul": lambda: cpu.matmul(x, w),
        "transposed": lambda: cpu.matmul(w, x.T),
        "dot_general": lambda: cpu.dot_general(x, w, ((1, 1), ((), ()))),
    }[call]
    run()
    tracemalloc.start()
    try:
        assert np.all(run() == 4096)
        assert tracemalloc.get_traced_memory()[1] < w.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((300,), (300, 200)),
        ((200, 300), (300,)),
        ((40000,), (40000,)),
        ((2, 3, 300), (300, 200)),
        ((5, 2, 90), (5, 90, 80)),
        ((3, 1, 70, 200), (4, 200, 2)),
        ((2, 1, 3, 20), (1, 60, 20, 40)),
        ((50, 100, 30), (50, 30, 100)),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_matmul_of_16_bit_floats(cpu, left, right, order):
    rng = np.random.default_rng(5)
    x, y = (rng.integers(-2, 3, shape).astype(bfloat16, order) for shape in (left, right))
    exact = x.astype(np.int64) @ y.astype(np.int64)
    assert np.array_equal(cpu.matmul(x, y), exact.astype(np.float32).astype(bfloat16))
    assert np.array_equal(cpu.matmul(x.astype(np.float32), y), exact)
    assert np.array_equal(cpu.matmul(x, y.astype(np.int8)), np.float32(exact).astype(bfloat16))


def test_dot_general_accumulates_into_one_of_its_own_operands(cpu):
    rng = np.random.default_rng(6)
    x, w = rng.integers(-2, 3, (2, 256)), rng.integers(-2, 3, (256, 256))
    out = x.astype(np.float32)
    cpu.dot_general(out, w.astype(np.float16), ((1, 1), ((), ())), alpha=2, beta=3, out=out)
    assert np.array_equal(out, 2 * x @ w.T + 3 * x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
def test_a_tiny_linear_takes_a_short_path(cpu, monkeypatch, dtype, batch):
    monkeypatch.delattr(weights, "multiply_into")
    rng = np.random.default_rng(7)
    x, w, vector, column = (
        fenced(rng.standard_normal(shape).astype(dtype), "F")
        for shape in ((*batch, 7), (5, 7), 5, (5, 1))
    )
    for bias, scale in [(0, 1), (vector, column), (-2, column[:1]), (vector[0, ...], 0.5)]:
        result = cpu.linear(x, w, bias, scale=scale)
        assert (result.shape, result.dtype) == ((*batch, 5), dtype)
        assert result.flags.c_contiguous
        check(result, x, w, bias, scale)
