"""`@ta.batched` gathers calls from all callers, with a Batcher's deadlines and isolation."""

import math

import numpy as np
import pytest

import tensact as ta

PATIENCE = 20


@pytest.fixture
def model(device, gate):
    hold = gate.pass_through

    class Model:
        def __init__(self, s):
            self.s, self.batches, self.scale = s, [], 1

        @ta.batched(max_batch_size=4, max_delay=math.inf)
        def invert(self, requests):
            self.batches.append(requests)
            return [{"inverse": self.scale / x} for x in requests]

        @ta.batched(max_delay=0)
        def rows(self, requests):
            return {"doubled": 2 * self.s.tensor(np.stack(requests)), "same": np.stack(requests)}

        @ta.batched
        def short(self, requests):
            return requests[1:]

        def hold(self):
            hold()

    return device.host(Model)


def test_a_batch_starts_when_it_is_full(model):
    futures = [model.invert(2**n) for n in range(8)]
    assert [future.result(PATIENCE)["inverse"] for future in futures] == [2.0**-n for n in range(8)]
    assert model.batches.result(PATIENCE) == [[1, 2, 4, 8], [16, 32, 64, 128]]


def test_rows_of_tensors_and_arrays_go_to_their_callers(model):
    for n, future in enumerate([model.rows(np.full(2, n)) for n in range(40)]):
        parts = future.result(PATIENCE)
        assert (parts["doubled"].tolist(), parts["same"].tolist()) == ([2 * n] * 2, [n] * 2)


def test_a_bad_request_fails_alone(model):
    futures = [model.invert(x) for x in (1, 2, 0, 4)]
    assert isinstance(futures.pop(2).exception(PATIENCE), ZeroDivisionError)
    assert [future.result(PATIENCE)["inverse"] for future in futures] == [1, 0.5, 0.25]


def test_another_call_neither_waits_for_a_batch_nor_is_passed_by_one(model):
    before = model.invert(1)
    model.scale = 10
    after = [model.invert(1) for _ in range(4)]
    assert [each.result(PATIENCE)["inverse"] for each in (before, *after)] == [1, 10, 10, 10, 10]


def test_late_and_cancelled_requests_are_not_computed(model, gate):
    model.hold()
    gate.reached()
    cancelled, late = model.invert(3), model.invert(5, timeout=0.01)
    assert cancelled.cancel()
    assert isinstance(late.exception(PATIENCE), TimeoutError)
    wanted = model.invert(1)
    gate.open()
    assert model.batches.result(PATIENCE) == [[1]]
    assert wanted.result(PATIENCE) == {"inverse": 1}


def test_closing_runs_the_waiting_requests(model):
    future = model.invert(2)
    model.close(PATIENCE)
    assert future.result(0) == {"inverse": 0.5}


def test_misuse_is_explained(model):
    with pytest.raises(ta.InvalidArgument, match="takes one request"):
        model.invert(1, 2)
    with pytest.raises(ta.ShapeMismatch, match="one value a request"):
        model.short(1).result(PATIENCE)
    with pytest.raises(ta.InvalidArgument, match="by keyword"):
        ta.batched(8)
    with pytest.raises(ta.InvalidArgument, match="generator"):
        ta.batched(lambda self, requests: (yield))


def test_a_batchers_function_may_give_any_list(local):
    def label(requests):
        return [{"text": str(x), "row": local.full(2, x)} for x in requests]

    with ta.Batcher(local, label) as batcher:
        part = batcher.submit(3).result(PATIENCE)
    assert (part["text"], part["row"].tolist()) == ("3", [3, 3])
