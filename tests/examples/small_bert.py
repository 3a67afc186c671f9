"""A small random BERT, and what it should give. Its words are the numbers 0 to 49."""

import json
import math

import numpy as np
from safetensors.numpy import save_file

WORDS, WIDTH, HEADS, INNER, LAYERS, POSITIONS = 50, 24, 3, 40, 2, 12
CONFIG = {
    "model_type": "bert",
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": POSITIONS,
    "layer_norm_eps": 1e-3,
}
RAGGED = [[3, 1, 4, 1, 5], [9], list(range(20, 20 + POSITIONS)), [49, 0]]


def small_bert():
    shapes = {
        "embeddings.word_embeddings": (WORDS, WIDTH),
        "embeddings.position_embeddings": (POSITIONS, WIDTH),
        "embeddings.token_type_embeddings": (2, WIDTH),
        "embeddings.LayerNorm": (WIDTH,),
    }
    for layer in range(LAYERS):
        for name, shape in {
            **{f"attention.self.{x}": (WIDTH, WIDTH) for x in ("query", "key", "value")},
            "attention.output.dense": (WIDTH, WIDTH),
            "attention.output.LayerNorm": (WIDTH,),
            "intermediate.dense": (INNER, WIDTH),
            "output.dense": (WIDTH, INNER),
            "output.LayerNorm": (WIDTH,),
        }.items():
            shapes[f"encoder.layer.{layer}.{name}"] = shape
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = rng.normal("LayerNorm" in name, 0.3, shape).astype("f4")
        if not name.endswith("_embeddings"):
            weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[0]).astype("f4")
    return weights


WEIGHTS = small_bert()


def expected(ids):
    """One sentence in float64, a head at a time, with no padding and no prepared weights."""
    w = {name: array.astype(float) for name, array in WEIGHTS.items()}

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(x, name):
        spread = np.sqrt(x.var(1, keepdims=True) + CONFIG["layer_norm_eps"])
        scaled = (x - x.mean(1, keepdims=True)) / spread
        return scaled * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    word, position, kind = (
        w[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    x = norm(word[ids] + position[: len(ids)] + kind[0], "embeddings")
    for layer in (f"encoder.layer.{n}" for n in range(LAYERS)):
        projections = [linear(x, f"{layer}.attention.self.{p}") for p in ("query", "key", "value")]
        heads = []
        for q, k, v in zip(*(np.hsplit(each, HEADS) for each in projections), strict=True):
            scores = np.exp(q @ k.T / math.sqrt(WIDTH / HEADS))
            heads.append(scores / scores.sum(1, keepdims=True) @ v)
        name = f"{layer}.attention.output"
        x = norm(x + linear(np.hstack(heads), f"{name}.dense"), name)
        inner = linear(x, f"{layer}.intermediate.dense")
        inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        x = norm(x + linear(inner, f"{layer}.output.dense"), f"{layer}.output")
    return x.mean(0) / np.linalg.norm(x.mean(0))


def text_of(ids):
    return " ".join(map(str, ids))


def save(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(WEIGHTS, folder / "model.safetensors")
    vocabulary = {str(word): word for word in range(WORDS)}
    tokenizer = {
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
