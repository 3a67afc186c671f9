"""A worker that dies or freezes takes nothing else with it, and is replaced."""

import asyncio
import concurrent.futures
import contextlib
import gc
import os
import queue
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensact as ta
from tensact.actors.remote.channel import Channel
from tensact.testing.stress.rig import expect_losses

pytestmark = pytest.mark.usefixtures("patient_link")


def kill(device):
    """Returns once the app has noticed."""
    with pytest.raises(ta.DeviceLost):
        device.session().submit(lambda _: os.kill(os.getpid(), signal.SIGKILL)).result(20)


@pytest.mark.parametrize(
    ("die", "fate"),
    [
        (lambda: os._exit(3), "exited with code 3"),
        (lambda: os._exit(0), "exited with code 0"),
        (lambda: os.kill(os.getpid(), signal.SIGALRM) or time.sleep(60), r"SIGALRM \(signal 14\)"),
    ],
)
def test_the_error_names_the_signal_or_exit_code(worker, far, die, fate):
    pid = worker.pid
    with pytest.raises(ta.DeviceLost, match=f"process {pid} .*{fate}"):
        far.submit(lambda _: die()).result(20)
    assert worker.session().ones(2).sum().item() == 2
    assert worker.pid != pid


def test_all_that_waits_on_a_dead_worker_fails_within_a_second(rt, worker, stop, eventually):
    session, sibling = worker.session(max_pending_ops=8), worker.session()
    targets = [rt.spawn("cpu", placement=each).session() for each in ("thread", "process")]
    x, survivor = session.ones(1 << 18), targets[1].ones(1 << 18)
    session.sync(20)
    stop(worker.pid)
    tensors = [x + 1, survivor.to(session), *(x.to(each) + 1 for each in [*targets, sibling])]
    futures = [session.submit(lambda _: 1), *(tensor.fetch() for tensor in tensors)]
    with ThreadPoolExecutor(4) as pool:
        futures += [pool.submit(call, 20) for call in (x.get, session.sync, sibling.sync)]
        futures += [pool.submit(lambda: [x + 1 for _ in range(9)])]
        eventually(lambda: session._mailbox.blocked)
        os.kill(worker.pid, signal.SIGKILL)
        # The second is counted out, not timed, so that a machine which stalls is not blamed.
        assert any(not concurrent.futures.wait(futures, 0.02).not_done for _ in range(50))
        for future in futures:
            with pytest.raises(ta.DeviceLost, match="SIGKILL"):
                future.result(0)
    assert survivor.to(targets[0]).sum().item() == 1 << 18


@pytest.mark.parametrize("sent", [5, 20, 30_000], ids=["prefix", "table", "payload"])
def test_death_in_the_middle_of_an_answer(far, sent):
    def answer_in_part(_):
        def send_and_die(channel, data, *_):
            channel._socket.sendall(data[:sent])
            os._exit(4)

        Channel._send = send_and_die
        return bytes(50_000)

    with pytest.raises(ta.DeviceLost, match="exited with code 4"):
        far.submit(answer_in_part).result(20)


def test_death_in_the_middle_of_a_request(worker, far, stop, eventually):
    stop(worker.pid)
    tensors = [far.tensor(np.ones(10_000)) for _ in range(100)]
    eventually(lambda: far._mailbox.line._channel.unsent)
    os.kill(worker.pid, signal.SIGKILL)
    with pytest.raises(ta.DeviceLost, match="SIGKILL"):
        tensors[-1].get(20)


def test_death_is_noticed_while_the_workers_child_holds_the_socket(worker, far):
    def leave_a_child(_):
        if not (child := os.fork()):
            time.sleep(60)
            os._exit(0)
        return child

    child = far.submit(leave_a_child).result(20)
    try:
        kill(worker)
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("limit", [0, 2])
def test_a_device_stays_down_past_its_limit(rt, limit):
    device = rt.spawn("cpu", placement="process", max_restarts=limit)
    for _ in range(limit + 1):
        kill(device)
    with pytest.raises(ta.DeviceLost, match=f"SIGKILL.*stays down after {limit} restarts"):
        device.session()
    assert device.pid is None
    (stats,) = rt.stats().devices
    assert (stats.alive, stats.restarts) == (False, limit)


def test_on_restart_loads_the_weights_again_unprompted(rt):
    loaded = queue.SimpleQueue()
    device = rt.spawn(
        "cpu", placement="process", on_restart=lambda d: loaded.put(d.session().arange(4).freeze())
    )
    for _ in range(2):
        assert loaded.empty()
        kill(device)
        assert loaded.get(timeout=20).to(device.session()).sum().item() == 6


def test_a_failing_hook_is_reported_and_gets_a_new_worker(rt, caplog):
    pids, divisors = queue.SimpleQueue(), iter([0, 1])
    device = rt.spawn(
        "cpu", placement="process", on_restart=lambda d: pids.put(d.pid) or 1 / next(divisors)
    )
    kill(device)
    assert pids.get(timeout=20) != pids.get(timeout=20)
    assert device.session().ones(1).item() == 1
    with pytest.raises(ta.BackendError, match="on_restart: ZeroDivisionError"):
        rt.close()
    assert "on_restart failed" in caplog.text


def test_a_session_waits_through_a_restart_that_fails(rt, tmp_path, caplog):
    class FailsItsSecondStart(ta.CpuBackend):
        def __reduce__(self):
            return start, ()

    def start():
        (tmp_path / str(os.getpid())).touch()
        if len(list(tmp_path.iterdir())) == 2:
            raise OSError("not now")
        return ta.CpuBackend()

    device = rt.spawn(FailsItsSecondStart(), placement="process")
    kill(device)
    assert device.session().ones(1).item() == 1
    rt.close()
    assert "did not restart" in caplog.text


def test_a_hook_that_exits_is_reported_on_close(rt):
    device = rt.spawn("cpu", placement="process", on_restart=lambda _: sys.exit("given up"))
    kill(device)
    with contextlib.suppress(ta.DeviceLost):  # The hook has started, and may have failed already.
        device.session()
    with pytest.raises(ta.BackendError, match="on_restart: SystemExit: given up"):
        rt.close()


def test_a_hook_may_not_close_the_runtime_that_waits_for_it(rt):
    refusals = queue.SimpleQueue()

    def give_up(_):
        with pytest.raises(ta.SessionEntryError, match="on_restart") as caught:
            rt.close(None)
        refusals.put(caught.type)

    kill(rt.spawn("cpu", placement="process", on_restart=give_up))
    assert refusals.get(timeout=20)


def test_a_hook_that_would_never_run_is_refused(rt):
    async def load(_):
        pass

    with pytest.raises(ta.InvalidArgument, match=r"on_restart .* `async def`"):
        rt.spawn("cpu", on_restart=load)


def test_a_dropped_runtime_ends_its_worker_despite_a_hook(watch, eventually):
    restarted = threading.Event()
    device = ta.Runtime().spawn("cpu", placement="process", on_restart=lambda _: restarted.set())
    kill(device)
    assert restarted.wait(20)
    pid = device.pid
    del device
    eventually(lambda: gc.collect() >= 0 and not watch.state(pid))


def test_timeouts_work_on_a_frozen_worker_and_abandon_only_the_wait(worker, far, stop):
    stop(worker.pid)
    tensors = [far.tensor(np.ones(size)) for size in [10_000] * 50 + [1 << 20]]
    try:
        for wait in (tensors[0].get, far.sync, far.submit(lambda _: 1).result):
            with pytest.raises(TimeoutError):
                wait(0.02)
    finally:
        os.kill(worker.pid, signal.SIGCONT)
    assert all(tensor.get(20).all() for tensor in tensors)


def test_opening_a_session_on_a_frozen_worker_times_out_and_leaves_none(
    rt, worker, stop, eventually
):
    stop(worker.pid)
    try:
        with pytest.raises(TimeoutError, match=r"cpu#0 opened none within 0\.02 s") as kept:
            worker.session(timeout=0.02)
        with pytest.raises(TimeoutError, match="cpu#0 opened none") as also_kept:
            asyncio.run(worker.asession(timeout=0.02))
    finally:
        os.kill(worker.pid, signal.SIGCONT)
    session = worker.session()

    def sessions_in_worker(_):
        return [each.name for each in threading.enumerate() if "/session-" in each.name]

    eventually(lambda: session.submit(sessions_in_worker).result(20) == [f"tensact-{session.name}"])
    eventually(lambda: [each.name for each in rt.stats().sessions] == [session.name])
    del kept, also_kept  # Their tracebacks held the handles, so dropping did not end the sessions.


def test_waits_for_a_restart_that_never_ends_run_out(rt, tmp_path):
    mark = tmp_path / "started"

    class StartsOnce(ta.CpuBackend):
        def __reduce__(self):
            return start, ()

    def start():
        if mark.exists():
            threading.Event().wait()
        mark.touch()
        return ta.CpuBackend()

    device = rt.spawn(StartsOnce(), placement="process")
    kill(device)
    with pytest.raises(TimeoutError):
        device.session(timeout=0.02)
    assert (device.pid, rt.stats().devices[0].ready) == (None, False)
    rt.close(0.05)


@pytest.mark.parametrize("closed", ["session", "device", "runtime"])
@pytest.mark.usefixtures("patient_abort")
def test_close_works_on_a_frozen_worker(rt, worker, far, stop, watch, closed):
    pid = worker.pid
    stop(pid)
    pending = [far.tensor(np.ones(10_000)) for _ in range(50)][-1].fetch()
    with pytest.raises(TimeoutError, match="still had work"):
        {"session": far, "device": worker, "runtime": rt}[closed].close(0.05)
    with pytest.raises(ta.RuntimeStateError, match="closed"):
        pending.result(0)
    rt.close()
    assert not watch.state(pid)


def churn(device, peer, near, seed, got_through, finished):
    """Checks round trips of every size until `finished`."""
    choose = random.Random(seed)
    while not finished.is_set():
        with contextlib.suppress(ta.DeviceLost):
            session, sibling = device.session(), device.session()
            while not finished.is_set():
                size = choose.choice([1, 1000, 15_000, 100_000, 1_100_000])
                data = np.arange(size) + choose.randrange(1 << 30)
                x = session.tensor(data)
                for _ in range(10):
                    x += 1
                y = x.to(choose.choice([peer, near, sibling]))
                z = (y * 2).to(session)
                total = session.submit(lambda _, a: a.sum(), z)
                assert np.array_equal(y.get(20), data + 10)
                assert np.array_equal(z.get(20), 2 * data + 20)
                assert total.result(20) == (2 * data + 20).sum()
                got_through.set()


@pytest.mark.timeout(900)
def test_kills_under_load_leave_no_hang_no_wrong_result_and_nothing_behind(watch, slow):
    def held():
        return Counter([*watch.descriptors(), *watch.segments(), *threading.enumerate()])

    gc.collect()
    before = held()
    kills, choose, pids = 200 if slow else 10, random.Random(0), []
    got_through, finished = events = threading.Event(), threading.Event()
    rt = ta.Runtime()
    device = rt.spawn("cpu", placement="process", max_restarts=kills)
    expect_losses(device)
    peer, near = (rt.spawn("cpu", placement=each).session() for each in ("process", "thread"))
    with ThreadPoolExecutor(2) as pool:
        loads = [pool.submit(churn, device, peer, near, seed, *events) for seed in range(2)]
        try:
            while len(pids) < kills and not any(load.done() for load in loads):
                time.sleep(0.005)
                if (pid := device.pid) not in (None, *pids):
                    time.sleep(choose.choice([0, 0.02, 0.3]) * choose.random())
                    os.kill(pid, signal.SIGKILL)
                    pids.append(pid)
            got_through.wait(20)
        finally:
            finished.set()
        for load in loads:
            load.result(60)
    assert got_through.is_set()
    pids.append(peer.device.pid)
    with contextlib.suppress(ta.DeviceLost):  # Work that was lost unseen.
        rt.close()
    gc.collect()
    assert [pid for pid in pids if watch.state(pid)] == []
    assert not held() - before  # What earlier tests left may have gone meanwhile.
