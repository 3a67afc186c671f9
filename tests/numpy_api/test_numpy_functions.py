"""NumPy's functions on Tensors: NumPy gives the shapes and dtypes that are due, JAX the values."""

import functools
from collections import Counter

import numpy as np
import pytest
from held_session import Held
from numpy_cases import ARRAYS, QUEUED, QUEUED_WITHOUT_JAX, WAITING, lines

import tensact as ta
from tensact.tensor import Tensor

ALL = [*QUEUED, *QUEUED_WITHOUT_JAX, *WAITING]


def run(case, xp, arrays):
    return eval(case, {"xp": xp, "np": np, **arrays})


def leaves(outcome):
    if isinstance(outcome, list | tuple):
        return [leaf for item in outcome for leaf in leaves(item)]
    return [outcome]


def uploaded(s):
    return {name: s.tensor(array) for name, array in ARRAYS.items()}


@functools.cache
def by_numpy(case):
    return [np.asarray(x) for x in leaves(run(case, np, ARRAYS))]


def check(case, outcome, s):
    results = leaves(outcome)
    assert all(isinstance(x, Tensor) and x.session is s for x in results), case
    due = by_numpy(case)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in due], case
    for x, expected in zip(results, due, strict=True):
        np.testing.assert_allclose(x.get(), expected, rtol=1e-6, atol=1e-12, err_msg=case)


def test_every_back_end_and_placement_means_what_numpy_does(s):
    tensors = uploaded(s)
    for case in ALL:
        check(case, run(case, s.xp, tensors), s)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(tensors[name].get(), array, err_msg=f"{name} was written")


def test_numpys_own_functions_find_the_session(local):
    tensors, on_the_host = uploaded(local), []
    for case in ALL:
        outcome = run(case, np, tensors)
        if isinstance(leaves(outcome)[0], Tensor):
            check(case, outcome, local)
        else:
            on_the_host.append(case)
    # NumPy asks no argument in these, so only those that were given none are left.
    never_asks = ("xp.array(", "xp.as", "xp.c_", "xp.r_", "xp.full(", "xp.lib.stride_tricks.as_")
    for case in on_the_host:
        names = compile(case, "", "eval").co_names
        assert case.startswith(never_asks) or not set(names) & set(ARRAYS), case


@pytest.mark.parametrize("part", range(4))
def test_the_values_are_those_of_jax(local, part):
    jax = pytest.importorskip("jax")
    tensors = uploaded(local)
    with jax.enable_x64(True):
        theirs = {name: jax.numpy.asarray(array) for name, array in ARRAYS.items()}
        for case in (QUEUED + WAITING)[part::4]:
            due = leaves(run(for_jax(case), jax.numpy, theirs))
            for x, expected in zip(leaves(run(case, local.xp, tensors)), due, strict=True):
                np.testing.assert_allclose(x.get(), expected, rtol=2e-5, atol=1e-9, err_msg=case)


def for_jax(case):
    """It takes no list where NumPy takes an array."""
    for items in "[1, 25, 50, 75, 99]", "[-9, 0, 1, 9]", "[1, 3]", "[i[0], 1]":
        case = case.replace(items, f"xp.array({items})")
    return case


def test_everyday_functions_wait_for_nothing(session, tmp_path):
    tensors = uploaded(session)
    with Held(session, tmp_path):
        outcomes = {case: run(case, session.xp, tensors) for case in QUEUED + QUEUED_WITHOUT_JAX}
    for case, outcome in outcomes.items():
        check(case, outcome, session)


def test_questions_are_answered_at_once(local, tmp_path):
    tensors = uploaded(local)
    with Held(local, tmp_path):
        for case in lines("""
            xp.iscomplexobj(z); xp.isrealobj(z); xp.result_type(k, f, 1.0); xp.size(c, 1)
            xp.ndim(c); xp.iterable(m[0, 0]); xp.finfo(f.dtype).eps
            xp.may_share_memory(m, m[1:]); xp.shares_memory(m[0], m[1]); xp.may_share_memory(m, k)
            xp.shape(m); xp.common_type(f); xp.isscalar(m.sum()); xp.isscalar(m)
            m.nbytes; m.T.strides; k.itemsize; xp.einsum_path("ij,kj", m, m)[0]
        """):
            assert run(case, local.xp, tensors) == run(case, np, ARRAYS), case


def test_nothing_is_downloaded(session, monkeypatch):
    tensors, downloads = uploaded(session), Counter()
    request = Tensor._request_snapshot
    for case in ALL:

        def counted(*arguments, case=case):
            downloads[case] += 1
            request(*arguments)

        monkeypatch.setattr(Tensor, "_request_snapshot", counted)
        run(case, session.xp, tensors)
    # Only the bounds of a view, which are its shape.
    assert set(downloads) == {"v[i[2] : i[0] + 2]", "xp.split(v, i[:1])"}


def test_other_results_come_back_as_they_are(session):
    x = session.arange(6.0)
    assert (np.allclose(x, x + 1e-12), np.array_equal(x, x + 1)) == (True, False)
    swap = np.array([[0.0, 2], [2, 0]])
    assert np.linalg.eig(session.tensor(swap)).eigenvalues.dtype == np.linalg.eigvals(swap).dtype


def test_an_argument_is_never_written_by_accident(session):
    x, kept = session.tensor([[3.0, 1, 2], [9, 7, 8]]), []

    def spoil(row):
        kept.append(row)
        row[...] = 0
        return row

    assert np.median(x, overwrite_input=True).item() == 5
    assert np.quantile(x, 0.5, None, None, True).item() == 5
    result = np.apply_along_axis(spoil, 1, x)
    for row in kept:
        row[...] = -1
    same = np.real_if_close(x)
    same[...] = 4
    assert (x.tolist(), result.tolist()) == ([[3, 1, 2], [9, 7, 8]], [[0, 0, 0]] * 2)


@pytest.mark.parametrize(
    "case",
    lines("""
        xp.copyto(m, k); xp.copyto(m, 2, where=b); xp.copyto(k, m, "unsafe"); m.fill(2.5)
        xp.fill_diagonal(m, xp.inf); xp.fill_diagonal(sq.T, v[:5]); xp.fill_diagonal(sq, [1, 2])
        xp.fill_diagonal(f.T, 0, wrap=True); xp.put(m, i, [1.0, 2.0]); m.T.put([99], 5, "clip")
        xp.putmask(m, b, k); xp.place(m, b, v); xp.putmask(k, b, 0); m.sort(0); v.partition(3)
        xp.put_along_axis(m, xp.argmax(m, 1)[:, None], 0, 1); xp.nan_to_num(gaps, copy=False)
        xp.add.at(v, i, w); xp.maximum.at(m, (i, i), 0.5); xp.negative.at(m, (slice(1, 3), i))
        xp.add.at(m.T, 2, 1); xp.tan(m, out=m); xp.hypot(m, k, m, where=b); xp.divmod(k, 7, k, k[:])
        xp.median(m, 0, up); xp.einsum("ij->j", m, out=up); xp.dot(sq, sq, out=spd)
        xp.multiply(m, 9, out=k, casting="unsafe"); xp.add.accumulate(v, out=w); k.__ilshift__(2)
        xp.einsum("ii->i", sq).fill(0); xp.split(m, 2)[1].fill(1); xp.rot90(m)[0].fill(3)
        m.flat.__setitem__(slice(0, None, 7), 0); m.T.flat.__setitem__([1, 2], [5, 6])
        z.real.__setitem__(b, 0); z.__setattr__("imag", m); m[i[0]].__setitem__(2, 7.0)
        m[i[2], 1:].__iadd__(1); xp.asarray(m).fill(0); xp.array(m).fill(0); m.view().fill(1)
        m.std(0, out=up)
    """),
)
def test_a_write_reaches_what_it_does_in_numpy(local, case):
    tensors, arrays = uploaded(local), {name: x.copy() for name, x in ARRAYS.items()}
    run(case, local.xp, tensors)
    run(case, np, arrays)
    for name, array in arrays.items():
        np.testing.assert_allclose(tensors[name].get(), array, rtol=1e-12, err_msg=name)


def test_writes_on_every_back_end(s):
    x, counts = s.zeros((3, 3)), s.zeros(3, "bfloat16")
    np.fill_diagonal(x, [1, 2])
    np.add.at(x, ([0, 0, 2], [1, 1, 0]), s.tensor([1.0, 2, 5]))
    np.putmask(x, x == 0, s.tensor([7.0, 8]))
    np.add.at(counts, [2, 2, 0], 1)
    assert (x.tolist(), counts.tolist()) == ([[1, 3, 7], [8, 2, 8], [5, 8, 1]], [1, 0, 2])


def test_the_factorizations_give_back_their_matrix(s):
    xp, a = s.xp, s.tensor(ARRAYS["c"])
    spd, square = s.tensor(ARRAYS["spd"]), s.tensor(ARRAYS["sq"])
    u, singular, vh = xp.linalg.svd(a, full_matrices=False)
    values, vectors = xp.linalg.eigh(spd)
    roots, directions = xp.linalg.eig(square)
    lower = xp.linalg.cholesky(spd)
    assert roots.dtype == xp.linalg.eig(spd).eigenvalues.dtype == np.complex128
    for left, right in [
        (u * singular[:, None] @ vh, a),
        (vectors * values @ vectors.T, spd),
        (square @ directions, directions * roots),
        (lower @ lower.T, spd),
        (xp.fft.irfft(xp.fft.rfft(a), 8), a),
    ]:
        np.testing.assert_allclose(left.get(), right.get(), atol=1e-12)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_narrow_floats_keep_their_dtype(s, dtype):
    x = s.tensor([3.0, 1.0, 2.0, 1.0], dtype)
    x[[0, 1]] = x[[1, 0]]
    x[x.astype("float32") > 2] = 4
    results = np.roll(x, 1), np.unique(x), np.median(x), x[s.tensor([True, False, True, False])]
    assert {result.dtype.name for result in results} == {dtype}
    assert [result.tolist() for result in results] == [[1, 1, 4, 2], [1, 2, 4], 1.5, [1, 2]]


@pytest.mark.parametrize(
    ("case", "theirs", "words"),
    [
        ("xp.linalg.inv(c)", np.linalg.LinAlgError, "square"),
        ("xp.linalg.solve(sq, v)", ValueError, "size 7 is different from 5"),
        ("xp.einsum('ij,jk', m, sq)", ValueError, "6"),
        ("xp.hypot(m, v)", ValueError, r"\(4,6\) \(7,\)"),
        ("xp.median(m, 2)", np.exceptions.AxisError, "axis 2"),
        ("xp.sum(m, 2)", np.exceptions.AxisError, "axis 2"),
        ("xp.gcd(m, m)", TypeError, "gcd"),
        ("xp.bitwise_and(m, 1)", TypeError, "bitwise_and"),
        ("xp.gcd(k, 10**6)", OverflowError, "int16"),
        ("xp.percentile(m, 100.5)", ValueError, "from 0 to 100"),
        ("xp.split(m, 4, 1)", ValueError, "equal"),
        ("xp.add.at(k, [0], 'a')", TypeError, "add"),
        ("xp.add.at(m, [4], 1)", IndexError, "4 is out of range"),
        ("xp.copyto(k, m)", TypeError, "int16"),
        ("xp.fft.fft(m, 0)", ValueError, "0"),
        ("xp.lib.stride_tricks.as_strided(v, (8,))", ValueError, "outside"),
        ("xp.lib.stride_tricks.sliding_window_view(v, 2).fill(0)", ValueError, "sliding"),
        ("xp.reshape(m.T, -1, copy=False)", ValueError, "copy"),
        ("m.view('int64').fill(0)", ValueError, "frozen"),
    ],
)
def test_a_wrong_call_raises_at_once_for_both_libraries(local, tmp_path, case, theirs, words):
    tensors = uploaded(local)
    with Held(local, tmp_path):
        with pytest.raises(theirs, match=words) as caught:
            run(case, local.xp, tensors)
        assert isinstance(caught.value, ta.TensactError)


def test_wrong_data_fails_only_its_op(s):
    xp, singular = s.xp, s.ones((3, 3))
    for failed in xp.linalg.inv(singular), xp.linalg.cholesky(-singular) + 1:
        with pytest.raises(np.linalg.LinAlgError) as caught:
            failed.get()
        assert isinstance(caught.value, ta.LinAlgError)
    with pytest.raises(ta.InvalidArgument, match="raise minlength"):
        xp.bincount(s.tensor([0, 5]), minlength=3).get()
    with pytest.raises(ValueError, match="negative"):
        xp.bincount(s.tensor([-1]))
    s.sync()
    assert singular.sum().item() == 9


def test_results_that_were_waited_for_are_counted_and_freed(rt, device, eventually):
    s = device.session(memory_limit=20_000)
    x = s.arange(1000.0)

    def live():
        s.sync()
        return rt.stats().sessions[0].live_bytes

    kept = x[x >= 500]
    eventually(lambda: live() == 12_000)
    assert (kept.done(), kept.cancel()) == (True, False)
    with pytest.raises(ta.OutOfMemory):
        np.insert(x, 0, x)
    del kept
    eventually(lambda: live() == 8000)
    assert np.unique(x)[-1].item() == 999  # There is room again in a worker too.


def test_a_back_end_with_values_of_its_own_gets_every_function(rt):
    class Boxed(ta.BackendSession):
        def upload(self, array, /):
            return [array.copy()]

        def download(self, x, /):
            return x[0].copy()

    class Backend(ta.Backend):
        def scope(self):
            import contextlib

            return contextlib.nullcontext(Boxed())

    x = rt.spawn(Backend()).session().tensor([3, 1, 3])
    assert (np.sort(x).tolist(), np.unique(x).tolist()) == ([1, 3, 3], [1, 3])
