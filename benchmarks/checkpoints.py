"""Conversion to float8, and loading a real model as float8. Linux only.

The model is downloaded from Hugging Face once. Run as a script, this is the fresh process in which
the memory is measured.
"""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from harness import Figure, listing, medians, require

import tensact as ta

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
SIZE = 1 << 24
ROUNDS = 15
MIB = 1 << 20


def _conversion(session: ta.Session) -> Iterator[Figure]:
    """Each contender allocates its result. The values are in range, where all three agree."""
    x = np.random.default_rng(0).standard_normal(SIZE, np.float32).astype(ml_dtypes.bfloat16)
    expected, resident = x.astype(FLOAT8).view(np.uint8), session.tensor(x)

    def ours() -> ta.Tensor:
        result = resident.astype(FLOAT8)
        session.sync()
        return result

    contenders: dict[str, Callable[[], Any]] = {
        "Tensact": ours,
        "ml_dtypes": lambda: x.astype(FLOAT8),
    }
    if find_spec("torch"):
        import torch

        theirs = torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        contenders["PyTorch"] = lambda: theirs.to(torch.float8_e4m3fn)
    times = medians(contenders, lambda result: np.array_equal(_bits(result), expected), ROUNDS)
    for peer, target in (("ml_dtypes", 8), ("PyTorch", 2)):
        ratio = times[peer] / times["Tensact"] if peer in times else None
        work = f"bfloat16 to float8, 16 M: speed against {peer}"
        yield Figure(work, listing(times), ratio, "≥", target)


def _bits(float8: Any) -> np.ndarray:
    if isinstance(float8, ta.Tensor | np.ndarray):
        return np.asarray(float8).view(np.uint8)
    import torch

    return float8.view(torch.uint8).numpy()


def _load_speed(session: ta.Session, path: str, work: str) -> Figure:
    if not (find_spec("torch") and find_spec("safetensors")):
        return Figure(work, "needs PyTorch and safetensors", None, "≥", 1.5)
    import torch
    from safetensors import safe_open

    def with_torch() -> dict[str, Any]:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name).to(torch.float8_e4m3fn) for name in names}

    expected = {name: _bits(tensor) for name, tensor in with_torch().items()}

    def agrees(loaded: dict[str, Any]) -> bool:
        return loaded.keys() == expected.keys() and all(
            np.array_equal(_bits(tensor), expected[name]) for name, tensor in loaded.items()
        )

    contenders = {"Tensact": lambda: session.load(path, FLOAT8), "PyTorch": with_torch}
    times = medians(contenders, agrees, ROUNDS)
    return Figure(work, listing(times), times["PyTorch"] / times["Tensact"], "≥", 1.5)


def _private_mib() -> float:
    """Resident memory that no file backs. Mapped libraries are the system's cache."""
    status = Path("/proc/self/status").read_text()
    return sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s+(\d+)", status, re.M))) / 1024


def _measure_memory(path: str) -> dict[str, float]:
    """The first load of a process, so compiling counts against it."""
    with ta.Runtime() as rt:
        session = rt.spawn("cpu").session()
        idle = _private_mib()
        readings, loaded = [], threading.Event()

        def watch() -> None:
            while not loaded.wait(0.001):
                readings.append(_private_mib())

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            weights = session.load(path, FLOAT8)
        finally:
            loaded.set()
            watcher.join()
        require(all(tensor.dtype == FLOAT8 for tensor in weights.values()), "not all is float8")
        result = sum(tensor.size for tensor in weights.values()) / MIB
        return {"peak": max(*readings, _private_mib()) - idle, "result": result}


def _load_memory(path: str, work: str) -> Figure:
    peak, result = json.loads(subprocess.check_output([sys.executable, __file__, path])).values()
    detail = f"peak {peak:.0f} MiB over an idle runtime, result {result:.0f} MiB"
    return Figure(work, detail, peak - result, "≤", 64, " MiB")


def _download() -> tuple[str | None, str]:
    """The model's file, or why there is none."""
    if not find_spec("huggingface_hub"):
        return None, "needs huggingface_hub"
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(MODEL, "model.safetensors"), ""
    except OSError as error:
        return None, f"cannot download the model: {error}"


def figures() -> Iterator[Figure]:
    speed = "SmolLM2-135M as float8: speed against safetensors with PyTorch"
    memory = "SmolLM2-135M as float8: private memory beyond the result"
    if find_spec("torch"):
        import torch

        torch.set_num_threads(1)
    path, obstacle = _download()
    with ta.Runtime() as rt:
        session = rt.spawn("cpu").session(threads=1)
        yield from _conversion(session)
        yield _load_speed(session, path, speed) if path else Figure(speed, obstacle, None, "≥", 1.5)
    yield _load_memory(path, memory) if path else Figure(memory, obstacle, None, "≤", 64, " MiB")


if __name__ == "__main__":
    print(json.dumps(_measure_memory(sys.argv[1])))
