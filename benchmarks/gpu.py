"""Runs the GPU benchmarks, and exits non-zero if a target is missed."""

import argparse
import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from harness import Figure, listing, medians, report

import tensact as ta
from tensact.backends.cuda.provider import cupy

ALPHA, BETA = 0.25, 0.96875
TAIL = 64  # The elements that an axpby's check reads back.
Contenders = dict[str, Callable[[], Any]]


@dataclass(frozen=True)
class Sizes:
    vector: int = 1 << 28
    repeats: int = 20  # Ops in one timing, so that its one round trip counts for little.
    chain: int = 10_000
    side: int = 4096
    layer: int = 10_240  # The inputs and the outputs of a weight.
    chunks: int = 12
    rounds: int = 9
    warm_ups: int = 20  # Timings of a chain, enough for compiling it to pay off.


def _torch() -> Any:
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return torch
    return None


def _repeated(op: Callable[[], Any], read: Callable[[Any], Any], count: int) -> Callable[[], Any]:
    def run() -> Any:
        for _ in range(count):
            result = op()
        return read(result)

    return run


def _copy_bandwidth(x: np.ndarray, sizes: Sizes) -> float:
    """Bytes a second, read and written."""
    runtime = cupy().cuda.runtime
    source, target = cupy().asarray(x), cupy().ndarray(x.shape, x.dtype)
    kind, stream = runtime.memcpyDeviceToDevice, cupy().cuda.get_current_stream().ptr
    run = _repeated(
        lambda: runtime.memcpyAsync(target.data.ptr, source.data.ptr, x.nbytes, kind, stream),
        lambda _: target[-TAIL:].get(),
        sizes.repeats,
    )
    times = medians({"copy": run}, lambda tail: np.array_equal(tail, x[-TAIL:]), sizes.rounds)
    return 2 * x.nbytes * sizes.repeats / times["copy"]


def _time_axpby(s: ta.Session, x: np.ndarray, y: np.ndarray, sizes: Sizes) -> dict[str, float]:
    tx, ty, cx, cy = s.tensor(x), s.tensor(y), cupy().asarray(x), cupy().asarray(y)

    def with_cupy() -> Any:
        cupy().multiply(cy, BETA, out=cy)
        return cupy().add(cy, cupy().multiply(cx, ALPHA), out=cy)

    ops = {"Tensact": lambda: s.axpby(ALPHA, tx, BETA, ty), "CuPy": with_cupy}
    contenders = {
        name: _repeated(op, lambda out: out[-TAIL:].get(), sizes.repeats)
        for name, op in ops.items()
    }
    if torch := _torch():
        px, py = torch.from_numpy(x).cuda(), torch.from_numpy(y).cuda()
        contenders["PyTorch"] = _repeated(
            lambda: py.mul_(BETA).add_(px, alpha=ALPHA),
            lambda out: out[-TAIL:].cpu().numpy(),
            sizes.repeats,
        )

    def expected_tails() -> Iterator[np.ndarray]:
        tail = y[-TAIL:].astype(np.float64)
        while True:
            for _ in range(sizes.repeats):
                tail = ALPHA * x[-TAIL:] + BETA * tail
            yield from [tail] * len(contenders)

    tails = expected_tails()
    return medians(contenders, lambda tail: np.allclose(tail, next(tails), 1e-4), sizes.rounds)


def _time_dot(s: ta.Session, x: np.ndarray, y: np.ndarray, sizes: Sizes) -> dict[str, float]:
    """Of norm_squared if y is x."""
    tx, count = s.tensor(x), sizes.repeats
    contenders: Contenders = {"Tensact": _repeated(lambda: s.norm_squared(tx), float, count)}
    if y is not x:
        ty, cx, cy = s.tensor(y), cupy().asarray(x), cupy().asarray(y)
        contenders["Tensact"] = _repeated(lambda: s.vdot(tx, ty), float, count)
        contenders["CuPy"] = _repeated(lambda: cupy().vdot(cx, cy), lambda dot: dot.get(), count)
        if torch := _torch():
            px, py = torch.from_numpy(x).cuda(), torch.from_numpy(y).cuda()
            contenders["PyTorch"] = _repeated(lambda: torch.vdot(px, py), float, count)
    exact = np.einsum("i,i", x, y, dtype=np.float64)
    return medians(contenders, lambda total: abs(total / exact - 1) < 1e-2, sizes.rounds)


def vectors(device: ta.Device, sizes: Sizes) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    x, y = rng.random(sizes.vector, np.float32), rng.random(sizes.vector, np.float32)
    bandwidth = _copy_bandwidth(x, sizes)
    with device.session() as s:
        times = {
            "axpby": _time_axpby(s, x, y, sizes),
            "norm_squared": _time_dot(s, x, x, sizes),
            "vdot": _time_dot(s, x, y, sizes),
        }
    for name, passes in (("axpby", 3), ("norm_squared", 1)):
        rate = passes * x.nbytes * sizes.repeats / times[name]["Tensact"]
        detail = f"Tensact {rate / 1e9:.0f} GB/s, copy {bandwidth / 1e9:.0f} GB/s"
        yield Figure(
            f"{name}: share of copy bandwidth", detail, 100 * rate / bandwidth, "≥", 90, "%"
        )
    for name in ("vdot", "axpby"):
        each = times[name]
        for peer, target in (("CuPy", 1.8), ("PyTorch", 1)):
            ratio = each[peer] / each["Tensact"] if peer in each else None
            detail = listing(each, sizes.repeats)
            yield Figure(f"{name}: speed against {peer}", detail, ratio, "≥", target)


def fused_chain(device: ta.Device, sizes: Sizes) -> Iterator[Figure]:
    """Five ops that move 13 vectors one by one, and 4 as one loop."""

    def chain(ops: Any, x: Any, y: Any, z: Any) -> Any:
        return ops.maximum(ops.subtract(ops.multiply(ops.add(ops.multiply(x, y), z), 0.5), x), 0)

    inputs = np.random.default_rng(0).random((3, sizes.vector // 4), np.float32)
    expected = chain(np, *inputs[:, -TAIL:])
    with device.session(max_pending_bytes=1 << 40) as s:
        ours, theirs = [s.tensor(x) for x in inputs], [cupy().asarray(x) for x in inputs]
        ops = {"Tensact": lambda: chain(s, *ours), "CuPy": lambda: chain(cupy(), *theirs)}
        contenders = {
            name: _repeated(op, lambda out: out[-TAIL:].get(), sizes.repeats)
            for name, op in ops.items()
        }
        for _ in range(sizes.warm_ups):
            contenders["Tensact"]()
        times = medians(contenders, lambda tail: np.array_equal(tail, expected), sizes.rounds)
    work = "maximum((x*y + z)*0.5 - x, 0), sent as plain ops: speed against CuPy"
    yield Figure(work, listing(times, sizes.repeats), times["CuPy"] / times["Tensact"], "≥", 2.5)


def _time_linear(
    s: ta.Session, x: np.ndarray, weight: np.ndarray, sizes: Sizes
) -> dict[str, float]:
    """CuPy has the weight in float32. PyTorch has it as we do, except that float8 is bfloat16."""
    wide, count = weight.astype(np.float32), sizes.repeats
    tx, tw, cx, cw = s.tensor(x), s.tensor(weight), cupy().asarray(x), cupy().asarray(wide)
    ops = {"Tensact": lambda: s.linear(tx, tw), "CuPy": lambda: cupy().matmul(cx, cw.T)}
    contenders = {
        name: _repeated(op, lambda out: out[-1, -TAIL:].get(), count) for name, op in ops.items()
    }
    if torch := _torch():
        dtype = getattr(torch, weight.dtype.name if weight.itemsize > 1 else "bfloat16")
        px, pw = (torch.from_numpy(each).cuda().to(dtype) for each in (x, wide))
        contenders["PyTorch"] = _repeated(
            lambda: torch.nn.functional.linear(px, pw),
            lambda out: out[-1, -TAIL:].float().cpu().numpy(),
            count,
        )
    exact = wide[-TAIL:].astype(np.float64) @ x[-1]
    slack = 0.02 * np.abs(exact).max()  # PyTorch rounds x and the result to 16 bits.
    return medians(contenders, lambda tail: np.allclose(tail, exact, 0, slack), sizes.rounds)


def linear_layers(device: ta.Device, sizes: Sizes) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    values = rng.standard_normal((sizes.layer, sizes.layer), np.float32)
    # Rows, the weight's dtype, and the target against CuPy.
    cases = [
        (1, np.float32, None),
        (1, ml_dtypes.bfloat16, 1.6),
        (1, ml_dtypes.float8_e4m3fn, 2.4),
        (4, ml_dtypes.bfloat16, None),
        (256, ml_dtypes.bfloat16, None),
    ]
    for rows, dtype, target in cases:
        x, weight = rng.standard_normal((rows, sizes.layer), np.float32), values.astype(dtype)
        with device.session() as s:
            times = _time_linear(s, x, weight, sizes)
        work, detail = f"linear, batch of {rows}, {weight.dtype}", listing(times, sizes.repeats)
        for peer, wanted in (("CuPy", target), ("PyTorch", None)):
            ratio = times[peer] / times["Tensact"] if peer in times else None
            yield Figure(f"{work}: speed against {peer}", detail, ratio, "≥", wanted)


def small_ops(device: ta.Device, sizes: Sizes) -> Iterator[Figure]:
    def chain(add: Callable[[Any, Any], Any], one: Any) -> Any:
        total = one
        for _ in range(sizes.chain):
            total = add(total, one)
        return total.get()

    ones = np.ones(16, np.float32)
    with device.session() as s:
        ours, theirs = s.tensor(ones), cupy().asarray(ones)
        contenders = {
            "Tensact": lambda: chain(s.add, ours),
            "CuPy": lambda: chain(cupy().add, theirs),
        }
        times = medians(contenders, lambda total: (total == sizes.chain + 1).all(), sizes.rounds)
    ratio, detail = times["Tensact"] / times["CuPy"], listing(times, sizes.chain)
    yield Figure("Dependent small ops: time against CuPy's", detail, ratio, "≤", 1.5)


def pipeline(device: ta.Device, sizes: Sizes) -> Iterator[Figure]:
    """Each chunk is multiplied twice by a matrix that shifts its columns, and downloaded."""
    rng = np.random.default_rng(0)
    chunks = rng.random((sizes.chunks, sizes.side, sizes.side), np.float32)
    expected = np.roll(chunks, 2, axis=2)
    upload, compute, download = (device.session(max_pending_bytes=1 << 32) for _ in range(3))
    shift = compute.tensor(np.roll(np.eye(sizes.side, dtype=np.float32), 1, axis=1))

    def one_session() -> list[np.ndarray]:
        futures = [(compute.tensor(chunk) @ shift @ shift).fetch() for chunk in chunks]
        return [future.result() for future in futures]

    def three_sessions() -> list[np.ndarray]:
        products = (upload.tensor(chunk).to(compute) @ shift @ shift for chunk in chunks)
        futures = [product.to(download).fetch() for product in products]
        return [future.result() for future in futures]

    def right(results: list[np.ndarray]) -> bool:
        return all(np.array_equal(*pair) for pair in zip(results, expected, strict=True))

    with upload, compute, download:
        times = medians({"one": one_session, "three": three_sessions}, right, sizes.rounds)
    work = "Upload, compute and download: speed of three sessions against one"
    yield Figure(work, listing(times), times["one"] / times["three"], "≥", 1.7)


def figures(device: ta.Device, sizes: Sizes) -> Iterator[Figure]:
    for group in (vectors, fused_chain, linear_layers, small_ops, pipeline):
        yield from group(device, sizes)


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with ta.Runtime() as rt:
        try:
            device = rt.spawn("cuda:0")
        except ta.TensactError as error:
            print(f"error: the GPU benchmarks need a GPU: {error}", file=sys.stderr)
            return 2
        name = cupy().cuda.runtime.getDeviceProperties(0)["name"].decode()
        print(f"{name}, CuPy {cupy().__version__}\n")
        return report(figures(device, Sizes()))


if __name__ == "__main__":
    sys.exit(main())
