"""Statistics, the BLAS thread count, and the awaitable twins."""

import asyncio
import dataclasses
import threading

import numpy as np
import pytest
import threadpoolctl

import tensact as ta


def test_stats_are_a_frozen_snapshot_that_never_waits(rt):
    device, entered, opened = rt.spawn("cpu"), threading.Event(), threading.Event()
    session = device.session()
    x = session.ones(100)
    session.submit(lambda _: (entered.set(), opened.wait(20)))
    y = x + x
    assert entered.wait(20)
    stalled = rt.stats()
    opened.set()
    y.get()
    for stats, expected in ((stalled, (2, 800, 1, 1, 800)), (rt.stats(), (0, 0, 3, 2, 1600))):
        (s,) = stats.sessions
        assert (s.name, stats.devices[0].name) == (session.name, device.name)
        counts = s.pending_ops, s.pending_bytes, s.completed_ops, s.live_tensors, s.live_bytes
        assert counts == expected
    with pytest.raises(dataclasses.FrozenInstanceError):
        stalled.devices = ()


def blas_counts():
    return [
        lib["num_threads"] for lib in threadpoolctl.threadpool_info() if lib["user_api"] == "blas"
    ]


def test_blas_is_left_alone_unless_asked(rt):
    before = blas_counts()
    session = rt.spawn("cpu", threads=1).session()
    (session.ones((64, 64)) @ session.ones((64, 64))).get()
    assert blas_counts() == before


@pytest.mark.parametrize("closed_first", [0, 1])
def test_the_newest_blas_limit_holds_and_close_restores(closed_first):
    before = blas_counts()
    if not before:
        pytest.skip("this BLAS has no thread setting")
    with ta.Runtime(blas_threads=1) as older, ta.Runtime(blas_threads=3) as newer:
        assert set(blas_counts()) == {3}
        (older, newer)[closed_first].close()
        assert set(blas_counts()) == {(3, 1)[closed_first]}
    assert blas_counts() == before


def test_each_blocking_call_has_an_awaitable_twin(placement):
    async def main():
        async with ta.Runtime() as rt:
            device = await rt.aspawn("auto", placement=placement)
            async with await device.asession(threads=1) as session:
                x = session.ones(3).sum()
                await session.async_sync()
                assert await x == 3
            await device.aclose()
        return rt

    with pytest.raises(ta.RuntimeStateError, match="closed"):
        asyncio.run(main()).spawn("cpu")


@pytest.mark.parametrize(
    "call",
    [
        lambda rt, device: ta.Runtime(blas_threads=0),
        lambda rt, device: rt.spawn("tpu"),
        lambda rt, device: rt.spawn("cpu", placement="moon"),
        lambda rt, device: device.session(threads=0),
        lambda rt, device: device.session(max_pending_ops=0),
        lambda rt, device: device.session(on_full="drop"),
        lambda rt, device: device.session().sync("soon"),
    ],
)
def test_wrong_settings_are_refused(rt, device, call):
    with pytest.raises(ta.InvalidArgument):
        call(rt, device)


def test_a_failed_tensor_counts_no_bytes_until_it_is_overwritten(rt, device):
    s = device.session(memory_limit=200)
    kept, refused = s.ones(12), s.ones(100)
    out_of_range = s.take(kept, s.tensor(np.array([99, 0], np.int8)))
    dependant = out_of_range + 1
    for failed in (refused, dependant):
        with pytest.raises(ta.TensactError):
            failed.get()
    assert rt.stats().devices[0].live_bytes == 96
    dependant[...] = 0
    s.sync()
    assert rt.stats().sessions[0].live_bytes == 96 + 16
