"""Finds a model's folder, and reads its JSON files."""

import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

FILES = [
    "*config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model*.safetensors",
    "*.safetensors.index.json",
]


class ModelError(Exception):
    """The model is missing, or is not one that the example can run."""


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


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"{path} cannot be read: {error}") from None
