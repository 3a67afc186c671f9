"""Small ops take short cuts once they repeat. Each promise holds on those paths too."""

import numpy as np
import pytest
from held_session import Held

import tensact as ta

REPEATS = 5


def usage(rt):
    (stats,) = rt.stats().sessions
    return stats.live_tensors, stats.live_bytes


def test_small_and_large_results_are_counted_alike(rt, local):
    sources = [local.ones(n) for n in (1, 16, 64, 65, 1000)]
    results = [x + x for x in sources for _ in range(REPEATS)]
    local.sync()
    assert usage(rt) == (5 + 5 * REPEATS, 8 * 1146 * (REPEATS + 1))
    del results
    assert usage(rt) == (5, 8 * 1146)


def test_a_small_tensor_that_fails_and_is_rewritten_counts_once(rt, local):
    failed = local.submit(lambda _, x: 1 / 0, x := local.zeros(4), writes=x)
    assert isinstance(failed.exception(20), ZeroDivisionError)
    assert usage(rt) == (1, 0)
    for _ in range(REPEATS):
        local.zeros(4)
    x[...] = 2
    np.testing.assert_array_equal(x.get(), [2, 2, 2, 2])
    assert usage(rt) == (1, 32)


@pytest.mark.parametrize(
    ("limits", "admitted"), [({"max_pending_ops": 150}, 149), ({"max_pending_bytes": 20_000}, 156)]
)
def test_room_found_for_many_ops_at_once_is_never_too_much(rt, tmp_path, limits, admitted):
    s = rt.spawn("cpu").session(on_full="raise", **limits)
    x = s.ones(16)
    for _ in range(3):  # Past the first ops, which are all timed and so take the long path.
        for _ in range(100):
            x + x
        s.sync()
    with Held(s, tmp_path):
        for _ in range(admitted):
            x + x
        with pytest.raises(ta.Overloaded):
            x + x


def test_a_repeated_op_meets_failure_cancellation_and_a_new_config(rt, local, tmp_path):
    x, bad = local.ones(300), local.ones(300)
    for _ in range(REPEATS):
        x + bad
    local.submit(lambda _, x: 1 / 0, bad, writes=bad).exception(20)
    with pytest.raises(ta.BackendError, match="ZeroDivisionError"):
        (x + bad).get()
    with Held(local, tmp_path):
        cancelled = x + x
        assert cancelled.cancel()
    with pytest.raises(ta.Cancelled):
        cancelled.get()
    assert (x + x).representation() == "strided"
    rt.selector.configure(ta.TensorConfig(force_list=True))
    assert (x + x).representation() == "list"


def test_repeated_ops_on_elements_and_overlapping_slices_match_numpy(session):
    def relax(a, v):
        for i in list(range(1, 6)) * 3:
            a[i, i] -= a[i, :i] @ v[:i] / (v[i] + 2)
            v[1:] += v[:-1] * a[i - 1, i]
            v[::-1] = v
            a[1:, i] += a[:-1, i]
        return a

    a, v = np.random.default_rng(0).random((6, 6)) / 9, np.linspace(0, 1, 6)
    got = relax(session.tensor(a), session.tensor(v))
    np.testing.assert_allclose(got.get(), relax(a, v), rtol=1e-12)
