"""matmul and batched dot_general on 1,024 × 1,024 float32, with BLAS on one thread."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from harness import Figure, listing, medians, require

import tensact as ta

SIDE = 1024
BATCH = 4
ROUNDS = 21


def _against_numpy(name: str, ours: Callable[[], ta.Tensor], x: Any, y: Any) -> Figure:
    exact = x.astype(np.float64) @ y.astype(np.float64)
    require(np.allclose(ours().get(), exact, rtol=1e-4), f"{name} differs from NumPy")
    # Each side keeps its result where it made it, and shows the last element.
    last = (-1,) * x.ndim
    contenders = {"Tensact": lambda: ours()[last].get(), "NumPy": lambda: (x @ y)[last]}
    times = medians(contenders, lambda value: abs(value / exact[last] - 1) < 1e-4, ROUNDS)
    ratio = times["Tensact"] / times["NumPy"]
    return Figure(f"{name}: time against NumPy's", listing(times), ratio, "≤", 1.05)


def figures() -> Iterator[Figure]:
    x, y = np.random.default_rng(0).random((2, BATCH, SIDE, SIDE), np.float32)
    with ta.Runtime(blas_threads=1) as rt:
        s = rt.spawn("cpu").session(threads=1)
        left, right = s.tensor(x[0]), s.tensor(y[0])
        yield _against_numpy("matmul, 1,024²", lambda: s.matmul(left, right), x[0], y[0])
        lefts, rights = s.tensor(x), s.tensor(y)
        yield _against_numpy(
            f"dot_general, {BATCH} × 1,024², one side transposed",
            lambda: s.dot_general(lefts, rights, ((2, 2), (0, 0))),
            x,
            y.swapaxes(1, 2),
        )
