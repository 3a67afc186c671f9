"""Generator methods stream with back-pressure, and take turns with other calls."""

import asyncio
import contextlib
import gc
import weakref

import numpy as np
import pytest

import tensact as ta

PATIENCE = 20


def test_a_stream_gives_every_item_and_then_its_error(device, notebook):
    class Breaking:
        def items(self):
            yield from (np.full(1 << 16, n) for n in range(20))
            raise KeyError("at the end")

    assert list(device.host(notebook).count(100)) == [*range(100)]
    stream, seen = device.host(lambda s: Breaking()).items(), []
    with pytest.raises(KeyError, match="at the end"):
        seen.extend(int(item[-1]) for item in stream)
    assert (seen, list(stream)) == ([*range(20)], [])


def test_a_generator_runs_only_a_little_ahead(device, notebook, eventually):
    book = device.host(notebook)
    stream = book.count()
    eventually(lambda: len(book.notes.result(PATIENCE)) == 8)
    for _ in range(20):
        assert book.notes.result(PATIENCE) == [*range(8)]
    assert [stream.next(PATIENCE) for _ in range(4)] == [0, 1, 2, 3]
    eventually(lambda: len(book.notes.result(PATIENCE)) == 12)


@pytest.mark.parametrize("how", ["break", "close", "cancelled task"])
def test_the_generator_stops_when_its_consumer_leaves(rt, device, notebook, eventually, how):
    book = device.host(notebook)

    async def cancel_a_consumer():
        started = asyncio.Event()

        async def consume():
            async for _ in book.count():
                started.set()
                await asyncio.Event().wait()

        task = asyncio.create_task(consume())
        await started.wait()
        task.cancel()
        await asyncio.wait([task])

    if how == "break":
        for _ in book.count():
            break
    elif how == "close":
        with book.count() as stream:
            next(stream)
        assert list(stream) == []
    else:
        asyncio.run(cancel_a_consumer())
    eventually(lambda: book.notes.result(PATIENCE)[-1] == "stopped")
    assert rt.stats().devices[0].actors[0].pending_calls == 0


def test_endless_streams_take_turns(device):
    def words(word):
        while True:
            yield word

    talker = device.host(lambda s: words)
    streams = [talker(word) for word in "ab"]
    assert all(isinstance(stream, ta.Stream) for stream in streams)
    assert [stream.next(PATIENCE) for _ in range(30) for stream in streams] == ["a", "b"] * 30


def test_a_call_is_answered_while_a_stream_flows(device, notebook):
    book = device.host(notebook)
    stream, answer = book.count(), book.echo("between")
    while not answer.done():
        stream.next(PATIENCE)
    assert answer.result() == "between"


def test_closing_stops_a_stream_that_would_never_end(device, notebook):
    book = device.host(notebook)
    stream = book.count()
    next(stream)
    book.close(PATIENCE)
    with pytest.raises(ta.RuntimeStateError, match="is closed"):
        list(stream)


def test_a_stream_that_holds_no_bytes_keeps_no_large_call_out(device, notebook):
    book = device.host(notebook, max_pending_bytes=1000)
    with book.count() as stream:
        assert stream.next(PATIENCE) == 0
        for _ in range(3):
            assert book.echo(bytes(2000)).result(PATIENCE) == bytes(2000)


class Breaking:
    def items(self):
        yield 1
        raise ValueError("broken")


def test_a_failed_stream_does_not_keep_its_consumers_variables(rt):
    def consume(stream):
        held = np.ones(3)
        with contextlib.suppress(ValueError):
            list(stream)
        return weakref.ref(held)

    with rt.spawn("cpu").host(lambda _: Breaking()) as handle:
        gc.disable()
        try:
            assert consume(handle.items())() is None
        finally:
            gc.enable()
