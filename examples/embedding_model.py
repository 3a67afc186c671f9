"""The object that embedding_service.py hosts."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from model_folder import ModelError, require
from sentence_encoder import Config, Encoder

import tensact as ta

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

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
