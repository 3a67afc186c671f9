"""The conjugate gradient example on all cores, beside `scipy.sparse.linalg.cg`."""

import runpy
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Figure, duration, listing, medians

import tensact as ta
from tensact.backends.cpu.generator.background import wait_for_compiler

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "conjugate_gradient.py"))
TOLERANCE = 1e-8
SOLVES = 4


def figures(path: str | None) -> Iterator[Figure]:
    matrix = EXAMPLE["poisson_matrix"](100) if path is None else EXAMPLE["load_matrix"](path)
    sides, limit = EXAMPLE["right_hand_sides"](matrix, SOLVES), 20 * matrix.shape[0]

    def solved(solutions: list[Any]) -> bool:
        pairs = zip(solutions, sides, strict=True)
        return all(EXAMPLE["relative_residual"](matrix, x, b) <= 1.01 * TOLERANCE for x, b in pairs)

    with ta.Runtime(blas_threads=1) as rt:
        device, start = rt.spawn("cpu"), time.perf_counter()
        with EXAMPLE["solvers_on"](device, matrix, SOLVES) as solvers:
            contenders = {
                "Tensact": lambda: EXAMPLE["solve_with"](solvers, matrix, sides, TOLERANCE, limit)[
                    0
                ],
                "with its sessions opened and recorded anew": lambda: EXAMPLE["solve_all"](
                    device, matrix, sides, TOLERANCE
                )[0],
                "SciPy": lambda: EXAMPLE["solve_with_scipy"](matrix, sides, TOLERANCE),
            }
            contenders["Tensact"]()
            first = time.perf_counter() - start
            wait_for_compiler()
            times = medians(contenders, solved, rounds=9)
    name = Path(path).stem if path else "a Poisson problem of 10,000 unknowns"
    detail = f"{listing(times)}; first call {duration(first)}"
    ratio = times["SciPy"] / times["Tensact"]
    yield Figure(f"Four solves of {name}: speed against SciPy", detail, ratio, "≥", 2.5)
