"""axpby, vdot and norm_squared on 16 M float32, on one thread."""

import importlib.util
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from harness import Figure, listing, medians, require

import tensact as ta

SIZE = 1 << 24
ROUNDS = 21
ALPHA, BETA = 0.25, 0.5


def _axpby(session: ta.Session, x: Any, y: Any) -> Iterator[Figure]:
    tx, ty, ny = session.tensor(x), session.tensor(y), y.copy()

    def ours() -> Any:
        return session.axpby(ALPHA, tx, BETA, ty)[-1].get()

    def with_numpy() -> Any:
        np.multiply(ny, BETA, out=ny)
        np.add(ny, ALPHA * x, out=ny)
        return ny[-1]

    contenders: dict[str, Callable[[], Any]] = {"Tensact": ours, "NumPy": with_numpy}
    if importlib.util.find_spec("torch"):
        import torch

        torch.set_num_threads(1)
        px, py = torch.from_numpy(x), torch.from_numpy(y.copy())
        contenders["PyTorch"] = lambda: py.mul_(BETA).add_(px, alpha=ALPHA)[-1].item()

    times = medians(contenders, np.isfinite, ROUNDS)
    require(np.array_equal(ty.get(), ny), "axpby differs from NumPy")
    for peer, target in (("NumPy", 3), ("PyTorch", 1.3)):
        ratio = times[peer] / times["Tensact"] if peer in times else None
        yield Figure(f"axpby: speed against {peer}", listing(times), ratio, "≥", target)

    tracemalloc.start()
    ours()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield Figure("axpby: peak allocation", "tensors of 64 MiB", peak / 2**20, "≤", 0.1, " MiB")


def _reduction(
    name: str, ours: Callable[[], ta.Tensor], x: Any, y: Any, target: float
) -> Iterator[Figure]:
    exact = np.vdot(x.astype(np.float64), y.astype(np.float64))
    contenders = {"Tensact": lambda: ours().get(), "np.vdot": lambda: np.vdot(x, y)}
    times = medians(contenders, lambda total: abs(total / exact - 1) < 1e-2, ROUNDS)
    ratio = times["Tensact"] / times["np.vdot"]
    yield Figure(f"{name}: time against np.vdot's", listing(times), ratio, "≤", target)
    error, theirs = (abs(float(run()) / exact - 1) for run in contenders.values())
    yield Figure(f"{name}: relative error", f"np.vdot {theirs:.1e}", error, "≤", 1e-6, "")


def figures() -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    x, y = rng.random(SIZE, np.float32), rng.random(SIZE, np.float32)
    with ta.Runtime(blas_threads=1) as rt:
        session = rt.spawn("cpu").session(threads=1)
        yield from _axpby(session, x, y)
        tx, ty = session.tensor(x), session.tensor(y)
        yield from _reduction("vdot", lambda: session.vdot(tx, ty), x, y, 1.4)
        yield from _reduction("norm_squared", lambda: session.norm_squared(tx), x, x, 1.2)
