"""A tensor belongs to one session, which runs its ops in the order sent."""

import numpy as np
import pytest

import tensact as ta


def program(x):
    row = x[1]
    before = row * 1
    x += 1
    row *= x[0]
    x.T[0] = before[:3]
    element = x[1, 1]
    x[1, 1] = -5
    x[1:] -= x[:-1]
    return x, row, before, element


def test_queued_work_gives_the_line_by_line_result(session, gate):
    start = np.arange(12.0).reshape(3, 4)
    held = gate(session)
    results = program(session.tensor(start))
    held.open()
    for result, expected in zip(results, program(start), strict=True):
        np.testing.assert_array_equal(result.get(), expected)


def test_threads_update_one_tensor_without_locks(device, background):
    session = device.session(max_pending_ops=8)
    total = session.zeros(3)

    def count():
        for _ in range(300):
            session.add(total, 1, out=total)

    for worker in [background(count) for _ in range(4)]:
        worker.result(20)
    np.testing.assert_array_equal(total.get(), [1200] * 3)


def test_a_view_made_while_an_update_starts_does_not_lose_it(rt, monkeypatch):
    from tensact.backends.execution.cpu_executor import CpuExecutor

    session = rt.spawn("cpu").session()
    rt.selector.configure(ta.TensorConfig(force_strided=True))
    x, views = session.ones(4), []
    session.sync()
    rt.selector.configure(ta.TensorConfig(force_list=True))
    read_list = CpuExecutor._read_list

    def view_first(executor, operand):
        views.append(x[1:])
        return read_list(executor, operand)

    monkeypatch.setattr(CpuExecutor, "_read_list", view_first)
    session.add(x, 1, out=x)
    np.testing.assert_array_equal(x.get(), [2] * 4)
    assert views


@pytest.mark.parametrize(
    "use",
    [
        lambda s, own, other: own + other,
        lambda s, own, other: s.negative(other),
        lambda s, own, other: s.add(own, own, out=other),
        lambda s, own, other: s.reshape(other, (1, 2)),
        lambda s, own, other: s.submit(print, other),
        lambda s, own, other: own.__setitem__(..., other),
    ],
)
def test_a_foreign_operand_points_to_the_transfer(device, session, use):
    other = device.session()
    with pytest.raises(ta.InvalidArgument, match=r"\.to\(") as caught:
        use(session, session.ones(2), other.ones(2))
    assert session.name in str(caught.value)
    assert other.name in str(caught.value)
