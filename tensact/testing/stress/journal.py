"""The object that the testers host, and their record of what has been done to its device."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from tensact.actors.core.scheduling import scheduling
from tensact.device import Device
from tensact.hosting.marks import batched
from tensact.session import Session
from tensact.tensor import Tensor
from tensact.tensors.errors import DeviceLost
from tensact.testing.counts import counted
from tensact.testing.stress.causes import PlantedError
from tensact.testing.stress.checks import Array

_POLL_SECONDS = 0.005


def unique_number() -> int:
    """No seed decides it, so it is never printed."""
    return int.from_bytes(os.urandom(7))


class Journal:
    """Keeps a page of entries for each caller. A page is read as an array: `life`, then entries."""

    def __init__(self, session: Session) -> None:
        # Tells this object from the one that a restart builds.
        self.life = unique_number()
        self._session = session
        self._pages: dict[int, list[int]] = {}
        # How many items each open generator has given.
        self._given: dict[int, int] = {}

    def _read(self, page: int) -> Array:
        return np.array([self.life, *self._pages.get(page, ())])

    def write(self, page: int, entry: int, *_: Tensor, pause: float = 0.0) -> Array:
        if pause:
            scheduling.sleep(pause)
        self._pages.setdefault(page, []).append(entry)
        return self._read(page)

    def tear_out(self, page: int) -> Array:
        entries = self._read(page)
        self._pages.pop(page, None)
        return entries

    @batched(max_batch_size=4, max_delay=0.001)
    def read(self, pages: list[int | str]) -> list[Array]:
        """A string is a bad request, which fails its whole batch."""
        return [self.fail(page) if isinstance(page, str) else self._read(page) for page in pages]

    @batched(max_batch_size=4, max_delay=0.001)
    def negate(self, rows: list[Array]) -> Tensor:
        return -self._session.tensor(np.stack(rows))

    def fail(self, text: str) -> NoReturn:
        raise PlantedError(text)

    def reverse(self, given: Array | dict[str, Array]) -> Array:
        """It then wipes its argument, which nobody else may notice."""
        array = given["array"] if isinstance(given, dict) else given
        result = np.flip(array).copy()
        array[...] = 0
        return result

    def copy_last(self, *tensors: Tensor) -> Tensor:
        if any(each.session is not self._session for each in tensors):
            raise ValueError("a Tensor argument is not on the actor's session")
        return tensors[-1].copy()

    def count(self, stream: int, length: int, size: int, error: str | None) -> Iterator[Array]:
        try:
            for number in range(length):
                self._given[stream] = number + 1
                yield np.full(size, number)
            if error is not None:
                self.fail(error)
        finally:
            self._given.pop(stream, None)

    def has_given_at_most(self, stream: int, items: int) -> bool:
        return self._given.get(stream, 0) <= items

    def held(self) -> list[str]:
        kept = {"page": len(self._pages), "open generator": len(self._given)}
        return [counted(count, what) for what, count in kept.items() if count]


class Host:
    """A hosted journal. One thread at a time may change this, and any may read it."""

    def __init__(self, device: Device, name: str) -> None:
        self.device, self.name = device, f"{device.name}/{name}"
        self.handle: Any = device.host(Journal, name=name)
        # How many times a fault has set out to take its device down.
        self.losses = 0
        # How many of those are over, and the life that followed them.
        self.recovered: tuple[int, int] = 0, self.handle.life.result()

    def await_fresh_object(self) -> None:
        """Call it once every loss has struck."""
        over, last_life = self.recovered
        while over < self.losses:
            with contextlib.suppress(DeviceLost):
                if (life := self.handle.life.result()) != last_life:
                    self.recovered = self.losses, life
                    return
            scheduling.sleep(_POLL_SECONDS)

    def has_survived(self, life: int) -> bool:
        return self.recovered == (self.losses, life)

    def held(self) -> list[str]:
        return [f"{self.name} still holds {each}" for each in self.handle.held().result()]
