"""Compiled passes take over from NumPy in the middle of a run, so they must give its bits."""

import numpy as np
import pytest

import tensact as ta
from tensact.backends.cpu import scans
from tensact.backends.cpu.generator.code_cache import ScanForm, code_for

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.fixture
def xp():
    with ta.Runtime(fusion=False) as rt:
        yield rt.spawn("cpu", threads=1).session().xp


@pytest.fixture
def passes(monkeypatch, dtype):
    """The names of the compiled passes that have run."""
    names = "running_sums column_sums double_column_sums argmax argmin bin_counts"
    for name in names.split():
        code_for(ScanForm(name, np.dtype(dtype)))
    ran, run = set(), scans._run
    monkeypatch.setattr(scans, "_run", lambda form, *rest: (ran.add(form.name), run(form, *rest)))
    return ran


def noise(shape, dtype, specials=()):
    random = np.random.default_rng(0)
    x = random.normal(size=shape).astype(dtype)
    for special in specials:
        x[random.random(shape) < 0.03] = special
    return x


def assert_same_bits(tensor, due):
    assert (tensor.shape, tensor.dtype) == (due.shape, due.dtype)
    assert tensor.tobytes() == due.tobytes()


@pytest.mark.parametrize("shape", [(5000,), (900, 7), (5000, 1), (20, 30, 11)])
def test_running_sums(xp, passes, dtype, shape):
    x = noise(shape, dtype, [-0.0])
    assert_same_bits(xp.cumsum(xp.asarray(x), -1), np.cumsum(x, -1))
    assert passes == {"running_sums"}


@pytest.mark.parametrize(
    ("shape", "axis"), [((1000, 5), 0), ((9000, 2), 0), ((30, 20, 8), (0, 1)), ((700, 3, 4), 0)]
)
def test_sums_down_short_rows(xp, passes, dtype, shape, axis):
    x = noise(shape, dtype)
    x[..., 1] = -0.0
    terms = x.size // x.sum(axis).size
    due = x.sum(axis, "float64" if terms > 1024 else dtype, keepdims=True).astype(dtype)
    assert_same_bits(xp.sum(xp.asarray(x), axis, keepdims=True), due)
    assert_same_bits(xp.mean(xp.asarray(x), axis, keepdims=True), due / terms)
    assert passes & {"column_sums", "double_column_sums"}


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("shape", [(1000, 8), (5000, 1), (40, 30, 32)])
def test_the_first_nan_or_extreme_wins(xp, passes, dtype, name, shape):
    x = noise(shape, dtype, [np.nan, np.inf, -np.inf, -0.0]).round()
    assert_same_bits(getattr(xp, name)(xp.asarray(x), -1), getattr(np, name)(x, -1))
    assert passes == {name}


@pytest.mark.parametrize("bins", [1, 7, 64, 1000])
@pytest.mark.parametrize("span", [None, (-1, 2), (0.1, 0.7), (3, 3), (-1e30, 1e30)])
def test_histograms_count_values_on_and_beside_the_edges(xp, passes, dtype, bins, span):
    x = noise((6000,), dtype, [np.nan, np.inf, -np.inf] if span else [])
    edges = np.histogram_bin_edges(x, bins, span)
    x = np.concatenate([x, edges, np.nextafter(edges[1:], -np.inf), np.nextafter(edges, np.inf)])
    got, due = xp.histogram(xp.asarray(x), bins, span), np.histogram(x, bins, span)
    assert_same_bits(got[0], due[0])
    assert_same_bits(got[1], due[1])
    assert passes == {"bin_counts"}


@pytest.mark.parametrize(
    "span",
    [np.float16([0, 1e-4]), np.float16([4.65, 39.1]), np.int8([-100, 100]), (1e4, 1e4 + 0.6)],
)
def test_histograms_whose_bounds_round_coarsely(xp, passes, dtype, span):
    x = np.linspace(*map(float, span), 20_000).astype(dtype)
    for bounds in (span, tuple(span)):
        due = np.histogram(x, 500, bounds)[0]
        assert_same_bits(xp.histogram(xp.asarray(x), 500, bounds)[0], due)


def test_other_layouts_are_left_to_numpy(xp, passes, dtype):
    x = noise((2000, 12), dtype)
    every_other = xp.asarray(x)[:, ::2]
    assert_same_bits(xp.cumsum(every_other, 1), np.cumsum(x[:, ::2], 1))
    assert_same_bits(xp.argmin(every_other, 1), np.argmin(x[:, ::2], 1))
    assert_same_bits(xp.histogram(every_other)[0], np.histogram(x[:, ::2])[0])
    assert not passes
