"""Uploads from coroutines, which block their loop neither for room nor for a large copy."""

import asyncio
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import Compute
from tensact.backends.cuda import interop
from tensact.tensors import foreign
from tensact.tensors.spec import MAX_RANK

# Up to these sizes, a copy takes about as long as handing it to a thread would.
_SMALL_ELEMENTS = 1 << 15
_SMALL_LIST_ITEMS = 1 << 10

# A lock for each event loop, for as long as a coroutine holds it or waits for it.
_Lines: TypeAlias = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock]


class AsyncUploads:
    """One session's."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._copying: _Lines = weakref.WeakValueDictionary()
        self._waiting: _Lines = weakref.WeakValueDictionary()

    async def send(self, data: Any, capture: Callable[[], Compute]) -> Compute:
        """Queue the upload that `capture` makes of `data`. If this raises, nothing was queued."""
        # A GPU array's copy must follow its owner's current stream, which is this thread's.
        if _is_small(data) or interop.is_on_gpu(foreign.plain("tensor", data)):
            return await self._queue(capture())
        # One at a time, so that copies cannot pile up in front of a full session.
        async with _line(self._copying):
            return await self._queue(await asyncio.to_thread(capture))

    async def _queue(self, upload: Compute) -> Compute:
        mailbox, cost = self._mailbox, upload.plan.cost
        if mailbox.raises_when_full:
            upload.target.ticket = mailbox.send(upload, cost)
            return upload
        # In order of arrival, so that small uploads cannot starve a large one.
        async with _line(self._waiting):
            if mailbox.is_awaited():
                await mailbox.ready()
            while not (ticket := mailbox.send(upload, cost, True)):
                await mailbox.ready()
        upload.target.ticket = ticket
        return upload


def _line(lines: _Lines) -> asyncio.Lock:
    return lines.setdefault(asyncio.get_running_loop(), asyncio.Lock())


def _is_small(data: Any) -> bool:
    """A nested list is judged by its first items, since the others must match them."""
    items = 1
    for _ in range(MAX_RANK):
        if not isinstance(data, list | tuple | range):
            break
        items *= len(data[: _SMALL_LIST_ITEMS + 1])
        data = data[0] if data else 0
    size = data.numel() if foreign.is_torch_tensor(data) else getattr(data, "size", None)
    if isinstance(data, int | float | complex):
        size = 1
    return isinstance(size, int) and items <= _SMALL_LIST_ITEMS and items * size <= _SMALL_ELEMENTS
