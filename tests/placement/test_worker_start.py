"""A worker starts from any kind of app, opens no port, and does nothing while idle."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import threadpoolctl

import tensact as ta

APP = """
print("top level")
FACTOR = 3

class Point:
    def __init__(self, x):
        self.x = x

with ta.Runtime() as rt:
    s = rt.spawn("cpu", placement="process").session()
    point = s.submit(lambda _, a: Point(FACTOR * a.sum()), s.ones(4)).result(20)
    print(type(point) is Point, point.x, s.submit(lambda _: os.getppid()).result(20) == os.getpid())
"""
PRINTED = ["top level", "True 12.0 True"]


@pytest.mark.parametrize("as_script", [True, False], ids=["unguarded script", "python -c"])
def test_the_apps_main_module_runs_once(python, as_script):
    assert python(APP, as_script=as_script) == PRINTED


def test_a_notebook_has_no_file_no_real_streams_and_a_running_loop(python):
    printed = python(f"""
        import asyncio, io, sys, types

        async def run_cell():
            exec(compile({APP!r}, "<cell-1>", "exec"), vars(notebook))

        notebook = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(notebook).update(os=os, ta=ta)
        sys.argv, sys.stdin, sys.stdout = ["kernel", "-f", "kernel.json"], None, io.StringIO()
        asyncio.run(run_cell())
        sys.__stdout__.write(sys.stdout.getvalue())
    """)
    assert printed == PRINTED


def test_a_folder_added_to_the_path_later_reaches_the_worker(far, tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("def answer(_):\n    return 42\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert far.submit(__import__("late_module").answer).result(20) == 42


def test_a_worker_outlives_the_thread_that_spawned_it(rt, watch, eventually):
    devices = []
    thread = threading.Thread(target=lambda: devices.append(rt.spawn("cpu", placement="process")))
    thread.start()
    thread.join(20)
    eventually(lambda: not watch.state(f"self/task/{thread.native_id}"))
    assert devices[0].session().ones(2).sum().item() == 2
    assert rt.stats().devices[0].restarts == 0


def test_the_only_sockets_are_unnamed_unix_pairs(rt, watch):
    before = watch.descriptors()
    worker = rt.spawn("cpu", placement="process")
    assert worker.session().ones(1 << 18).get(20).all()
    added = {*watch.descriptors(), *watch.descriptors(worker.pid)} - {*before}
    inodes = {target[8:-1] for target in added if target.startswith("socket:")}
    # Linux gives this table in pages, and skips a row if another process closes a socket meanwhile.
    tables = "".join(Path("/proc/net/unix").read_text() for _ in range(5))
    rows = [line.split() for line in tables.splitlines()]
    unnamed = {row[6] for row in rows if len(row) == 7}
    assert len(inodes) == 4  # The link's own, and the session's line.
    assert inodes <= unnamed


def test_a_failed_spawn_says_why_and_leaves_nothing(rt, watch, eventually, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    before = watch.descriptors()
    with pytest.raises(ta.TensactError, match=r"(?i)cuda") as caught:
        rt.spawn("cuda:0", placement="process")
    assert not isinstance(caught.value, ta.DeviceLost)
    eventually(lambda: not rt.stats().devices and set(watch.descriptors()) <= set(before))


def test_a_system_without_unix_sockets_is_told_so(python):
    printed = python("""
        import socket

        del socket.AF_UNIX, socket.CMSG_SPACE
        try:
            ta.Runtime().spawn("cpu", placement="process")
        except ta.Unsupported as error:
            print(error)
    """)
    assert printed == ["spawn: process placement needs Unix sockets"]


@pytest.mark.usefixtures("patient_link")
def test_a_worker_that_dies_as_it_starts_fails_the_spawn(rt):
    class Fatal(ta.CpuBackend):
        def __reduce__(self):
            return os._exit, (9,)

    with pytest.raises(ta.DeviceLost, match="exited with code 9"):
        rt.spawn(Fatal(), placement="process")


def test_a_spawn_that_times_out_leaves_nothing(rt, watch, eventually):
    class Stuck(ta.CpuBackend):
        def __reduce__(self):
            return time.sleep, (600,)

    before = watch.descriptors()
    with pytest.raises(TimeoutError):
        rt.spawn(Stuck(), placement="process", timeout=0.1)
    eventually(lambda: not rt.stats().devices and set(watch.descriptors()) <= set(before))


def test_close_lets_a_back_end_leave_its_scope(rt, tmp_path):
    class Tidy:
        def with_backend_session(self, fn):
            ta.CpuBackend().with_backend_session(fn)
            time.sleep(0.02)  # Longer than a worker takes to exit.
            (tmp_path / "left").touch()

    with rt.spawn(Tidy(), placement="process") as device:
        session = device.session()
        session.ones(1)
    assert (tmp_path / "left").exists()


def test_threads_sets_the_workers_blas_and_not_the_apps(rt, monkeypatch):
    def counts(_=None):
        libraries = threadpoolctl.threadpool_info()
        return {each["num_threads"] for each in libraries if each["user_api"] == "blas"}

    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    before = counts()
    session = rt.spawn("cpu", placement="process", threads=1).session()
    assert session.submit(counts).result(20) == {1}
    assert counts() == before


def test_no_thread_of_an_idle_runtime_wakes(worker, far, watch, eventually):
    assert far.ones(1 << 18).get(20).all()
    ours = [each.native_id for each in threading.enumerate() if each.name.startswith("tensact")]

    def switches():
        app = watch.switches("self")
        return [app.get(thread) for thread in ours], watch.switches(worker.pid)

    def is_still():
        before = switches()
        time.sleep(1.1)
        return switches() == before

    assert ours
    eventually(is_still)


def test_the_apps_default_socket_timeout_does_not_reach_the_link(python):
    source = """
        import socket
        socket.setdefaulttimeout(1e-3)
        with ta.Runtime() as rt:
            print(rt.spawn("cpu", placement="process").session().arange(3).get())
    """
    assert python(source) == ["[0 1 2]"]


STANDARD_DESCRIPTORS = """
import os, sys, numpy as np, tensact as ta

def strays(*_):
    links = [f"/proc/self/fd/{number}" for number in range(3)]
    targets = [os.readlink(link) for link in links if os.path.lexists(link)]
    return [target for target in targets if target != os.devnull]

with ta.Runtime() as rt:
    s = rt.spawn("cpu", placement="process", timeout=20).session()
    x = s.tensor(np.ones(1 << 18))
    s.submit(lambda _: print("text", flush=True) or os.write(2, b"bytes")).result(20)
    outcome = x.sum().item(), strays(), s.submit(strays).result(20)
with open(sys.argv[1], "w") as file:
    file.write(repr(outcome))
"""


@pytest.mark.parametrize("closed", ["<&-", ">&-", "<&- >&- 2>&-"])
def test_an_app_whose_standard_descriptors_are_closed(tmp_path, closed):
    command = f'exec "$@" </dev/null >/dev/null 2>&1 {closed}'
    app = [sys.executable, "-c", STANDARD_DESCRIPTORS, tmp_path / "outcome"]
    subprocess.run(["sh", "-c", command, "sh", *app], check=True, timeout=60)
    assert (tmp_path / "outcome").read_text() == "(262144.0, [], [])"


def test_a_worker_has_the_apps_interpreter_flags():
    source = """if True:
        import sys, tensact as ta
        def flags(*_):
            return sys.flags.optimize, sys.warnoptions, sys._xoptions
        with ta.Runtime() as rt:
            print(rt.spawn(placement="process").session().submit(flags).result(20))
    """
    flags = ["-O", "-Wignore::FutureWarning", "-Xint_max_str_digits=999", "-Xown"]
    printed = subprocess.check_output([sys.executable, *flags, "-c", source], text=True, timeout=60)
    expected = 1, ["ignore::FutureWarning"], {"int_max_str_digits": "999", "own": True}
    assert printed == f"{expected}\n"


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("executable", "")])
def test_an_app_with_no_interpreter_to_start_is_told_so(rt, monkeypatch, name, value):
    monkeypatch.setattr(sys, name, value, raising=False)
    with pytest.raises(ta.Unsupported, match="frozen or embedded"):
        rt.spawn("cpu", placement="process")
