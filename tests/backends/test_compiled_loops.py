"""vdot, norm_squared and axpby at the sizes where the CPU runs compiled loops."""

import subprocess
import sys
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tensact as ta
from tensact.backends.cpu.conversion import COMPILED_FROM
from tensact.backends.system.threads import ThreadPolicy

HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
DTYPES = [*HALVES, *map(np.dtype, ["float32", "float64", "complex64", "complex128"])]
# Enough for two threads, and odd, so that their shares meet in the middle of a row.
ROWS, COLUMNS = 729, 727

# Each takes NumPy or a session, and a matrix of twice the width.
VIEWS = {
    "compact": lambda xp, m: m.reshape(-1, COLUMNS)[1 : ROWS + 1],
    "strided": lambda xp, m: m[:, 1::2],
    "reversed": lambda xp, m: m[::-1, ::-2],
    "transposed": lambda xp, m: m.reshape(-1, ROWS)[:COLUMNS].T,
    "broadcast row": lambda xp, m: xp.broadcast_to(m[3, :COLUMNS], (ROWS, COLUMNS)),
    "broadcast element": lambda xp, m: xp.broadcast_to(m[3, 4, ...], (ROWS, COLUMNS)),
}


def short_fractions(shape, dtype, seed):
    """Sums of their products are exact in double, so one lost or repeated term shows."""
    real, imaginary = np.random.default_rng(seed).integers(1, 8, (2, *shape)) / 32
    return (real - 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def assert_equal(tensor, exact, dtype, note):
    actual = tensor.get(60)
    assert actual.dtype == dtype
    assert np.array_equal(actual, np.asarray(exact).astype(dtype)), note


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_layout_on_one_thread_and_two(device, dtype):
    assert ROWS * COLUMNS >= COMPILED_FROM
    double = np.complex128 if dtype.kind == "c" else np.float64
    alpha, beta = (2 - 1j, 0.5j) if dtype.kind == "c" else (2, -0.5)
    a, b = (
        short_fractions((ROWS, 2 * COLUMNS), dtype, 0),
        short_fractions((ROWS, COLUMNS), dtype, 1),
    )
    one, two = device.session(threads=1), device.session(threads=2)
    matrices = [one.tensor(a), two.tensor(a).freeze()]
    for name, view in VIEWS.items():
        left, right = view(np, a).astype(double), b.astype(double)
        product, squares = np.vdot(left, right), np.vdot(left, left).real
        updated = alpha * left + beta * right
        for matrix in matrices:
            session = matrix.session
            x, y = view(session, matrix), session.tensor(b)
            assert_equal(session.vdot(x, y), product, dtype, name)
            assert_equal(session.vdot(y, x), product.conjugate(), dtype, name)
            assert_equal(session.norm_squared(x), squares, a.real.dtype, name)
            assert_equal(session.axpby(alpha, x, beta, y), updated, dtype, name)


def test_a_view_whose_axes_cannot_be_merged(device):
    session = device.session(threads=2)
    a = short_fractions((84, 85, 87), np.dtype("float32"), 2)
    x = session.permute_dims(session.tensor(a)[1:, ::-1, 2:], (1, 2, 0))
    a = a[1:, ::-1, 2:].transpose(1, 2, 0).astype(np.float64)
    assert_equal(session.vdot(x, x[::-1]), np.vdot(a, a[::-1]), np.float32, "vdot")
    assert_equal(session.axpby(2, x, 1, session.ones(x.shape, "f4")), 2 * a + 1, np.float32, "")


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_sixteen_bit_value_is_read_and_rounded_correctly(session, dtype):
    a = np.resize(np.arange(2**16, dtype=np.uint16), 2 * COMPILED_FROM).view(dtype)
    b = np.random.default_rng(0).permutation(a)
    for alpha, beta in [(1, 0), (0.75, 0), (1.5, -0.375), (2.0**-9, 2.0**-12)]:
        actual = session.axpby(alpha, session.tensor(a), beta, session.tensor(b)).get(60)
        with np.errstate(all="ignore"):
            expected = (alpha * a.astype("f4") + beta * b.astype("f4")).astype(dtype)
            np.testing.assert_array_equal(actual.astype("f4"), expected.astype("f4"))


def test_axpby_gives_the_same_bits_large_and_small(session):
    for dtype in ("float32", "float64"):
        a, b = np.random.default_rng(0).standard_normal((2, COMPILED_FROM)).astype(dtype)
        for size in (COMPILED_FROM - 1, COMPILED_FROM):
            y = session.axpby(0.3, session.tensor(a[:size]), -1.7, session.tensor(b[:size]))
            assert_equal(y, 0.3 * a[:size] + -1.7 * b[:size], dtype, size)


def test_nan_and_infinity_survive(session):
    for dtype in DTYPES[:4]:
        x, y = session.zeros(COMPILED_FROM, dtype), session.ones(COMPILED_FROM, dtype)
        x[-1] = -np.inf
        assert session.vdot(x, y).item() == -np.inf
        assert session.norm_squared(x).item() == np.inf
        y[5] = np.nan
        assert np.isnan(session.norm_squared(y).item())
        result = session.axpby(0, x, 0, y).get(60).astype(float)
        assert np.flatnonzero(np.isnan(result)).tolist() == [5, COMPILED_FROM - 1]


def test_single_precision_accumulates_in_double(session):
    x = session.full(1 << 22, 0.1, "float32")
    exact = float(np.float32(0.1)) ** 2 * x.size
    assert session.norm_squared(x).item() == pytest.approx(exact, rel=1e-7)
    assert session.vdot(x, x[::-1]).item() == pytest.approx(exact, rel=1e-7)


def test_no_full_size_temporary(rt):
    session = rt.spawn("cpu").session()  # tracemalloc sees this process alone.

    def run_each(x, y):
        session.vdot(x, y)
        session.norm_squared(x)
        session.axpby(0.5, x, 0.5, y)
        session.sync(60)

    for dtype in ("float16", "float32", "complex64"):
        matrix, y = session.ones((ROWS, 2 * COLUMNS), dtype), session.ones((ROWS, COLUMNS), dtype)
        for name, view in VIEWS.items():
            run_each(view(session, matrix), y)  # Compiling allocates.
            tracemalloc.start()
            try:
                run_each(view(session, matrix), y)
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
            assert peak < y.size // 4, (dtype, name)


def test_small_tensors_never_import_llvmlite():
    program = f"""
import sys
import tensact as ta
with ta.Runtime() as rt:
    s = rt.spawn("cpu").session()
    for size in (1, {COMPILED_FROM - 1}, {COMPILED_FROM}):
        x = s.ones(size, "float32")
        s.axpby(s.vdot(x, x), x, s.norm_squared(x), x + x).get()
        print("llvmlite" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=100)
    assert run.stdout.split() == [b"False", b"False", b"True"], run.stderr


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_work_is_split_once_over_at_most_the_threads_allowed(threads):
    together = threading.Barrier(threads, timeout=30)

    def work(start, stop):
        together.wait()
        return start, stop, threading.current_thread()

    def split(policy: ThreadPolicy):
        return policy.split(10**7 + 1, work), policy.split(10, lambda *bounds: bounds)

    large, small = ta.CpuBackend(threads).with_backend_session(
        lambda session: ta.with_cpu_session(session, split)
    )
    starts, stops, workers = zip(*large, strict=True)
    assert (*starts, 10**7 + 1) == (0, *stops)
    assert len(set(workers)) == threads
    assert [worker for worker in workers if worker.is_alive()] == [threading.current_thread()]
    assert small == [(0, 10)]
