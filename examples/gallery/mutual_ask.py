"""Two Pykka actors ask each other at the same moment, and neither is free to answer."""

from typing import Any

import pykka

from tensact.testing import Scene


class Replica(pykka.ThreadingActor):
    """Holds a set of keys, and copies each new one to its peer."""

    def __init__(self) -> None:
        super().__init__()
        self.keys: set[str] = set()

    def on_receive(self, message: Any) -> Any:
        match message:
            case ("add", key, peer):
                self.keys.add(key)
                self.replicate(key, peer)
            case ("copy", key):
                self.keys.add(key)
        return sorted(self.keys)

    def replicate(self, key: str, peer: pykka.ActorRef[Any]) -> None:
        peer.ask(("copy", key))


class TellingReplica(Replica):
    def replicate(self, key: str, peer: pykka.ActorRef[Any]) -> None:
        peer.tell(("copy", key))


def scenario(scene: Scene, app: type[Replica]) -> None:
    east, west = app.start(), app.start()
    apple = east.ask(("add", "apple", west), block=False)
    pear = west.ask(("add", "pear", east), block=False)
    pykka.get_all([apple, pear])
    assert east.ask("list") == west.ask("list") == ["apple", "pear"]
    east.stop()
    west.stop()


BUGGY, FIXED = Replica, TellingReplica
OPTIONS = {"devices": 0}
