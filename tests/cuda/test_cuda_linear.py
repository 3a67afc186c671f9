"""linear, and products with a large 16-bit matrix, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest

from tensact.backends.cuda import launch, linear, matmul

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
WEIGHTS = [np.float32, np.float16, BF16, E4M3, E5M2]
# Each is a view of shape (outputs, inputs), given the shape of the array that it is cut from.
VIEWS = {
    "compact": (lambda n, k: (n, k), lambda w: w),
    "transposed": (lambda n, k: (k, n), lambda w: w.T),
    "unaligned": (lambda n, k: (n, k + 16), lambda w: w[:, 1:-15]),
    "reversed and stepped": (lambda n, k: (2 * k, n), lambda w: w[::2, ::-1].T),
}


@pytest.fixture
def s(cuda, rt):
    return rt.spawn(cuda).session()


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(linear, "MAX_BLOCK_SIZE", 480)
    monkeypatch.setattr(linear, "LEAST_BLOCK_SIDE", 12)


def normal(shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def weight_on(s, view, outputs, inputs, dtype):
    shape_for, cut = VIEWS[view]
    whole = normal(shape_for(outputs, inputs), dtype)
    return cut(s.tensor(whole)), cut(whole)


def assert_product(got, x, weight, bias=0, scale=1):
    """Within float32's rounding of the terms, and the result's own."""
    x, weight, bias, scale = (np.asarray(a).astype(np.float64) for a in (x, weight, bias, scale))
    weight = np.swapaxes(weight * scale, -1, -2)
    exact, actual = x @ weight + bias, got.get()
    own = float(ml_dtypes.finfo(actual.dtype).eps)
    bound = 4 * min(own, 2**-23) * (abs(x) @ abs(weight) + abs(bias)) + own * abs(exact)
    assert actual.shape == exact.shape
    assert (abs(actual.astype(np.float64) - exact) <= bound).all()


@pytest.mark.parametrize("dtype", WEIGHTS)
def test_each_dtype_and_layout_of_weight(s, dtype, small_blocks):
    bias, scale = normal((88,)), normal((44, 1))
    for view in VIEWS:
        weight, stored = weight_on(s, view, 44, 80, dtype)
        for x in normal((3, 80)), normal((2, 13, 80)):
            got = s.linear(s.tensor(x), weight, s.tensor(bias)[::-2], scale=s.tensor(scale))
            assert_product(got, x, stored, bias[::-2], scale)


def test_odd_sizes_and_more_work_than_the_grid_takes(s, monkeypatch):
    monkeypatch.setattr(launch, "MAX_BLOCKS", 2)
    for rows, outputs, inputs in (1, 1, 1), (1, 19, 8200), (13, 7, 1031), (16, 1030, 8), (5, 2, 3):
        for view in "compact", "transposed":
            weight, stored = weight_on(s, view, outputs, inputs, BF16)
            x = normal((rows, inputs))
            assert_product(s.linear(s.tensor(x), weight, 0.5, scale=-3), x, stored, 0.5, -3)


def test_any_layout_of_x_and_nothing_to_add(s):
    x, weight = normal((2, 32, 2)), normal((5, 32), BF16)
    got = s.linear(
        s.permute_dims(s.tensor(x), (2, 0, 1)), s.tensor(weight), scale=s.full((1,), 2.0)
    )
    assert_product(got, x.transpose(2, 0, 1), weight, scale=2)
    for rows, outputs, inputs in (40, 3, 0), (0, 3, 4), (3, 0, 4):
        x, weight = normal((rows, inputs)), normal((outputs, inputs), BF16)
        assert_product(s.linear(s.tensor(x), s.tensor(weight), 2), x, weight, 2)


@pytest.mark.parametrize(("dtype", "stored"), [(BF16, E4M3), (np.float64, np.float16)])
def test_the_result_is_rounded_once(s, dtype, stored, small_blocks):
    weight, bias = normal((9, 640), stored), normal((9,), dtype)
    for x in normal((640,), dtype), normal((17, 640), dtype):
        got = s.linear(s.tensor(x), s.tensor(weight), s.tensor(bias), scale=np.float32(1.003))
        assert got.dtype == dtype
        assert_product(got, x, weight, bias, np.float32(1.003))


@pytest.mark.parametrize("dtype", WEIGHTS[1:])
def test_every_bit_pattern_of_a_weight_is_read_exactly(s, dtype):
    size = np.dtype(dtype).itemsize
    weight = np.arange(256**size).astype(f"u{size}").view(dtype)[:, None]
    got = s.linear(s.ones((3, 1), dtype="float32"), s.tensor(weight)).get()
    np.testing.assert_array_equal(got[2], weight[:, 0].astype(np.float32))


def test_a_row_gets_the_same_bits_in_any_small_batch(s):
    x, weight = s.tensor(normal((13, 528))), s.tensor(normal((6, 528), BF16))
    assert s.linear(x[11], weight).get().tobytes() == s.linear(x, weight).get()[11].tobytes()


def test_products_with_a_large_half_on_either_side(s, monkeypatch, small_blocks):
    monkeypatch.setattr(matmul, "LARGE_MATRIX", 100)
    monkeypatch.setattr(matmul, "LARGE_MATRIX_IN_BATCH", 100)
    for view in VIEWS:
        weight, stored = weight_on(s, view, 44, 80, BF16)
        for x in normal((3, 80)), normal((20, 80)):
            assert_product(s.tensor(x) @ weight.T, x, stored)
            assert_product(weight @ s.tensor(x).T, stored, x)
    x, halves = normal((2, 1, 3, 16)), normal((3, 20, 16), BF16)
    assert_product(s.tensor(x) @ s.permute_dims(s.tensor(halves), (0, 2, 1)), x, halves)
    x, old = normal((3, 3, 16)), normal((20, 3))
    got, numbers = s.tensor(old), (((0, 2), (1, 2)), ((), ()))
    s.dot_general(s.tensor(halves), s.tensor(x), numbers, alpha=2, beta=1, out=got)
    assert_product(got, halves.swapaxes(0, 1).reshape(20, 48), x.reshape(3, 48), old, 2)


@pytest.mark.parametrize("product", ["linear", "right", "left"])
def test_a_weight_is_never_widened_whole(double, rt, monkeypatch, product):
    monkeypatch.setattr(linear, "MAX_BLOCK_SIZE", 1 << 13)
    monkeypatch.setattr(linear, "LEAST_BLOCK_SIDE", 32)
    s, stored = rt.spawn("cuda:0").session(), normal((256, 256), BF16)
    weight, x = s.tensor(stored), s.tensor(normal((20, 256)))
    multiply = {
        "linear": lambda x: s.linear(x, weight),
        "right": lambda x: x @ weight.T,
        "left": lambda x: (weight @ x.T).T,
    }[product]
    s.sync()
    double.capacity, before = 2 * stored.nbytes, double.launches.copy()
    assert_product(multiply(x[:4]), normal((20, 256))[:4], stored)
    ((name, count),) = [x for x in (double.launches - before).items() if "copy" not in x[0]]
    assert (name.split("_")[-2:], count) == (["along", "4"], 1)
    assert_product(multiply(x), normal((20, 256)), stored)
    assert double.launches["matmul"] == 8
