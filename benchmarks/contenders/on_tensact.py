"""Tensact, and the plain memory copy that its uploads are held against."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from harness import require

import tensact as ta
from contenders.base import Contender, Resident, checksum, operands, time_echoes, timed


class Tensact(Contender):
    def __init__(self, placement: str = "process") -> None:
        self.runtime = ta.Runtime()
        self.device = self.runtime.spawn("cpu", placement=placement)
        self.session = self.device.session()
        self.x, self.y = map(self.session.tensor, operands())
        self.held: ta.Tensor | None = None
        self.target = np.empty(0)

    def close(self) -> None:
        self.runtime.close()

    def round_trips(self, count: int) -> list[np.ndarray]:
        x, y = self.x, self.y
        return [(x + y).get() for _ in range(count)]

    def echoes(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        echo = self._actor.echo
        return [echo(array).result() for array in arrays]

    def time_awaited_call(self, count: int) -> float:
        import asyncio  # Not part of Tensact's start.

        async def echoes(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            echo = self._actor.echo
            return [await echo(array) for array in arrays]

        with asyncio.Runner() as runner:
            return time_echoes(lambda arrays: runner.run(echoes(arrays)), self._new_rows(count))

    def chain(self, count: int) -> np.ndarray:
        total, y = self.x, self.y
        for _ in range(count):
            total = total + y
        return total.get()

    def store(self, array: np.ndarray | None) -> None:
        self.held = None if array is None else self.session.tensor(array)
        self.session.sync()

    def load(self) -> np.ndarray:
        return self.held.get()

    def held_checksum(self) -> int:
        return self.session.submit(lambda _, array: checksum(array), self.held).result()

    def time_copy(self, size: int) -> float:
        payload = self._new_payload(size)
        if self.target.shape != payload.shape:
            self.target = np.full_like(payload, -1)  # Touches every page.
        seconds, _ = timed(np.copyto, self.target, payload)
        require(checksum(self.target) == checksum(payload), "the copy differs")
        return seconds

    def time_one_device(self, count: int) -> float:
        return _time_python_loops(self._sessions[:2], count)

    def time_two_devices(self, count: int) -> float:
        return _time_python_loops(self._sessions[1:], count)

    @cached_property
    def _actor(self) -> "ta.ActorHandle":
        return self.device.host(lambda _: Resident())

    @cached_property
    def _sessions(self) -> list[ta.Session]:
        first, second = (self.runtime.spawn("cpu", placement="process") for _ in range(2))
        return [first.session(), first.session(), second.session()]


def _time_python_loops(sessions: list[ta.Session], count: int) -> float:
    def sum_of_squares(_: object) -> int:
        total = 0
        for number in range(count):
            total += number * number
        return total

    def run() -> list[int]:
        futures = [session.submit(sum_of_squares) for session in sessions]
        return [future.result() for future in futures]

    seconds, totals = timed(run)
    expected = (count - 1) * count * (2 * count - 1) // 6
    require(totals == [expected] * len(sessions), f"the loops gave {totals}")
    return seconds
