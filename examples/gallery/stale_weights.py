"""A model's factory captures the first weights, so a restart undoes every update since."""

import tempfile
from pathlib import Path

import numpy as np

import tensact as ta
from tensact.testing import Scene


class Model:
    def __init__(self, session: ta.Session, weights: np.ndarray) -> None:
        self.weights = session.tensor(weights)

    def load(self, weights: np.ndarray) -> None:
        self.weights[...] = weights

    def score(self, features: np.ndarray) -> ta.Tensor:
        return self.weights @ features


class Service:
    def __init__(self, device: ta.Device, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self.model = self.host(device, checkpoint)

    def host(self, device: ta.Device, checkpoint: Path) -> ta.ActorHandle:
        weights = np.load(checkpoint)
        return device.host(lambda session: Model(session, weights))

    def publish(self, weights: np.ndarray) -> None:
        draft = self.checkpoint.with_name("draft.npy")
        np.save(draft, weights)
        draft.replace(self.checkpoint)
        self.model.load(weights).result()


class ReloadingService(Service):
    def host(self, device: ta.Device, checkpoint: Path) -> ta.ActorHandle:
        return device.host(lambda session: Model(session, np.load(checkpoint)))


def scenario(scene: Scene, app: type[Service]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "weights.npy")
        np.save(checkpoint, np.zeros(2))
        service = app(scene.devices[0], checkpoint)
        with service.model:
            service.publish(np.ones(2))
            score = service.model.score(np.array([3.0, 4.0])).result()
            assert score == 7, f"the published weights score 7, and the model says {score}"


BUGGY, FIXED = Service, ReloadingService
OPTIONS = {"devices": 1, "faults": ["device"]}
