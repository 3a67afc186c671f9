"""Ops queued before and after a kernel fold into its fused arguments."""

import tracemalloc

import numpy as np
import pytest

import tensact as ta

X = np.linspace(-2, 2, 1 << 16, dtype=np.float32).reshape(256, 256)


def _define(name, annotation):
    def difference(out: ta.FusedOutputTensor, x: annotation) -> None:
        ta.foreach(lambda i, j: x[i + 1, j] - x[i, j], out[1:])

    return ta.register(name)(difference)


difference = _define("fused_difference", ta.FusedInputTensor)
plain_input = _define("half_fused_difference", ta.InputTensor)


def in_numpy(x):
    return np.diff(x, axis=0, prepend=x[:1])


def test_what_folds(eager, counts, queued):
    def kept_on_both_sides(call, x):
        before = x + 1
        out = call(difference, before * 2)
        after = out * x
        return before, out, after, after - 1

    def rewritten_between(call, x):
        before = x * 2
        x += 1
        return (call(difference, before),)

    cases = [
        (lambda call, x: (call(difference, x * x + x[0]) * 3 + x,), 5),
        (lambda call, x: (call(plain_input, x * x) + 1,), 2),
        (lambda call, x: (call(difference, (x * x)[::-1])[::-1] + 1,), 0),
        (lambda call, x: (call(difference, x[0] * 2 + x),), 2),
        (lambda call, x: (call(difference, call(difference, x * x) * 2) + 1,), 5),
        (kept_on_both_sides, 4),
        (rewritten_between, 0),
    ]
    for program, folded in cases:
        x, before = eager.tensor(X), counts(eager).fused_ops
        with queued(eager):
            results = program(eager.call, x)
        for got, want in zip(results, program(lambda _, x: in_numpy(x), X.copy()), strict=True):
            np.testing.assert_array_equal(got.get(), want)
        assert counts(eager).fused_ops - before == folded


def test_a_fold_stores_only_its_result(devices, queued):
    with devices("eager").session() as s:
        x = s.ones(1 << 20, np.float32)
        for _ in range(2):  # The first compiles.
            s.sync()
            tracemalloc.start()
            with queued(s):
                result = s.call("relu", x * 3 - 1) * 2 + x
            s.sync()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert (result.get() == 5).all()
        assert peak < 1.1 * 4 * x.size


def test_failures_and_cancellations_reach_what_depends_on_them(eager, queued):
    @ta.register("fused_and_failing")
    def failing(out: ta.FusedOutputTensor, x: ta.FusedInputTensor) -> None:
        raise ArithmeticError("no good")

    x = eager.tensor(X)
    with queued(eager):
        failed = eager.call(failing, x + 1) * 2
        dropped = x + 1
        dropped.cancel()
        cancelled = eager.call(difference, dropped) * 2
        del dropped
        out = eager.call(difference, x + 1)
        last = out * 2
        last.cancel()
    with pytest.raises(ta.BackendError, match=r"fused_and_failing.*no good"):
        failed.get()
    with pytest.raises(ta.Cancelled, match="add"):
        cancelled.get()
    with pytest.raises(ta.Cancelled):
        last.get()
    np.testing.assert_array_equal(out.get(), in_numpy(X + 1))


def test_a_fold_waits_until_it_has_paid_for_its_compiling(devices, counts):
    with devices("default").session() as s:
        x = s.ones(1 << 22, np.float64)
        loops = []
        while len(loops) < 2000 and not any(loops):
            assert (s.call("relu", x - 3) + x)[-1].item() == 1
            loops.append(counts(s).fused_loops)
        assert loops[0] == 0 < loops[-1]


def test_a_folded_where_does_not_hide_a_read_out_of_range(devices, queued):
    def gather(out: ta.FusedOutputTensor, x: ta.InputTensor, ids: ta.InputTensor):
        ta.foreach(lambda i: x[ids[i]], out)

    for mode in ("off", "eager"):
        with devices(mode).session() as s:
            x, ids, mask = s.ones(3), s.tensor([0, 1, 3]), s.tensor([True, True, False])
            with queued(s):
                result = s.where(mask, s.call(gather, x, ids), 0.0)
            with pytest.raises(IndexError, match="argument 'x'"):
                result.get()


def test_folded_ops_do_not_count_towards_a_kernels_limit(devices, counts, queued):
    def window(out: ta.OutputTensor, x: ta.FusedInputTensor):
        ta.foreach(lambda i: sum(x[i + tap] for tap in range(300)), out[:5])

    with devices("eager").session() as s:
        x = s.arange(304.0)
        with queued(s):
            result = s.call(window, ((((x + 1) * 2 + 3) * 4 + 5) * 6) + 7)
        terms = ((((np.arange(304.0) + 1) * 2 + 3) * 4 + 5) * 6) + 7
        np.testing.assert_array_equal(result.get()[:5], np.convolve(terms, np.ones(300), "valid"))
        assert counts(s).fused_ops == 8
