"""A checkout retries a payment that timed out, though the first try still goes through."""

from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress

from tensact.testing import Scene


class Gateway:
    """Charges once for each key."""

    def __init__(self) -> None:
        self.charges: dict[str, int] = {}

    def charge(self, key: str, amount: int) -> None:
        self.charges.setdefault(key, amount)


class Checkout:
    def __init__(self, gateway: Gateway, pool: Executor) -> None:
        self.gateway, self.pool = gateway, pool

    def pay(self, order: str, amount: int) -> None:
        for attempt in range(3):
            charged = self.pool.submit(self.gateway.charge, self.key(order, attempt), amount)
            with suppress(TimeoutError):
                return charged.result(timeout=5)
        raise TimeoutError(f"the gateway did not answer for {order}")

    def key(self, order: str, attempt: int) -> str:
        return f"{order}/{attempt}"


class IdempotentCheckout(Checkout):
    def key(self, order: str, attempt: int) -> str:
        return order


def scenario(scene: Scene, app: type[Checkout]) -> None:
    gateway = Gateway()
    with ThreadPoolExecutor(1) as pool, suppress(TimeoutError):
        app(gateway, pool).pay("order-7", 40)
    paid = sum(gateway.charges.values())
    assert paid == 40, f"the order cost 40, and the customer paid {paid}"


BUGGY, FIXED = Checkout, IdempotentCheckout
OPTIONS = {"devices": 0, "faults": ["timeout"]}
