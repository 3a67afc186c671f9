"""Ops that are only a definition and a library call work everywhere, also through NumPy."""

import json

import numpy as np
import pytest
from held_session import Held
from op_samples import refused

import tensact as ta

MATRIX = np.random.default_rng(0).standard_normal((5, 3))


def test_atan2(s):
    x, y = s.tensor(MATRIX), s.tensor(MATRIX[0].astype("float32"))
    due = np.arctan2(MATRIX, MATRIX[0].astype("float32"))
    for got in (s.atan2(x, y), np.arctan2(x, y), np.atan2(x, y, out=s.zeros((5, 3)))):
        np.testing.assert_allclose(got.get(), due, rtol=1e-14, strict=True)
    zeros = s.tensor([0.0, -0.0])
    assert s.atan2(zeros, -1).get().tolist() == [np.pi, -np.pi]
    with refused(ta.Unsupported, "atan2", "complex"):
        s.atan2(x, 1j)


def test_atan2_of_mixed_integers_has_numpys_dtype(local):
    arrays = [np.ones(2, name) for name in "?bBhHiIqQ"]
    for a in arrays:
        for b in [*arrays, 3, True, np.uint8(3)]:
            np.testing.assert_allclose(local.atan2(a, b).get(), np.atan2(a, b), 1e-3, strict=True)


def test_atan2_in_a_chain_of_large_ops(local):
    a = np.linspace(-1, 1, 1 << 20)
    x = local.tensor(a)
    for _ in range(3):
        got = np.arctan2(x * 2, x + 1) * 3 - x
    np.testing.assert_allclose(got.get(), np.arctan2(a * 2, a + 1) * 3 - a, rtol=1e-14)


def test_cumulative_sum(s):
    a = np.arange(250, 256, dtype="uint8").reshape(2, 3)
    x = s.tensor(a)
    for call in (
        lambda x: np.cumsum(x),
        lambda x: np.cumsum(x.T, 0, "float32"),
        lambda x: np.cumulative_sum(x, axis=-1, include_initial=True),
        lambda x: np.cumulative_sum(x[0, 0, ...]),
    ):
        np.testing.assert_array_equal(call(x).get(), call(a), strict=True)
    assert s.cumulative_sum(s.ones(600, "bfloat16"))[-1].item() == 600
    with refused(ta.InvalidArgument, "cumulative_sum", "axes"):
        s.cumulative_sum(x)


@pytest.mark.parametrize("function", [np.cumsum, np.cumulative_sum])
def test_running_sums_are_taken_in_the_dtype_of_a_wider_out(local, function):
    for values, dtype in (np.full(3, 6e4, "f2"), "f4"), (np.array([2**24, 1, 1], "f4"), "f8"):
        due = function(values, out=np.zeros(3, dtype))
        for x in (local.tensor(values), values, values.tolist()):
            got = function(x, out=local.zeros(3, dtype))
            np.testing.assert_array_equal(got.get(), due, strict=True)


@pytest.mark.parametrize(("mode", "inner"), [("reduced", 3), ("complete", 5)])
def test_qr(s, mode, inner):
    x = s.tensor(MATRIX)
    for q, r in (s.linalg.qr(x, mode=mode), np.linalg.qr(x, mode), s.qr(MATRIX, mode=mode)):
        assert (q.shape, r.shape) == ((5, inner), (inner, 3))
        np.testing.assert_allclose((q @ r).get(), MATRIX, atol=1e-14)
        np.testing.assert_allclose((q.T @ q).get(), np.eye(inner), atol=1e-14)
        assert not np.tril(r.get(), -1).any()
    assert np.linalg.qr(x, "r").shape == np.linalg.qr(x).R.shape == (3, 3)


def test_wrong_requests_for_qr(local):
    with refused(ta.ShapeMismatch, "qr", "rank 2"):
        local.qr(local.ones(3))
    with refused(ta.InvalidArgument, "qr", "'raw'"):
        np.linalg.qr(local.ones((2, 2)), "raw")


def test_several_results_fail_together(device):
    s = device.session(memory_limit=MATRIX.nbytes * 2 + 8)
    x = s.tensor(MATRIX)
    for result in s.qr(x):
        with pytest.raises(ta.OutOfMemory, match="qr"):
            result.get()
    assert (x + 1).get().shape == (5, 3)  # The result that did fit has given its room back.
    s.submit(lambda *_: 1 / 0, x, writes=[x])
    for result in s.qr(x):
        with pytest.raises(ta.BackendError, match="ZeroDivisionError"):
            result.get()


def test_cancelling_one_result_cancels_the_op(session, tmp_path):
    x = session.tensor(MATRIX)
    held = Held(session, tmp_path)
    q, r = session.qr(x)
    assert r.cancel()
    held.close()
    for result in (q, r):
        with pytest.raises(ta.Cancelled):
            result.get(20)
        assert result.done()
    session.sync()


def test_an_op_with_several_results_is_one_op_in_statistics_and_traces(rt, session, tmp_path):
    x = session.tensor(MATRIX)
    session.sync()
    with rt.trace(tmp_path / "trace.json"):
        session.qr(x)
    assert rt.stats().sessions[0].completed_ops == 2
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["args"]["tensors"] for e in events if e["name"] == "qr"] == [
        "a=5x3xfloat64, out=5x3xfloat64, out=3x3xfloat64"
    ]


@pytest.mark.parametrize("side", [4, 900])
def test_moved_elements_are_right_and_private_on_several_threads(side):
    a = np.random.default_rng(0).random((side, side), "float32")
    with ta.CpuBackend(threads=2).scope() as cpu:
        for x in (a, a.T):
            for got, due in [
                (cpu.concat([x, a.astype("float64")], -1), np.hstack([x, a.astype("float64")])),
                (cpu.stack([x, a], 1), np.stack([x, a], 1)),
                (cpu.pad(x, (1, 0), (0, 2)), np.pad(x, ((1, 0), (0, 2)))),
                (cpu.tril(x, 1), np.tril(x, 1)),
                (cpu.dynamic_slice(x, [1, 0], (side - 1, side)), x[1:]),
                (cpu.dynamic_update_slice(x, a[:1], [0, 0]), np.vstack([a[:1], x[1:]])),
            ]:
                np.testing.assert_array_equal(got, due, strict=True)
                assert got.flags.c_contiguous
                assert not np.shares_memory(got, a)
