"""What a recording takes, gives, refuses and guarantees."""

import gc
import itertools
import json
import math
import sys
import threading
import weakref
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from held_session import Held

import tensact as ta
from tensact.actors.remote import programs
from tensact.backends.cpu.generator import background, code_cache
from tensact.backends.programs import tape, tapes
from tensact.recordings import recorder

Pair = namedtuple("Pair", "first second")


def scale(out: ta.OutputTensor, x: ta.InputTensor, *, factor: float):
    ta.foreach(lambda i: factor * x[i], out)


def test_the_function_runs_once_and_changes_nothing(s):
    total, calls = s.zeros(2), []

    def step(x, rate):
        calls.append(x.shape)
        total[...] += rate * x
        return total * 2

    recorded = s.record(step, s.ones(2), 0.5)
    assert (total.tolist(), calls) == ([0, 0], [(2,)])
    first, second = recorded(s.ones(2), 1.0), recorded(np.array([1.0, 2.0]), 3)
    assert (first.tolist(), second.tolist(), total.tolist()) == ([2, 2], [8, 14], [4, 7])
    assert len(calls) == 1


def test_values_may_be_nested(either):
    s = either

    def update(state, options):
        x = state["x"] * options.first + options.second[0]
        return {"x": x, "same": state["x"], "more": [(x[1:], options.first * 2), "text", None]}

    x = s.arange(3.0)
    recorded = s.record(update, {"x": x, "tag": "a"}, Pair(2.0, [x]))
    got = recorded({"tag": "a", "x": x}, Pair(3.0, (np.ones(3),)))
    (view, number), *fixed = got["more"]
    view[0] = -1
    got["same"][0] = 9
    assert (got["x"].tolist(), x.tolist(), number, fixed) == (
        [1, -1, 7],
        [9, 1, 2],
        6,
        ["text", None],
    )


def test_numbers_are_inputs_and_keep_pythons_meaning(either):
    s = either

    def decay(x, rate, steps, at, z):
        x = x * (1 - rate / steps) ** 2 + np.sqrt(rate)
        x[x > 90] = rate
        x[at] = -steps
        return x.astype("float32") * rate, x[at] + s.xp.roll(x, steps)[0], s.full(1, z) * 2

    recorded = s.record(decay, s.ones(3), 1.0, 2, 0, 1j)
    for given in (4.0, 1, 1, 2 + 1j), (9, 3, -1, 5):
        due = decay(s.tensor([1.0, 2, 30]), float(given[0]), *given[1:3], complex(given[3]))
        for x, expected in zip(recorded(s.tensor([1.0, 2, 30]), *given), due, strict=True):
            assert (x.dtype, x.tolist()) == (expected.dtype, expected.tolist())
    with pytest.raises(ZeroDivisionError):
        recorded(s.ones(3), 1.0, 0, 0, 0)
    with pytest.raises(OverflowError):
        s.record(lambda x, n: x + n, s.ones(1, "int8"), 1)(s.ones(1, "int8"), 300)


def test_generators_kernels_sparse_products_and_recordings_can_be_called(s):
    dense = np.array([[2.0, 0, 1], [0, 3, 0], [0, 1, 1]])
    generator, theirs = s.xp.random.default_rng(1), np.random.default_rng(1)
    inner = s.record(lambda x, k: (x * k).reshape(-1), s.ones((2, 3)), 1.0)

    def step(a, x, k):
        y = s.call(scale, a @ x + a.T @ x, factor=k) + generator.normal(0, k, 3)
        return y, inner(s.stack([y, y], 1).T, k + 1)

    a = s.sparse(scipy.sparse.csr_array(dense))
    recorded = s.record(step, a, s.ones(3), 1.0)
    for k in 2.0, 3.0, 4.0:
        due = k * (dense + dense.T) @ np.arange(3) * k + theirs.normal(0, k, 3)
        y, both = recorded(a * k, s.arange(3.0), k)
        np.testing.assert_allclose(both.get(), np.tile(due, 2) * (k + 1))
        np.testing.assert_allclose(y.get(), due)


def test_the_same_as_native_code(native):
    test_generators_kernels_sparse_products_and_recordings_can_be_called(native)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_products_and_solves(native, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(dtype) for shape in ((5, 5), (2, 5, 3)))

    def algebra(xp, a, b):
        products = [a @ b, a.T @ a[0], a[:, 1] @ b, a[0] @ a[::-1, 0], xp.dot(a[:2], a), b.mT @ b]
        solves = [xp.linalg.inv(a.T), xp.linalg.solve(a, b[1]), xp.linalg.solve(a, b[0, :, 1])]
        return [*products, *solves, xp.linalg.cholesky(a @ a.conj().T), xp.tan(a), xp.tan(a.T)]

    got = native.record(lambda a, b: algebra(native.xp, a, b), a, b)(a, b)
    for x, expected in zip(got, algebra(np, a, b), strict=True):
        np.testing.assert_allclose(x.get(), expected, rtol=1e-3 if dtype == "float32" else 1e-10)


def test_a_write_never_reaches_an_argument_whose_reshape_would_be_a_copy(either):
    def bump(x):
        x.reshape(-1)[1:5] += 1

    x, due = either.zeros((3, 6)), np.zeros((3, 6))
    recorded = either.record(bump, x[:, :3])
    with pytest.raises(ta.InvalidArgument, match="act differently with these strides"):
        recorded(x[:, :3])
    recorded(x[:, ::2])  # These strides allow a view.
    bump(due[:, ::2])
    np.testing.assert_array_equal(x.get(), due)


def _read_after_the_write(s, x):
    flat = x.reshape(-1)
    x += 1
    return flat * 1


def _write_in_a_loop(s, x):
    def body(n):
        x.reshape(-1)[1:5] += 1
        return n + 1

    s.while_loop(lambda n: n < 2, body, 0) if s else [body(0), body(1)]
    return x * 1


def _write_through_the_transpose(s, x):
    x.T.reshape(-1)[0] = -1
    return x * 1


def _write_through_ravel(s, x):
    x.ravel()[1] = -1
    return x * 1


def _write_in_another_recording(s, x):
    (s.record(lambda y: _write_through_ravel(s, y), x) if s else lambda y: y.ravel().put(1, -1))(x)
    return x * 1


@pytest.mark.parametrize(
    "fn",
    [
        _read_after_the_write,
        _write_in_a_loop,
        _write_through_the_transpose,
        _write_through_ravel,
        lambda s, x: (part := x.reshape(-1)[1:][:2], x.__iadd__(1), part * 1)[2],
        lambda s, x: (part := x.reshape(-1)[:2], x.__iadd__(1), part[0] * x)[2],
        lambda s, x: x.reshape(3, 3, 1).ravel().reshape(3, 3).__setitem__(..., 5) or x * 1,
        _write_in_another_recording,
        lambda s, x: x.ravel("K") * 1,
        lambda s, x: x.reshape(-1, order="A") * 1,
        lambda s, x: (np.ascontiguousarray if s is None else s.xp.ascontiguousarray)(x).__imul__(2),
    ],
)
def test_a_call_never_differs_from_the_function_because_of_strides(either, fn):
    recorded, refused = either.record(lambda x: fn(either, x), either.zeros((3, 3))), 0
    for part in (lambda x: x[:, :3], lambda x: x[:, ::2], lambda x: x.reshape(2, 3, 3)[1].T):
        due = np.arange(18.0).reshape(3, 6)
        x = either.tensor(due)
        try:
            got = recorded(part(x))
        except ta.InvalidArgument:
            refused += 1
        else:
            np.testing.assert_array_equal(got.get(), fn(None, part(due)))
        np.testing.assert_array_equal(x.get(), due)
    assert refused
    compact = np.arange(18.0).reshape(2, 3, 3)
    got = recorded(either.tensor(compact)[1])
    np.testing.assert_array_equal(got.get(), fn(None, compact[1]))


def test_a_reshape_that_is_only_read_takes_any_strides(either):
    due = np.arange(18.0).reshape(3, 6)
    recorded = either.record(lambda x: x.reshape(-1) + x.T.ravel(), either.zeros((3, 3)))
    got = recorded(either.tensor(due)[:, :3])
    np.testing.assert_array_equal(got.get(), due[:, :3].reshape(-1) + due[:, :3].T.ravel())


def test_a_reshape_that_is_read_before_the_write_takes_any_strides(either):
    def step(x):
        x += x.reshape(-1)[4] + x.T.ravel()[1]
        x[1:] *= 2
        x.flat[2:7] = x[0, 0]

    due = np.arange(18.0).reshape(3, 6)
    x = either.tensor(due)
    either.record(step, either.zeros((3, 3)))(x[:, :3])
    step(due[:, :3])
    np.testing.assert_array_equal(x.get(), due)


def test_what_is_made_from_nothing_is_fresh_wherever_it_can_change(native):
    def windows(xp, x):
        written = xp.hanning(4)
        written += x
        return xp.hanning(4) * x, written * 2, xp.hanning(4)

    recorded = native.record(lambda x: windows(native.xp, x), np.ones(4))
    for x in np.ones(4), np.arange(4.0):
        for got, due in zip(recorded(x), windows(np, x), strict=True):
            np.testing.assert_array_equal(got.get(), due)
            got[...] = 9


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_running_sums_add_in_numpys_order(native, dtype):
    x = np.random.default_rng(0).normal(0, 30, (3, 40)).astype(dtype)
    x[0, 0] = -0.0

    def sums(x):
        return [np.cumsum(x), np.cumsum(x, 0), np.cumsum(x[1:], -1), np.cumsum(x[:, ::2], 1)]

    for got, due in zip(native.record(sums, x)(x), sums(x), strict=True):
        assert got.get().tobytes() == due.tobytes()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ("s.ones(4), 1, 'a'", ta.ShapeMismatch, r"args\[0\] is float64\[4\], but float64\[3\]"),
        ("s.ones(3, 'f4'), 1, 'a'", ta.DTypeMismatch, r"float32\[3\], but float64\[3\]"),
        ("x, 1.5, 'a'", ta.DTypeMismatch, r"args\[1\] is of type float, but int"),
        ("x, 1, 'b'", ta.InvalidArgument, "'b', but 'a'"),
        ("x, 1", ta.InvalidArgument, r"are \(_, _\), but it takes \(_, _, _\)"),
        ("2.0, 1, 'a'", ta.InvalidArgument, "of type float, but a tensor"),
        ("np.ones(3), 1, 'a'", ta.InvalidArgument, "must be a Tensor"),
        ("s.ones(3).freeze(), 1, 'a'", ta.InvalidArgument, "frozen"),
        ("s.device.session().ones(3), 1, 'a'", ta.InvalidArgument, "belongs to"),
    ],
)
def test_other_arguments_are_refused(local, arguments, error, words):
    x = local.ones(3)
    recorded = local.record(lambda x, n, tag: x.__iadd__(n), x, 1, "a")
    with pytest.raises(error, match=words):
        recorded(*eval(arguments, {"s": local, "x": x, "np": np}))
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("float(x.sum())", "read a value"),
        ("1 if (real > 0).all() else 2", "xp.where"),
        ("x.fetch()", "read a value"),
        ("s.sync()", "wait"),
        ("x[x > 0]", "depends on data"),
        ("np.unique(x)", "numpy.unique"),
        ("s.submit(print)", "submit"),
        ("x.to(other)", "move"),
        ("other.ones(1).to(s)", "move"),
        ("ta.save('never.safetensors', {'x': x})", "save"),
        ("s.zeros(n)", "close over"),
        ("x[:n]", "close over"),
        ("range(n)", "close over"),
        ("1 if n > 0 else 2", "while_loop"),
        ("math.sqrt(n)", "math"),
    ],
)
def test_what_cannot_be_recorded_raises_at_its_line(session, line, words):
    scope = {"s": session, "other": session.device.session(), "real": session.ones(1)}
    scope |= {"np": np, "ta": ta, "math": math}
    with pytest.raises(ta.InvalidArgument, match=words) as caught:
        session.record(lambda x, n: eval(line, scope | {"x": x, "n": n}), session.ones(3), 2)
    assert "<string>" in [str(entry.path) for entry in caught.traceback]
    assert session.ones(1).item() == 1


def test_a_stand_in_has_no_value_outside(session):
    kept = []
    session.record(lambda x: kept.extend([x, x + 1]), session.ones(2))
    for x in kept:
        for use in x, x[1:] * 2:
            with pytest.raises(ta.InvalidArgument, match="being recorded"):
                use.get()
    assert session.ones(1).item() == 1


def test_other_threads_go_on_while_it_records(session):
    counter, seen = session.zeros(()), []

    def meanwhile():
        counter[...] += 1
        seen.append(counter.item())

    def step(x):
        y = x + counter
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join(20)
        return y

    assert session.record(step, session.ones(1))(session.ones(1)).item() == 2
    assert (seen, counter.item()) == ([1], 1)


def test_a_call_is_one_op(rt, session, tmp_path):
    def chain(x):
        for _ in range(50):
            x = x * 2 - x
        return x, x + 1

    recorded, x = session.record(chain, session.ones(4)), session.ones(4)
    session.sync()
    before = rt.stats().sessions[0].completed_ops
    with rt.trace(tmp_path / "trace.json"):
        assert recorded(x)[1].tolist() == [2] * 4
        session.sync()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["name"] for e in events if e.get("cat") in ("op", "recording")] == [
        "recording: chain"
    ]
    assert rt.stats().sessions[0].completed_ops == before + 1


def test_cancelling_one_result_cancels_the_call(session, tmp_path):
    total = session.zeros(1)
    recorded = session.record(lambda x: (x + 1, total.__iadd__(x) * 2), session.ones(1))
    x = session.ones(1)
    with Held(session, tmp_path):
        first, second = recorded(x)
        assert first.cancel()
    for tensor in first, second, total:
        with pytest.raises(ta.Cancelled):
            tensor.get()


def test_a_failure_fails_all_that_the_call_makes_or_writes(either):
    s, count = either, either.zeros(())

    def step(a):
        count[...] += 1
        return a + 1, np.linalg.inv(a) * 2

    recorded = s.record(step, s.ones((2, 2)))
    assert recorded(np.eye(2))[1].tolist() == [[2, 0], [0, 2]]
    assert np.isnan(recorded(np.full((2, 2), np.nan))[1].get()).all()
    for tensor in *recorded(s.ones((2, 2))), count:
        with pytest.raises(np.linalg.LinAlgError):
            tensor.get()
    s.sync()


def test_a_memory_limit_holds(either):
    s = either.device.session(memory_limit=20_000)
    x = s.ones(1000)
    assert s.record(lambda x: x + 1, x)(x)[0].item() == 2
    with pytest.raises(ta.OutOfMemory):
        s.record(lambda x: (x + 1, x + 2), x)(x)[0].get()


def test_a_worker_is_sent_it_once_and_lets_go_of_it(rt, monkeypatch):
    s, described = rt.spawn("cpu", placement="process").session(), []
    describe = programs.describe
    monkeypatch.setattr(programs, "describe", lambda *x: described.append(1) or describe(*x))

    def count_programs(_):
        background.wait_for_compiler()
        gc.collect()
        return sum(type(x).__name__ == "Program" for x in gc.get_objects())

    table = s.arange(3.0)
    recorded = s.record(lambda x: x + table, table)
    assert [recorded(table)[2].item() for _ in range(3)] == [4] * 3
    assert (len(described), s.submit(count_programs).result(20)) == (1, 1)
    del recorded
    s.sync()
    assert s.submit(count_programs).result(20) == 0


def test_it_keeps_no_argument_alive(either):
    x = either.ones(3)
    recorded, seen = either.record(lambda x: x * 2, x), weakref.ref(x._ref)
    recorded(x).get()
    either.sync()
    del x
    assert seen() is None


def test_the_first_calls_do_not_wait_for_the_compiler(local, monkeypatch):
    may_compile, write = threading.Event(), tape.write_tape
    monkeypatch.setattr(tape, "write_tape", lambda *x: may_compile.wait(60) and write(*x))
    x = local.arange(7.0)
    recorded = local.record(lambda x: (x * 3 - 1).sum(), x)
    try:
        assert [recorded(x).get(20) for _ in range(3)] == [56] * 3
        assert recorded._program.prepared.player is None
    finally:
        may_compile.set()
    background.wait_for_compiler()
    assert recorded(x).item() == 56
    assert recorded._program.prepared.player.is_all_native


def test_a_long_recording_compiles_only_its_distinct_loops(native, monkeypatch):
    def walk(x, rows):
        for row in rows:
            x = x @ rows[:3] * 0.5 + row
        return x

    monkeypatch.setattr(code_cache, "compiled", {})
    rows = np.random.default_rng(0).uniform(-0.3, 0.3, (1000, 3))
    got = native.record(walk, rows[0], rows)(rows[0], rows)
    np.testing.assert_allclose(got.get(), walk(rows[0], rows))
    assert len(code_cache.compiled) <= 4


def test_large_loops_are_split_over_threads(native):
    s = native.device.session(threads=2)
    x = np.arange(1 << 21, dtype=float).reshape(2048, -1)
    got = s.record(lambda x: (x * 2 + 1, (x - 1).sum()), x)(x)
    assert (np.array_equal(got[0].get(), x * 2 + 1), got[1].item()) == (True, (x - 1).sum())


def test_a_failed_tensor_matters_only_if_it_is_read(either):
    s = either
    failed = s.take(s.ones(2), s.tensor([5, 0]))
    assert s.record(lambda x, _: x + 1, failed, failed)(s.ones(2), failed).tolist() == [2, 2]
    with pytest.raises(IndexError):
        s.record(lambda x: x + 1, failed)(failed).get()
    s.record(lambda: failed.fill(3))()
    assert failed.tolist() == [3, 3]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64", "uint64"])
def test_an_input_integer_suits_every_dtype(either, dtype):
    x = either.ones(2, dtype)
    assert either.record(lambda x, n: x + n, x, 1)(x, 6).tolist() == [7, 7]


def test_an_example_that_is_out_of_range_is_named(local):
    with pytest.raises(OverflowError, match="300 is out of range for int8"):
        local.record(local.add, local.ones(1, "int8"), 300)


def test_numpys_ufuncs_take_an_input_number_beside_anything(either):
    def mixed(x, n):
        np.add(x, n, out=x)
        return np.maximum(n, x), np.hypot(x, n), np.arange(2) * n, np.divmod(n, 2)[1] + x * ~n

    x = np.array([-3, 4], "float32")
    got = either.record(mixed, x, 1)(either.tensor(x), 3)
    for ours, due in zip(got, mixed(x, 3), strict=True):
        assert ours.dtype == due.dtype
        np.testing.assert_allclose(ours.get(), due, rtol=1e-6)


def test_a_call_changes_no_scalar_and_no_earlier_result(either):
    recorded = either.record(lambda x: (x.__iadd__(1), np.zeros(1)), either.zeros(()))
    scalar = either.ones(2).sum()
    total, array = recorded(scalar)
    array += 1
    assert (total.item(), scalar.item(), recorded(scalar)[1].tolist()) == (3, 2, [0])


def test_a_change_to_a_dict_is_never_lost_in_silence(local):
    def replace(state):
        state["w"] = state["w"] * 2

    def update(state):
        state["w"] *= 2

    state = {"w": local.ones(1)}
    with pytest.raises(ta.InvalidArgument, match=r"sets args\[0\]\['w'\]"):
        local.record(replace, state)
    local.record(update, state)(state)
    assert local.record(lambda x: replace(x) or x, state)(state)["w"].tolist() == [4]


def test_a_kernel_takes_a_numpy_scalar_as_an_input(session):
    x = session.ones(1)
    recorded = session.record(lambda k: session.call(scale, x, factor=k), np.float32(2))
    assert recorded(np.float32(3)).item() == 3


def test_a_forked_child_orders_again_what_its_parent_was_compiling(monkeypatch):
    jobs, order = [], tapes.Order((), False)
    monkeypatch.setattr(tapes, "compile_later", jobs.append)
    for process in 1, 1, 2:
        monkeypatch.setattr(tapes, "os", SimpleNamespace(getpid=lambda pid=process: pid))
        order.place(None, at_once=False)
    assert len(jobs) == 2


def test_ctrl_c_at_any_call_leaves_nothing_listening(local):
    x = local.ones(1)

    def is_interrupted_at(count):
        calls = itertools.count()

        def interrupt(frame, event, _):
            if event in ("call", "c_return") and next(calls) == count:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            local.record(lambda x: x, x)
        except KeyboardInterrupt:
            assert local.ones(1).item() == 1
            return True
        finally:
            sys.setprofile(None)
        return False

    is_interrupted_at(-1)  # Its imports are not what is tested.
    for count in itertools.takewhile(is_interrupted_at, itertools.count()):
        assert not recorder._taps, count
    assert count > 20
