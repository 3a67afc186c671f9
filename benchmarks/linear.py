"""`linear` over 100 M weights on two threads, beside float32 BLAS."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from harness import Figure, listing, require, take_turns

import tensact as ta

OUTPUTS, INPUTS, THREADS, ROUNDS = 24_576, 4096, 2, 15
TARGETS = {"float32": None, "float16": None, "bfloat16": 1.6, "float8": 2.4}


def _sampler(product: Callable[[], Any], expected: np.ndarray) -> Callable[[], float]:
    def sample() -> float:
        time.sleep(0.15)  # BLAS's threads spin for a while, and would take the next one's core.
        product()  # It wakes this contender's threads.
        start = time.perf_counter()
        result = product()
        seconds = time.perf_counter() - start
        require(np.allclose(result, expected, rtol=1e-3, atol=1e-2), "a product is wrong")
        return seconds

    return sample


def _linear(x: ta.Tensor, weight: ta.Tensor, scale: ta.Tensor | None) -> np.ndarray:
    return x.session.linear(x, weight, scale=scale).get()


def figures() -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal((rows, INPUTS), np.float32) for rows in (OUTPUTS, 4))
    with ta.Runtime(blas_threads=THREADS) as rt:
        s = rt.spawn("cpu", threads=THREADS).session()
        whole, one, four = s.tensor(w), s.tensor(x[:1]), s.tensor(x)
        samplers = {"BLAS": _sampler(lambda: w @ x[0], w @ x[0])}
        for dtype in TARGETS:
            is_float8 = dtype == "float8"
            weight, scale = (
                ta.quantize(whole, per="row") if is_float8 else (whole.astype(dtype), None)
            )
            exact = x @ (weight.get().astype(np.float32) * (scale.get() if is_float8 else 1)).T
            samplers[dtype] = _sampler(partial(_linear, one, weight, scale), exact[:1])
            samplers[f"{dtype}, four"] = _sampler(partial(_linear, four, weight, scale), exact)
        times = take_turns(samplers, ROUNDS)
    for dtype, target in TARGETS.items():
        own = {"Tensact": times[dtype], "BLAS": times["BLAS"], "four rows": times[f"{dtype}, four"]}
        work = f"linear, one row, 100 M weights in {dtype}: speed against float32 BLAS"
        yield Figure(work, listing(own), times["BLAS"] / times[dtype], "≥", target)
