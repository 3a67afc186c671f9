"""Draws tokens from logits on a session, with settings of its own for each row."""

import sys
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

import tensact as ta


@dataclass(frozen=True)
class Sampling:
    """The settings apply in this order. The defaults are greedy."""

    temperature: float = 0.0
    # Only so many of the likeliest tokens may be drawn. 0 allows all.
    top_k: int = 0
    # Of those, only the fewest whose probabilities reach this share.
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature <= sys.float_info.max):
            raise ValueError(f"temperature must be finite and 0 or more, not {self.temperature!r}")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        require_count("top_k", self.top_k, least=0)
        if self.seed is not None:
            require_count("seed", self.seed, least=0)

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    def row(self, vocabulary: int, uniform: float) -> list[float]:
        """What `sample` takes for one draw. `uniform` is a random number from 0 up to 1."""
        if self.is_greedy:
            return [1.0, 1.0, 1.0, 0.0]
        top_k = min(self.top_k or vocabulary, vocabulary)
        return [float(self.temperature), float(top_k), float(self.top_p), uniform]


def require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")


def sample(s: ta.Session, logits: ta.Tensor, settings: ta.Tensor | np.ndarray) -> ta.Tensor:
    """A token for each row of logits. Each row of `settings` comes from `Sampling.row`."""
    rows, vocabulary = logits.shape
    temperature, top_k, top_p, uniform = s.xp.asarray(settings).T[:, :, None]
    row_starts = np.arange(rows)[:, None] * vocabulary

    def at(values: ta.Tensor, ranks: ta.Tensor) -> ta.Tensor:
        return s.take(values.reshape(-1), ranks + row_starts, axis=0)

    def count(holds: ta.Tensor) -> ta.Tensor:
        return holds.sum(axis=1, keepdims=True)

    # Sorting only values is several times quicker than sorting their tokens with them.
    falling = -np.sort(-logits, axis=1)
    masses = s.cumulative_sum(s.exp((falling - falling[:, :1]) / temperature), axis=1)
    last_kept = count(masses < top_p * at(masses, top_k.astype(np.int64) - 1))
    rank = count(masses <= uniform * at(masses, last_kept))
    # Several tokens may have the drawn logit. Among them, the lower id has the lower rank.
    drawn = at(falling, rank)
    equals_so_far = s.cumulative_sum((logits == drawn).astype(np.float32), axis=1)
    token = count(equals_so_far <= (rank - count(logits > drawn)).astype(np.float32))
    return s.minimum(token[:, 0], vocabulary - 1)  # Logits that are NaN equal nothing.
