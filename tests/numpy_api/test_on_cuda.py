"""Routines where CuPy differs from NumPy, which is the oracle here."""

import math

import numpy as np
import pytest
import scipy.special
from numpy_cases import ARRAYS, lines

import tensact as ta
from tensact.backends.cuda.backend import CudaBackend
from tensact.backends.cuda.library import CupyLibrary


@pytest.fixture
def s(cuda, rt):
    return rt.spawn(cuda).session()


def run(case, xp, convert):
    names = compile(case, "", "eval").co_names
    arrays = {name: convert(x) for name, x in ARRAYS.items() if name in names}
    outcome = eval(case, {"xp": xp, "np": np, **arrays})
    return [*(outcome if isinstance(outcome, tuple) else [outcome]), *arrays.values()]


@pytest.mark.parametrize(
    "case",
    lines("""
    xp.count_nonzero(m > 0, axis=1, keepdims=True); xp.std(c, axis=1, correction=1.5)
    xp.var(m, correction=1); xp.sort(m, stable=True); xp.argsort(i, stable=True)
    xp.unique_counts(i).counts; xp.unique_inverse(k).inverse_indices; xp.isin(2, i)
    xp.searchsorted(up, 1.0); xp.repeat(m, i[:4], axis=0); xp.tensordot(m, m, axes=([0], [0]))
    xp.linalg.cholesky(spd, upper=True); xp.linalg.pinv(m, rtol=0.5); xp.linalg.pinv(m, rtol=None)
    xp.linalg.matrix_rank(c, rtol=0.5); xp.linalg.cross(m[:, :3], up[:3]); xp.linalg.vecdot(z, up)
    xp.linalg.vector_norm(c, axis=(2, 0), keepdims=True); xp.linalg.matrix_norm(c, ord="nuc")
    xp.linalg.tensordot(c, c.mT[0], axes=1); xp.linalg.slogdet(sq).sign; xp.linalg.cond(sq, 1)
    xp.linalg.qr(c, mode="complete").R; np.linalg.eigvals(spd); xp.fft.ifftn(z, norm="ortho")
    xp.matvec(m, up); xp.vecmat(z[:, 0], z); xp.quantile(gaps, [0, 1], axis=0)
    xp.nanpercentile(gaps, 30, axis=1, keepdims=True); xp.percentile(k, 40, method="lower")
    xp.min(m, axis=0, where=b, initial=0.25); xp.interp(m.T, [0, 1], [2, 5]); xp.convolve(v, [1, 2])
    xp.insert(m, [3, -1, 3], 9.0, 1); xp.insert(m, 1, v[:4], 1); xp.take(m, i - 1, 1, mode="clip")
    xp.maximum.reduceat(m, [4, 1, 3], 1); xp.subtract.reduceat(v, [0, 3]); xp.gcd.reduce(k, None)
    xp.subtract.accumulate(m, 1); xp.minimum.reduce(m, initial=0.0); xp.geomspace(-w, -9, 4)
    xp.add.at(f, (i, i), 0.5); xp.add.at(k, i, k[0]); xp.maximum.at(v, i, w); xp.add.at(f, i, 1)
    xp.subtract.at(v, i, w); xp.negative.at(m, (slice(1, 3), i)); xp.add.at(m.T, 2, 1)
    xp.lexsort((v, 2**60 + i)); xp.histogram2d(v, w, [-2, 0, 1, 2]); xp.fft.fftn(c, (-1, 4), (0, 2))
    v.__setitem__(i, w); xp.polyfit(v, w, 1, w=w); xp.pad(v, i[:2]); xp.putmask(m, b.ravel(), v)
    xp.lib.stride_tricks.sliding_window_view(v, 4) @ m; xp.array_equal(m, m) is True
    xp.exp(xp.lib.stride_tricks.sliding_window_view(v + 1, 4) * 2) + 1
    """),
)
def test_a_routine_means_what_it_does_in_numpy(s, case):
    for ours, due in zip(run(case, s.xp, s.tensor), run(case, np, np.copy), strict=True):
        if due is None or type(due) is bool:
            assert ours is due
        else:
            assert (ours.shape, ours.dtype) == (due.shape, due.dtype)
            np.testing.assert_allclose(ours.get(), due, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    "case",
    lines("""
    xp.take_along_axis(v, i + 4, 0); xp.take(v[:0], i, mode="wrap"); xp.choose(i, [v, w])
    xp.add.reduceat(v, i - 1); xp.bincount(i - 1); xp.delete(v, i + 4); xp.insert(v, i + 5, 0)
    xp.compress(v < 9, up); xp.repeat(v, i - 1); xp.searchsorted(v, w, sorter=i + 4)
    xp.linalg.solve(sq * 0, sq); xp.linalg.eigvals(gaps[:, :4] * np.inf); xp.digitize(m, v)
    """),
)
def test_wrong_data_fails_as_in_numpy(s, case):
    with pytest.raises((IndexError, ValueError)) as due:
        run(case, np, np.copy)
    with pytest.raises(due.type):
        run(case, s.xp, s.tensor)[0].get()


@pytest.mark.parametrize(
    "case", ["xp.spacing(m)", "xp.mean(m, where=b)", "xp.cov(m, aweights=up)", "xp.polyder(v)"]
)
def test_what_cupy_lacks_is_refused_by_name(s, case):
    with pytest.raises(ta.Unsupported, match=case[3 : case.index("(")]):
        run(case, s.xp, s.tensor)[0].get()


def test_a_retry_applies_no_update_twice(double, rt, monkeypatch):
    s, copyto = rt.spawn("cuda:0").session(), double.cupy.copyto

    def fails_once(*arrays):
        copyto(*arrays)
        monkeypatch.setattr(double.cupy, "copyto", copyto)
        raise double.cupy.cuda.memory.OutOfMemoryError(1, 1)

    monkeypatch.setattr(double.cupy, "copyto", fails_once)
    x = s.zeros(2)
    np.add.at(x, [1, 1], 1)
    assert (x.tolist(), double.cupy.copyto) == ([0, 2], copyto)


def test_a_mask_read_keeps_the_order_of_streams(double, rt):
    device, double.eagerness = rt.spawn("cuda:0"), 0
    s, t = device.session(), device.session()
    x = s.arange(6.0)
    x += 1
    kept = x[x > 3]
    x[...] = 0
    assert (kept.to(t) * 2).tolist() == [8, 10, 12]


def test_scipys_ufuncs_go_to_cupyx(s):
    x = ARRAYS["v"]
    np.testing.assert_allclose(scipy.special.erf(s.tensor(x)).get(), list(map(math.erf, x)))


def test_a_routine_refuses_what_cupy_cannot_count(s):
    with pytest.raises(ta.BackendError, match=r"2\*\*31"):
        np.median(s.broadcast_to(s.ones(1), (2**31,))).get()


def test_a_closed_session_keeps_no_fft_plan(double):
    with CudaBackend().scope():
        library = CupyLibrary()
        library.call_routine("numpy.fft.fft", double.cupy.fft.fft, [double.cupy.ones(8)], {})
        assert double.settings.fft_plans
    assert not double.settings.fft_plans
