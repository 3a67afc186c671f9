import gc
import os
import re
import signal
import sys
import threading
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

import tensact as ta
from tensact.testing.stress import actions, leaks
from tensact.testing.stress.runner import Options, Run, stress


class OffByOneBit(ta.BackendSession):
    def multiply(self, *operands, **options):
        result = super().multiply(*operands, **options)
        if result.dtype.kind == "f":
            np.nextafter(result, np.inf, out=result)
        return result


class Wrapping(ta.CpuBackend):
    def __init__(self, wrapper):
        super().__init__()
        self.wrapper = wrapper

    @contextmanager
    def scope(self):
        with super().scope() as session:
            yield self.wrapper(session)


def stress_until(is_over, **options):
    """A run that ends once `is_over(summary)`, however long the machine takes to get there."""
    run = Run(Options(30, **options))
    return run.watch(lambda summary: is_over(summary) and run._stop.set())


def has_a_fault(summary):
    return not summary["ok"]


def test_an_honest_wrapper_is_clean():
    assert stress(Options(0.5, device=Wrapping(ta.BackendSession)))["faults"] == []


def test_one_wrong_bit_is_caught_with_its_seed_and_program():
    summary = stress_until(has_a_fault, seed=7, device=Wrapping(OffByOneBit))
    assert not summary["ok"]
    fault = summary["faults"][0]
    assert " is due (" in fault["message"]
    assert fault["seed"][0] == 7
    assert any("mul" in line or " * " in line for line in fault["program"])


def test_leaked_tensors_threads_and_descriptors_are_caught(monkeypatch):
    release, first = threading.Event(), threading.Lock()
    thread, kept = threading.Thread(target=release.wait, name="planted"), []

    def leak(p, x):
        if first.acquire(blocking=False):
            kept.extend([os.open(os.devnull, os.O_RDONLY), x.tensor.session.ones((9,))])
            thread.start()

    monkeypatch.setattr(actions, "ACTIONS", {leak: 1})
    try:
        summary = stress_until(lambda _: first.locked(), leak_seconds=0.3)
    finally:
        release.set()
        os.close(kept[0])
    messages = " ".join(f["message"] for f in summary["faults"] if f["kind"] == "leaks")
    for expected in ("1 tensor,", "thread planted", "more descriptor"):
        assert expected in messages


def test_a_descriptor_that_old_garbage_closes_hides_no_leak():
    class Cycle:
        def __init__(self):
            self.me = self
            weakref.finalize(self, os.close, os.open(os.devnull, os.O_RDONLY))

    gc.disable()
    try:
        Cycle()
        baseline = leaks.Baseline("thread")
    finally:
        gc.enable()
    with open(os.devnull):
        gc.collect()
        assert "1 more descriptor open" in baseline.growth()


def stress_with_one(monkeypatch, plant, is_over):
    """A run on worker processes, in which `plant` gets one session."""
    first = threading.Lock()

    def action(p, x):
        if first.acquire(blocking=False):
            plant(x.tensor.session)

    monkeypatch.setattr(actions, "ACTIONS", {action: 1})
    return stress_until(is_over, placement="process", leak_seconds=0.3)


@pytest.mark.skipif(sys.platform != "linux", reason="segments need memfd_create")
def test_leaks_in_a_worker_and_in_shared_memory_are_caught(monkeypatch):
    kept = []

    def leak_in_worker(_):
        os.open(os.devnull, os.O_RDONLY)
        threading.Thread(target=threading.Event().wait, name="planted", daemon=True).start()

    def leak(session):
        session.submit(leak_in_worker).result()
        kept.extend([session.ones(9), session._mailbox.link.stage(1 << 20)])

    summary = stress_with_one(monkeypatch, leak, lambda _: kept)
    messages = "\n".join(fault["message"] for fault in summary["faults"])
    for expected in (
        r"the worker of cpu#\d still holds 1 tensor\b",
        r"in the worker of cpu#\d, thread planted",
        r"in the worker of cpu#\d, 1 more descriptor open",
        "1 shared segment still in use",
        "shared segments are still open or mapped",
    ):
        assert re.search(expected, messages)


@pytest.mark.usefixtures("patient_link")
def test_a_worker_that_dies_fails_the_run(monkeypatch):
    def kill(session):
        os.kill(session.device.pid, signal.SIGKILL)

    summary = stress_with_one(monkeypatch, kill, has_a_fault)
    assert (summary["ok"], summary["hangs"]) == (False, 0)
    assert any("SIGKILL" in fault["message"] for fault in summary["faults"])


@pytest.mark.skipif(sys.platform != "linux", reason="processes are looked up in /proc")
def test_a_worker_counts_as_a_leak_until_it_is_gone(rt):
    device = rt.spawn("cpu", placement="process")
    watch, pid = leaks.WorkerWatch(device, "process"), device.pid
    assert f"process {pid}, is still there" in watch.survival()[0]
    device.close()
    assert watch.survival() == []
