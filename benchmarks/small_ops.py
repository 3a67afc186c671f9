"""The cost of a message, beside a bare Pykka actor that does the same sum."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pykka
from harness import Figure, listing, medians

import tensact as ta

ROUND_TRIPS = 1000
CHAIN = 20_000


class Adder(pykka.ThreadingActor):
    def __init__(self) -> None:
        super().__init__()
        self.x = self.y = self.total = np.ones(16)

    def on_receive(self, message: str) -> Any:
        if message == "add":
            return self.x + self.y
        self.total = (self.total if message == "next" else self.x) + self.y
        return self.total


def round_trips(x: ta.Tensor, y: ta.Tensor) -> Any:
    for _ in range(ROUND_TRIPS):
        result = (x + y).get()
    return result


def chain(x: ta.Tensor, y: ta.Tensor) -> Any:
    for _ in range(CHAIN):
        x = x + y
    return x.get()


def figures() -> Iterator[Figure]:
    adder = Adder.start()

    def bare_round_trips() -> Any:
        for _ in range(ROUND_TRIPS):
            result = adder.ask("add")
        return result

    def bare_chain() -> Any:
        future = adder.ask("first", block=False)
        for _ in range(CHAIN - 1):
            future = adder.ask("next", block=False)
        return future.get()

    try:
        with ta.Runtime() as rt:
            session = rt.spawn("cpu").session()
            x, y = session.tensor(np.ones(16)), session.tensor(np.ones(16))
            contenders = {"Tensact": lambda: round_trips(x, y), "Pykka": bare_round_trips}
            times = medians(contenders, lambda result: (result == 2).all(), rounds=21)
            ratio = times["Tensact"] / times["Pykka"]
            work = "Add two 16-element tensors and get the result: time against Pykka's"
            yield Figure(work, listing(times, ROUND_TRIPS), ratio, "≤", 1.5)

            contenders = {"Tensact": lambda: chain(x, y), "Pykka": bare_chain}
            times = medians(contenders, lambda result: (result == CHAIN + 1).all(), rounds=15)
            ratio = times["Pykka"] / times["Tensact"]
            work = "20,000 dependent small ops: rate against Pykka's"
            yield Figure(work, listing(times, CHAIN), ratio, "≥", 3.5)
    finally:
        adder.stop()
