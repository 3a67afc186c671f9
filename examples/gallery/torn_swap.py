"""A Batcher's function runs between the two halves of a model swap, and mixes the models."""

import numpy as np

import tensact as ta
from tensact.testing import Scene


class Classifier:
    def __init__(self, session: ta.Session, weights: np.ndarray, labels: list[str]) -> None:
        self.session = session
        self.swap(weights, labels)

    def swap(self, weights: np.ndarray, labels: list[str]) -> None:
        self.weights = self.session.tensor(weights)
        self.labels = labels

    def classify(self, requests: list[np.ndarray]) -> list[str]:
        scores = self.session.tensor(np.stack(requests)) @ self.weights
        return [self.labels[best] for best in scores.get().argmax(1)]


class AtomicClassifier(Classifier):
    def swap(self, weights: np.ndarray, labels: list[str]) -> None:
        self.model = (self.session.tensor(weights), labels)

    def classify(self, requests: list[np.ndarray]) -> list[str]:
        weights, labels = self.model
        scores = self.session.tensor(np.stack(requests)) @ weights
        return [labels[best] for best in scores.get().argmax(1)]


def scenario(scene: Scene, app: type[Classifier]) -> None:
    """Both models call this picture a cat, but they number their classes differently."""
    picture = np.array([1.0, 0.0])
    with scene.devices[0].session() as session:
        classifier = app(session, np.eye(2), ["cat", "dog"])
        with ta.Batcher(session, classifier.classify, max_delay=0) as batcher:
            answer = batcher.submit(picture)
            classifier.swap(np.eye(2)[::-1], ["dog", "cat"])
            assert answer.result() == "cat", f"a cat was called a {answer.result()}"


BUGGY, FIXED = Classifier, AtomicClassifier
OPTIONS = {"devices": 1}
