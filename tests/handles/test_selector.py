"""The threshold rule, the measured policy, and the actor that publishes them."""

import dataclasses

import numpy as np
import pytest

import tensact as ta

SEQUENTIAL, RANDOM, MATRIX = ta.OperationType
LISTS, STRIDED = ta.TensorConfig(force_list=True), ta.TensorConfig(force_strided=True)


def picked(rt, session, send):
    """The form that the one op sent by `send` ran in."""
    session.sync()
    (before,) = rt.stats().sessions
    send()
    session.sync()
    (after,) = rt.stats().sessions
    counts = after.list_picks - before.list_picks, after.strided_picks - before.strided_picks
    return {(1, 0): "list", (0, 1): "strided"}[counts]


@pytest.mark.parametrize(
    ("config", "op", "size", "strided"),
    [
        (ta.TensorConfig(force_strided=True, force_list=True), SEQUENTIAL, 0, True),
        (LISTS, MATRIX, 10_000, False),
        (ta.TensorConfig(0, 0), SEQUENTIAL, 10_000, False),
        (ta.TensorConfig(), RANDOM, 499, False),
        (ta.TensorConfig(), RANDOM, 500, True),
        (ta.TensorConfig(), MATRIX, 63, False),
        (ta.TensorConfig(), MATRIX, 64, True),
    ],
)
def test_the_first_row_that_fits_decides_everywhere(rt, session, config, op, size, strided):
    form = "strided" if strided else "list"
    rt.selector.configure(config)
    x = session.ones(size)
    run = {SEQUENTIAL: lambda: x + x, RANDOM: lambda: x[0], MATRIX: lambda: x @ x}[op]
    assert ta.should_use_strided(x, op, config) is strided
    assert rt.selector.explain(op, x).representation == form
    assert picked(rt, session, run) == form
    assert x.representation() == form


@pytest.mark.parametrize(
    ("preset", "random", "matmul"),
    [
        (ta.default_config, 500, 64),
        (ta.performance_config, 100, 32),
        (ta.memory_config, 5000, 256),
        (ta.gpu_config, 64, 16),
    ],
)
def test_presets(preset, random, matmul):
    assert dataclasses.astuple(preset()) == (random, matmul, False, False)
    with pytest.raises(dataclasses.FrozenInstanceError):
        preset().force_list = True


def test_the_largest_operand_decides(rt, session):
    rt.selector.configure(ta.default_config())
    vector, small, large = session.ones(8), session.ones((7, 8)), session.ones((8, 8))
    assert picked(rt, session, lambda: small @ vector) == "list"
    assert picked(rt, session, lambda: vector @ large) == "strided"


def test_ensure_optimal_converts_only_when_needed(rt, session):
    rt.selector.configure(LISTS)
    x = session.arange(100.0)
    for convert, form in [
        (ta.for_matmul, "strided"),
        (ta.for_matmul, "strided"),
        (ta.for_indexing, "list"),
        (lambda t: ta.ensure_optimal(t, RANDOM, ta.gpu_config()), "strided"),
        (ta.for_reduction, "list"),
        (ta.for_reduction, "list"),
    ]:
        assert convert(x) is x
        assert x.representation() == form
    np.testing.assert_array_equal(x.get(), np.arange(100.0))
    (stats,) = rt.stats().sessions
    assert (stats.conversions_to_strided, stats.conversions_to_list) == (2, 2)


def test_viewed_or_frozen_storage_stays_strided(rt, session):
    rt.selector.configure(LISTS)
    x, frozen = session.ones(4), session.ones(4).freeze()
    view = x[1:]
    x += frozen
    for tensor in (x, view, frozen):
        assert ta.for_reduction(tensor).representation() == "strided"
    assert view.sum().item() == 6
    assert "live views" in rt.selector.explain("add", x).reason
    del view
    assert ta.for_reduction(x).representation() == "list"


def test_list_arithmetic_honours_the_dtype(placement):
    with ta.Runtime(selector=LISTS) as rt, np.errstate(all="ignore"):
        session = rt.spawn("cpu", placement=placement).session()
        for array, op in [
            (np.float32([0.1, 1e38]), lambda a: a * 7),
            (np.int8([100, -128]), lambda a: a + a),
            (np.float64([1, -1, 0]), lambda a: a / 0),
        ]:
            result = op(session.tensor(array))
            assert result.representation() == "list"
            np.testing.assert_array_equal(result.get(), op(array), strict=True)


def test_configure_holds_for_every_op_sent_after_it(rt, session):
    x = session.ones(3)
    for config, form in [(LISTS, "list"), (STRIDED, "strided")] * 10:
        rt.selector.configure(config)
        assert rt.selector.config == config
        assert (x + x).representation() == form
    rt.selector.configure(None)
    assert rt.selector.config is None


def test_the_measured_policy_picks_each_form(rt, session):
    tiny, large, matrix = session.ones(2), session.ones(4096), session.ones((16, 16))
    for name, x, send, form in [
        ("add", tiny, lambda: tiny + tiny, "list"),
        ("sum", tiny, tiny.sum, "list"),
        ("add", large, lambda: large + large, "strided"),
        ("matmul", matrix, lambda: matrix @ matrix, "strided"),
    ]:
        for _ in range(20):
            send()
        explanation = rt.selector.explain(name, x)
        assert picked(rt, session, send) == explanation.representation == form
        assert "conversions included" in str(explanation)


def test_the_measured_policy_counts_the_conversion(rt, session):
    x = ta.ensure_optimal(session.ones(4096), RANDOM, STRIDED)
    assert picked(rt, session, lambda: x[0]) == "strided"
    ta.ensure_optimal(x, RANDOM, LISTS)
    assert picked(rt, session, lambda: x[0]) == "list"


def test_calibrate_publishes_new_costs_and_keeps_the_config(rt, session):
    x = session.ones(4096)
    reason = rt.selector.explain("matmul", x).reason
    rt.selector.configure(LISTS)
    assert rt.selector.calibrate() is None  # The table is private.
    table = rt.selector._board.policy.costs
    assert rt.selector.config == LISTS
    assert all(min(price) >= 0 < max(price) for price in table.prices.values())
    rt.selector.configure(None)
    assert rt.selector.explain("matmul", x).reason != reason


def test_a_failed_calibration_leaves_the_selector_working(rt, monkeypatch):
    def run_out():
        raise MemoryError

    monkeypatch.setattr("tensact.backends.calibration.calibrate", run_out)
    with pytest.raises(ta.OutOfMemory, match="calibrate"):
        rt.selector.calibrate()
    rt.selector.configure(LISTS)
    assert rt.selector.config == LISTS


def test_a_back_end_with_one_form_says_so(rt):
    x = rt.spawn(ta.ListBackend()).session().ones(100)
    assert ta.for_matmul(x).representation() == "list"
    assert "one representation" in rt.selector.explain(MATRIX, x).reason


@pytest.mark.parametrize(
    "call",
    [
        lambda rt, x: ta.TensorConfig(-1),
        lambda rt, x: ta.TensorConfig(force_list="yes"),
        lambda rt, x: ta.Runtime(selector="fast"),
        lambda rt, x: rt.selector.configure(ta.default_config),
        lambda rt, x: rt.selector.explain("no_such_op", x),
        lambda rt, x: rt.selector.explain(MATRIX, [1.0]),
        lambda rt, x: ta.ensure_optimal(x, "matmul", LISTS),
        lambda rt, x: ta.should_use_strided(x, MATRIX, None),
    ],
)
def test_wrong_arguments_are_refused(rt, session, call):
    with pytest.raises(ta.InvalidArgument):
        call(rt, session.ones(1))
