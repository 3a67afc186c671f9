"""A server never gets its slot back from a reply that is cancelled midway."""

import asyncio
from collections.abc import Awaitable, Callable

from tensact.testing import Scene

Send = Callable[[str], Awaitable[None]]


class ChatServer:
    def __init__(self, slots: int) -> None:
        self.free_slots: asyncio.Queue[int] = asyncio.Queue()
        for slot in range(slots):
            self.free_slots.put_nowait(slot)

    async def reply(self, text: str, send: Send) -> None:
        slot = await self.free_slots.get()
        for word in text.split():
            await send(word)
        self.free_slots.put_nowait(slot)


class TidyChatServer(ChatServer):
    async def reply(self, text: str, send: Send) -> None:
        slot = await self.free_slots.get()
        try:
            for word in text.split():
                await send(word)
        finally:
            self.free_slots.put_nowait(slot)


async def send(word: str) -> None:
    """Stands in for a socket, which lets other tasks run."""
    await asyncio.sleep(0)


async def scenario(scene: Scene, app: type[ChatServer]) -> None:
    server = app(slots=2)
    replies = [server.reply(text, send) for text in ("good morning", "see you")]
    await asyncio.gather(*replies, return_exceptions=True)
    free = server.free_slots.qsize()
    assert free == 2, f"the server is idle, with {free} of 2 slots free"


BUGGY, FIXED = ChatServer, TidyChatServer
OPTIONS = {"devices": 0, "faults": ["cancel"]}
