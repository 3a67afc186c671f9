"""Recordings: the heat equation beside `jax.jit`, two sessions at once, and the cost of a call."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
from harness import Figure, listing, medians
from whole_programs import measure

import tensact as ta
from tensact.backends.cpu.generator.background import wait_for_compiler

CALLS = 4000


@contextmanager
def _on_one_core() -> Iterator[None]:
    """JAX sizes its pool of threads by the cores that it finds as it starts."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _jax_heat(start: Any) -> Callable[[], Any]:
    import jax

    def step(_: Any, u: Any) -> Any:
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return u.at[1:-1, 1:-1].add(0.2 * (around - 4 * u[1:-1, 1:-1]))

    with _on_one_core(), jax.enable_x64(True):
        on_device = jax.numpy.asarray(start)
        loop = jax.jit(lambda u: jax.lax.fori_loop(0, 50, step, u)).lower(on_device).compile()

    def run() -> Any:
        with jax.enable_x64(True):
            return np.asarray(loop(on_device))

    return run


def _heat(s: ta.Session, side: int) -> Iterator[Figure]:
    start = np.random.default_rng(0).random((side, side))
    peers = {"jax.jit": _jax_heat(start)} if find_spec("jax") else {}
    times, _ = measure(s, "heat", [start], **peers)
    del times["plain ops"]
    work, ours = f"Heat equation, {side}², recorded", times["recorded"]
    yield Figure(f"{work}: speed against NumPy", listing(times), times["NumPy"] / ours, "≥", 4)
    ratio = ours / times["jax.jit"] if peers else None
    yield Figure(f"{work}: time against jax.jit's", "", ratio, "≤", 1 if side >= 128 else None)


def _two_sessions(device: ta.Device) -> Figure:
    def filter_step(x: Any, matrix: Any) -> Any:
        for _ in range(5000):
            x = np.tanh(matrix @ x) * 0.5 + 0.1
        return x

    matrix = np.random.default_rng(0).random((16, 16)) / 16
    due, calls = filter_step(np.ones(16), matrix), []
    for s in device.session(), device.session():
        inputs = s.ones(16), s.tensor(matrix)
        calls.append((s.record(filter_step, *inputs), inputs))

    def on(sessions: list[Any]) -> Any:
        results = [recording(*inputs) for recording, inputs in sessions * (40 // len(sessions))]
        return [x.get() for x in results[-2:]]

    on(calls)
    wait_for_compiler()
    contenders = {"one": lambda: on(calls[:1]), "two": lambda: on(calls)}
    times = medians(contenders, lambda got: np.allclose(got, due), rounds=9)
    work = "Two sessions, each calling a recording of 20,000 small ops: speed against one"
    return Figure(work, listing(times), times["one"] / times["two"], "≥", 1.7)


def _one_small_op(s: ta.Session) -> Figure:
    x, y = s.zeros(16), s.ones(16)
    recording = s.record(lambda a, b: a + b, x, y)

    def chain(add: Callable[[Any, Any], Any]) -> Any:
        total = x
        for _ in range(CALLS):
            total = add(total, y)
        return total.get()

    recording(x, y).get()
    wait_for_compiler()
    contenders = {"recorded": lambda: chain(recording), "plain": lambda: chain(lambda a, b: a + b)}
    times = medians(contenders, lambda total: total[0] == CALLS, rounds=15)
    work = "Calling a recording of one small op: time against the plain op's"
    return Figure(work, listing(times, CALLS), times["recorded"] / times["plain"], "≤", 3)


def figures() -> Iterator[Figure]:
    with ta.Runtime(blas_threads=1) as rt:
        device = rt.spawn("cpu", threads=1)
        s = device.session()
        yield _one_small_op(s)
        yield _two_sessions(device)
        for side in 32, 128, 512:
            yield from _heat(s, side)
