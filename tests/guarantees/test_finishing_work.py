"""Accepted work is finished however the program ends normally, and no error vanishes."""

import asyncio
import gc
import logging
import subprocess
import sys
import textwrap
import threading

import pytest
from held_session import PATIENCE

import tensact as ta
from tensact.actors.core import long_waits

# `queue()` sends a write that is still waiting behind a slow function when the program ends.
QUEUE = """
import atexit, pathlib, sys, threading, time
def queue():
    rt = ta.Runtime()
    s = rt.spawn("cpu", placement=PLACEMENT).session()
    s.submit(lambda _: time.sleep(SLOW))
    s.submit(lambda _, x: pathlib.Path(PATH).write_text(str(x.sum())), s.ones(3))
    return rt, s
"""
NORMAL_ENDS = {
    "forgotten": "rt, s = queue()",
    "dropped": "queue()",
    "exit": "rt, s = queue(); sys.exit()",
    "exit in a with block": "with queue()[0]: sys.exit(0)",
    "on a late thread": "threading.Thread(target=lambda: (MAIN.join(), queue())).start()",
    "in an atexit hook": """
        rt = ta.Runtime(); s = rt.spawn("cpu", placement=PLACEMENT).session()
        atexit.register(s.submit, lambda _: (time.sleep(.2), pathlib.Path(PATH).write_text("3.0")))
    """,
    "before an atexit hook": """
        rt, s = queue()
        atexit.register(lambda: pathlib.Path(PATH).read_text())
    """,
    "in a batcher": """
        s = ta.Runtime().spawn("cpu", placement=PLACEMENT).session()
        def write(batch):
            total = s.tensor(batch).sum(keepdims=True)
            pathlib.Path(PATH).write_text(str(total.item()))
            return total
        ta.Batcher(s, write, max_delay=600).submit(3.0)
    """,
    "after an error that a console caught": """
        import code, contextlib, io
        with contextlib.redirect_stderr(io.StringIO()):
            code.InteractiveInterpreter().runsource("1 / 0")
        rt, s = queue()
    """,
    "sent by a callback during the exit": """
        s = ta.Runtime().spawn("cpu", placement=PLACEMENT).session()
        def chain(left):
            slow = s.submit(lambda _: time.sleep(0.1))
            write = lambda: s.submit(lambda _: pathlib.Path(PATH).write_text("3.0"))
            slow.add_done_callback(lambda _: chain(left - 1) if left else write())
        chain(1)
    """,
    "in a child that a daemon thread forked": """
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=queue, daemon=False)
        thread = threading.Thread(target=child.start, daemon=True)
        thread.start(); thread.join(); child.join()
    """,
    "in a forked child": """
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=queue)
        child.start(); child.join()
    """,
}
ABNORMAL_ENDS = {
    "an exception": "rt, s = queue(); 1 / 0",
    "a failing exit in a with block": "with queue()[0]: sys.exit(1)",
    "Ctrl-C during the exit": """
        import os, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rt, s = queue()
        ta.actors.core.long_waits._QUIET_SECONDS = 0.01
        ta.actors.core.long_waits._log.warning = lambda *_: os.kill(os.getpid(), signal.SIGINT)
    """,
    "Ctrl-C at the end of an async with block": """
        import asyncio, os, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        async def main():
            async with queue()[0]:
                asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGINT)
        asyncio.run(main())
    """,
}


def run(source, placement="thread", slow=0.2, path="", prelude=""):
    header = (
        f"import threading, tensact as ta\n{prelude}\nMAIN = threading.main_thread()\n"
        f"PLACEMENT, SLOW, PATH = {placement!r}, {slow}, {str(path)!r}\n"
    )
    command = [sys.executable, "-c", header + QUEUE + textwrap.dedent(source)]
    return subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE)


@pytest.mark.parametrize("ending", NORMAL_ENDS)
@pytest.mark.parametrize("where", ["thread", "process"])
def test_queued_work_is_done_when_the_program_ends(tmp_path, where, ending):
    done = run(NORMAL_ENDS[ending], where, path=tmp_path / "out")
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "out").read_text() == "3.0"


def test_a_thread_that_outlives_a_crashed_main_thread_has_its_work_done(tmp_path):
    run(NORMAL_ENDS["on a late thread"] + "; 1 / 0", path=tmp_path / "out")
    assert (tmp_path / "out").read_text() == "3.0"


def test_work_on_ray_is_done_before_ray_shuts_down(tmp_path, ray_cluster):
    done = run("rt, s = queue()", "ray", path=tmp_path / "out", prelude=ray_cluster.join_source)
    assert (done.returncode, (tmp_path / "out").read_text()) == (0, "3.0")


@pytest.mark.parametrize("ending", ABNORMAL_ENDS)
def test_queued_work_is_dropped_when_the_program_fails(tmp_path, ending):
    run(ABNORMAL_ENDS[ending], slow=600, path=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_error_that_is_still_unseen_at_exit_is_logged_once():
    done = run("""
        s = ta.Runtime().spawn("cpu").session()
        kept = [s.submit(lambda _: 1 / 0) for _ in range(3)]
        s.submit(lambda _: [][0]).exception()
    """)
    assert done.stderr.count("never seen") == 1
    assert "ZeroDivisionError" in done.stderr
    assert "IndexError" not in done.stderr


def test_a_long_close_says_what_it_awaits_and_goes_on_waiting(rt, local, gate, monkeypatch, caplog):
    monkeypatch.setattr(long_waits, "_QUIET_SECONDS", 0.01)
    held = gate(local)
    future = local.ones(1).fetch()
    monkeypatch.setattr(long_waits._log, "filters", [lambda _: held.open() or True])
    rt.close()
    assert future.result(0) == 1
    assert f"{local.name} (pending ops: 2, running stall)" in caplog.messages[0]


@pytest.mark.parametrize("level", ["session", "device", "runtime"])
def test_closing_answers_the_requests_of_batchers(rt, device, session, level):
    batcher = ta.Batcher(session, lambda batch: session.tensor(batch) * 2, max_delay=600)
    futures = [batcher.submit(n) for n in range(3)]
    {"session": session, "device": device, "runtime": rt}[level].close()
    assert [future.result(0) for future in futures] == [0, 2, 4]


def test_closing_answers_a_batcher_that_feeds_another(rt, local):
    inner = ta.Batcher(local, lambda batch: local.tensor(batch) + 1, max_delay=600)

    def ask_inner(batch):
        return local.tensor([inner.submit(n).result(PATIENCE) for n in batch])

    future = ta.Batcher(local, ask_inner, max_delay=600).submit(1)
    rt.close()
    assert future.result(0) == 2


def test_a_closing_session_accepts_nothing_that_it_would_drop(
    device, session, gate, background, eventually
):
    other, x = device.session(), session.ones(1)
    held = gate(session)
    closed = background(session.close)
    eventually(lambda: session._mailbox.is_closing)
    for send in (lambda: x + 1, lambda: session.submit(print), lambda: other.ones(1).to(session)):
        with pytest.raises(ta.RuntimeStateError, match="closed"):
            send()
    held.open()
    closed.result(PATIENCE)


def test_a_device_with_many_sessions_finishes_them_all(rt, gate, background):
    device = rt.spawn("cpu")
    sessions = [device.session() for _ in range(40)]
    held = gate(sessions[-1])
    futures = [sessions[-1].ones(1).to(session).fetch() for session in sessions]
    closed = background(device.close)
    held.open()
    closed.result(PATIENCE)
    assert [future.result(0) for future in futures] == [1] * 40


def test_cancelling_the_end_of_an_async_with_block_drops_the_work(local, gate):
    held = gate(local)
    future = local.ones(1).fetch()
    future.add_done_callback(lambda _: held.open())

    async def main():
        async with asyncio.timeout(0.01), local:
            pass

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert isinstance(future.exception(0), ta.RuntimeStateError)


@pytest.fixture
def logged(caplog):
    """The errors that have been logged as unseen, since the test began."""
    gc.collect()
    caplog.clear()

    def errors():
        gc.collect()
        return [r.getMessage() for r in caplog.records if r.levelno == logging.ERROR]

    return errors


def fail_with(message):
    def fail(*_):
        raise ArithmeticError(message)

    return fail


def test_an_error_that_sync_passes_over_is_logged_once_nothing_can_show_it(
    session, logged, eventually
):
    futures = [session.submit(fail_with(text)) for text in ("first", "read later", "lost")]
    with pytest.raises(ta.BackendError, match="first"):
        session.sync()
    assert not logged()
    futures[1].exception()
    del futures
    eventually(logged)
    session.close()
    assert ["lost" in message for message in logged()] == [True]


def test_an_error_that_was_seen_is_logged_by_neither_the_app_nor_a_worker(session, logged):
    for _ in range(3):
        assert session.submit(fail_with("seen")).exception(PATIENCE)
    session.submit(lambda _: gc.collect()).result(PATIENCE)
    session.close()
    assert not logged()


def test_a_failing_batch_does_not_swallow_another_callers_error(local, logged):
    def fail_beside_another(_):
        local.submit(fail_with("disk full"))
        raise KeyError

    with ta.Batcher(local, fail_beside_another) as batcher:
        assert isinstance(batcher.submit(1).exception(PATIENCE), KeyError)
    assert ["disk full" in message for message in logged()] == [True]


def test_the_errors_of_a_dropped_runtime_are_logged(logged, eventually):
    ta.Runtime().spawn("cpu").session().submit(fail_with("dropped"))
    eventually(logged)
    assert "dropped" in logged()[0]


def test_the_errors_behind_a_failing_with_block_are_logged(local, logged):
    reached = threading.Event()
    local.submit(fail_with("masked"))
    local.submit(lambda _: reached.set())
    assert reached.wait(PATIENCE)
    with pytest.raises(KeyError), local:
        raise KeyError
    assert any("masked" in message for message in logged())


def test_a_flood_of_one_error_is_logged_only_a_few_times(local, logged):
    for _ in range(2000):
        local.submit(fail_with("again"))
    with pytest.raises(ta.BackendError, match="again"):
        local.close()
    assert 1 <= len(logged()) <= 4


def test_a_batchers_error_that_nobody_reads_is_logged(local, logged):
    with ta.Batcher(local, lambda batch: fail_with(batch[0])(), max_batch_size=1) as batcher:
        batcher.submit("unread")
        batcher.submit("read").exception(PATIENCE)
    assert ["unread" in message for message in logged()] == [True]
