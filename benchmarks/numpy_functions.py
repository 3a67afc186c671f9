"""NumPy's everyday functions on 1 M elements, beside NumPy's own, with one BLAS thread."""

import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np
from harness import Figure, medians

import tensact as ta

TARGET = 1.15
SIDE = 1024
ROUNDS = 7
# A call that is awaited alone also pays for waking the session, and then the caller.
CALLS = {"alone": 1, "eight in a row": 8}
FAMILIES = {
    "Elementwise": """
        xp.tan(m); xp.log10(p); xp.hypot(m, p); xp.arcsin(p); xp.round(m, 2); xp.sinc(m)
        xp.floor(m); xp.isnan(m); k & 255; k << 2; xp.copysign(p, m); xp.isclose(m, p)
    """,
    "Reductions and scans": """
        m.std(); m.var(0); xp.median(m, 1); xp.percentile(m, [5, 50]); xp.nanmean(m); p.cumprod(1)
        xp.maximum.accumulate(m); xp.linalg.norm(m, axis=1); xp.diff(m); xp.count_nonzero(m)
    """,
    "Sorting and counting": """
        xp.sort(v); xp.sort(m, 0); xp.partition(v, 9)[9]; xp.histogram(m, 64, (-4, 4))[0]
        xp.bincount(k, minlength=1024); xp.unique(k); xp.searchsorted(xp.arange(99), k)
    """,
    "Indexing": """
        m[b]; m[k, k[::-1]]; m[:, k[:1024]]; xp.nonzero(b)[0]; xp.take_along_axis(m, k2, 1)
        write(w, b, 0.0); write(w, (k, k), 1.0); add_at(w[0], k, 0.0)
    """,
    "Moving": """
        xp.roll(m, 1, 1); xp.pad(m, 2); xp.tile(m[0], (1024, 1)); xp.repeat(m, 2, 0)
        xp.vstack([m, p]); xp.outer(m[0], p[0]); xp.meshgrid(m[0], p[0])[0]
        xp.linspace(0, 1, 2**20)
    """,
    "Signals and algebra": """
        xp.fft.rfft(m); xp.fft.fft(m, axis=0); xp.fft.fft2(m); xp.convolve(v, v[:32])
        xp.interp(p, xp.arange(9), v[:9]); xp.einsum("ij,ij->i", m, p); xp.cov(m)
        xp.linalg.solve(m, p[0])
    """,
    "Random": """
        rng(xp).standard_normal(2**20); rng(xp).integers(0, 9, 2**20); rng(xp).random(2**20)
    """,
}


def write(x: Any, key: Any, value: float) -> Any:
    x[key] = value
    return x


def add_at(x: Any, at: Any, value: float) -> Any:
    np.add.at(x, at, value)
    return x


def _ratio(case: str, arrays: dict[str, Any], tensors: dict[str, Any], calls: int) -> float:
    code = compile(case, case, "eval")

    def last_element(names: dict[str, Any]) -> Any:
        for _ in range(calls):
            result = eval(code, names)
        return np.asarray(result[(-1,) * result.ndim] if result.ndim else result)

    due = last_element(arrays)
    contenders = {"Tensact": lambda: last_element(tensors), "NumPy": lambda: last_element(arrays)}
    times = medians(contenders, lambda value: np.allclose(value, due), ROUNDS)
    return times["Tensact"] / times["NumPy"]


def figures() -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    m, k = rng.normal(size=(SIDE, SIDE)), rng.integers(0, SIDE, SIDE**2)
    arrays = {"m": m, "v": m.ravel(), "w": m.copy(), "p": rng.random(m.shape), "b": m > 0, "k": k}
    arrays["k2"] = k.reshape(m.shape)
    helpers = {"write": write, "add_at": add_at, "rng": lambda xp: xp.random.default_rng(0)}
    with ta.Runtime(blas_threads=1) as rt:
        s = rt.spawn("cpu").session()
        tensors = {name: s.tensor(x) for name, x in arrays.items()} | helpers | {"xp": s.xp}
        arrays |= helpers | {"xp": np}
        for family, text in FAMILIES.items():
            cases = [case.strip() for line in text.strip().splitlines() for case in line.split(";")]
            for how, calls in CALLS.items():
                ratios = {case: _ratio(case, arrays, tensors, calls) for case in cases}
                slow = [f"`{case}` {ratio:.2f}" for case, ratio in ratios.items() if ratio > TARGET]
                middle = f"Median of {len(cases)}: {statistics.median(ratios.values()):.2f}"
                work, worst = f"{family}, {how}: worst time against NumPy's", max(ratios.values())
                yield Figure(work, "; ".join([middle, *slow]), worst, "≤", TARGET)
