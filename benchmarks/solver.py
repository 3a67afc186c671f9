"""The conjugate gradient example, beside the same solves in NumPy with SciPy's sparse product."""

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
    """The example's iteration, with the same preconditioner, and in place where NumPy allows."""
    jacobi = 1 / matrix.diagonal()
    x, r, p, scratch = np.zeros_like(b), b.copy(), jacobi * b, np.empty_like(b)
    rz, initial = r @ p, r @ r
    for _ in range(len(b)):
        for _ in range(EXAMPLE["CHECK_EVERY"]):
            ap = matrix @ p
            alpha = rz / (p @ ap)
            x += np.multiply(p, alpha, scratch)
            r -= np.multiply(ap, alpha, scratch)
            z = np.multiply(jacobi, r, scratch)
            previous, rz = rz, r @ z
            p *= rz / previous
            p += z
        rr = r @ r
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
        times = medians(contenders, solved, rounds=5 if path else 1)
    ratio = times["Tensact"] / min(times["NumPy on four threads"], times["on one"])
    work = (
        f"Four solves of {Path(path).stem if path else 'a Poisson problem'}: time against NumPy's"
    )
    yield Figure(work, listing(times), ratio, "≤", 1.3)
