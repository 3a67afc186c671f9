"""A Llama language model in Tensact ops, with its key-value cache."""

from pathlib import Path

import numpy as np
from llama_checkpoint import Config, Matrices, load_weights

import tensact as ta

Indices = ta.Tensor | np.ndarray


class Llama:
    """Its cache has `slots` sequences of `context` tokens. It sends ops, and waits for none."""

    def __init__(
        self,
        session: ta.Session,
        folder: Path,
        weights: str | None = None,
        slots: int = 1,
        context: int | None = None,
    ) -> None:
        self.session = session
        self.config = config = Config.read(folder)
        longest = config.max_position_embeddings
        self.slots, self.context = slots, min(2048, longest) if context is None else context
        if not 2 <= self.context <= longest:
            raise ValueError(f"context must be from 2 to the model's {longest}, not {context}")
        self._weights = load_weights(session, folder, config, weights)
        self._rotations = session.tensor(_rotations(config, self.context))
        heads = (config.num_key_value_heads, self.context, config.head_dim)
        self._cache = session.zeros((config.num_hidden_layers, 2, slots, *heads), np.float32)

    def __call__(self, tokens: Indices, positions: Indices, first_slot: int = 0) -> ta.Tensor:
        """Adds tokens to the cache, and gives the logits of what follows each row's last one.

        Both arrays are (rows, count). Row r goes on with the sequence in slot `first_slot + r`.
        """
        return self.logits(self.states(tokens, positions, first_slot)[:, -1])

    def states(self, tokens: Indices, positions: Indices, first_slot: int = 0) -> ta.Tensor:
        """The last layer's output for every token, in shape (rows, count, hidden_size)."""
        s, w, config = self.session, self._weights, self.config
        (rows, count), inner = tokens.shape, config.intermediate_size
        heads, groups = config.num_attention_heads, config.num_key_value_heads
        positions = s.xp.asarray(positions)
        lengths, places = positions[:, -1] + 1, positions.reshape(-1)
        owners = s.tensor(np.arange(rows).repeat(count))
        rotations = s.take(self._rotations, places, axis=0)
        x = self._embed(tokens.reshape(-1))
        for layer in range(config.num_hidden_layers):
            keys, values = self._cache[layer, :, first_slot : first_slot + rows]
            qkv = self._linear(self._norm(x, w.attention_norm[layer]), w.query_key_value, layer)
            qkv = qkv.reshape(rows * count, -1, config.head_dim)
            rotated = self._rotate(qkv[:, : heads + groups], rotations)
            keys[owners, :, places] = rotated[:, heads:]
            values[owners, :, places] = qkv[:, heads + groups :]
            queries = rotated[:, :heads].reshape(rows, count, heads, -1).swapaxes(1, 2)
            mixed = s.attention(queries, keys, values, causal=True, lengths=lengths)
            x += self._linear(mixed.swapaxes(1, 2).reshape(len(x), -1), w.attention_output, layer)
            gate_up = self._linear(self._norm(x, w.mlp_norm[layer]), w.gate_up, layer)
            x += self._linear(s.silu(gate_up[:, :inner]) * gate_up[:, inner:], w.down, layer)
        return x.reshape(rows, count, -1)

    def logits(self, states: ta.Tensor) -> ta.Tensor:
        return self._linear(self._norm(states, self._weights.final_norm), self._weights.head)

    def move(self, source: int, target: int, length: int) -> None:
        """Copies the first `length` tokens of one slot to another."""
        if source != target:
            self._cache[:, :, target, :, :length] = self._cache[:, :, source, :, :length]

    def clear(self) -> None:
        """An op that fails takes the whole cache with it, until all of it is written again."""
        self._cache[...] = 0

    def _embed(self, tokens: Indices) -> ta.Tensor:
        s, (table, _, scale) = self.session, self._weights.embedding.of_layer(0)
        x = s.take(table, tokens, axis=0).astype(np.float32)
        return x if scale is None else x * s.take(scale, tokens, axis=0)

    def _linear(self, x: ta.Tensor, matrices: Matrices, layer: int = 0) -> ta.Tensor:
        weight, bias, scale = matrices.of_layer(layer)
        return self.session.linear(x, weight, bias, scale=scale)

    def _norm(self, x: ta.Tensor, weight: ta.Tensor) -> ta.Tensor:
        return self.session.rms_norm(x, weight, eps=self.config.rms_norm_eps)

    def _rotate(self, x: ta.Tensor, rotations: ta.Tensor) -> ta.Tensor:
        """Turns each feature in a head's first half together with its partner in the second."""
        halves = x.reshape(*x.shape[:2], 2, -1)
        cosines, sines = rotations[:, :1], rotations[:, 1:]
        return (halves * cosines + halves[:, :, ::-1] * sines).reshape(x.shape)


def _rotations(config: Config, context: int) -> np.ndarray:
    """Indexed by position, cosine or signed sine, half of a head, and feature."""
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    angles = np.outer(np.arange(context), frequencies)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos, cos, -sin, sin], axis=1, dtype=np.float32).reshape(context, 2, 2, -1)
