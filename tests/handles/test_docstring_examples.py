"""The main public calls have an example in their docstring, and it gives what it shows."""

import doctest

import numpy as np
import pytest

import tensact as ta

CALLS = [
    ta.Runtime,
    ta.Runtime.spawn,
    ta.Device.session,
    ta.Session.tensor,
    ta.Session.submit,
    ta.Session.sync,
    ta.Session.call,
    ta.Session.load,
    ta.Tensor.get,
    ta.Tensor.to,
    ta.save,
    ta.Batcher,
    ta.collectives.broadcast,
    ta.collectives.all_gather,
    ta.collectives.all_reduce,
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__qualname__)
def test_the_example_runs(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    with ta.Runtime() as rt:
        device = rt.spawn("cpu")
        names = {"np": np, "ta": ta, "rt": rt, "device": device}
        names |= {"s": device.session(), "other": device.session()}
        example = doctest.DocTestParser().get_doctest(call.__doc__, names, call.__name__, None, 0)
        failed, attempted = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert attempted
    assert not failed, "".join(report)
