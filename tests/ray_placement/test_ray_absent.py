"""Without the app's Ray there is an error, and never a new cluster."""

from importlib.util import find_spec

import pytest

SPAWN = """
    with ta.Runtime() as rt:
        try:
            rt.spawn("cpu", placement="ray")
        except ta.TensactError as error:
            print(type(error).__name__, error)
"""


def test_ray_is_not_installed(run_script):
    (line,) = run_script('\n    sys.modules["ray"] = None' + SPAWN)
    assert line.startswith("Unsupported")
    assert "tensact[ray]" in line


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_ray_is_not_initialised(run_script):
    (line,) = run_script(SPAWN, "import ray\n")
    assert line.startswith("RuntimeStateError")
    assert "ray.init()" in line


def test_shutting_ray_down_loses_idle_and_busy_devices(ray_cluster, run_script):
    source = """
        import logging, threading, time

        logging.getLogger("tensact").setLevel(logging.ERROR)  # Each loss is a warning.

        def outcome(use):
            try:
                use()
            except ta.TensactError as error:
                print(type(error).__name__)

        def stream():
            while True:
                busy.ones(100_000).get(20)
                started.set()

        with ta.Runtime() as rt:
            device = rt.spawn("cpu", placement="ray", max_restarts=1)
            idle, busy = device.session(), rt.spawn("cpu", placement="ray").session()
            stuck, started = idle.submit(lambda _: time.sleep(600)), threading.Event()
            streaming = threading.Thread(target=outcome, args=[stream])
            streaming.start()
            assert started.wait(20)
            ray.shutdown()
            streaming.join()
            outcome(lambda: stuck.result(20))
            outcome(lambda: rt.spawn("cpu", placement="ray"))
            print(rt.spawn("cpu").session().ones(1).item(), ray.is_initialized())
    """
    lines = run_script(source, ray_cluster.join_source)
    assert lines == ["DeviceLost", "DeviceLost", "RuntimeStateError", "1.0 False"]


def test_a_shutdown_waits_for_a_call_that_is_under_way(ray_cluster, run_script):
    source = """
        import threading
        from tensact.actors.remote.ray_access import RayAccess

        access, shutdown = RayAccess.current, threading.Thread(target=ray.shutdown)
        with access.calling():
            shutdown.start()
            shutdown.join(2)
            print(shutdown.is_alive(), ray.get(ray.put(1)))
        shutdown.join()
        try:
            with access.calling():
                ray.put(1)
        except ta.RuntimeStateError as error:
            print(error)
    """
    assert run_script(source, ray_cluster.join_source) == ["True 1", "Ray was shut down"]


def test_a_ray_that_was_initialised_again_serves_only_new_devices(ray_cluster, run_script):
    source = f"""
        import logging

        logging.getLogger("tensact").setLevel(logging.ERROR)  # Each loss is a warning.
        ray.init = ray._private.worker.init
        with ta.Runtime() as rt:
            old = rt.spawn("cpu", placement="ray").session().ones(1)
            old.get(20)
            ray.shutdown()
            exec({ray_cluster.join_source!r})
            try:
                old.get(20)
            except ta.DeviceLost:
                print("lost")
            print(rt.spawn("cpu", placement="ray").session().ones(1).item())
    """
    assert run_script(source, ray_cluster.join_source) == ["lost", "1.0"]
