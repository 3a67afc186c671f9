"""Two requests reuse one input tensor to save an allocation, and one gets the other's score."""

import numpy as np

import tensact as ta
from tensact.testing import Scene


class Scorer:
    def __init__(self, session: ta.Session, weights: np.ndarray) -> None:
        self.session = session
        self.weights = session.tensor(weights)
        self.input = session.tensor(np.zeros_like(weights))

    def score(self, features: np.ndarray) -> float:
        self.input[...] = features
        return (self.input @ self.weights).item()


class PrivateInputScorer(Scorer):
    def score(self, features: np.ndarray) -> float:
        return (self.session.tensor(features) @ self.weights).item()


def scenario(scene: Scene, app: type[Scorer]) -> None:
    with scene.devices[0].session() as session:
        scorer = app(session, np.ones(2))
        requests = [scene.start(scorer.score, np.full(2, value)) for value in (1.0, 5.0)]
        scores = [request.result() for request in requests]
        assert scores == [2, 10], f"the scores are 2 and 10, and the callers got {scores}"


BUGGY, FIXED = Scorer, PrivateInputScorer
OPTIONS = {"devices": 1}
