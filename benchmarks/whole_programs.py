"""The programs of numpy_programs.py on one thread: in NumPy, as plain ops, and recorded."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import numpy_programs
import scipy.sparse
from harness import Figure, duration, medians
from solver import EXAMPLE

import tensact as ta
from tensact.backends.cpu.generator.background import wait_for_compiler

# The shapes or the branches of these depend on data.
NOT_RECORDABLE = ("kmeans", "cg")
WARM_UPS = 6
# The least speed over NumPy's, as plain ops and recorded.
TARGETS = {("heat", 128): (1, 4), ("heat", 512): (3, 4), ("kalman", 200): (None, 3)}


def _on_session(s: ta.Session, value: Any) -> Any:
    if scipy.sparse.issparse(value):
        return s.sparse(value)
    return s.tensor(value) if isinstance(value, np.ndarray) else value


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(s: ta.Session, name: str, inputs: Any, **peers: Any) -> tuple[dict[str, float], float]:
    """Each contender's median, and the time to record the program and to call that once."""
    program, given = getattr(numpy_programs, name), [_on_session(s, x) for x in inputs]
    xp = s.xp
    contenders = {
        "NumPy": partial(program, np, *inputs),
        "plain ops": lambda: program(xp, *given).get(),
    }
    first = time.perf_counter()
    if name not in NOT_RECORDABLE:
        tensors = [x for x in given if isinstance(x, ta.Tensor)]
        # A number that sets a shape must be closed over.
        recording = s.record(lambda *x: program(xp, *(x or given)), *tensors)
        contenders["recorded"] = lambda: recording(*tensors).get()
        contenders["recorded"]()
    first = time.perf_counter() - first
    due, is_long = contenders["NumPy"](), _seconds(contenders["NumPy"]) > 0.03
    for _ in range(1 if is_long else WARM_UPS):
        contenders["plain ops"]()
        wait_for_compiler()
    check = partial(np.allclose, due, rtol=1e-4, atol=1e-6)
    return medians(contenders | peers, check, rounds=3 if is_long else 15), first


def figures(path: str | None) -> Iterator[Figure]:
    matrix = EXAMPLE["poisson_matrix"](34) if path is None else EXAMPLE["load_matrix"](path)
    plain, recorded = [], {}
    with ta.Runtime(blas_threads=1) as rt:
        s = rt.spawn("cpu", threads=1).session()
        for name, sizes in numpy_programs.SIZES.items():
            for size in sizes:
                times, first = measure(s, name, numpy_programs.inputs(name, size, matrix))
                work, numpy = f"{name}, {size:,}", times["NumPy"]
                targets = TARGETS.get((name, size), (None, None))
                plain.append(times["plain ops"] / numpy)
                detail = f"NumPy {duration(numpy)}"
                yield Figure(f"{work}: speed against NumPy", detail, 1 / plain[-1], "≥", targets[0])
                if "recorded" in times:
                    speed = recorded[work] = numpy / times["recorded"]
                    detail = f"{duration(times['recorded'])}; first call {duration(first)}"
                    yield Figure(
                        f"{work}, recorded: speed against NumPy", detail, speed, "≥", targets[1]
                    )
    mean, slowest = statistics.geometric_mean, min(recorded, key=recorded.__getitem__)
    yield Figure("All as plain ops: time against NumPy's", "Geometric mean", mean(plain), "≤", 1)
    yield Figure(
        "All recorded: speed against NumPy", "Geometric mean", mean(recorded.values()), "≥", 2
    )
    yield Figure("The worst recorded: speed against NumPy", slowest, recorded[slowest], "≥", 1)
