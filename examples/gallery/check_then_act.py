"""A cache locks each access, but not the check and the load together, so it loads a model twice."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tensact.testing import Scene


class ModelCache:
    def __init__(self, load: Callable[[str], object]) -> None:
        self.load = load
        self.lock = threading.Lock()
        self.models: dict[str, object] = {}

    def get(self, name: str) -> object:
        with self.lock:
            model = self.models.get(name)
        if model is None:
            model = self.load(name)
            with self.lock:
                self.models[name] = model
        return model


class LoadOnceCache(ModelCache):
    def get(self, name: str) -> object:
        with self.lock:
            if name not in self.models:
                self.models[name] = self.load(name)
            return self.models[name]


def scenario(scene: Scene, app: type[ModelCache]) -> None:
    loads = []

    def load(name: str) -> object:
        loads.append(name)
        return f"the weights of {name}"

    cache = app(load)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(cache.get, ["encoder", "encoder"]))
    assert len(loads) == 1, f"the encoder was loaded {len(loads)} times"


BUGGY, FIXED = ModelCache, LoadOnceCache
OPTIONS = {"devices": 0}
