"""A request checks a flag before it takes the lock, and sleeps through the only notification."""

import threading

from tensact.testing import Scene


class Readiness:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.is_ready = False

    def announce(self) -> None:
        with self.changed:
            self.is_ready = True
            self.changed.notify_all()

    def wait(self) -> None:
        while not self.is_ready:
            with self.changed:
                self.changed.wait()


class LockedReadiness(Readiness):
    def wait(self) -> None:
        with self.changed:
            while not self.is_ready:
                self.changed.wait()


def scenario(scene: Scene, app: type[Readiness]) -> None:
    readiness = app()
    warm_up = threading.Thread(target=readiness.announce, name="warm-up")
    warm_up.start()
    readiness.wait()
    assert readiness.is_ready
    warm_up.join()


BUGGY, FIXED = Readiness, LockedReadiness
OPTIONS = {"devices": 0}
