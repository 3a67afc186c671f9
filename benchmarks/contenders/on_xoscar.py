"""xoscar's actors, driven from uvloop, which it installs and uses for its own workers."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
import uvloop
import xoscar
from xoscar.backends.allocate_strategy import ProcessIndex

from contenders.base import Contender, Resident, writable


class ResidentActor(xoscar.Actor, Resident):
    def __init__(self) -> None:
        Resident.__init__(self)


class Xoscar(Contender):
    def __init__(self) -> None:
        self.run = uvloop.new_event_loop().run_until_complete
        self.run(self._start())

    async def _start(self) -> None:
        self.pool = await xoscar.create_actor_pool("127.0.0.1", n_process=1)
        self.actor = await xoscar.create_actor(
            ResidentActor, address=self.pool.external_address, allocate_strategy=ProcessIndex(1)
        )

    def close(self) -> None:
        self.run(self.pool.stop())

    def call(self, method: str, *arguments: Any) -> Any:
        async def call() -> Any:
            return await getattr(self.actor, method)(*arguments)

        return self.run(call())

    def round_trips(self, count: int) -> list[np.ndarray]:
        async def round_trips() -> list[np.ndarray]:
            add = self.actor.add
            return [await add() for _ in range(count)]

        return self.run(round_trips())

    def echoes(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        async def echoes() -> list[np.ndarray]:
            echo = self.actor.echo
            return [writable(await echo(array)) for array in arrays]

        return self.run(echoes())

    def chain(self, count: int) -> np.ndarray:
        async def chain() -> np.ndarray:
            step = self.actor.step
            results = await asyncio.gather(*(step() for _ in range(count)), self.actor.finish())
            return results[-1]

        return self.run(chain())
