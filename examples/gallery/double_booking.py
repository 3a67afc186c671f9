"""A box office sees that a seat is free, awaits the payment, and sells a seat that has gone."""

import asyncio
from collections.abc import Awaitable, Callable

from tensact.testing import Scene


class BoxOffice:
    def __init__(self, charge: Callable[[str], Awaitable[None]]) -> None:
        self.charge = charge
        self.owners: dict[str, str] = {}

    async def book(self, seat: str, guest: str) -> bool:
        if seat in self.owners:
            return False
        await self.charge(guest)
        self.owners[seat] = guest
        return True


class ReservingBoxOffice(BoxOffice):
    async def book(self, seat: str, guest: str) -> bool:
        if seat in self.owners:
            return False
        self.owners[seat] = guest
        try:
            await self.charge(guest)
        except BaseException:
            del self.owners[seat]
            raise
        return True


async def scenario(scene: Scene, app: type[BoxOffice]) -> None:
    charged: list[str] = []
    office = app(lambda guest: asyncio.to_thread(charged.append, guest))
    await asyncio.gather(office.book("A1", "ada"), office.book("A1", "bob"))
    assert charged == [office.owners["A1"]], f"{len(charged)} guests paid for one seat"


BUGGY, FIXED = BoxOffice, ReservingBoxOffice
OPTIONS = {"devices": 0}
