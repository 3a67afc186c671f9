"""A BERT sentence encoder in Tensact ops, for embedding_model.py."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from model_folder import ModelError, read_json

import tensact as ta

# Checkpoints hold a matrix as (outputs, inputs), so both sides contract their last axis.
LINEAR = ((1, 1), ((), ()))
# Added to a padded place's attention score, which softmax then turns to exactly zero.
MASKED = -1e4


@dataclass(frozen=True)
class Config:
    """Named as in a model's config.json."""

    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    layer_norm_eps: float
    max_seq_length: int

    @classmethod
    def read(cls, folder: Path) -> "Config":
        if not (folder / "config.json").is_file():
            raise ModelError(f"{folder} has no config.json, so it is not a model folder")
        found = read_json(folder / "config.json")
        for optional in ("sentence_bert_config.json", "1_Pooling/config.json"):
            if (folder / optional).is_file():
                found |= read_json(folder / optional)
        for name, wanted in [
            ("model_type", "bert"),
            ("hidden_act", "gelu"),
            ("position_embedding_type", "absolute"),
            ("pooling_mode", "mean"),
            ("pooling_mode_mean_tokens", True),
        ]:
            if found.get(name, wanted) != wanted:
                raise ModelError(f"{folder}: {name} is {found[name]!r}; this needs {wanted!r}")
        found.setdefault("max_seq_length", found.get("max_position_embeddings"))
        for field in fields(cls):
            value = found.get(field.name)
            if not isinstance(value, field.type) or value <= 0:
                raise ModelError(f"{folder}: {field.name} is {value!r} in its configuration")
        return cls(*(found[field.name] for field in fields(cls)))

    @property
    def max_tokens(self) -> int:
        return min(self.max_seq_length, self.max_position_embeddings)


class Encoder:
    """Gives each sentence the mean of its tokens' last hidden states, scaled to unit length."""

    def __init__(self, session: ta.Session, config: Config, weights: Mapping[str, ta.Tensor]):
        self.session = session
        self.config = config
        self.weights = weights

    @classmethod
    def load(cls, session: ta.Session, folder: Path) -> "Encoder":
        config = Config.read(folder)
        loaded = session.load(folder, dtype=np.float32)
        stored = {name.removeprefix("bert."): tensor for name, tensor in loaded.items()}
        try:
            weights = _prepare(session, config, stored)
        except KeyError as error:
            raise ModelError(f"{folder}: the checkpoint has no {error}") from None
        return cls(session, config, {name: tensor.freeze() for name, tensor in weights.items()})

    def __call__(self, sentences: Sequence[Sequence[int]]) -> ta.Tensor:
        """One row for each list of token ids. It only sends ops, and waits for none."""
        s, w = self.session, self.weights
        lengths = np.array([len(sentence) for sentence in sentences])
        if not 1 <= lengths.min() <= lengths.max() <= self.config.max_tokens:
            raise ValueError(f"a sentence must have from 1 to {self.config.max_tokens} tokens")
        # Tokens lie end to end, so that only attention pays for padding.
        owners, positions = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
        x = s.take(w["words"], np.concatenate(sentences), axis=0)
        x += s.take(w["positions"], positions, axis=0)
        x = self._norm(x, "embeddings")
        padding = _Padding(s, lengths)
        for layer in range(self.config.num_hidden_layers):
            context = self._attend(self._linear(x, f"{layer}.qkv"), padding)
            x = self._residual(x, context, f"{layer}.attention")
            x = self._residual(x, s.gelu(self._linear(x, f"{layer}.up")), f"{layer}.down")
        sums = (owners == np.arange(len(lengths))[:, None]).astype(np.float32) @ x
        return sums / s.sqrt(s.sum_squares(sums, axis=1, keepdims=True))

    def _attend(self, qkv: ta.Tensor, padding: "_Padding") -> ta.Tensor:
        s, heads = self.session, self.config.num_attention_heads
        split = padding.pad(qkv).reshape(*padding.shape, 3, heads, -1)
        queries, keys, values = s.permute_dims(split, (2, 0, 3, 1, 4))
        scores = queries @ s.permute_dims(keys, (0, 1, 3, 2))
        if padding.mask is not None:
            scores += padding.mask
        context = s.permute_dims(s.softmax(scores) @ values, (0, 2, 1, 3))
        return padding.strip(context.reshape(math.prod(padding.shape), -1))

    def _linear(self, x: ta.Tensor, name: str) -> ta.Tensor:
        y = self.session.dot_general(x, self.weights[f"{name}.weight"], LINEAR)
        y += self.weights[f"{name}.bias"]
        return y

    def _residual(self, x: ta.Tensor, update: ta.Tensor, name: str) -> ta.Tensor:
        """layer_norm(x + linear(update)), which overwrites x to save a temporary."""
        x += self.weights[f"{name}.bias"]
        self.session.dot_general(update, self.weights[f"{name}.weight"], LINEAR, beta=1, out=x)
        return self._norm(x, name)

    def _norm(self, x: ta.Tensor, name: str) -> ta.Tensor:
        scale, shift = self.weights[f"{name}.norm.weight"], self.weights[f"{name}.norm.bias"]
        return self.session.layer_norm(x, scale, shift, eps=self.config.layer_norm_eps)


class _Padding:
    """Moves rows between tokens end to end and a grid of one line a sentence."""

    def __init__(self, session: ta.Session, lengths: np.ndarray) -> None:
        self.session = session
        real = np.arange(lengths.max()) < lengths[:, None]
        self.shape = real.shape
        self.mask = None
        if not real.all():
            self.mask = session.tensor(np.where(real, 0, MASKED)[:, None, None], np.float32)
            # A padded place repeats its sentence's last token, which the mask hides.
            self._tokens = session.tensor(real.cumsum() - 1)
            self._places = session.tensor(np.flatnonzero(real))

    def pad(self, rows: ta.Tensor) -> ta.Tensor:
        return rows if self.mask is None else self.session.take(rows, self._tokens, axis=0)

    def strip(self, rows: ta.Tensor) -> ta.Tensor:
        return rows if self.mask is None else self.session.take(rows, self._places, axis=0)


def _prepare(
    s: ta.Session, config: Config, stored: Mapping[str, ta.Tensor]
) -> dict[str, ta.Tensor]:
    """Does once what every batch would repeat: sums constants, and joins the three projections."""
    words, kinds = (stored[f"embeddings.{x}_embeddings.weight"] for x in ("word", "token_type"))
    positions = stored["embeddings.position_embeddings.weight"] + kinds[0]
    weights = {"words": words, "positions": positions}
    scale = (words.shape[1] / config.num_attention_heads) ** -0.5
    for part in ("weight", "bias"):
        weights[f"embeddings.norm.{part}"] = stored[f"embeddings.LayerNorm.{part}"]
        for layer in range(config.num_hidden_layers):
            query, key, value = (
                stored[f"encoder.layer.{layer}.attention.self.{name}.{part}"]
                for name in ("query", "key", "value")
            )
            weights[f"{layer}.qkv.{part}"] = s.concat([query * scale, key, value])
            for ours, theirs in [
                ("attention", "attention.output.dense"),
                ("attention.norm", "attention.output.LayerNorm"),
                ("up", "intermediate.dense"),
                ("down", "output.dense"),
                ("down.norm", "output.LayerNorm"),
            ]:
                weights[f"{layer}.{ours}.{part}"] = stored[f"encoder.layer.{layer}.{theirs}.{part}"]
    return weights
