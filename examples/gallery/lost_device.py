"""An indexer takes a document off its backlog, and loses it with the device that had the call."""

from collections import deque
from contextlib import suppress

import tensact as ta
from tensact.testing import Scene


class Encoder:
    def __init__(self, session: ta.Session) -> None:
        self.weights = session.ones(4)

    def embed(self, text: str) -> ta.Tensor:
        return self.weights * len(text)


class Indexer:
    def __init__(self, encoder: ta.ActorHandle, documents: list[str]) -> None:
        self.encoder = encoder
        self.backlog = deque(documents)
        self.index: dict[str, object] = {}

    async def run(self) -> None:
        while self.backlog:
            with suppress(ta.DeviceLost):  # The device restarts, and the next call waits for it.
                await self.index_next()

    async def index_next(self) -> None:
        text = self.backlog.popleft()
        self.index[text] = await self.encoder.embed(text)


class CarefulIndexer(Indexer):
    async def index_next(self) -> None:
        text = self.backlog[0]
        self.index[text] = await self.encoder.embed(text)
        self.backlog.popleft()


async def scenario(scene: Scene, app: type[Indexer]) -> None:
    documents = ["minutes", "invoice"]
    async with await scene.devices[0].ahost(Encoder) as encoder:
        indexer = app(encoder, documents)
        await indexer.run()
        assert list(indexer.index) == documents, f"indexed only {list(indexer.index)}"


BUGGY, FIXED = Indexer, CarefulIndexer
OPTIONS = {"devices": 1, "faults": ["device"]}
