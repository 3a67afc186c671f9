"""A named device starts once, outlives its starter, comes back, and goes with its last app."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from sharing_rig import NAME, WAIT, attach, frozen, has_ended, host, state_of

import tensact as ta
from tensact.actors.sharing import attaching


def test_apps_that_start_together_share_one_worker_and_one_object(
    new_app, journal, folder, eventually
):
    apps = [new_app() for _ in range(3)]
    for app in apps:
        app("0")
    for app in apps:
        app.begin(f"device = attach(rt); model = host(device, {str(journal)!r})")
    for app in apps:
        app.result()
    (worker,) = {app("device.pid") for app in apps}
    assert [app("model.count().result()") for app in apps] == [1, 2, 3]

    os.kill(worker, signal.SIGKILL)
    for app in apps:
        eventually(lambda app=app: app("device.pid") not in (None, worker))
    assert [app("model.count().result()") for app in apps] == [1, 2, 3]
    (worker,) = {app("device.pid") for app in apps}

    for app in apps[:2]:
        app.kill()
    assert apps[2]("model.count().result()") == 4
    apps[2].kill()
    eventually(lambda: has_ended(worker))
    assert journal.read_text().split() == ["built", "built", "closed"]
    assert os.listdir(folder) == []


def test_the_worker_outlives_its_starter_and_is_reaped(rt, other, folder, eventually):
    first, second = attach(rt), attach(other)
    worker = first.pid
    assert (second.pid, second.name) == (worker, NAME)
    os.kill(worker, signal.SIGTERM)
    rt.close()
    assert second.session().ones(3).sum().item() == 3
    assert second.pid == worker
    other.close()
    eventually(lambda: state_of(worker) is None)
    assert os.listdir(folder) == []


def test_a_newcomer_waits_for_a_worker_that_is_stopping(rt, new_app, tmp_path, eventually):
    closing, gate = str(tmp_path / "closing"), str(tmp_path / "gate")
    os.mkfifo(gate)
    app = new_app()
    app(
        f"class Slow:\n def close(self): open({closing!r}, 'w').close(); open({gate!r}).close()\n"
        "device = attach(rt); slow = device.host(lambda s: Slow(), name='slow')"
    )
    old = app("device.pid")
    app.kill()
    eventually(lambda: os.path.exists(closing))
    with pytest.raises(TimeoutError):
        rt.spawn(placement="process", name=NAME, timeout=0.2)
    os.close(os.open(gate, os.O_WRONLY))
    device = attach(rt)
    assert device.pid != old
    assert device.session().ones(3).sum().item() == 3


def test_a_starter_that_dies_before_it_attaches_leaves_nothing(new_app, folder, eventually):
    app = new_app()
    app(
        "from tensact.actors.sharing import greeting\n"
        "greeting.send = lambda *_: (print('{\"value\": 0}', flush=True), os._exit(1))"
    )
    app("attach(rt)")
    assert f"{NAME}.lock" in os.listdir(folder)
    eventually(lambda: os.listdir(folder) == [])


def test_a_forked_child_attaches_for_itself_and_holds_nothing_of_its_parent(
    rt, new_app, eventually
):
    device = attach(rt)
    app = new_app()
    app("device = attach(rt); s = device.session(); hold, _ = os.pipe()")
    app(
        "def child():\n"
        "    with ta.Runtime() as own:\n"
        "        again = attach(own)\n"
        "        answer = [again.pid, again.session().ones(2).sum().item(), os.getpid()]\n"
        "    print(json.dumps({'value': answer}), flush=True)\n"
        f"    time.sleep({WAIT}); os._exit(0)"
    )
    app.begin("os.fork() and time.sleep(60) or child()")
    worker, total, child = app.result()
    try:
        assert (worker, total) == (device.pid, 2)
        app.kill()
        rt.close()
        eventually(lambda: has_ended(worker))
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_death_is_noticed_while_the_workers_child_holds_its_sockets(rt, other, eventually):
    def fork():
        import ctypes

        libc = ctypes.PyDLL(None)  # Not os.fork, whose hooks would close some of them.
        if not (child := libc.fork()):
            libc.sleep(WAIT)
            libc._exit(0)
        return child

    starter, device = attach(rt), attach(other)
    worker, lost = device.pid, threading.Event()
    device.watch(lambda event: event.kind == "lost" and lost.set())
    child = starter.session().submit(lambda s: fork()).result(WAIT)
    try:
        os.kill(worker, signal.SIGKILL)
        assert lost.wait(WAIT / 2)
        assert device.session(timeout=WAIT / 2).ones(2).sum().item() == 2
    finally:
        os.kill(child, signal.SIGKILL)


def test_the_worker_holds_no_pipe_of_its_starter(rt, folder, eventually):
    code = (
        "import sys, tensact as ta; rt = ta.Runtime()\n"
        f"print(rt.spawn(placement='process', name={NAME!r}).pid, flush=True); sys.stdin.read()"
    )
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as starter:
        worker = int(starter.stdout.readline())
        session = attach(rt).session()
        assert starter.communicate(timeout=WAIT) == (b"", b"")
    assert (
        session.submit(lambda s: (print("x" * (3 << 20), "end"), os.getpid())[1]).result() == worker
    )
    log = folder / f"{NAME}.log"
    eventually(lambda: 0 < log.stat().st_size <= 1 << 20)
    assert log.read_text().endswith("x end\n")


def test_a_failed_start_shows_what_the_worker_printed(rt, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        (tmp_path / "msgpack.py").write_text("raise ImportError('a broken install')")
        import tensact.actors.remote.remote_device  # noqa: F401

        patch.setattr(sys, "path", [str(tmp_path), *sys.path])
        with pytest.raises(ta.DeviceLost, match=r"(?s)exited with code 1.*a broken install"):
            attach(rt)
    assert attach(rt).session().ones(2).sum().item() == 2


def test_only_the_last_app_kills_a_frozen_worker(rt, other, eventually):
    leaving, staying = attach(rt), attach(other)
    worker, session = staying.pid, leaving.session()
    with frozen(worker):
        session.ones(3)
        with pytest.raises(TimeoutError):
            leaving.close(timeout=0.05)
        assert state_of(worker) == "T"
    session = staying.session()
    assert staying.pid == worker
    with frozen(worker):
        session.ones(3)
        with pytest.raises(TimeoutError):
            staying.close(timeout=0.05)
        eventually(lambda: has_ended(worker))


def test_a_stuck_worker_that_has_no_app_is_replaced(rt, new_app, monkeypatch):
    monkeypatch.setattr(attaching, "_STUCK_SECONDS", 0.05)
    app = new_app()
    app("device = attach(rt)")
    worker = app("device.pid")
    with frozen(worker):
        with pytest.raises(TimeoutError):
            rt.spawn(placement="process", name=NAME, timeout=0.3)
        assert state_of(worker) == "T"
        os.kill(worker, signal.SIGCONT)
        assert app("device.session().ones(2).sum().item()") == 2
        with frozen(worker):
            app.kill()
            assert attach(rt).pid != worker


def test_memory_that_a_shared_object_keeps_is_not_reused_after_its_app_detaches(rt, other, journal):
    staying = host(attach(other), journal)
    count = 2 << 20
    with attach(rt) as device:
        host(device, journal).keep(np.ones(count)).result(WAIT)
    again = host(attach(rt), journal)
    assert again.echo(np.full(count, 7.0)).result(WAIT)[0] == 7
    assert staying.kept_sum().result(WAIT) == count


def test_a_lost_back_end_restarts_the_process_for_every_app(rt, other, eventually):
    def poison(session):
        def lost(*_):
            raise ta.DeviceLost("an illegal address")

        from tensact.backends.execution.ledger import SessionMemory

        SessionMemory.reserve = lost

    guilty, bystander = attach(rt, memory_limit=1 << 20), attach(other)
    worker, events = bystander.pid, []
    bystander.watch(events.append)
    session = guilty.session()
    session.submit(poison).result(WAIT)
    with pytest.raises(ta.DeviceLost, match="an illegal address"):
        session.ones(3).sum().item()
    eventually(lambda: len(events) == 2)
    assert "an illegal address" in str(events[0].error)
    assert events[1].pid != worker
