"""Stream: the caller's end of a hosted generator."""

import concurrent.futures
from typing import Any, Self

from tensact.actors.core.futures import Future
from tensact.actors.core.replies import refuse_on_actor_thread, seconds
from tensact.actors.core.scheduling import Deadline
from tensact.actors.hosting import waits
from tensact.actors.hosting.calls import CallFuture, Feed, ProxyAddress
from tensact.actors.hosting.messages import STREAM_WINDOW
from tensact.actors.hosting.proxy import StreamDropped, Taken

_NOTHING_YET, _ENDED = object(), object()


class Stream:
    """Iterate over it with `for` or `async for`. Closing it, or dropping it, stops the generator.

    It has one consumer at a time.
    """

    def __init__(
        self, handle: object, address: ProxyAddress, number: int, feed: Feed, end: CallFuture
    ) -> None:
        self._handle = handle  # The actor stays open while the app holds one of its streams.
        self._address, self._number, self._feed = address, number, feed
        self._end: Future[Any] = end
        self._taken = 0
        self._has_ended = False
        feed.watch = StreamDropped(self, address.inbox.put)
        feed.watch.number = number

    def __repr__(self) -> str:
        return f"Stream({self._address.name!r})"

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.next()

    def next(self, timeout: float | None = None) -> Any:
        """Wait for the next item, as the built-in `next` does. A timeout abandons only the wait."""
        deadline, address = Deadline(seconds("Stream.next", timeout)), self._address
        while (item := self._take()) is _NOTHING_YET:
            refuse_on_actor_thread("Stream.next")
            if not waits.wait_for_actor(
                address.name, address.needed, self._signal, deadline.left()
            ):
                raise TimeoutError(f"Stream.next: no item within {timeout} s")
        if item is _ENDED:
            raise StopIteration
        return item

    async def __anext__(self) -> Any:
        while (item := self._take()) is _NOTHING_YET:
            await waits.await_actor(self._address.name, self._address.needed, self._signal)
        if item is _ENDED:
            raise StopAsyncIteration
        return item

    def _take(self) -> Any:
        """With nothing yet, `_signal` is settled as soon as there is something."""
        feed = self._feed
        if self._has_ended:
            return _ENDED
        if not feed.items:
            self._signal = feed.signal = Future[None]()
            is_over = self._end.done()  # Read first, since the last item comes before the end.
            if not feed.items and not is_over:
                if self._address.inherited:
                    self._address.require_room()
                return _NOTHING_YET
            if not feed.items:
                self._has_ended = True
                try:
                    self._end.result(0)
                except concurrent.futures.CancelledError:
                    return _ENDED
                finally:  # Its error would hold the consumer's frames in a cycle with this stream.
                    self._end = Future()
                return _ENDED
        item, weight = feed.items.popleft()
        self._taken += weight
        if 2 * self._taken >= STREAM_WINDOW:
            self._address.inbox.put(Taken(self._number, self._taken))
            self._taken = 0
        return item

    def close(self) -> None:
        """Stop the generator, whose `finally` blocks then run on the actor. It does not wait."""
        self._has_ended = True
        self._feed.items.clear()
        self._end.cancel()

    async def aclose(self) -> None:
        """`close`, by the name that `contextlib.aclosing` calls."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
