"""Monarch's actors, on its default transport, Unix sockets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from monarch.actor import Actor, endpoint, shutdown_context, this_host

from contenders.base import Contender, Resident, writable


class ResidentActor(Actor):
    def __init__(self) -> None:
        self.resident = Resident()

    @endpoint
    def add(self) -> np.ndarray:
        return self.resident.add()

    @endpoint
    def echo(self, array: np.ndarray) -> np.ndarray:
        return self.resident.echo(array)

    @endpoint
    def step(self) -> None:
        self.resident.step()

    @endpoint
    def run(self, method: str, *arguments: Any) -> Any:
        return getattr(self.resident, method)(*arguments)


class Monarch(Contender):
    def __init__(self) -> None:
        self.processes = this_host().spawn_procs()
        self.actor = self.processes.spawn("resident", ResidentActor)

    def close(self) -> None:
        shutdown_context().get()

    def call(self, method: str, *arguments: Any) -> Any:
        return self.actor.run.call_one(method, *arguments).get()

    def round_trips(self, count: int) -> list[np.ndarray]:
        add = self.actor.add
        return [add.call_one().get() for _ in range(count)]

    def echoes(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        echo = self.actor.echo
        return [writable(echo.call_one(array).get()) for array in arrays]

    def chain(self, count: int) -> np.ndarray:
        step = self.actor.step
        for _ in range(count):
            step.broadcast()  # In order, and with no reply.
        return self.call("finish")
