"""Registering and calling kernels. The annotations here are postponed, so they arrive as text."""

from __future__ import annotations

import subprocess
import sys
import threading

import numpy as np
import pytest

import tensact as ta
from tensact.actors.remote import wire

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@ta.register("scale_add")
def scale_add(out: ta.OutputTensor, x: ta.InputTensor, y: ta.InputTensor, *, alpha: float):
    ta.foreach(lambda i: np.maximum(alpha * x[i] + y[i], 0), out)


@ta.register("halves", shape=lambda x, at: [x.shape[::-1], ta.RuntimeTensorSpec(bool, at)])
def halves(a: ta.OutputTensor, b: ta.OutputTensor, x: ta.InputTensor, *, at: int = 2):
    ta.foreach(lambda r, c: x[c, r] / 2, a)
    ta.foreach(lambda i: x[0, i] > 0, b)


@ta.register("running_sums")
def running_sums(outs: ta.OutputVariadicTensors, xs: ta.InputVariadicTensors[np.float32]):
    assert xs.static_specs == (ta.StaticTensorSpec(np.float32, xs[0].rank),) * len(xs)
    for at, out in enumerate(outs):
        ta.foreach(lambda i, at=at: sum(x[i] for x in xs[: at + 1]), out)


@ta.register("count_and_fail")
def count_and_fail(out: ta.OutputTensor, total: ta.MutableInputTensor, *, fail: bool = False):
    ta.foreach(lambda i: total[i] + 1, total)
    if fail:
        raise KeyError("on purpose")


def test_calls_on_every_placement(anywhere):
    s = anywhere
    x = s.tensor(X)
    np.testing.assert_array_equal(s.call(scale_add, x, x, alpha=2.0), 3 * X)
    out = s.zeros((3, 4), "float64")
    view = out[:, 1:3]
    assert s.call("scale_add", x.T, s.broadcast_to(x[1, 1], (3, 2)), alpha=-1, out=view) is view
    np.testing.assert_array_equal(out, np.pad(np.maximum(4 - X.T, 0), ((0, 0), (1, 1))))
    a, b = s.call(halves, x)
    assert (a.get().tolist(), b.get().tolist()) == ((X.T / 2).tolist(), [False, True])
    for sums in (s.call(running_sums, [x, x, x[:, ::-1] + 1]), s.call(running_sums, x, x, x)):
        np.testing.assert_array_equal(sums[1], 2 * X)
    np.testing.assert_allclose(s.call("silu", x), X / (1 + np.exp(-X)), rtol=1e-6)


def test_scalars_arrive_as_they_were_given(anywhere):
    given = {"a": np.float16(2), "b": (1, ("x", None)), "c": 1 << 70, "d": 1j, "e": np.dtype("i1")}
    shown = repr(given)

    def kernel(out: ta.OutputTensor, **scalars):
        out[()] = repr(scalars) == shown

    assert anywhere.call(kernel, out=anywhere.zeros(()), **given).item()


def test_a_failure_reaches_outputs_and_mutable_inputs_until_they_are_overwritten(anywhere):
    s = anywhere
    total, x = s.zeros((2, 3), "float32"), s.tensor(X)
    out = s.call(count_and_fail, total, fail=True)
    for failed in (out, total, s.call(scale_add, out, x, alpha=1)):
        with pytest.raises(ta.BackendError, match=r"'count_and_fail'\(out=2x3xfloat32.*KeyError"):
            failed.get()

    def one_row(out: ta.OutputTensor):
        out[0] = 1

    with pytest.raises(ta.BackendError, match="KeyError"):
        s.call(one_row, out=out).get()
    np.testing.assert_array_equal(s.call(scale_add, x, x, alpha=1, out=out), 2 * X)


def test_cancelling_one_output_cancels_the_call(rt, anywhere):
    s, gate = anywhere, threading.Event()
    source = rt.spawn("cpu").session()
    source.submit(lambda _: gate.wait(30))
    x = source.tensor(X).to(s)
    total = s.zeros(2)
    (a, b), counted = s.call(halves, x), s.call(count_and_fail, total)
    assert (b.cancel(), counted.cancel(), a.done()) == (True, True, False)
    gate.set()
    for tensor in (a, b, total):
        with pytest.raises(ta.Cancelled):
            tensor.get()
    s.sync()


def test_a_call_takes_room_and_memory(rt):
    device, gate = rt.spawn("cpu"), threading.Event()
    s = device.session(max_pending_bytes=40, on_full="raise", memory_limit=60)
    x = s.tensor(X)
    s.sync()
    s.submit(lambda _: gate.wait(30))
    first = s.call(scale_add, x, x, alpha=1)
    with pytest.raises(ta.Overloaded):
        s.call(scale_add, x, x, alpha=1)
    gate.set()
    s.sync()
    with pytest.raises(ta.OutOfMemory, match="scale_add"):
        s.call(scale_add, x, x, alpha=1).get()
    del first
    np.testing.assert_array_equal(s.call(scale_add, x, x, alpha=1), 2 * X)


def test_wrong_calls_raise_at_the_call_and_queue_nothing(local):
    def strict(
        out: ta.OutputTensor[np.int32],
        x: ta.InputTensor[np.float32, (None, 3)],
        y: ta.InputTensor[ta.StaticTensorSpec(strides=(1,), alignment=8)],
    ):
        pass

    x, other = local.tensor(X), local.device.session().tensor(X)
    frozen, wide, spread = (
        local.tensor(X).freeze(),
        x.astype(float),
        local.broadcast_to(x[0], (2, 3)),
    )
    assert local.call(strict, x, x[0]).dtype == np.int32
    sent, one = local._mailbox.sent_ops, {"alpha": 1}
    for kernel, tensors, options, error, message in [
        (strict, (wide, x[0]), {}, ta.DTypeMismatch, "'x' must be float32"),
        (strict, (x[0], x[0]), {}, ta.ShapeMismatch, "'x' must have rank 2"),
        (strict, (x.T, x[0]), {}, ta.ShapeMismatch, "'x' must have shape"),
        (strict, (x, x[:, 0]), {}, ta.InvalidArgument, "'y' must have strides"),
        (strict, (x, x[1]), {}, ta.InvalidArgument, "'y' must be aligned"),
        (strict, (x, x[0]), {"out": wide}, ta.DTypeMismatch, "'out' must be int32"),
        (scale_add, (x,), one, ta.InvalidArgument, "inputs .'x', 'y'., but got 1"),
        (scale_add, (x, X), one, ta.InvalidArgument, "'y'"),
        (scale_add, (x, other), one, ta.InvalidArgument, r"'y'.*\.to\(session\)"),
        (scale_add, (x, x), {}, ta.InvalidArgument, "'alpha' is missing"),
        (scale_add, (x, x), {"alpha": x}, ta.InvalidArgument, "'alpha' must be a number"),
        (scale_add, (x, x), {"alpha": "2"}, ta.DTypeMismatch, "'alpha' must be float"),
        (scale_add, (x, x), {"beta": 1}, ta.InvalidArgument, "no scalar 'beta'"),
        (scale_add, (x, x), {"out": frozen, **one}, ta.InvalidArgument, "'out'.*frozen"),
        (scale_add, (wide, wide), {"out": spread, **one}, ta.InvalidArgument, "'out'.*broadcast"),
        (count_and_fail, (frozen,), {}, ta.InvalidArgument, "'total'.*frozen"),
        (count_and_fail, (x,), {"out": x}, ta.InvalidArgument, "'out' .* overlaps .* 'total'"),
        (halves, (x,), {"out": (wide, wide)}, ta.ShapeMismatch, "'a' has shape"),
        (halves, (x,), {"at": -1}, ta.InvalidArgument, "shape function.*negative"),
        (running_sums, ([x, x[0]],), {}, ta.ShapeMismatch, r"'xs\[1\]'"),
        (running_sums, ([],), {}, ta.InvalidArgument, "'xs' needs at least one"),
    ]:
        with pytest.raises(error, match=f"kernel '{kernel.__name__}'.*{message}"):
            local.call(kernel, *tensors, **options)
    with pytest.raises(ta.InvalidArgument, match="no kernel is registered as 'absent'"):
        local.call("absent", x)
    assert local._mailbox.sent_ops == sent


def test_wrong_definitions_and_specs_are_refused():
    def bare(out: ta.OutputTensor, alpha: float): ...
    def late(x: ta.InputTensor, out: ta.OutputTensor): ...
    def unknown(out: Nowhere): ...  # noqa: F821

    for function, name in [(bare, "alpha"), (late, "out"), (unknown, "out")]:
        with pytest.raises(ta.InvalidArgument, match=f"kernel 'wrong': parameter '{name}'"):
            ta.register("wrong")(function)
    for make in [
        lambda: ta.register(bare),
        lambda: ta.register("wrong", "tpu"),
        lambda: ta.StaticTensorSpec(rank=1, shape=(2, 3)),
        lambda: ta.StaticTensorSpec(alignment=3),
        lambda: ta.StaticTensorSpecList([ta.StaticTensorSpec(rank=n) for n in (1, 2)]),
    ]:
        with pytest.raises(ta.InvalidArgument):
            make()
    assert ta.StaticTensorSpec(np.float64) != ta.StaticTensorSpec()
    assert ta.get_row_major_tensor_spec_static("int8", (2, None, 4)).strides == (None, 4, 1)


def test_the_narrowest_and_newest_kernel_wins(cuda, rt, monkeypatch):
    monkeypatch.setattr("tensact.backends.kernels.registry._registered", {})
    sessions = [rt.spawn(name).session() for name in ("cpu", cuda)]

    def define(value, target, name="relu"):
        @ta.register(name, target)
        def kernel(out: ta.OutputTensor, x: ta.InputTensor):
            out[...] = value

        return kernel

    def results(kernel):
        return [s.call(kernel, s.ones(())).item() for s in sessions]

    define(2, "cuda")
    assert results("relu") == [1, 2]
    general = define(3, None)
    assert results("relu") == results(general) == [3, 2]
    define(4, None)
    assert results("relu") == [4, 2]
    with pytest.raises(ta.Unsupported, match="'only' is for cuda"):
        results(define(5, "cuda", "only"))


def test_a_view_kernel_moves_no_data(anywhere):
    @ta.register("odd_columns")
    @ta.view_kernel
    def odd_columns(x: ta.InputTensor, *, peek: bool = False):
        return x[0, 0] if peek else x.reshape(3, 2).T[1::2]

    x = anywhere.tensor(X)
    sent = anywhere._mailbox.sent_ops
    view = anywhere.call("odd_columns", x)
    assert anywhere._mailbox.sent_ops == sent
    view *= 10
    assert x.get().tolist() == [[0, 10, 2], [30, 4, 50]]
    with pytest.raises(ta.InvalidArgument, match=r"'odd_columns'.*moves no data"):
        anywhere.call(odd_columns, x, peek=True)


def test_a_kernel_crosses_once_and_alone_or_is_refused(rt, monkeypatch):
    s, packets, pack = rt.spawn("cpu", placement="process").session(), [], wire.pack
    monkeypatch.setattr(wire, "pack", lambda packet: packets.append(packet[1]) or pack(packet))
    x = s.tensor(X)
    for _ in range(50):
        x = s.call(scale_add, x, x, alpha=0)
    np.testing.assert_array_equal(x, X)
    kinds = [[record[0] for record in each if type(record) is tuple] for each in packets]
    assert [each for each in kinds if wire.KERNEL in each] == [[wire.KERNEL]]

    lock = threading.Lock()

    def locked(out: ta.OutputTensor, x: ta.InputTensor):
        lock.locked()

    with pytest.raises(ta.InvalidArgument, match="kernel 'locked' cannot be sent"):
        s.call(locked, x)


def test_a_kernel_without_a_source_file_runs_in_a_worker():
    script = """
import sys, numpy as np, tensact as ta
assert "tensact.backends.kernels.slices" not in sys.modules
with ta.Runtime() as rt:
    s = rt.spawn("cpu", placement="process").session()
    for step in (1, 2):
        @ta.register("shift")
        def shift(out: ta.OutputTensor, x: ta.InputTensor[np.int64, 1]):
            ta.foreach(lambda i: x[(i + step) % 3], out)
        print(s.call("shift", s.arange(3)).get())
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (run.stdout, run.stderr) == ("[1 2 0]\n[2 0 1]\n", "")
