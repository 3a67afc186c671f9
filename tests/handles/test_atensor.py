"""`await s.atensor(...)` is `s.tensor(...)` that leaves the event loop free."""

import asyncio
import threading

import numpy as np
import pytest
from held_session import PATIENCE, Held

import tensact as ta
from tensact import sender

LARGE = 1 << 18


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def test_it_gives_a_private_copy(session):
    grid = np.arange(2.0 * LARGE).reshape(-1, 8)
    for data in (3, [], [[1, 2], [3, 4]], range(5000), grid[:4].copy(), grid.T[::2]):
        expected = np.array(data, "float32")
        tensor = run(session.atensor(data, "float32"))
        if isinstance(data, np.ndarray):
            data[...] = -1
        np.testing.assert_array_equal(tensor.get(PATIENCE), expected, strict=True)


def test_only_large_copies_leave_the_loops_thread(local, monkeypatch):
    threads, convert = [], sender.convert_into
    monkeypatch.setattr(
        sender, "convert_into", lambda *x: threads.append(threading.get_ident()) or convert(*x)
    )
    for data in (1.0, [[1, 2]], np.ones(99), np.ones(LARGE), [np.ones(LARGE)], [[0] * 99] * 99):
        run(local.atensor(data))
    assert [each == threading.get_ident() for each in threads] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("size", [4, LARGE])
def test_it_waits_for_room_and_can_be_cancelled(rt, device, size, tmp_path):
    session = device.session(max_pending_ops=1)

    async def main():
        with Held(session, tmp_path):
            uploads = [asyncio.create_task(session.atensor(np.full(size, n))) for n in range(4)]
            assert not (await asyncio.wait(uploads, timeout=0.05))[0]
            uploads.pop(0).cancel()
        return await asyncio.gather(*uploads)

    assert [tensor.get(PATIENCE)[-1] for tensor in run(main())] == [1, 2, 3]
    assert rt.stats().sessions[0].completed_ops == 1 + 3


def test_its_errors_are_those_of_tensor(rt, tmp_path):
    session = rt.spawn().session(max_pending_ops=1, on_full="raise")

    def check(*arguments, **options):
        with pytest.raises(ta.TensactError) as expected:
            session.tensor(*arguments, **options)
        with pytest.raises(expected.type) as caught:
            run(session.atensor(*arguments, **options))
        assert str(caught.value) == str(expected.value)

    for data in ("text", [[1], [2, 3]], session.ones(1), np.empty(LARGE, object), None):
        check(data)
    check(np.ones(LARGE, complex), "float32")
    check([1], memory="elsewhere")
    session.sync()
    with Held(session, tmp_path):
        check([1])
        check(np.ones(LARGE))
    session.close()
    check([1])


def test_closing_ends_the_wait_for_room(rt, tmp_path):
    session = rt.spawn().session(max_pending_ops=1)

    async def main():
        with Held(session, tmp_path):
            upload = asyncio.create_task(session.atensor([1]))
            await asyncio.sleep(0)
            closing = asyncio.create_task(session.aclose())
            with pytest.raises(ta.RuntimeStateError, match="closed"):
                await upload
        await closing

    run(main())
