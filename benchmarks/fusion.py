"""Chains of plain ops on 16 M float32 and one thread, beside NumPy, numexpr, PyTorch and JAX."""

import importlib.util
import os
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from harness import Figure, duration, listing, require, take_turns

import tensact as ta

SIZE = 1 << 24
ROUNDS = 15
MAX_WARM_UPS = 200


class Chain(NamedTuple):
    name: str
    # Takes an array namespace, x, y and z.
    formula: Callable[..., Any]
    in_numexpr: str
    ops: int


def _gelu(xp: Any, x: Any, y: Any, z: Any) -> Any:
    return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


HEADLINE = Chain(
    "maximum((x*y + z)*0.5 - x, 0)",
    lambda xp, x, y, z: xp.maximum((x * y + z) * 0.5 - x, 0),
    "maximum((x*y + z)*half - x, zero)",
    5,
)
DISTANCE = Chain("sum((x - y)**2)", lambda xp, x, y, z: xp.sum((x - y) ** 2), "sum((x - y)**2)", 3)
GELU = Chain("GELU with tanh", _gelu, "half*x*(1 + tanh(scale*(x + cubic*x*x*x)))", 9)
# As Python floats, these would make numexpr compute in float64.
_CONSTANTS = {"half": 0.5, "zero": 0.0, "scale": 0.7978845608, "cubic": 0.044715}


class _Torch:
    def __init__(self, torch: Any) -> None:
        self.sum, self.tanh, self.maximum = torch.sum, torch.tanh, torch.clamp_min


@contextmanager
def _on_one_core() -> Iterator[None]:
    """XLA sizes its thread pool by the cores that it may use as it starts, and has no setting."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _peers(chain: Chain, arrays: list[Any]) -> dict[str, Callable[[], Any]]:
    peers: dict[str, Callable[[], Any]] = {"NumPy": partial(chain.formula, np, *arrays)}
    if importlib.util.find_spec("numexpr"):
        import numexpr

        numexpr.set_num_threads(1)
        names = {name: np.float32(value) for name, value in _CONSTANTS.items()}
        names.update(zip("xyz", arrays, strict=True))
        peers["numexpr"] = partial(numexpr.evaluate, chain.in_numexpr, names)
    if importlib.util.find_spec("torch"):
        import torch

        torch.set_num_threads(1)
        peers["PyTorch"] = partial(chain.formula, _Torch(torch), *map(torch.from_numpy, arrays))
    if importlib.util.find_spec("jax"):
        with _on_one_core():
            import jax

            placed = [jax.device_put(x, jax.devices("cpu")[0]) for x in arrays]
            jitted = jax.jit(partial(chain.formula, jax.numpy))
            jitted(*placed).block_until_ready()
        peers["jax.jit"] = lambda: jitted(*placed).block_until_ready()
    return peers


def _sent(chain: Chain, session: ta.Session, arrays: list[Any]) -> Callable[[], ta.Tensor]:
    tensors = [session.tensor(x) for x in arrays]

    def run() -> ta.Tensor:
        result: ta.Tensor = chain.formula(session, *tensors)
        session.sync()
        return result

    return run


def _fused_ops(rt: ta.Runtime) -> int:
    return sum(session.fused_ops for session in rt.stats().sessions)


def _warm(rt: ta.Runtime, chain: Chain, run: Callable[[], Any]) -> None:
    """Until the whole chain has been one loop five times running, which is past its trials."""
    streak = 0
    for _ in range(MAX_WARM_UPS):
        before = _fused_ops(rt)
        run()
        streak = streak + 1 if _fused_ops(rt) - before == chain.ops else 0
        if streak == 5:
            return
    raise AssertionError(f"{chain.name} was not fused after {MAX_WARM_UPS} runs")


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    result = run()  # Freed only after the clock is read, because a worker frees its own later.
    seconds = time.perf_counter() - start
    del result
    return seconds


def _race(chain: Chain, ours: dict[str, Callable[[], Any]], arrays: list[Any]) -> dict[str, float]:
    contenders = ours | _peers(chain, arrays)
    exact = chain.formula(np, *[x.astype(np.float64) for x in arrays])
    for name, run in contenders.items():
        # numexpr adds float32 terms one by one.
        tolerance = 0.1 if (name, chain) == ("numexpr", DISTANCE) else 1e-4
        require(np.allclose(np.asarray(run()), exact, tolerance, 1e-5), f"{name} is wrong")
    return take_turns({name: partial(_seconds, run) for name, run in contenders.items()}, ROUNDS)


@contextmanager
def _busy_thread() -> Iterator[None]:
    stop = threading.Event()

    def spin() -> None:
        while not stop.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _beside_a_busy_thread(run: Callable[[], Any]) -> float:
    with _busy_thread():
        return _seconds(run)


def _peak_bytes(session: ta.Session, run: Callable[[], Any]) -> int:
    """As tracemalloc sees it in the process that the session runs in."""
    session.submit(lambda _: tracemalloc.start()).result()
    run()
    peak = session.submit(lambda _: tracemalloc.get_traced_memory()[1]).result()
    session.submit(lambda _: tracemalloc.stop()).result()
    return peak


def _headline(rt: ta.Runtime, arrays: list[Any]) -> Iterator[Figure]:
    sessions = {
        placement: rt.spawn("cpu", placement=placement).session(threads=1)
        for placement in ("thread", "process")
    }
    ours = {placement: _sent(HEADLINE, s, arrays) for placement, s in sessions.items()}
    for run in ours.values():
        _warm(rt, HEADLINE, run)
    times = _race(HEADLINE, ours, arrays)
    for placement, run in ours.items():
        work, seconds = f"{HEADLINE.name}, {placement}", times[placement]
        detail = listing(times)
        yield Figure(f"{work}: speed against NumPy", detail, times["NumPy"] / seconds, "≥", 3)
        ratio = seconds / times["jax.jit"] if "jax.jit" in times else None
        yield Figure(f"{work}: time against jax.jit's", detail, ratio, "≤", 1.1)
        extra = (_peak_bytes(sessions[placement], run) - arrays[0].nbytes) / 2**20
        yield Figure(f"{work}: memory beyond the result", "of 64 MiB", extra, "≤", 0.1, " MiB")
        samplers = {"idle": partial(_seconds, run), "busy": partial(_beside_a_busy_thread, run)}
        both = take_turns(samplers, ROUNDS)
        lost = 1e3 * (both["busy"] - both["idle"])
        yield Figure(f"{work}: lost to a busy Python thread", listing(both), lost, "≤", 40, " ms")
    for session in sessions.values():
        session.device.close()


def _against_numpy(rt: ta.Runtime, chain: Chain, arrays: list[Any], target: float) -> Figure:
    with rt.spawn("cpu").session(threads=1) as session:
        run = _sent(chain, session, arrays)
        _warm(rt, chain, run)
        times = _race(chain, {"Tensact": run}, arrays)
    ratio = times["NumPy"] / times["Tensact"]
    return Figure(f"{chain.name}: speed against NumPy", listing(times), ratio, "≥", target)


def _never_loses(arrays: list[Any]) -> Iterator[Figure]:
    """Sizes include the first that is held, where a run's bookkeeping weighs most."""
    lone = Chain("x + y alone", lambda xp, x, y, z: x + y, "", 1)
    slow = Chain("abs(sin(x))**y + z", lambda xp, x, y, z: xp.abs(xp.sin(x)) ** y + z, "", 4)
    with ta.Runtime() as fusing, ta.Runtime(fusion=False) as plain:
        on, off = (rt.spawn("cpu").session(threads=1) for rt in (fusing, plain))
        for chain in (HEADLINE, DISTANCE, GELU, slow, lone):
            ratios = {}
            for size in (16, 1 << 10, 1 << 14, 1 << 18, 1 << 20, 1 << 22, SIZE):
                parts = [x[:size] for x in arrays]
                runs = {"on": _sent(chain, on, parts), "off": _sent(chain, off, parts)}
                same = np.allclose(runs["on"]().get(), runs["off"]().get(), 1e-4, 1e-5)
                require(same, f"{chain.name} differs with fusion on")
                rounds = min(601, max(5, (1 << 26) // size))
                samplers = {name: partial(_seconds, run) for name, run in runs.items()}
                times = take_turns(samplers, rounds, rounds // 2)
                ratios[size] = times["on"] / times["off"], times["off"]
            detail = ", ".join(f"{n}: {r:.2f}× {duration(t)}" for n, (r, t) in ratios.items())
            worst = max(ratio for ratio, _ in ratios.values())
            yield Figure(f"{chain.name}: worst time against fusion off", detail, worst, "≤", 1.1)


def figures() -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(SIZE, np.float32) for _ in range(3)]
    with ta.Runtime() as rt:
        yield from _headline(rt, arrays)
        yield _against_numpy(rt, DISTANCE, arrays, 2.5)
        yield _against_numpy(rt, GELU, arrays, 2)
    yield from _never_loses(arrays)
