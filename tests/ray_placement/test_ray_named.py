"""A named device on Ray serves several drivers, and lives for as long as any of them uses it."""

import contextlib
import os
import select
import signal
import subprocess
import sys

import pytest
from loopback_cluster import on

import tensact as ta
from tensact.actors.remote import ray_named_link
from tensact.actors.remote.ray_options import require_same_options

PATIENCE = 30
# It evaluates each line of its input, and prints the value or the error's type and text.
DRIVER = """
import logging, sys, tensact as ta
from tensact.actors.remote import ray_named_link
logging.getLogger("tensact").setLevel(logging.ERROR)
rt = ta.Runtime()
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except ta.TensactError as error:
        print(type(error).__name__, error, flush=True)
"""


class Driver:
    def __init__(self, process):
        self.process = process

    def tell(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def answer(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0]
        return self.process.stdout.readline().strip()

    def ask(self, expression):
        self.tell(expression)
        return self.answer()


@pytest.fixture
def start_driver(ray_cluster):
    with contextlib.ExitStack() as stack:

        def start():
            command = [sys.executable, "-c", ray_cluster.join_source + DRIVER]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(process.kill)
            return Driver(process)

        yield start


@pytest.fixture
def new_app(ray_cluster):
    """To a named device, each runtime is an app."""
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(ta.Runtime())


def spawning(name):
    return f"(device := rt.spawn(placement='ray', name={name!r})).pid"


def names(ray):
    actors = ray.util.list_named_actors(all_namespaces=True)
    return [actor["name"] for actor in actors if actor["namespace"] == "tensact"]


def is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def storages(session):
    def count(_):
        import gc

        return sum(type(each).__name__ == "Storage" for each in gc.get_objects())

    return session.submit(count).result(PATIENCE)


def test_drivers_share_a_device_through_its_whole_life(ray, rt, start_driver, eventually):
    first, second = drivers = start_driver(), start_driver()
    assert [driver.ask("'ready'") for driver in drivers] == ["ready"] * 2
    for driver in drivers:  # At the same instant.
        driver.tell(spawning("life"))
    (pid,) = {int(driver.answer()) for driver in drivers}
    for driver, entry in zip(drivers, "ab", strict=True):
        driver.ask("(notes := device.host(lambda s: [], name='notes'))")
        assert driver.ask(f"notes.append({entry!r}).result()") == "None"
    device = rt.spawn(placement="ray", name="life")
    notes, session = device.host(lambda s: 1 / 0, name="notes"), device.session()
    assert (device.pid, notes.copy().result(PATIENCE)) == (pid, ["a", "b"])

    # Whichever driver started it, it outlives both. What a killed one held is freed.
    base = storages(session)
    assert first.ask("(kept := device.session().ones(1000)).sum().item()") == "1000.0"
    assert storages(session) > base
    first.process.kill()
    eventually(lambda: storages(session) == base)
    second.ask("rt.close()")
    assert (device.pid, notes.copy().result(PATIENCE)) == (pid, ["a", "b"])

    # The last app is killed.
    second.ask("(rt := ta.Runtime())")
    assert second.ask(spawning("life")) == str(pid)
    device.close()
    assert second.ask("device.session().ones(2).sum().item()") == "2.0"
    second.process.kill()
    eventually(lambda: is_gone(pid) and names(ray) == [])


def test_a_killed_device_comes_back_once_with_its_options(rt, new_app, eventually):
    options = {"runtime_env": {"env_vars": {"COLOUR": "green"}}}
    starter = rt.spawn(placement="ray", name="phoenix", ray_options=options)
    devices = [new_app().spawn(placement="ray", name="phoenix") for _ in range(2)]
    lists = [device.host(lambda s: [os.environ["COLOUR"]], name="list") for device in devices]
    pid, session = starter.pid, devices[0].session()
    starter.close()
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(ta.DeviceLost):
        session.ones(1).get(PATIENCE)
    eventually(lambda: all(device.pid not in (None, pid) for device in devices))
    lists[0].append("new").result(PATIENCE)
    assert lists[1].copy().result(PATIENCE) == ["green", "new"]


def test_only_a_long_silence_costs_an_app_its_lease(rt, start_driver, eventually, monkeypatch):
    driver = start_driver()
    device = rt.spawn(placement="ray", name="lease")
    session = device.session()
    base = storages(session)
    driver.ask("setattr(ray_named_link, 'LEASE_SECONDS', 2.0)")
    assert driver.ask(spawning("lease")) == str(device.pid)
    assert driver.ask("(kept := device.session().ones(3)).sum().item()") == "3.0"

    def pause(pid, seconds):
        os.kill(pid, signal.SIGSTOP)
        select.select([], [], [], seconds)
        os.kill(pid, signal.SIGCONT)

    pause(driver.process.pid, 0.3)
    pause(device.pid, 2.2)  # The app is not to blame for this one.
    assert driver.ask("kept.sum().item()") == "3.0"

    os.kill(driver.process.pid, signal.SIGSTOP)
    eventually(lambda: storages(session) == base)
    os.kill(driver.process.pid, signal.SIGCONT)
    assert driver.ask("kept.sum().item()").startswith("DeviceLost")
    assert driver.ask("device.session().ones(2).sum().item(), device.pid") == f"(2.0, {device.pid})"


def test_many_apps_stay_idle_and_a_bad_packet_harms_only_its_own(new_app, monkeypatch):
    monkeypatch.setattr(ray_named_link, "LEASE_SECONDS", 1000.0)  # So that no call ends by itself.
    devices = [new_app().spawn(placement="ray", name="crowd") for _ in range(20)]
    sessions = [device.session() for device in devices]
    kept = [session.full(2, number) for number, session in enumerate(sessions)]
    sessions[0].sync()
    sessions[0]._mailbox.link.post(b"\xc1")
    with pytest.raises(ta.DeviceLost, match="bad packet"):
        sessions[0].submit(lambda _: select.select([], [], [], 1)).result(PATIENCE)
    assert [x.get(PATIENCE)[0] for x in kept[1:]] == list(range(1, 20))
    assert devices[0].session().ones(2).sum().item() == 2
    assert len({device.pid for device in devices}) == 1
    large = sessions[1].ones(100_000).to(sessions[2])
    assert large.get(PATIENCE).sum() == 100_000


def test_conflicts_are_refused_and_end_with_the_device(rt, new_app, monkeypatch):
    device = rt.spawn(placement="ray", name="strict", ray_options=on("far"), threads=1)
    for options, message in (
        ({"ray_options": on("near")}, "resources={'far': 0.001}, but this app asked for resources"),
        ({"threads": 2}, "threads=1, but this app asked for threads=2"),
        ({"ray_options": {"namespace": "mine"}}, "cannot set namespace"),
        ({"ray_options": {"num_gpu": 1}}, "num_gpu"),
    ):
        with pytest.raises(ta.InvalidArgument, match=message):
            new_app().spawn(placement="ray", name="strict", **options)
    with monkeypatch.context() as patch:
        patch.setattr(ray_named_link, "__version__", "0.0.0")
        with pytest.raises(ta.RuntimeStateError, match=rf"Tensact {ta.__version__}, .* 0\.0\.0"):
            new_app().spawn(placement="ray", name="strict")
    pid = device.pid
    assert device.session().ones(1).item() == 1
    device.close()
    assert rt.spawn(placement="ray", name="strict", ray_options=on("near")).pid != pid


def test_a_request_that_no_node_can_meet_frees_its_name(ray, rt):
    with pytest.raises(TimeoutError):
        rt.spawn(placement="ray", name="unplaced", ray_options=on("nowhere"), timeout=0.5)
    rt.close()
    assert "unplaced" not in names(ray)


def test_options_are_compared_by_value_and_an_environment_is_not_shown():
    class Strategy:
        def __init__(self, node):
            self.node = node

    running = {"scheduling_strategy": Strategy("a"), "runtime_env": {"env_vars": {"KEY": "secret"}}}
    require_same_options("x", running, {"scheduling_strategy": Strategy("a")})
    for asked in ({"scheduling_strategy": Strategy("b")}, {"runtime_env": {}}):
        with pytest.raises(ta.InvalidArgument, match=next(iter(asked))) as caught:
            require_same_options("x", running, asked)
        assert "secret" not in str(caught.value)
