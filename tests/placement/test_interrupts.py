"""Ctrl-C in the code that a caller shares with a worker's link leaves the session usable."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensact.actors.remote import segments


def is_interrupted(call, module, step):
    """Raises KeyboardInterrupt before that bytecode of `module`, if `call` gets so far."""
    steps = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename != module.__file__:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for this as tracing starts.
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


# The interrupt may come as an abandoned generator is closed, where Python can only report it.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_upload_may_be_interrupted_anywhere_in_the_pool(rt, far, traffic):
    data, interrupts = np.arange(1 << 14), 0
    for step in range(400):
        interrupts += is_interrupted(lambda: far.tensor(data), segments, step)
        assert (far.full(1 << 14, step).get(20) == step).all()
    assert 50 < interrupts < 400
    assert traffic.inline_bytes == 0
    rt.close(20)


def test_a_caller_who_starts_a_trace_never_takes_the_links_lock(rt, far, tmp_path):
    with ThreadPoolExecutor(1) as caller, far._mailbox.link._channel._lock:
        trace = caller.submit(rt.trace, tmp_path / "trace.json").result(20)
    with trace:
        far.negative(far.ones(3)).get(20)
    assert "negative" in trace.path.read_text()
