import os
import threading
from contextlib import contextmanager

import numpy as np

import tensact as ta
from tensact.testing import steps
from tensact.testing.stress import Options, stress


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


def test_an_honest_wrapper_is_clean():
    assert stress(Options(0.5, device=Wrapping(ta.BackendSession)))["faults"] == []


def test_one_wrong_bit_is_caught_with_its_seed_and_program():
    summary = stress(Options(1, seed=7, device=Wrapping(OffByOneBit)))
    assert not summary["ok"]
    fault = summary["faults"][0]
    assert "but NumPy gives" in fault["message"]
    assert fault["seed"][0] == 7
    assert any("mul(" in line or " * " in line for line in fault["program"])


def test_leaked_tensors_threads_and_descriptors_are_caught(monkeypatch):
    release, first = threading.Event(), threading.Lock()
    thread, kept = threading.Thread(target=release.wait, name="planted"), []

    def leak(p, x):
        if first.acquire(blocking=False):
            kept.extend([os.open(os.devnull, os.O_RDONLY), x.tensor.session.ones((9,))])
            thread.start()

    monkeypatch.setattr(steps, "STEPS", {leak: 1})
    try:
        summary = stress(Options(0.3, leak_seconds=0.3))
    finally:
        release.set()
        os.close(kept[0])
    messages = " ".join(f["message"] for f in summary["faults"] if f["kind"] == "leaks")
    for expected in ("1 tensors", "thread planted", "descriptors"):
        assert expected in messages
