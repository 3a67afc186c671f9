"""When a device restarts, its objects are built again, and their handles stay good."""

import os
import signal

import pytest

import tensact as ta
from tensact.actors.core.address import lose_device
from tensact.device import slot_of

PATIENCE = 20


def kill(device):
    if device.pid == os.getpid():
        lose_device(slot_of(device).address, "it fell off the bus")
    else:
        os.kill(device.pid, signal.SIGKILL)


def test_calls_in_flight_are_lost_and_later_ones_wait(rt, device, notebook, gate):
    book = device.host(notebook)
    stream = book.count()
    next(stream)
    running, waiting = book.run(gate.pass_through), book.note("lost")
    gate.reached()
    kill(device)
    assert isinstance(running.exception(PATIENCE), ta.DeviceLost)
    later = book.note("kept")
    gate.open()
    assert isinstance(waiting.exception(PATIENCE), ta.DeviceLost)
    with pytest.raises(ta.DeviceLost):
        list(stream)
    assert (later.result(PATIENCE), book.notes.result(PATIENCE)) == (1, ["kept"])
    (stats,) = rt.stats().devices[0].actors
    assert (stats.ready, stats.restarts, stats.failed_calls) == (True, 1, 3)


def test_factories_run_again_in_order(rt, device, tmp_path, gate, eventually):
    log, hold = tmp_path / "log", gate.pass_through

    def factory(name):
        def build(s):
            if name == "a" and log.exists():
                hold()
            with open(log, "a") as file:
                file.write(name)
            return [name]

        return build

    handles = [device.host(factory(name)) for name in "abc"]
    kill(device)
    gate.reached()
    assert [actor.ready for actor in rt.stats().devices[0].actors] == [False] * 3
    futures = [handle.pop() for handle in reversed(handles)]
    gate.open()
    assert [future.result(PATIENCE) for future in futures] == ["c", "b", "a"]
    assert log.read_text() == "abcabc"


def test_a_factory_that_keeps_failing_takes_the_device_down(rt, placement, tmp_path, eventually):
    def build_once(s):
        (tmp_path / "built").touch(exist_ok=False)
        return []

    device = rt.spawn(placement=placement, max_restarts=2)
    events, items = [], device.host(build_once)
    device.watch(events.append)
    kill(device)
    eventually(lambda: events)
    with pytest.raises(ta.DeviceLost, match=r"FileExistsError.*stays down"):
        items.copy().result(3 * PATIENCE)


def test_a_factory_that_ends_its_worker_fails_the_host_call(rt):
    device = rt.spawn(placement="process")
    with pytest.raises(ta.DeviceLost, match="exited with code 7"):
        device.host(lambda s: os._exit(7))
    assert device.host(lambda s: [1]).pop().result(PATIENCE) == 1
