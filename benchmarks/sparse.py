"""Sparse products on one thread, beside SciPy's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from harness import Figure, listing, medians

import tensact as ta

SMALL_PRODUCTS = 2000


def grid(side: int) -> Any:
    """The five-point Laplacian, whose entries lie near the diagonal."""
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.csr_array(scipy.sparse.kronsum(line, line))


def scattered(rows: int, count: int) -> Any:
    rng = np.random.default_rng(0)
    places = tuple(rng.integers(0, rows, (2, count), np.int32))
    return scipy.sparse.csr_array((rng.standard_normal(count), places), shape=(rows, rows))


def compare(s: ta.Session, ours: Any, theirs: Any, x: Any, repeats: int) -> dict[str, float]:
    """Both sides read the last row of their last result, so neither copies a whole one."""
    tensor, due = s.tensor(x), theirs @ x
    if not np.allclose((ours @ tensor).get(), due):
        raise AssertionError("Tensact gave a wrong product")

    def products(matrix: Any, operand: Any) -> Any:
        for _ in range(repeats):
            result = matrix @ operand
        return np.array(result[-1:])

    contenders = {"Tensact": lambda: products(ours, tensor), "SciPy": lambda: products(theirs, x)}
    return medians(contenders, lambda row: np.allclose(row, due[-1:]), rounds=15)


def dense_part(s: ta.Session, method: str, matrix: Any) -> Figure:
    ours, due = s.sparse(matrix), getattr(matrix, method)()[-1:]
    contenders = {
        "Tensact": lambda: getattr(ours, method)()[-1:].get(),
        "SciPy": lambda: getattr(matrix, method)()[-1:],
    }
    times = medians(contenders, lambda row: np.array_equal(row, due), rounds=15)
    ratio = times["Tensact"] / times["SciPy"]
    return Figure(f"Sparse {method}: time against SciPy's", listing(times), ratio, "≤", 1.15)


def figures() -> Iterator[Figure]:
    rng = np.random.default_rng(1)
    with ta.Runtime() as rt:
        s = rt.spawn("cpu", threads=1).session()
        for name, matrix in {"grid": grid(450), "random": scattered(50_000, 1_000_000)}.items():
            ours, rows = s.sparse(matrix), matrix.shape[0]
            for label, a, b, shape in (
                ("A @ x", ours, matrix, (rows,)),
                ("A.T @ x", ours.T, matrix.T, (rows,)),
                ("A @ 4 columns", ours, matrix, (rows, 4)),
                ("A @ 64 columns", ours, matrix, (rows, 64)),
                ("A.T @ 64 columns", ours.T, matrix.T, (rows, 64)),
            ):
                times = compare(s, a, b, rng.standard_normal(shape), 1)
                work = f"Sparse {label}, {name}: time against SciPy's"
                yield Figure(work, listing(times), times["Tensact"] / times["SciPy"], "≤", 1.1)
        matrix = grid(1000)
        times = compare(s, s.sparse(matrix), matrix, rng.standard_normal(matrix.shape[0]), 1)
        work = "Sparse A @ x, grid of 5 M entries: time against SciPy's"
        yield Figure(work, listing(times), times["Tensact"] / times["SciPy"], "≤", 1.1)
        yield dense_part(s, "diagonal", grid(450))
        yield dense_part(s, "toarray", scattered(2000, 1_200_000))
        matrix = scattered(1138, 4054)
        times = compare(s, s.sparse(matrix), matrix, rng.standard_normal(1138), SMALL_PRODUCTS)
        work = "Sparse A @ x, 4,000 entries: time against SciPy's"
        ratio = times["Tensact"] / times["SciPy"]
        yield Figure(work, listing(times, SMALL_PRODUCTS), ratio, "≤", None)
