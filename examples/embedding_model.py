"""The object that embedding_service.py hosts, and how its files are found."""

import importlib
import uuid
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
from sentence_encoder import Config, Encoder, ModelError

import tensact as ta

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["*config.json", "tokenizer.json", "model*.safetensors", "*.safetensors.index.json"]

Tokenize = Callable[[list[str]], list[list[int]]]


class Embedding(NamedTuple):
    vector: np.ndarray
    # The same for all texts that were computed together.
    batch: str


class Embedder:
    """Lives beside the device, so tokenizing holds up no app's event loop."""

    def __init__(self, session: ta.Session, folder: Path) -> None:
        self._tokenize = load_tokenizer(folder)
        self._encoder = Encoder.load(session, folder)

    @ta.batched(max_batch_size=32)
    def embed(self, texts: list[str]) -> list[Embedding]:
        """Each caller, in whichever app, passes one text and gets its unit vector."""
        vectors, batch = self._encoder(self._tokenize(texts)).get(), uuid.uuid4().hex
        return [Embedding(vector, batch) for vector in vectors]


def require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ModelError(f"{error}; install it with: pip install 'tensact[examples]'") from None


def find_model(model: str) -> Path:
    """A local folder, or the cached download of a model on Hugging Face."""
    if Path(model).is_dir():
        return Path(model)
    if model.startswith((".", "~")) or Path(model).is_absolute() or Path(model).exists():
        raise ModelError(f"{model} is not a folder")
    hub = require("huggingface_hub")
    try:
        return Path(hub.snapshot_download(model, allow_patterns=FILES))
    except Exception as error:  # Its own errors, and those of whichever HTTP client it uses.
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{model} is not a folder, and could not be fetched from Hugging Face ({reason}); "
            "give a downloaded copy with --model FOLDER"
        ) from None


def load_tokenizer(folder: Path) -> Tokenize:
    """Texts longer than the model takes are cut short."""
    max_tokens, path = Config.read(folder).max_tokens, folder / "tokenizer.json"
    tokenizers = require("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # It raises nothing narrower.
        raise ModelError(f"{path} cannot be read: {error}") from None
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens)
    return lambda texts: [encoding.ids for encoding in tokenizer.encode_batch(texts)]
