"""What each app of shared_devices.py does, in a process of its own."""

import asyncio
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import tensact as ta

TICK = 0.001
# 500 MiB of float32.
ROWS, COLUMNS = 128_000, 1024


def factors() -> tuple[np.ndarray, np.ndarray]:
    """Small whole numbers, so that every product is exact."""
    return np.arange(ROWS, dtype="f4") % 7 + 1, np.arange(COLUMNS, dtype="f4") % 5 + 1


class LargeModel:
    def __init__(self, session: ta.Session) -> None:
        rows, columns = map(session.tensor, factors())
        self._weights = rows[:, None] * columns

    def score(self, x: np.ndarray) -> ta.Tensor:
        return self._weights @ x


_models: dict[str, ta.ActorHandle] = {}


@functools.cache
def _device(name: str) -> ta.Device:
    return ta.Runtime().spawn("cpu", placement="process", name=name)


def attach(device: str) -> int | None:
    return _device(device).pid


def host(device: str, name: str, factory: Callable[[ta.Session], Any]) -> None:
    _models[name] = _device(device).host(factory, name=name)


def score(name: str, x: np.ndarray) -> np.ndarray:
    return _models[name].score(x).result()


class Load(NamedTuple):
    embeddings: list[Any]
    # How late a 1 ms timer fired, each time.
    lags: list[float]


def embed_all(name: str, texts: Sequence[str], clients: int) -> Load:
    """Each client sends its next text once it has an answer."""
    model, work = _models[name], enumerate(texts)
    load = Load([None] * len(texts), [])

    async def client() -> None:
        for number, text in work:
            load.embeddings[number] = await model.embed(text)

    async def main() -> None:
        running = asyncio.gather(*(client() for _ in range(clients)))
        while not running.done():
            due = time.perf_counter() + TICK
            await asyncio.sleep(TICK)
            load.lags.append(time.perf_counter() - due)
        await running

    asyncio.run(main())
    return load
