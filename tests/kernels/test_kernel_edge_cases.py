"""Reads after writes, errors that a kernel catches, and functions at the ends of their ranges."""

import contextlib

import numpy as np
import pytest

import tensact as ta

SIZES = (6, 40_000)  # Op by op, and compiled.


def test_a_read_sees_an_earlier_write_through_any_slice(local):
    def transposed(y: ta.MutableInputTensor):
        def body(r, c):
            y[r, c] = y[r, c] + 1
            return y.T[c, r] * 2

        ta.foreach(body, y)

    def pairs(y: ta.MutableInputTensor):
        def body(i):
            y[2 * i] = y[2 * i] + 1
            y[2 * i + 1] = y[2 * i + 1] + y[::2][i]

        ta.foreach(body, y[::2])

    for size in SIZES:
        x = np.arange(float(size))
        got = local.call(transposed, local.tensor(x.reshape(2, -1))).get()
        np.testing.assert_array_equal(got.ravel(), (x + 1) * 2)
        got = local.call(pairs, local.tensor(x)).get()
        x[::2] += 1
        x[1::2] += x[::2]
        np.testing.assert_array_equal(got, x)


def test_reads_after_writes_that_are_refused(local):
    def shifted(y: ta.MutableInputTensor):
        ta.foreach(lambda i: y.store(i, 0.0) or y[i + 1], y[:-1])

    def past_its_slice(y: ta.MutableInputTensor):
        ta.foreach(lambda i: y.store(i, 0.0) or y[:2][i], y)

    def as_another(first: ta.OutputTensor, second: ta.OutputTensor, x: ta.InputTensor):
        ta.foreach(lambda i: first.store(i, x[i] + 1) or x[i], second)

    x = local.ones(4)
    refused = {
        "'y' is written and read at another index": local.call(shifted, local.ones(4)),
        "out of range for argument 'y'": local.call(past_its_slice, local.ones(4)),
        "'x' is read after .* as 'first'": local.call(as_another, x, out=[x, local.ones(4)])[1],
    }
    for message, result in refused.items():
        with pytest.raises(ta.InvalidArgument, match=message):
            result.get()


def test_catching_a_failed_lookup_does_not_pass_off_what_it_stored(local):
    def gather(y: ta.MutableInputTensor, x: ta.InputTensor, ids: ta.InputTensor):
        with contextlib.suppress(IndexError):
            ta.foreach(lambda i: y[i] + x[ids[i]], y)

    for size in SIZES:
        result = local.call(gather, local.zeros(size), local.ones(size), local.arange(1, size + 1))
        with pytest.raises(IndexError, match=r"kernel 'gather'.*argument 'x'"):
            result.get()


def test_an_assigned_slice_is_broadcast(local):
    def spread(out: ta.OutputTensor, x: ta.InputTensor):
        out[:2] = x[0]
        out[2:] = x[2:, :1]

    x = np.arange(12.0).reshape(4, 3)
    want = [x[0], x[0], [6, 6, 6], [9, 9, 9]]
    np.testing.assert_array_equal(local.call(spread, local.tensor(x)).get(), want)


def test_composed_functions_over_their_whole_range(local, evaluate):
    def traced(function, x):
        return evaluate(local, lambda i, a: function(a[i]), x.shape, x.dtype, x)

    for dtype in (np.float16, np.float32, np.float64):
        info = np.finfo(dtype)
        edge = np.log(float(info.max)) + 0.6  # Past this, sinh and cosh overflow.
        x = np.concatenate([np.geomspace(info.smallest_subnormal, edge, 500), np.arange(0, 9, 0.5)])
        x = np.concatenate([x, -x, [np.inf, -np.inf, np.nan]]).astype(dtype)
        for function in (np.sinh, np.cosh, np.log2, np.log10):
            with np.errstate(all="ignore"):
                want = function(x.astype(np.float64)).astype(dtype)
            np.testing.assert_allclose(traced(function, x), want, rtol=8 * float(info.eps))
        x = np.append(x, [info.max, 1 / info.eps - 0.5, 1 / info.eps + 1]).astype(dtype)
        for function in (np.rint, np.round):
            np.testing.assert_array_equal(got := traced(function, x), np.rint(x))
            assert (np.signbit(got) == np.signbit(x)).all()
        for function, base in ((np.log2, 2.0), (np.log10, 10.0)):
            exponents = np.arange(int(function(float(info.max) / 2)))
            powers = (base**exponents).astype(dtype)
            for size in (len(powers), SIZES[1]):
                got = traced(function, np.resize(powers, size))
                # Small arrays go to NumPy, whose own float32 log10 is not exact in every build.
                is_numpys = size < SIZES[1] and np.array_equal(got, function(powers))
                assert is_numpys or np.array_equal(got, np.resize(exponents, size))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_composed_functions_of_complex_numbers(local, evaluate, dtype):
    edge = np.log(float(np.finfo(dtype).max)) + 0.3  # `exp` overflows here, but not sinh or cosh.
    along = np.array([edge, -edge + 1j, 1e-5 + 1.5708j, 1e-5 + 3.14159j, 0.5 - 2j], dtype)
    for function, x in ((np.sinh, along), (np.cosh, along), (np.tan, along * 1j)):
        got = evaluate(local, lambda i, a, f=function: f(a[i]), x.shape, dtype, x)
        np.testing.assert_allclose(got, function(x), rtol=8 * float(np.finfo(dtype).eps))


def test_functions_of_integers_that_numpy_computes_as_floats(local, evaluate):
    for dtype in (np.int8, np.int16, np.int64):
        x = np.array([np.iinfo(dtype).min, -3, 20], dtype)
        for function in (np.fabs, np.exp2):
            got = evaluate(local, lambda i, a, f=function: f(a[i]), x.shape, np.float64, x)
            with np.errstate(over="ignore"):
                np.testing.assert_array_equal(got, function(x))


def test_built_in_activations_round_a_half_once(local):
    x = np.linspace(-17, 17, 400).astype(np.float16)
    logistic = 1 / (1 + np.exp(-x.astype(np.float64)))
    for name, want in (("sigmoid", logistic), ("silu", x * logistic)):
        got = local.call(name, local.tensor(x)).get()
        np.testing.assert_array_max_ulp(got, want.astype(np.float16), 1)
