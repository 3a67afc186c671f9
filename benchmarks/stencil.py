"""A five-point stencil by `foreach` on 16 M float32, on one thread."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numba
import numpy as np
from harness import Figure, listing, medians, require

import tensact as ta

SIDE = 4096
ROUNDS = 15
QUARTER = np.float32(0.25)


def _mean_around(u: ta.InputTensor, r: Any, c: Any) -> Any:
    return 0.25 * (u[r - 1, c] + u[r + 1, c] + u[r, c - 1] + u[r, c + 1])


def on_the_interior(out: ta.OutputTensor, u: ta.InputTensor) -> None:
    ta.foreach(lambda r, c: _mean_around(u, r + 1, c + 1), out[1:-1, 1:-1])


def with_a_mask(out: ta.OutputTensor, u: ta.InputTensor) -> None:
    def cell(r: Any, c: Any) -> Any:
        inside = (r > 0) & (r < u.shape[0] - 1) & (c > 0) & (c < u.shape[1] - 1)
        return np.where(inside, _mean_around(u, r, c), 0)

    ta.foreach(cell, out)


def _with_slices(u: Any) -> Any:
    out = np.zeros(u.shape, u.dtype)
    out[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return out


@numba.njit(nogil=True)
def _direct_loop(out: Any, u: Any) -> None:
    for r in range(1, u.shape[0] - 1):
        for c in range(1, u.shape[1] - 1):
            out[r, c] = QUARTER * (u[r - 1, c] + u[r + 1, c] + u[r, c - 1] + u[r, c + 1])


def _with_numba(u: Any) -> Any:
    out = np.empty_like(u)
    _direct_loop(out, u)
    out[0] = out[-1] = out[:, 0] = out[:, -1] = 0
    return out


def figures() -> Iterator[Figure]:
    """Every contender makes a new result, whose edge is zero."""
    u = np.random.default_rng(0).random((SIDE, SIDE), np.float32)
    expected = _with_slices(u)
    with ta.Runtime() as rt:
        session = rt.spawn("cpu").session(threads=1)
        tensor = session.tensor(u)
        for kernel in (on_the_interior, with_a_mask):
            runs: dict[str, Callable[[], Any]] = {
                "Tensact": partial(session.call, kernel, tensor),
                "NumPy": partial(_with_slices, u),
                "Numba": partial(_with_numba, u),
            }
            for name, run in runs.items():
                require(np.array_equal(np.asarray(run()), expected), f"{name}'s stencil is wrong")
            contenders = {name: lambda run=run: float(run()[7, 9]) for name, run in runs.items()}
            times = medians(contenders, lambda value: value == expected[7, 9], ROUNDS)
            work, detail = f"Stencil {kernel.__name__.replace('_', ' ')}", listing(times)
            speed, lag = times["NumPy"] / times["Tensact"], times["Tensact"] / times["Numba"]
            yield Figure(f"{work}: speed against NumPy slicing", detail, speed, "≥", 3)
            yield Figure(f"{work}: time against a Numba loop's", detail, lag, "≤", 1.2)
