"""A pool's waiter does not check again once woken, though a newcomer can get in before it."""

import threading

from tensact.testing import Scene


class ConnectionPool:
    def __init__(self, connections: list[str]) -> None:
        self.idle = connections
        self.returned = threading.Condition()

    def take(self) -> str:
        with self.returned:
            if not self.idle:
                self.returned.wait()
            return self.idle.pop()

    def give_back(self, connection: str) -> None:
        with self.returned:
            self.idle.append(connection)
            self.returned.notify()


class RecheckingPool(ConnectionPool):
    def take(self) -> str:
        with self.returned:
            while not self.idle:
                self.returned.wait()
            return self.idle.pop()


def query(pool: ConnectionPool) -> None:
    connection = pool.take()
    pool.give_back(connection)


def scenario(scene: Scene, app: type[ConnectionPool]) -> None:
    pool = app(["primary"])
    for finished in [scene.start(query, pool) for _ in range(3)]:
        finished.result()
    assert pool.idle == ["primary"]


BUGGY, FIXED = ConnectionPool, RecheckingPool
OPTIONS = {"devices": 0}
