"""Two transfers in opposite directions each lock one account, and wait for the other."""

import threading

from tensact.testing import Scene


class Bank:
    def __init__(self, balances: dict[str, int]) -> None:
        self.balances = balances
        self.locks = {name: threading.Lock() for name in balances}

    def transfer(self, payer: str, payee: str, amount: int) -> None:
        with self.locks[payer], self.locks[payee]:
            self.balances[payer] -= amount
            self.balances[payee] += amount


class OrderedBank(Bank):
    def transfer(self, payer: str, payee: str, amount: int) -> None:
        first, second = sorted([payer, payee])
        with self.locks[first], self.locks[second]:
            self.balances[payer] -= amount
            self.balances[payee] += amount


def scenario(scene: Scene, app: type[Bank]) -> None:
    bank = app({"ada": 100, "bob": 100})
    rent = scene.start(bank.transfer, "ada", "bob", 30)
    refund = scene.start(bank.transfer, "bob", "ada", 5)
    rent.result()
    refund.result()
    assert bank.balances == {"ada": 75, "bob": 125}


BUGGY, FIXED = Bank, OrderedBank
OPTIONS = {"devices": 0}
