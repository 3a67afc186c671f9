"""Reads a Llama checkpoint as transformers saves it, and checks it against its configuration."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

import numpy as np
from model_folder import ModelError, read_json

import tensact as ta

WEIGHT_DTYPES = ("float32", "float16", "bfloat16", "float8")

# A configuration may leave these out, but any other value asks for arithmetic that is not here.
IMPLEMENTED = {
    "hidden_act": "silu",
    "rope_type": "default",
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
}


@dataclass(frozen=True)
class Config:
    """Named as in a model's config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Config":
        path = folder / "config.json"
        found = {name: value for name, value in read_json(path).items() if value is not None}
        if (kind := found.get("model_type")) != "llama":
            raise ModelError(f"{path}: model_type is {kind!r}, but only 'llama' is implemented")
        for name in ("rope_parameters", "rope_scaling"):  # The newer name, and the older.
            rope = found.get(name, {})
            if not isinstance(rope, dict):
                raise ModelError(f"{path}: {name} cannot be {rope!r}")
            found |= {"rope_type" if key == "type" else key: value for key, value in rope.items()}
        for name, wanted in IMPLEMENTED.items():
            if found.get(name, wanted) != wanted:
                raise ModelError(
                    f"{path}: {name} is {found[name]!r}, but only {wanted!r} is implemented"
                )
        values = {}
        for field in fields(cls):
            if field.name == "num_key_value_heads":
                default = values["num_attention_heads"]
            elif field.name == "head_dim":
                default = values["hidden_size"] // values["num_attention_heads"]
            else:
                default = getattr(cls, field.name, None)
            values[field.name] = value = found.get(field.name, default)
            kinds = (int, float) if field.type is float else (field.type,)
            if type(value) not in kinds or not (field.type is bool or value > 0):
                raise ModelError(f"{path}: {field.name} cannot be {value!r}")
        config = cls(**values)
        if config.num_attention_heads % config.num_key_value_heads or config.head_dim % 2:
            raise ModelError(
                f"{path}: num_key_value_heads must divide num_attention_heads, "
                "and head_dim must be even"
            )
        return config


class Matrices(NamedTuple):
    """One matrix for each layer, along the first axis, with its bias and its rows' scales."""

    weight: ta.Tensor
    bias: ta.Tensor | None
    scale: ta.Tensor | None

    def of_layer(self, layer: int) -> tuple[ta.Tensor, ta.Tensor | None, ta.Tensor | None]:
        return tuple(None if part is None else part[layer] for part in self)


class Weights(NamedTuple):
    """Layers share tensors, because a call of a recording pays for each tensor that it uses."""

    embedding: Matrices
    attention_norm: ta.Tensor
    query_key_value: Matrices
    attention_output: Matrices
    mlp_norm: ta.Tensor
    gate_up: Matrices
    down: Matrices
    final_norm: ta.Tensor
    head: Matrices


def load_weights(s: ta.Session, folder: Path, config: Config, dtype: str | None) -> Weights:
    """`dtype` is one of WEIGHT_DTYPES, or None for the checkpoint's own."""
    stored = _Checkpoint(s, folder, dtype)
    layers = [f"layers.{layer}." for layer in range(config.num_hidden_layers)]
    width, inner, words = config.hidden_size, config.intermediate_size, config.vocab_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim

    def attention(inputs: int, **outputs: int) -> Matrices:
        rows = {f"self_attn.{name}_proj": count for name, count in outputs.items()}
        return stored.matrices(layers, rows, inputs, config.attention_bias)

    def mlp(inputs: int, **outputs: int) -> Matrices:
        rows = {f"mlp.{name}_proj": count for name, count in outputs.items()}
        return stored.matrices(layers, rows, inputs, config.mlp_bias)

    def table(name: str) -> Matrices:
        return stored.matrices([""], {name: words}, width, False)

    if config.tie_word_embeddings:  # Either name may be the one that was saved.
        embedding = head = table("embed_tokens" if "embed_tokens.weight" in stored else "lm_head")
    else:
        embedding, head = table("embed_tokens"), table("lm_head")
    weights = Weights(
        embedding=embedding,
        attention_norm=stored.vectors(layers, {"input_layernorm.weight": width}),
        query_key_value=attention(width, q=queries, k=keys, v=keys),
        attention_output=attention(queries, o=width),
        mlp_norm=stored.vectors(layers, {"post_attention_layernorm.weight": width}),
        gate_up=mlp(width, gate=inner, up=inner),
        down=mlp(inner, down=width),
        final_norm=stored.vectors([""], {"norm.weight": width})[0],
        head=head,
    )
    stored.require_all_used()
    return weights


class _Checkpoint:
    """Lets go of each tensor as it is joined to others, so that the model is never held twice."""

    def __init__(self, session: ta.Session, folder: Path, dtype: str | None) -> None:
        if dtype not in (None, *WEIGHT_DTYPES):
            raise ValueError(f"weights must be one of {', '.join(WEIGHT_DTYPES)}, not {dtype!r}")
        self._session, self._folder = session, folder
        self._wide_dtype = None if dtype == "float8" else dtype
        quantize = "row" if dtype == "float8" else None
        loaded = session.load(folder, self._wide_dtype, quantize=quantize)
        self._tensors = {name.removeprefix("model."): tensor for name, tensor in loaded.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def require_all_used(self) -> None:
        """Without one of its layers' weights, a model would run and give nonsense."""
        for name in self._tensors:
            if name.startswith("layers.") and name.endswith((".weight", ".bias")):
                raise ModelError(f"{self._folder} has {name}, but config.json does not call for it")

    def vectors(self, layers: list[str], lengths: Mapping[str, int]) -> ta.Tensor:
        """For each layer, the named vectors end to end."""
        parts = [self._pop(layer + name, (n,)) for layer in layers for name, n in lengths.items()]
        return self._session.concat(parts).astype(np.float32).reshape(len(layers), -1)

    def matrices(
        self, layers: list[str], rows: Mapping[str, int], inputs: int, has_bias: bool
    ) -> Matrices:
        """For each layer, the named matrices as one, so that one product computes them all."""
        s, shape = self._session, (len(layers), sum(rows.values()), -1)
        parts = [
            self._pop_scaled(f"{layer}{name}.weight", (outputs, inputs))
            for layer in layers
            for name, outputs in rows.items()
        ]
        weights, scales = zip(*parts, strict=True)
        if len({scale is None for scale in scales}) > 1:
            raise ModelError(f"{self._folder}: only some of {', '.join(rows)} have scales")
        biases = {f"{name}.bias": outputs for name, outputs in rows.items()}
        return Matrices(
            weight=s.concat(weights).reshape(shape),
            bias=self.vectors(layers, biases) if has_bias else None,
            scale=None if scales[0] is None else s.concat(scales).reshape(shape),
        )

    def _pop_scaled(self, name: str, shape: tuple[int, int]) -> tuple[ta.Tensor, ta.Tensor | None]:
        weight, each_row = self._pop(name, shape), (shape[0], 1)
        scale = self._tensors.get(f"{name}_scale", self._tensors.get(f"{name}_scale_inv"))
        if scale is None:
            return weight, None
        if scale.shape not in ((), (1,), (1, 1), each_row):
            raise ModelError(
                f"{self._folder}: the scale of {name} has shape {scale.shape}, but a weight of "
                f"shape {shape} takes one scale, or one for each row in shape {each_row}"
            )
        if self._wide_dtype:
            return ta.dequantize(weight, scale, self._wide_dtype), None
        return weight, self._session.broadcast_to(scale.astype(np.float32), each_row)

    def _pop(self, name: str, shape: tuple[int, ...]) -> ta.Tensor:
        tensor = self._tensors.pop(name, None)
        if tensor is None:
            raise ModelError(f"{self._folder}: the checkpoint has no {name}")
        if tensor.shape != shape or "float" not in tensor.dtype.name:
            raise ModelError(
                f"{self._folder}: {name} is {tensor.dtype} of shape {tensor.shape}, "
                f"but config.json calls for floats of shape {shape}"
            )
        return tensor
