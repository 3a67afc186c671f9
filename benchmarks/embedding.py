"""The embedding example on MiniLM: its forward pass beside NumPy and PyTorch."""

import importlib
import sys
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from harness import Figure, listing, medians
from safetensors.numpy import load_file
from scipy.special import erf

import tensact as ta
from tensact.backends.system.threads import available_cores

sys.path.append(str(Path(__file__).parents[1] / "examples"))
example, model_folder = map(importlib.import_module, ("embedding_model", "model_folder"))

SENTENCES = TOKENS = 32
FORWARD = f"MiniLM, {SENTENCES} sentences of {TOKENS} tokens"


def numpy_model(folder: Path) -> Callable[[np.ndarray], np.ndarray]:
    """In float32, with tokens as the rows of one matrix, and in place wherever that is natural."""
    w, config = load_file(folder / "model.safetensors"), example.Config.read(folder)

    def linear(x: np.ndarray, name: str) -> np.ndarray:
        y = x @ w[f"{name}.weight"].T
        y += w[f"{name}.bias"]
        return y

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        x -= x.mean(-1, keepdims=True)
        x /= np.sqrt((x * x).mean(-1, keepdims=True) + config.layer_norm_eps)
        x *= w[f"{name}.LayerNorm.weight"]
        x += w[f"{name}.LayerNorm.bias"]
        return x

    def attend(x: np.ndarray, name: str, shape: tuple[int, ...]) -> np.ndarray:
        q, k, v = (
            linear(x, f"{name}.{part}").reshape(*shape, config.num_attention_heads, -1)
            for part in ("query", "key", "value")
        )
        scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1)
        scores *= q.shape[-1] ** -0.5
        scores -= scores.max(-1, keepdims=True)
        np.exp(scores, out=scores)
        scores /= scores.sum(-1, keepdims=True)
        return (scores @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3).reshape(x.shape)

    def forward(ids: np.ndarray) -> np.ndarray:
        x = w["embeddings.word_embeddings.weight"][ids]
        x += w["embeddings.position_embeddings.weight"][: ids.shape[1]]
        x += w["embeddings.token_type_embeddings.weight"][0]
        x = norm(x.reshape(ids.size, -1), "embeddings")
        for layer in (f"encoder.layer.{n}" for n in range(config.num_hidden_layers)):
            context = attend(x, f"{layer}.attention.self", ids.shape)
            x += linear(context, f"{layer}.attention.output.dense")
            x = norm(x, f"{layer}.attention.output")
            inner = linear(x, f"{layer}.intermediate.dense")
            gate = erf(inner * 0.5**0.5)
            gate += 1
            inner *= gate
            inner *= 0.5
            x += linear(inner, f"{layer}.output.dense")
            x = norm(x, f"{layer}.output")
        means = x.reshape(*ids.shape, -1).mean(1)
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    return forward


def torch_model(folder: Path, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(threads)
    model = transformers.AutoModel.from_pretrained(folder, add_pooling_layer=False).eval()

    @torch.inference_mode()
    def forward(ids: np.ndarray) -> np.ndarray:
        states = model(input_ids=torch.from_numpy(ids)).last_hidden_state
        return torch.nn.functional.normalize(states.mean(1)).numpy()

    return forward


def agrees(vectors: np.ndarray, expected: np.ndarray) -> bool:
    return vectors.shape == expected.shape and bool(np.abs(vectors - expected).max() <= 1e-4)


def forward_figures(folder: Path) -> Iterator[Figure]:
    threads, plain = available_cores(), numpy_model(folder)
    ids = np.random.default_rng(0).integers(1000, 30000, (SENTENCES, TOKENS))
    with ta.Runtime(blas_threads=threads) as rt:
        encoder = example.Encoder.load(rt.spawn("cpu", threads=threads).session(), folder)
        contenders: dict[str, Callable[[], Any]] = {
            "Tensact": lambda: encoder(ids).get(),
            "NumPy": lambda: plain(ids),
        }
        if find_spec("torch") and find_spec("transformers"):
            peer = torch_model(folder, threads)
            contenders["PyTorch"] = lambda: peer(ids)
        expected = plain(ids)

        def check(vectors: np.ndarray) -> bool:
            time.sleep(0.2)  # Each library's threads spin for a while, which would slow the next.
            return agrees(vectors, expected)

        times = medians(contenders, check, rounds=15)
    detail, ours = f"{listing(times)}, on {threads} threads", times["Tensact"]
    yield Figure(f"{FORWARD}: speed against NumPy's", detail, times["NumPy"] / ours, "≥", 1.3)
    ratio = ours / times["PyTorch"] if "PyTorch" in times else None
    yield Figure(f"{FORWARD}: time against PyTorch's", detail, ratio, "≤", 1.2)


def figures() -> Iterator[Figure]:
    try:
        folder = model_folder.find_model(example.MODEL)
    except model_folder.ModelError as error:
        yield Figure(FORWARD, str(error), None, "≥", 1.3)
        return
    yield from forward_figures(folder)
