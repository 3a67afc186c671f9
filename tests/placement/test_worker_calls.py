"""What crosses a link: ops in batches, functions, results and errors."""

import os
import signal
import sys
import threading
import traceback
from functools import partial

import msgpack
import numpy as np
import pytest

import tensact as ta
from tensact.actors.remote import pickling, wire
from tensact.tensors.failure import Failure


def test_ops_that_queue_up_cross_together_as_msgpack(worker, far, traffic, stop):
    x = far.zeros(4)
    stop(worker.pid)
    far.submit(lambda _: None)  # Ops queue up behind it.
    for _ in range(2000):
        x += 1
    os.kill(worker.pid, signal.SIGCONT)
    assert x.get(20).tolist() == [2000] * 4
    packets = [msgpack.unpackb(body)[1] for body in traffic.bodies]
    records = [record for packet in packets for record in packet if isinstance(record, list)]
    assert sum(record[0] == wire.COMPUTE for record in records) == 2001
    assert len(packets) < 200


def test_a_lone_op_needs_no_later_message(far, eventually):
    eventually(far.ones(2).done)


def test_errors_have_their_type_message_and_remote_traceback(far):
    def deep_in_the_worker(_):
        raise KeyError("no such weight")

    with pytest.raises(KeyError, match="no such weight") as caught:
        far.submit(deep_in_the_worker).result(20)
    assert ", in deep_in_the_worker" in "".join(traceback.format_exception(caught.value))


def test_an_exception_with_its_own_constructor_arrives_unchanged(far):
    class Formats(Exception):
        def __init__(self, step):
            super().__init__(f"diverged at step {step}")
            self.step = step

    class TakesTwo(OSError):
        def __init__(self, step, *, device):
            super().__init__(5, f"{device} failed")
            self.step = step

    def throw(make):
        def call(_):
            raise make()

        return far.submit(call).exception(20)

    for make in (lambda: Formats(7), lambda: TakesTwo(7, device="camera")):
        error, expected = throw(make), make()
        assert (type(error), str(error), error.step) == (type(expected), str(expected), 7)


def test_an_error_whose_traceback_cannot_be_printed_still_arrives(far):
    def fail(_):
        traceback.format_exception = None
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        far.submit(fail).result(20)
    assert "KeyError, whose traceback cannot be printed" in str(caught.value.__cause__)


def test_a_back_ends_error_keeps_its_cause_and_is_raised_once(rt):
    class Faulty:
        def with_backend_session(self, fn):
            class Session(ta.BackendSession):
                def negative(self, x, **_):
                    raise OverflowError("too negative")

            return ta.CpuBackend().with_backend_session(lambda inner: fn(Session(inner)))

    session = rt.spawn(Faulty(), placement="process").session()
    with pytest.raises(ta.BackendError, match="too negative") as caught:
        (-session.ones(2) + 1).get(20)
    assert type(caught.value.__cause__) is OverflowError
    assert ", in negative" in "".join(traceback.format_exception(caught.value))
    session.sync(20)


def test_a_value_that_cannot_be_sent_fails_only_its_call(rt, far):
    lock, x = threading.Lock(), far.ones(2)

    def unloadable(fn, *arguments):
        return type("Unloadable", (), {"__reduce__": lambda _: (fn, arguments)})()

    def raises_a_lock(_):
        raise ValueError("locked out", threading.Lock())

    broken = unloadable(int, "x")
    calls = [
        (lambda _: lock, ta.InvalidArgument, "the function cannot be sent"),
        (lambda _: x, ta.InvalidArgument, "is a handle"),
        (lambda _: broken, ta.InvalidArgument, "the function cannot be rebuilt"),
        (lambda _: threading.Lock(), ta.InvalidArgument, "the result cannot be sent"),
        (lambda _: unloadable(int, "x"), ta.InvalidArgument, "the result cannot be rebuilt"),
        (lambda _: unloadable(sys.exit), ta.InvalidArgument, "the result cannot be rebuilt"),
        (raises_a_lock, ta.BackendError, "ValueError.*locked out"),
        (lambda _: sys.exit(3), ta.BackendError, "SystemExit"),
    ]
    for fn, kind, message in calls:
        with pytest.raises(kind, match=message):
            far.submit(fn).result(20)
        assert x.sum().item() == 2
    far.sync(20)
    assert rt.stats().devices[0].restarts == 0


def test_large_closures_and_results_cross(far):
    data = np.arange(1 << 20)
    result = far.submit(lambda _: data[::-1] * 2).result(20)
    np.testing.assert_array_equal(result, data[::-1] * 2)
    assert result.flags.writeable


def test_a_tensor_too_large_for_memory_fails_only_its_op(rt, worker, far):
    huge = far.broadcast_to(far.ones(1), (1 << 40,))
    for use in (huge, huge.to(worker.session()), huge.to(rt.spawn("cpu").session())):
        with pytest.raises(ta.OutOfMemory):
            use.get(20)
    assert far.ones(1).item() == 1


@pytest.mark.parametrize("source", ["op", "upload", "transfer", "closed session"])
def test_a_worker_gives_back_the_memory_of_dropped_tensors(
    worker, far, watch, eventually, monkeypatch, source
):
    monkeypatch.setattr("tensact.actors.remote.segments.MAX_IDLE_BYTES", 0)
    size, other = 64 << 20, worker.session()
    makers = {
        "upload": lambda: far.tensor(np.ones(size, np.uint8)),
        "transfer": lambda: other.ones(size, dtype=np.uint8).to(far),
    }
    empty = watch.resident_bytes(worker.pid)
    x = makers.get(source, lambda: far.ones(size, dtype=np.uint8))()
    assert far.submit(lambda _, a: a.min(), x).result(20) == 1
    assert watch.resident_bytes(worker.pid) > empty + size * 0.9
    if source == "closed session":
        far.close()
    else:
        del x
    eventually(lambda: watch.resident_bytes(worker.pid) < empty + size / 2)


RACING_PACKAGE = {
    "__init__": """
import pathlib, time
here = pathlib.Path(__file__).parent
(here / "began").touch()
deadline = time.monotonic() + 10
while not (here / "joined").exists() and time.monotonic() < deadline:
    time.sleep(0.01)
time.sleep(0.05)  # Until the other session waits for this import.
from racing_package.second import two
""",
    "first": "def one(_): return 1",
    "second": """
import pathlib
(pathlib.Path(__file__).parent / "joined").touch()
import racing_package
def two(_): return 2
""",
}


def test_two_sessions_may_import_one_package_at_once(worker, tmp_path, monkeypatch, eventually):
    """The package wants its second module, which the other session is halfway through."""
    package = tmp_path / "racing_package"
    package.mkdir()
    for name, source in RACING_PACKAGE.items():
        (package / f"{name}.py").write_text(source)
    (package / "joined").touch()
    monkeypatch.syspath_prepend(tmp_path)
    from racing_package import first, second

    for mark in ("began", "joined"):
        (package / mark).unlink()
    a, b = worker.session(), worker.session()
    one = a.submit(first.one)
    eventually((package / "began").exists)
    assert (b.submit(second.two).result(20), one.result(20)) == (2, 1)


def test_a_session_killed_as_it_hands_over_a_submit_spares_its_worker(worker, far):
    session, pid = worker.session(), worker.pid

    class KillsWhenPickled:
        def __reduce__(self):
            session._mailbox.kill(Failure(ta.RuntimeStateError("killed"), seen=True))
            return partial, (print,)

        def __call__(self, *_):
            pass

    with pytest.raises(ta.RuntimeStateError, match="killed"):
        session.submit(KillsWhenPickled(), session.ones(2)).result(20)
    session._mailbox.thread.join(20)
    assert (far.ones(1).item(), worker.pid) == (1, pid)


def test_two_sessions_that_report_one_failure_at_once_give_it_one_name(monkeypatch):
    failure, draw, keys = Failure(ta.OutOfMemory("both")), os.urandom, []

    def overtaken(size):
        monkeypatch.undo()
        keys.append(pickling.describe_failure(failure, [])[0])
        return draw(size)

    monkeypatch.setattr(os, "urandom", overtaken)
    keys.append(pickling.describe_failure(failure, [])[0])
    assert keys[0] == keys[1]


def test_an_ended_session_is_not_charged_for_frees_that_it_never_handled(
    rt, worker, far, monkeypatch
):
    monkeypatch.setattr("tensact.actors.remote.encoder.Encoder.free", lambda *_: None)
    monkeypatch.setattr(far._mailbox, "request_directly", lambda _: False)
    far.ones(8).get(20)
    far.sync(20)
    assert rt.stats().devices[0].live_bytes == 64
    far.close()
    assert rt.stats().devices[0].live_bytes == 0
