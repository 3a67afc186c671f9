"""Workers die with their app, do not hear its Ctrl-C, and are not disturbed by its forks."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

STATES = {
    "idle": "print(device.pid, flush=True)",
    "holding the GIL": "s.submit(lambda _: print(os.getpid()) or sum(range(1 << 60)))",
    "frozen": "os.kill(device.pid, signal.SIGSTOP); print(device.pid, flush=True)",
}


@pytest.mark.parametrize("state", STATES)
def test_a_worker_dies_with_its_parent(watch, eventually, state):
    source = (
        "import os, signal, time, tensact as ta\n"
        "device = ta.Runtime().spawn('cpu', placement='process')\n"
        f"s = device.session()\n{STATES[state]}\ntime.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as app:
        try:
            pid = int(app.stdout.readline())
        finally:
            app.kill()
    try:
        eventually(lambda: watch.state(pid) in ("", "Z"))
    except AssertionError:
        os.kill(pid, signal.SIGKILL)
        raise


def test_ctrl_c_reaches_the_app_alone(python):
    printed = python("""
        import signal, time

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with ta.Runtime() as rt:
            x = rt.spawn("cpu", placement="process").session().ones(2)
            try:
                os.killpg(os.getpid(), signal.SIGINT)  # As a terminal does, to the app's group.
                time.sleep(20)
            except KeyboardInterrupt:
                print(x.sum().item(), rt.stats().devices[0].restarts)
    """)
    assert printed == ["2.0 0"]


def test_inherited_handles_raise_and_the_parent_carries_on(python):
    printed = python("""
        import signal, sys, warnings

        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.
        with ta.Runtime() as rt:
            device = rt.spawn("cpu", placement="process")
            s, near = device.session(), rt.spawn("cpu").session()
            x = s.tensor(np.ones(1 << 20))
            s.sync()
            os.mkfifo("gate")
            pending = s.submit(lambda _: os.close(os.open("gate", os.O_RDONLY)))
            if not (child := os.fork()):
                signal.alarm(30)
                uses = [x.get, s.sync, pending.result, device.session, rt.spawn, near.sync]
                uses += [lambda: x + 1, lambda: x.to(near), lambda: s.tensor(np.zeros(1 << 20))]
                for use in [*uses, lambda: device.watch(print)]:
                    try:
                        use()
                    except ta.RuntimeStateError as error:
                        print("forked" in str(error))
                with open("/proc/self/maps") as maps:
                    print("memfd:tensact" not in maps.read())
                with ta.Runtime() as own:
                    print(own.spawn("cpu", placement="process").session().ones(1).item() == 1)
                sys.exit()
            _, status = os.waitpid(child, 0)
            os.close(os.open("gate", os.O_WRONLY))
            print(status, x.sum().item(), rt.stats().devices[0].restarts)
    """)
    assert printed == ["True"] * 12 + ["0 1048576.0 0"]


def test_a_worker_outlasts_sigterm_from_its_first_moment(rt, monkeypatch):
    class Signalled(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            os.kill(self.pid, signal.SIGTERM)

    monkeypatch.setattr(subprocess, "Popen", Signalled)
    session = rt.spawn("cpu", placement="process").session()
    x = session.ones(2)
    session.submit(lambda _: os.kill(os.getpid(), signal.SIGTERM)).result(20)
    assert (x.sum().item(), rt.stats().devices[0].restarts) == (2, 0)


def test_what_a_worker_starts_can_be_terminated_at_once(far):
    def terminate_children(_):
        with subprocess.Popen(["sleep", "10"]) as program:
            program.terminate()
        fork = multiprocessing.get_context("fork").Process
        children = [fork(target=time.sleep, args=[10]) for _ in range(3)]
        for child in children:
            child.start()
            child.terminate()
        return [program.returncode, *(child.join() or child.exitcode for child in children)]

    assert far.submit(terminate_children).result(60) == [-signal.SIGTERM] * 4
