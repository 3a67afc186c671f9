"""Sixteen kinds of small op, beside eager PyTorch on one thread."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from harness import Figure, listing, medians

import tensact as ta

REPEATS = 2000
# Enough to outlast a spell in which one core is slow, since the session has a core of its own.
ROUNDS = 51
SIDE = 16

# Each is one statement, on the vectors v and w and the matrices A and B. It sets r or writes B.
KINDS = {
    "Pair": "r = v + w",
    "Scalar": "r = v * 1.5",
    "Slice": "r = v[2:10]",
    "Add of slices": "r = v[1:] + w[:-1]",
    "Slice assignment": "B[3, :10] = v[:10]",
    "`+=` on a slice": "B[3, :10] += v[:10]",
    "Element get": "r = A[3, 4]",
    "Element set": "B[3, 4] = 1.5",
    "Sum": "r = v.sum()",
    "Exp": "r = xp.exp(v)",
    "Matvec": "r = A @ v",
    "Transpose": "r = A.T",
    "Reshape": "r = v.reshape(4, 4)",
    "Dot of varying slices": "k = i % 15 + 1; r = A[k, :k] @ v[:k]",
    "Where": "r = xp.where(v > 0.5, v, 0)",
    "Concatenate": "r = xp.concatenate((v, w))",
}
# The loop is compiled around each statement, so that no call of ours is timed with it.
_LOOP = """
def loop(xp, v, w, A, B):
    r = B = B + 0
    for i in range({repeats}):
        {statement}
    return r
"""


def repeated(statement: str) -> Callable[..., Any]:
    names: dict[str, Any] = {}
    exec(_LOOP.format(repeats=REPEATS, statement=statement), names)
    return names["loop"]


def arrived(loop: Callable[..., Any], xp: Any, operands: list[Any]) -> Any:
    return np.asarray(loop(xp, *operands))


def figures() -> Iterator[Figure]:
    mean_work = "Sixteen kinds of small op: geometric mean of the times against PyTorch's"
    if find_spec("torch") is None:
        yield Figure(mean_work, "PyTorch is not installed", None, "≤", 1.25)
        return
    import torch

    random, ratios = np.random.default_rng(0), []
    arrays = [random.random(shape) for shape in (SIDE, SIDE, (SIDE, SIDE), (SIDE, SIDE))]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ta.Runtime() as rt:
            s = rt.spawn("cpu", threads=1).session()
            for name, statement in KINDS.items():
                loop = repeated(statement)
                contenders = {
                    "Tensact": partial(arrived, loop, s.xp, list(map(s.tensor, arrays))),
                    "PyTorch": partial(arrived, loop, torch, list(map(torch.tensor, arrays))),
                }
                times = medians(contenders, partial(np.allclose, loop(np, *arrays)), rounds=ROUNDS)
                ratios.append(times["Tensact"] / times["PyTorch"])
                work = f"{name}, `{statement.rpartition('r = ')[2]}`: time against PyTorch's"
                yield Figure(work, listing(times, REPEATS), ratios[-1], "≤", 2.5)
    finally:
        torch.set_num_threads(threads)
    yield Figure(
        mean_work, f"worst {max(ratios):.2f}", statistics.geometric_mean(ratios), "≤", 1.25
    )
