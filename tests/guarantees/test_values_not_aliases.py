"""What goes in and what comes out are values, never aliases."""

import asyncio
import concurrent.futures

import numpy as np
import pytest

import tensact as ta

sizes = pytest.mark.parametrize("size", [1, 100, 300_000])


@sizes
def test_an_array_may_be_overwritten_once_the_call_returns(session, gate, size):
    array, assigned = np.ones(size), session.zeros(size)
    held = gate(session)
    assigned[:] = array
    results = session.tensor(array), session.zeros(size) + array, assigned
    array[:] = -1
    held.open()
    for result in results:
        assert (result.get() == 1).all()


@sizes
def test_a_snapshot_is_private_writable_and_outlives_the_runtime(rt, session, size):
    x = session.ones(size)
    first, second = x.get(), x.freeze().get()
    first += 1
    second += 2
    assert (x.get() == 1).all()
    rt.close()
    assert (first == 2).all()
    assert (second == 3).all()


def test_fetch_takes_its_snapshot_in_order(session, gate):
    held = gate(session)
    x = session.zeros(1)
    before = x.fetch()
    x += 1
    after = x.fetch()
    assert isinstance(before, concurrent.futures.Future)
    assert not before.done()
    held.open()
    assert (before.result(20)[0], after.result(20)[0]) == (0, 1)


def test_await_takes_its_snapshot_as_it_begins(session, gate):
    async def read(tensor):
        return await tensor

    async def main():
        held, x = gate(session), session.zeros(1)
        task = asyncio.create_task(read(x))
        await asyncio.sleep(0)
        x += 1
        held.open()
        return (await task)[0], (await x)[0]

    assert asyncio.run(main()) == (0, 1)


def test_submit_lends_read_only_views_but_for_writes(session):
    def double_into(_, source, destination):
        destination[...] = 2 * source
        return source.flags.writeable

    x, y = session.arange(3.0), session.zeros(6)
    half = y[::2]
    assert session.submit(double_into, x, half, writes=[half]).result(20) is False
    np.testing.assert_array_equal(y.get(), [0, 0, 2, 0, 4, 0])
    with pytest.raises(ValueError, match="read-only"):
        session.submit(double_into, x, half).result(20)
    np.testing.assert_array_equal(y.get(), [0, 0, 2, 0, 4, 0])
    with pytest.raises(ta.InvalidArgument, match="not an argument"):
        session.submit(double_into, x, writes=[y])


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda a: a, lambda r: r),
        (lambda a: {"key": [a[:]]}, lambda r: r["key"][0]),
        (lambda a: slice(a), lambda r: r.stop),
    ],
    ids=["array", "nested", "object"],
)
def test_the_result_of_submit_never_aliases_a_tensor(session, wrap, unwrap):
    x = session.ones(3)
    result = unwrap(session.submit(lambda _, a: wrap(a), x, writes=[x]).result(20))
    x += 1
    session.sync()
    np.testing.assert_array_equal(result, [1] * 3)
    result[:] = 9
    np.testing.assert_array_equal(x.get(), [2] * 3)


def test_a_view_that_submit_keeps_is_cut_off(rt):
    session, kept = rt.spawn("cpu").session(), []
    x = session.ones(3)
    session.submit(lambda _, a: kept.append(a[1:]), x, writes=[x]).result(20)
    kept[0][:] = 9
    np.testing.assert_array_equal(x.get(), [1] * 3)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_submit_lends_any_shape(session, shape):
    x = session.ones(shape, "bfloat16")
    lent = session.submit(lambda _, a: a, x).result(20)
    np.testing.assert_array_equal(lent, np.ones(shape, "bfloat16"), strict=True)
