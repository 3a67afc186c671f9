"""A caller's thread may stop anywhere, by Ctrl-C or a fork. No session may then wait for it."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import pytest
from loop_cases import Case

import tensact as ta
from tensact.backends.cuda import allocation, backend, generated, pinned
from tensact.tensors import ops

WAIT = 20
VALUES = np.arange(4.0)


@contextlib.contextmanager
def stopping_at_each_line(module, action):
    """This thread runs `action` when it first reaches each line of `module`."""
    seen, outer = set(), sys.gettrace()

    def trace(frame, event, _):
        if Path(frame.f_code.co_filename).parts[-2:] != Path(module.__file__).parts[-2:]:
            return None
        if event == "line" and frame.f_lineno not in seen:
            seen.add(frame.f_lineno)
            action()
        return trace

    sys.settrace(trace)
    try:
        yield seen
    finally:
        sys.settrace(outer)


def use_all_that_is_shared(session):
    """The pools and their retry, staging buffers, and a loop that is not yet compiled."""
    with pytest.raises(ta.OutOfMemory):
        session.zeros((1 << 20,), np.float64)
    generated._compiled.clear()
    case = Case(VALUES.shape)
    negated = case.store(case.apply(ops.NEGATIVE, case.load(VALUES)))
    case.run(session)
    np.testing.assert_array_equal(negated, -VALUES)


@pytest.mark.parametrize("module", [allocation, backend, generated, pinned])
def test_sessions_go_on_wherever_a_caller_stops(double, rt, monkeypatch, module):
    monkeypatch.setattr(generated, "_compiled", set())
    double.capacity = 1 << 20
    shared = backend.CudaBackend()
    device = rt.spawn(shared)

    def whole_session():
        s = device.session(timeout=WAIT)
        s.submit(use_all_that_is_shared).result(WAIT)
        s.close(WAIT)
        generated._compiled.clear()  # The caller is to compile its loop too.

    with stopping_at_each_line(module, whole_session) as lines:
        backend.CudaBackend()
        shared.with_backend_session(use_all_that_is_shared)
    assert len(lines) > 10
