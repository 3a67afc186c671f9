"""The sender runs each op's rule, and back ends only compute."""

import numpy as np
import pytest

import tensact as ta
from tensact.tensors.ops import OPS

WRONG = {
    "broadcast": (lambda s, x: x + x[:2], ta.ShapeMismatch, r"add.*2"),
    "matmul": (lambda s, x: x @ x[:2], ta.ShapeMismatch, "matmul"),
    "vdot": (lambda s, x: s.vdot(x, np.ones(4, "f4")), ta.DTypeMismatch, "float64.*float32"),
    "overlap": (lambda s, x: s.axpby(1, x[:3], 1, x[1:]), ta.InvalidArgument, "overlap"),
    "out": (lambda s, x: s.add(x, x, out=x[:2]), ta.ShapeMismatch, "out"),
    "index": (lambda s, x: x[4], ta.InvalidArgument, "4"),
    "axis": (lambda s, x: s.sum(x, 1), ta.ValidationError, "sum"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_request_raises_at_the_call_and_queues_nothing(session, gate, stats_of, case):
    request, error, words = WRONG[case]
    x = session.arange(4.0)
    held = gate(session)
    pending = stats_of(session).pending_ops
    with pytest.raises(error, match=words):
        request(session, x)
    assert stats_of(session).pending_ops == pending
    held.open()
    session.sync()
    np.testing.assert_array_equal(x.get(), np.arange(4.0))


def test_the_output_spec_is_known_before_the_op_runs(session, gate):
    gate(session)
    y = session.ones((2, 1), "int8") / session.ones(3, "float32")
    expected = np.ones((2, 1), "int8") / np.ones(3, "float32")
    assert (y.shape, y.dtype, y.size, y.done()) == (expected.shape, expected.dtype, 6, False)


def test_every_op_in_the_table_is_a_back_end_method():
    assert [name for name in OPS if not hasattr(ta.BackendSession, name)] == []


def test_a_back_end_is_held_to_the_rule(rt):
    class Short(ta.BackendSession):
        def zeros(self, shape, dtype):
            return np.zeros(1, dtype)

    class Backend:
        def with_backend_session(self, fn):
            return fn(Short())

    session = rt.spawn(Backend()).session()
    with pytest.raises(ta.BackendError, match=r"float64\[1\].*float64\[3\]"):
        session.zeros(3).get()
    with pytest.raises(ta.Unsupported, match="ones"):
        session.ones(3).get()
