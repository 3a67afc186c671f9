"""When a loop is compiled and kept, on made-up times."""

import numpy as np

from tensact.backends.fusion import payoff
from tensact.backends.fusion.payoff import Payoffs
from tensact.backends.fusion.series import Variant

SIZE = 1000


def play(record, runs, unfused, fused):
    """Which runs were fused. Each way takes its given seconds, or what a function gives."""
    choices = []
    for run in range(runs):
        choices.append(record.should_fuse())
        if choices[-1]:
            record.record_fused(fused(run), SIZE, compiled=not record.compilation.has_run)
        else:
            record.record_unfused(unfused, SIZE, avoidable=0.5)
    return np.array(choices)


def test_nothing_is_compiled_before_it_has_paid():
    runs = play(Payoffs().of("a", 10, int, ()), 1000, 1e-3, lambda _: 1e-4).argmax()
    price = payoff._LOOP_PRICE + 10 * payoff._STEP_PRICE
    assert price <= runs * 0.5e-3 < 1.1 * price


def test_the_faster_way_is_kept_and_the_slower_costs_little():
    for fused, is_kept in ((0.2, True), (0.9, True), (1.1, False), (10, False)):
        choices = play(Payoffs().of("a", 10, int, ()), 2000, 1.0, lambda _, fused=fused: fused)
        assert (choices[10:] == is_kept).mean() > 0.99
        assert np.where(choices, fused, 1.0).sum() < 1.03 * 2000 * min(fused, 1.0)


def test_a_disturbed_trial_is_put_right_later():
    choices = play(Payoffs().of("a", 10, int, ()), 300, 1.0, lambda run: 2 if run < 20 else 0.5)
    assert not choices[10:40].any()
    assert choices[-100:].mean() > 0.95


def test_a_compiled_loop_is_free_at_another_size():
    table = Payoffs()
    play(table.of("a", 10, int, "large"), 10, 1.0, lambda _: 0.5)
    assert play(table.of("a", 10, int, "small"), 2, 1e-6, lambda _: 1e-7).tolist() == [False, True]


def test_the_records_are_bounded():
    table = Payoffs()
    oldest, in_use = table.of("old", 1, int, ()), table.of("used", 1, int, ())
    for code in range(payoff._MAX_LOOPS):
        table.of(code, 1, int, ())
        assert table.of("used", 1, int, ()) is in_use
    assert table.of("old", 1, int, ()) is not oldest


def test_a_repeated_chain_starts_unfused_and_comes_to_be_compiled(devices, counts):
    with devices("default").session() as s:
        x = s.ones(1 << 22, np.int32)
        loops = []
        while len(loops) < 2000 and not any(loops):
            assert s.max(s.minimum(-x * 7 + 3, x) - 11).item() == -15
            loops.append(counts(s).fused_loops)
        assert loops[0] == 0 < loops[-1]


def test_a_series_that_wins_only_with_warm_caches_comes_to_be_fused():
    fused_runs = []

    def fused(run):
        fused_runs.append(run)
        is_warm = fused_runs[-4:] == [*range(run - 3, run + 1)]
        return 20e-6 if is_warm else 70e-6

    assert play(Variant((), []).payoff, 20_000, 50e-6, fused)[-2000:].mean() > 0.95
