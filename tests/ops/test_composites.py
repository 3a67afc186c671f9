"""An op that has only a composite works on every back end."""

import contextlib

import numpy as np
import pytest

import tensact as ta
from tensact.tensors.ops.checks import Outcome
from tensact.tensors.ops.definition import Kind, Op


def like_first(op, specs):
    return Outcome(specs[0].shape, specs[0].dtype)


TWICE_PLUS = Op(
    like_first, Kind.ELEMENTWISE, "twice_plus", composite=lambda s, x, y: s.add(s.add(x, x), y)
)
OUTER = Op(
    lambda op, specs: Outcome((*specs[0].shape, *specs[1].shape), specs[0].dtype),
    name="outer_product",
    composite=lambda s, x, y: s.multiply(s.reshape(x, (-1, 1)), y),
)
SUM_AND_GAP = Op(
    lambda op, specs: [like_first(op, specs)] * 2,
    name="sum_and_gap",
    composite=lambda s, x, y: (s.add(x, y), s.subtract(x, y)),
)


class Wrapper(ta.Backend):
    @contextlib.contextmanager
    def scope(self):
        with ta.CpuBackend().scope() as inner:
            yield ta.BackendSession(inner)


@pytest.fixture(params=["cpu", "lists", "wrapper", "cuda"])
def target(request, monkeypatch):
    for op in (TWICE_PLUS, OUTER, SUM_AND_GAP):

        def method(self, *operands, out=None, op=op):
            return self._apply(op, operands, (), out)

        monkeypatch.setattr(ta.BackendSession, op.name, method, raising=False)
    if request.param == "cuda":
        request.getfixturevalue("double")
    device = {"lists": ta.ListBackend(), "wrapper": Wrapper()}.get(request.param, request.param)
    with ta.Runtime() as rt:
        yield rt.spawn(device).session()


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32"])
def test_one_result_several_results_and_out(target, dtype):
    def same(tensor, values):
        np.testing.assert_array_equal(tensor.get(), np.array(values, dtype), strict=True)

    x, y = target.tensor([2, 3], dtype), target.tensor([10, 20], dtype)
    same(target._apply(TWICE_PLUS, (x, y)), [14, 26])
    same(target._apply(OUTER, (x, y)), [[20, 40], [30, 60]])
    same(target._apply(OUTER, (x, y[:0])), [[], []])
    total, gap = target._apply_several(SUM_AND_GAP, (x, y))
    same(total, [12, 23])
    same(gap, [-8, -17])
    target._apply(TWICE_PLUS, (x, 1), (), y)
    same(y, [5, 7])
