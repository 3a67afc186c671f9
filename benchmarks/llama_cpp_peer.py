"""llama.cpp as a contender: it writes SmolLM2 as a GGUF file, and runs llama.cpp's programs."""

import json
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # It gives NumPy the checkpoint's bfloat16.
import numpy as np
from safetensors.numpy import load_file

KINDS = ("Q8_0", "F32")


def why_absent() -> str | None:
    for program in ("llama-bench", "llama-simple"):
        if not shutil.which(program):
            return f"llama.cpp's {program} is not on PATH"
    return None if find_spec("gguf") else "the gguf package is not installed"


def write_gguf(folder: Path, config: Any, kind: str, path: Path) -> Path:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, stored in load_file(folder / "model.safetensors").items():
        array = stored.astype(np.float32)
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves.
            halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        dtype = gguf.GGMLQuantizationType[kind if array.ndim == 2 else "F32"]
        its_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(its_name, gguf.quantize(array, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def greedy_text(path: Path, prompt: str, count: int) -> str:
    """The prompt, and what follows it."""
    return _output("llama-simple", "-m", path, "-n", count, prompt).strip()


def seconds_a_token(path: Path, cached: int, count: int, threads: int) -> float:
    """By its own clock, after `cached` tokens, at the quicker of its two forms of attention."""
    options = ("-m", path, "-t", threads, "-p", 0, "-d", cached, "-n", count, "-ngl", 0)
    runs = json.loads(_output("llama-bench", *options, "-fa", "0,1", "-r", 1, "-o", "json"))
    return 1 / max(run["avg_ts"] for run in runs)


def _output(*command: object) -> str:
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
    if run.returncode:
        raise RuntimeError(f"{command[0]} failed: {run.stderr[-500:]}")
    return run.stdout
