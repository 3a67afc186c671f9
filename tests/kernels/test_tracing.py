"""What `foreach` computes, against NumPy and against plain Python at each index."""

import math
import random

import numpy as np
import pytest

import tensact as ta
from tensact.backends.cpu.backend import CpuSession
from tensact.backends.kernels import lowering, lowering_cache
from tensact.backends.loops.expression import Lookup
from tensact.tensors.dtypes import ALL_NAMES

GRID = np.arange(35, dtype=np.float32).reshape(5, 7) ** 2 % 23
ROW = np.array([-2.5, -1, -0.0, 0.5, 3, 7.25], np.float32)


def masked(i, u):
    (r, c), (rows, columns) = i, u.shape
    inside = (r > 0) & (r < rows - 1) & (c > 0) & (c < columns - 1)
    return np.where(inside, u[r - 1, c] + u[r + 1, c] + u[r, c - 1] + u[r, c + 1], u[i])


def masked_in_numpy(u):
    out = u.copy()
    out[1:-1, 1:-1] = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return out


def clamped(i, u):
    return u[np.maximum(i[0] - 1, 0), i[1]] + u[i[0], np.clip(i[1] + 1, 0, u.shape[1] - 1)]


def periodic(i, u):
    return u[(i[0] - 1) % u.shape[0], i[1]] + u[i[0], (i[1] + 1) % u.shape[1]]


@pytest.fixture
def loops(monkeypatch):
    """The calls that reach the CPU's compiler."""
    calls, run = [], CpuSession.run_loop
    monkeypatch.setattr(CpuSession, "run_loop", lambda s, x: calls.append(x) or run(s, x))
    return calls


@pytest.fixture(params=["cpu", "list", "wrapper"])
def any_backend(request, rt):
    class Wrapping(ta.CpuBackend):
        def with_backend_session(self, fn):
            return super().with_backend_session(lambda inner: fn(ta.BackendSession(inner)))

    backend = {"cpu": "cpu", "list": ta.ListBackend(), "wrapper": Wrapping()}[request.param]
    return rt.spawn(backend).session()


def check_index_patterns(session, evaluate):
    picks = np.array([4, 0, 0, 5], np.uint8)
    cases = [
        (lambda i, x: x[i + 1] - x[i], np.diff(ROW), ROW),
        (lambda i, x: x[5 - 2 * i[0]], ROW[::-2], ROW),
        (lambda i, x: x[i[::-1]], GRID.T, GRID),
        (lambda i, x: x[i, i], GRID.diagonal(), GRID),
        (lambda i, x: x[i // 7, i % 7], GRID.ravel(), GRID),
        (lambda i, x, y: x[i[0]] * y[1, i[1]], np.outer(ROW, GRID[1]), ROW, GRID),
        (lambda i, x, y: x[y[i]], ROW[picks], ROW, picks),
        (lambda i, x, y: x[y[i]], ROW[::-1][picks], session.tensor(ROW)[::-1], picks),
        (masked, masked_in_numpy(GRID), GRID),
        (periodic, np.roll(GRID, 1, 0) + np.roll(GRID, -1, 1), GRID),
        (lambda i, x: x[i] + 1, np.float32(3), np.float32(2)),
        (lambda i, x: x[i[0] + 9, i[1]], GRID[:0], GRID),
    ]
    for body, expected, *arrays in cases:
        result = evaluate(session, body, expected.shape, expected.dtype, *arrays)
        np.testing.assert_array_equal(result, expected)
    with pytest.raises(IndexError, match=r"kernel 'kernel'.*argument 'x' of shape \(6,\)"):
        evaluate(session, lambda i, x, y: x[y[i] + 1], (4,), "float32", ROW, picks)


def test_index_patterns(any_backend, evaluate):
    check_index_patterns(any_backend, evaluate)


def test_index_patterns_on_cuda(cuda, rt, evaluate):
    check_index_patterns(rt.spawn(cuda).session(), evaluate)


def test_a_split_stencil_on_cuda(cuda, rt, evaluate):
    u = np.random.default_rng(0).random((190, 180), np.float32)
    result = evaluate(rt.spawn(cuda).session(), masked, u.shape, u.dtype, u)
    np.testing.assert_array_equal(result, masked_in_numpy(u))


def test_every_dtype_can_be_moved(any_backend):
    def shift(out: ta.OutputTensor, x: ta.InputTensor):
        ta.foreach(lambda i: x[(i + 1) % 3], out[1:])

    for name in ALL_NAMES:
        x = any_backend.tensor([2, 1, 0], name)
        np.testing.assert_array_equal(any_backend.call(shift, x), x.get()[[2, 1, 2]])


def test_values_and_dtypes_follow_numpy(local, evaluate):
    x = np.append(ROW, np.array([np.inf, -np.inf, np.nan], np.float32))
    unary = """exp log sin cos tan sinh cosh tanh sqrt square reciprocal exp2 log2 log10 expm1 log1p
        floor ceil trunc rint signbit isnan isinf isfinite abs sign negative positive logical_not"""
    functions = [getattr(np, name) for name in unary.split()] + [
        lambda v: 2 - v**2 / 3 + 2**v,
        lambda v: v % 2 + v // 0.5,
        lambda v: np.float64(0.1) * v,
        lambda v: np.fmax(v, 1) + np.fmin(v, 1),
        lambda v: np.where((v > 0) & ~(v >= 3) | (v == -1), v, 0),
        lambda v: np.where(v, 1, 2.5),
        lambda v: np.clip(v, -1, 1),
        lambda v: np.copysign(2, v),
        lambda v: (v * 1j).imag,
        lambda v: v.astype(np.float16),
    ]
    for function in functions:
        dtypes = []

        def body(i, a, function=function, dtypes=dtypes):
            dtypes.append((value := function(a[i])).dtype)
            return value

        with np.errstate(all="ignore"):
            expected = function(x)
        result = evaluate(local, body, x.shape, expected.dtype, x)
        assert dtypes == [expected.dtype]
        np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_integers_have_bitwise_operators(any_backend, evaluate):
    def scrambled(i, table):
        return (table[i & 3] << i) ^ (~i >> 1) | np.floor(i) >> (i - 2)

    table = np.array([1, -5, 7, 1 << 40])
    result = evaluate(any_backend, scrambled, (70,), np.int64, table)
    np.testing.assert_array_equal(result, scrambled(np.arange(70), table))


def random_index(rng, length, depth=2):
    """A function of (r, c) that works on Python's integers and on traced ones."""
    k, at = rng.randint(-2, 2), rng.randrange(2)
    if not depth or rng.random() < 0.15:
        return lambda i: i[at] + k
    a, b = (random_index(rng, length, depth - 1) for _ in range(2))
    return rng.choice(
        [
            lambda i: a(i) % length,
            lambda i: np.clip(a(i), 0, length - 1),
            lambda i: np.maximum(a(i), 0),
            lambda i: np.minimum(a(i), b(i)),
            lambda i: abs(a(i)),
            lambda i: a(i) // 2,
            lambda i: length - 1 - a(i),
            lambda i: k * a(i) + b(i),
            lambda i: np.where(a(i) != k, b(i), 0),
        ]
    )


@pytest.mark.parametrize("split_from", [0, math.inf], ids=["split", "whole"])
def test_random_reads_agree_with_python_or_raise(rt, evaluate, monkeypatch, split_from):
    monkeypatch.setattr(lowering, "SPLIT_FROM", split_from)
    monkeypatch.setattr(lowering_cache, "_templates", {})
    session, rng, outcomes = rt.spawn("cpu").session(), random.Random(0), []
    table = np.arange(110).reshape(11, 10)
    for _ in range(250):
        row, column, left = (random_index(rng, n) for n in (11, 10, 8))
        compare, bound = rng.choice([np.less, np.greater_equal, np.equal]), rng.randint(0, 6)

        def chosen(i, left=left, compare=compare, bound=bound):
            return compare(left(i), bound) & (i[0] > 1)

        def body(i, x, row=row, column=column, chosen=chosen):
            return np.where(chosen(i), x[row(i), column(i)], -1)

        reads = {i: (int(row(i)), int(column(i))) for i in np.ndindex(9, 8) if chosen(i)}
        outcomes.append(all(0 <= r < 11 and 0 <= c < 10 for r, c in reads.values()))
        if outcomes[-1]:
            expected = np.full((9, 8), -1)
            for i, read in reads.items():
                expected[i] = table[read]
            np.testing.assert_array_equal(evaluate(session, body, (9, 8), int, table), expected)
        else:
            with pytest.raises(IndexError, match="argument 'x'"):
                evaluate(session, body, (9, 8), int, table)
    assert 50 < sum(outcomes) < 200


def test_large_stencils_compile_only_a_plain_interior(local, evaluate, loops):
    u = np.random.default_rng(0).random((300, 260), np.float32)
    edged = np.pad(u, 1, "edge")
    for body, expected in [
        (masked, masked_in_numpy(u)),
        (clamped, edged[:-2, 1:-1] + edged[1:-1, 2:]),
        (periodic, np.roll(u, 1, 0) + np.roll(u, -1, 1)),
    ]:
        np.testing.assert_array_equal(evaluate(local, body, u.shape, u.dtype, u), expected)
    assert [call.shape for call in loops] == [(298, 258), (299, 259), (299, 259)]
    for call in loops:
        assert not call.loop.checks
        assert not any(isinstance(step, Lookup) for step in call.loop.steps)


def test_a_new_scalar_or_size_is_the_same_loop_and_a_small_one_is_not_compiled(local, loops):
    def ramp(out: ta.OutputTensor, x: ta.InputTensor, *, a: float):
        ta.foreach(lambda i: np.maximum(a * x[i], 0) + 1, out)

    for size, a in [(40_000, 0), (50_000, 1), (60_000, 2.5), (100, 3)]:
        x = np.linspace(-1, 1, size, dtype=np.float32)
        result = local.call(ramp, local.tensor(x), a=a).get()
        np.testing.assert_array_equal(result, np.maximum(a * x, 0) + 1)
    assert (len(loops), len({call.loop for call in loops})) == (3, 1)


def test_a_repeated_trace_takes_the_new_numbers_and_tensors(local, evaluate):
    for step, scale, x in [(1, 2.0, ROW), (1, -3.0, ROW + 1), (2, 2.0, ROW), (1, 2.0, ROW[::-1])]:
        result = evaluate(local, lambda i, x, k=step, a=scale: a * x[i + k], (4,), ROW.dtype, x)
        np.testing.assert_array_equal(result, scale * x[step : step + 4])
    with pytest.raises(IndexError):
        evaluate(local, lambda i, x: 2.0 * x[i + 1], (4,), ROW.dtype, ROW[:4])


def test_a_large_lookup_reports_its_one_bad_index(local, evaluate):
    picks = np.arange(40_000) % 6
    result = evaluate(local, lambda i, x, y: x[y[i]], picks.shape, ROW.dtype, ROW, picks)
    np.testing.assert_array_equal(result, ROW[picks])
    for bad in (-1, 6, 1 << 62):
        picks[31_111] = bad
        with pytest.raises(IndexError, match="argument 'x'"):
            evaluate(local, lambda i, x, y: x[y[i]], picks.shape, ROW.dtype, ROW, picks)


def test_what_cannot_be_traced_says_what_to_use(local, evaluate):
    for body, error, message in [
        (lambda i, x: x[i] if x[i] > 0 else 0, ta.InvalidArgument, "np.where"),
        (lambda i, x: max(x[i], 0), ta.InvalidArgument, "np.maximum"),
        (lambda i, x: math.exp(x[i]), ta.InvalidArgument, "ufuncs"),
        (lambda i, x: ROW[i], ta.InvalidArgument, "as a tensor"),
        (lambda i, x: x[i] * x, ta.InvalidArgument, "at an index"),
        (lambda i, x: np.arctan(x[i]), ta.Unsupported, "arctan"),
        (lambda i, x: x[i / 2], ta.DTypeMismatch, "'x' takes integer"),
        (lambda i, x: x[i, i], ta.ShapeMismatch, "'x' of shape"),
        (lambda i, x: x[i] * 1j, ta.DTypeMismatch, "'out'.*imaginary"),
        (lambda i, x: None, ta.InvalidArgument, "'out'.*NoneType"),
        (lambda i, x: x[i - 1], IndexError, "index -1 on axis 0 .* 'x'"),
        (lambda i, x: x[-1], IndexError, "index -1 on axis 0 .* 'x'"),
        (lambda i, x: x[i + 1], IndexError, "index 6 on axis 0 .* 'x'"),
        (lambda i, x: x[1 << 70], IndexError, "'x'"),
        (lambda i, x: x[:0][i], IndexError, "'x'"),
        (lambda i, x: sum(x[i] for _ in range(3000)), ta.InvalidArgument, "limit of 4096"),
    ]:
        with pytest.raises(error, match=f"kernel 'kernel': .*{message}"):
            evaluate(local, body, ROW.shape, ROW.dtype, ROW)
