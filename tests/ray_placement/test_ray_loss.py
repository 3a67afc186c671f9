"""Losing an actor or a node loses its devices, and nothing else."""

import os
import signal
import threading
import time

import pytest
from loopback_cluster import on

import tensact as ta


def wait_for_exit(pid):
    deadline = time.monotonic() + 30
    with pytest.raises(ProcessLookupError):  # noqa: PT012
        while time.monotonic() < deadline:
            os.kill(pid, 0)
            time.sleep(0.01)


@pytest.mark.parametrize("killer", ["signal", "ray"])
def test_a_killed_actor_is_lost_and_restarted(ray, rt, killer):
    restarted, options = threading.Event(), {"name": f"killed by {killer}"}
    device = rt.spawn(placement="ray", ray_options=options, on_restart=lambda _: restarted.set())
    session, pid = device.session(), device.pid
    x, stuck = session.ones(2), session.submit(lambda _: time.sleep(600))
    if killer == "signal":
        os.kill(pid, signal.SIGKILL)
    else:
        ray.kill(ray.get_actor(options["name"]))
    for wait in (stuck.result, x.get):
        with pytest.raises(ta.DeviceLost, match="Ray actor"):
            wait(20)
    assert restarted.wait(20)
    assert device.session().ones(2).sum().item() == 2
    assert (device.pid != pid, rt.stats().devices[0].restarts) == (True, 1)


def test_a_lost_node_fails_its_device_and_its_payloads_alone(ray_cluster, rt, spawn_on, tmp_path):
    ray_cluster.add_node("doomed", num_cpus=0)
    device = rt.spawn("cpu", placement="ray", ray_options=on("doomed"))
    source, survivor = device.session(), spawn_on("near")
    target, bystander = survivor.session(), survivor.session()
    os.mkfifo(gate := tmp_path / "gate")
    target.submit(lambda _: gate.read_bytes())
    try:
        stranded = source.ones(100_000).to(target)
        source.sync(20)
        stuck = source.submit(lambda _: time.sleep(600))
        unsent = source.ones(1).to(target)
        ray_cluster.kill_node("doomed")
    finally:
        gate.write_bytes(b"")
    assert bystander.ones(1).get(20) == 1
    for wait in (stuck.result, stranded.get, unsent.get):
        with pytest.raises(ta.DeviceLost):
            wait(60)
    assert target.ones(1).item() == 1

    ray_cluster.add_node("doomed", num_cpus=0)
    try:
        assert device.session().ones(2).sum().item() == 2
        # Until Ray knows that the node is dead, it may place a restart there, which dies too.
        assert [each.restarts > 0 for each in rt.stats().devices] == [True, False]
        device.close()
    finally:
        ray_cluster.kill_node("doomed")


@pytest.mark.parametrize("frozen", [False, True])
def test_close_ends_the_actor_and_the_links_thread(spawn_on, frozen):
    device = spawn_on("far")
    session, pid = device.session(), device.pid
    if frozen:
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(TimeoutError):
            session.tensor([0.0] * 1_000_000).get(0.1)
        with pytest.raises(TimeoutError):
            device.close(timeout=0.1)
    else:
        device.close()
    wait_for_exit(pid)
    assert [thread.name for thread in threading.enumerate() if "ray-link" in thread.name] == []


def test_an_actor_ends_with_a_killed_app(ray_cluster, run_script):
    source = """
        import os
        device = ta.Runtime().spawn("cpu", placement="ray")
        print(device.pid, flush=True)
        os._exit(0)
    """
    (pid,) = run_script(source, ray_cluster.join_source)
    wait_for_exit(int(pid))


def test_a_forked_child_is_refused_and_leaves_the_actor_alone(ray_cluster, run_script):
    source = """
        import os, warnings
        with ta.Runtime() as rt:
            x = rt.spawn("cpu", placement="ray").session().ones(1)
            x.get(20)
            with warnings.catch_warnings(action="ignore"):
                child = os.fork()
            if not child:
                try:
                    x.get(20)
                except ta.RuntimeStateError as error:
                    print("forked" in str(error), flush=True)
                os._exit(0)
            print(os.waitpid(child, 0)[1], x.item())
    """
    assert run_script(source, ray_cluster.join_source) == ["True", "0 1.0"]
