"""The conjugate gradient example, beside the same solves in NumPy."""

import runpy
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import Figure, listing, medians

import tensact as ta

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "conjugate_gradient.py"))
TOLERANCE = 1e-8
SOLVES = 4


def numpy_solve(matrix: Any, b: Any) -> Any:
    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    rr = initial = r @ r
    for _ in range(len(b)):
        for _ in range(EXAMPLE["CHECK_EVERY"]):
            ap = np.dot(matrix, p)
            alpha = rr / (p @ ap)
            x += alpha * p
            r -= alpha * ap
            previous, rr = rr, r @ r
            p *= rr / previous
            p += r
        if rr <= TOLERANCE**2 * initial and EXAMPLE["relative_residual"](matrix, x, b) <= TOLERANCE:
            break
    return x


def figures(path: str | None) -> Iterator[Figure]:
    matrix = EXAMPLE["poisson_matrix"]() if path is None else EXAMPLE["load_matrix"](path)
    sides, solve = EXAMPLE["right_hand_sides"](matrix, SOLVES), partial(numpy_solve, matrix)

    def solved(solutions: list[Any]) -> bool:
        pairs = zip(solutions, sides, strict=True)
        return all(EXAMPLE["relative_residual"](matrix, x, b) <= TOLERANCE for x, b in pairs)

    with ta.Runtime(blas_threads=1) as rt, ThreadPoolExecutor(SOLVES) as pool:
        device = rt.spawn("cpu")
        contenders = {
            "Tensact": lambda: EXAMPLE["solve_all"](device, matrix, sides, TOLERANCE)[0],
            "NumPy on four threads": lambda: list(pool.map(solve, sides)),
            "on one": lambda: list(map(solve, sides)),
        }
        times = medians(contenders, solved, rounds=5)
    ratio = times["Tensact"] / min(times["NumPy on four threads"], times["on one"])
    work = (
        f"Four solves of {Path(path).stem if path else 'a Poisson problem'}: time against NumPy's"
    )
    yield Figure(work, listing(times), ratio, "≤", 1.3)
