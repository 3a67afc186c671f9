"""A cache keeps a price that it read before an `await`, though an update came in between."""

import asyncio

from tensact.testing import Scene


class Database:
    """A blocking driver, called on asyncio's threads."""

    def __init__(self, rows: dict[str, int]) -> None:
        self.rows = rows

    async def read(self, key: str) -> int | None:
        return await asyncio.to_thread(self.rows.get, key)

    async def write(self, key: str, value: int) -> None:
        await asyncio.to_thread(self.rows.update, {key: value})


class Prices:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.cache: dict[str, int | None] = {}

    async def get(self, item: str) -> int | None:
        if item not in self.cache:
            self.cache[item] = await self.database.read(item)
        return self.cache[item]

    async def update(self, item: str, price: int) -> None:
        await self.database.write(item, price)
        self.cache.pop(item, None)


class LockedPrices(Prices):
    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.lock = asyncio.Lock()

    async def get(self, item: str) -> int | None:
        async with self.lock:
            return await super().get(item)

    async def update(self, item: str, price: int) -> None:
        async with self.lock:
            await super().update(item, price)


async def scenario(scene: Scene, app: type[Prices]) -> None:
    prices = app(Database({"tea": 3}))
    await asyncio.gather(prices.get("tea"), prices.update("tea", 4))
    price = await prices.get("tea")
    assert price == 4, f"tea costs 4, and the cache says {price}"


BUGGY, FIXED = Prices, LockedPrices
OPTIONS = {"devices": 0}
