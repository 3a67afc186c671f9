"""Transcendental functions where they are hardest: on subnormals and on the complex plane."""

import itertools
import math

import numpy as np
import pytest

import tensact as ta

COMPLEX = {
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sign": np.sign,
}


@pytest.fixture
def s(cuda, rt):
    with np.errstate(all="ignore"):
        yield rt.spawn(cuda).session()


def assert_close(actual, true, note):
    """Within 8 epsilons of each value's magnitude."""
    info = np.finfo(actual.dtype)
    fits = np.isfinite(true.astype(actual.dtype))
    bound = 8 * info.eps * np.abs(true) + 2 * info.smallest_subnormal
    assert fits.any(), note
    assert (np.abs(actual - true) <= bound)[fits].all(), note


def true_gelu(x):
    return x * math.erfc(-x / math.sqrt(2)) / 2


def test_float32_functions_keep_subnormals(s):
    tiny = np.float32([1e-45, 3e-42, -3e-42, 1e-39, -1.1e-38, 1.2e-38])
    cases = [
        *(
            (name, getattr(np, name), tiny)
            for name in ("expm1", "log", "log1p", "log10", "sin", "tanh")
        ),
        ("erf", np.vectorize(math.erf), tiny),
        ("sign", np.sign, tiny),
        ("rsqrt", lambda x: x**-0.5, tiny),
        ("exp", np.exp, np.linspace(-110, -80, 99, dtype=np.float32)),
        ("gelu", np.vectorize(true_gelu), np.linspace(-16, -11, 99, dtype=np.float32)),
    ]
    for name, true, x in cases:
        assert_close(getattr(s, name)(s.tensor(x)).get(), true(np.float64(x)), name)
    assert_close(s.pow(s.tensor(tiny), 0.99).get(), np.float64(tiny) ** np.float32(0.99), "pow")
    for name in ("less", "less_equal", "equal", "maximum", "remainder", "floor_divide"):
        actual = getattr(s, name)(s.tensor(tiny[:, None]), s.tensor(tiny)).get()
        np.testing.assert_array_equal(actual, getattr(np, name)(tiny[:, None], tiny), name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_real_functions_at_subnormals_of_every_size(s, dtype):
    info = np.finfo(dtype)
    sizes = np.ldexp(info.smallest_subnormal, np.arange(info.nmant + 12))
    x = np.concatenate([sizes, -sizes])
    truths = {
        **{name: getattr(np, name) for name in ("log", "log1p", "exp", "expm1", "sqrt")},
        **{name: getattr(np, name) for name in ("sin", "cos", "tanh")},
        "erf": np.vectorize(math.erf),
        "rsqrt": lambda x: 1 / np.sqrt(x),
    }

    def looped(out: ta.OutputTensor, x: ta.InputTensor):
        ta.foreach(lambda i: np.log(x[i]), out)

    results = [(name, getattr(s, name)(s.tensor(x))) for name in truths]
    for name, result in [*results, ("log", s.call(looped, s.tensor(x)))]:
        true = truths[name](np.float64(x))
        np.testing.assert_array_equal(np.isnan(result.get()), np.isnan(true), name)
        assert_close(result.get(), true, name)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_functions_over_the_plane(s, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    turns = np.exp(2j * np.pi * rng.random(400))
    limit = float(np.log(info.max))
    regions = [
        *(turns * rng.uniform(0.5, 2, 400) * size for size in (1e-9, 0.01, 0.3, 1, 20)),
        turns,
        1 + turns * 1e-5,
        -1 + turns * 1e-5,
        0.5j * np.pi + turns * 1e-5,
        *(edge + turns for edge in (limit, -limit, 1j * limit, -1j * limit)),
    ]
    z = np.concatenate(regions).astype(dtype)
    wide = z.astype(np.clongdouble)
    x, y = wide.real, wide.imag
    near = np.log1p(x * (2 + x) + y * y) / 2 + 1j * np.arctan2(y, 1 + x)
    truths = {
        **{name: function(wide) for name, function in COMPLEX.items()},
        "rsqrt": 1 / np.sqrt(wide),
        "expm1": 2 * np.exp(wide / 2) * np.sinh(wide / 2),
        "log1p": np.where(np.abs(wide) < 0.5, near, np.log(1 + wide)),
    }
    for name, true in truths.items():
        assert_close(getattr(s, name)(s.tensor(z)).get(), true, name)
    far = np.concatenate([turns * info.max, turns * info.smallest_subnormal * 99]).astype(dtype)
    for name in ("log", "sign"):
        assert_close(
            getattr(s, name)(s.tensor(far)).get(), COMPLEX[name](np.clongdouble(far)), name
        )


def test_complex_functions_at_zeros_infinities_and_nan(s):
    parts = [0.0, -0.0, 0.5, -1.0, 2.0, 1000.0, -1000.0, np.inf, -np.inf, np.nan]
    z = np.array([complex(*pair) for pair in itertools.product(parts, repeat=2)])
    is_open = ~np.isfinite(z.real) & ~np.isfinite(z.imag)  # C leaves some signs open there.
    for name, function in COMPLEX.items():
        actual, expected = getattr(s, name)(s.tensor(z)).get(), function(z)
        for got, true in [(actual.real, expected.real), (actual.imag, expected.imag)]:
            got, true = (np.where(is_open, np.abs(part), part) for part in (got, true))
            # C libraries differ on the real part of tanh(0 + NaN j).
            settled = (z.real != 0) | np.isfinite(z.imag) | (name != "tanh")
            np.testing.assert_allclose(got[settled], true[settled], 2e-15, err_msg=name)
    actual, expected = s.pow(s.tensor(z[:, None]), s.tensor(z)).get(), z[:, None] ** z
    for part in (np.real, np.imag):
        np.testing.assert_array_equal(np.isnan(part(actual)), np.isnan(part(expected)))
        np.testing.assert_array_equal(np.isinf(part(actual)), np.isinf(part(expected)))
