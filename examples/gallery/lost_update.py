"""A usage meter drops tokens when two requests of one user end together."""

import threading

from tensact.testing import Scene


class Meter:
    def __init__(self) -> None:
        self.tokens: dict[str, int] = {}

    def record(self, user: str, tokens: int) -> None:
        used = self.tokens.get(user, 0)
        self.tokens[user] = used + tokens


class LockedMeter(Meter):
    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()

    def record(self, user: str, tokens: int) -> None:
        with self.lock:
            super().record(user, tokens)


def scenario(scene: Scene, app: type[Meter]) -> None:
    meter = app()
    requests = [threading.Thread(target=meter.record, args=("ada", n)) for n in (10, 20)]
    for request in requests:
        request.start()
    for request in requests:
        request.join()
    assert meter.tokens["ada"] == 30, f"30 tokens were used, and {meter.tokens['ada']} billed"


BUGGY, FIXED = Meter, LockedMeter
OPTIONS = {"devices": 0}
