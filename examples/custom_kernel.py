"""Two kernels, each written once for the CPU and the GPU: a heat stencil and a gated activation.

python examples/custom_kernel.py [--size 1024] [--steps 200] [--placement process] [--device cuda:0]
"""

import argparse
import sys
import time
from typing import Any

import numpy as np

import tensact as ta

RATE = 0.2  # Diffusivity × time step / spacing². Above 0.25 the scheme is unstable.


@ta.register("heat_step")
def heat_step(out: ta.OutputTensor, u: ta.InputTensor[None, 2], *, rate: float) -> None:
    """One explicit step of the heat equation. The edge keeps its temperature."""
    rows, columns = u.shape

    def cell(r: Any, c: Any) -> Any:
        inside = (r > 0) & (r < rows - 1) & (c > 0) & (c < columns - 1)
        # On the edge these reads are out of range, but np.where does not select them there.
        around = u[r - 1, c] + u[r + 1, c] + u[r, c - 1] + u[r, c + 1]
        return np.where(inside, u[r, c] + rate * (around - 4 * u[r, c]), u[r, c])

    ta.foreach(cell, out)


class Limit:
    """A ComputeOutputFusion: it changes each value on its way out, in the same loop."""

    def __init__(self, bound: float) -> None:
        self.bound = bound

    def compute(self, index: Any, value: Any) -> Any:
        return np.clip(value, -self.bound, self.bound)


@ta.register("swiglu")
def swiglu(
    out: ta.FusedOutputTensor,
    x: ta.FusedInputTensor[None, 2],
    bias: ta.InputTensor[None, 1],
    *,
    limit: float = 8.0,
) -> None:
    """Add a bias, then gate the right half of each row by the SiLU of its left half."""
    half = out.dim_size(1)

    def element(r: Any, c: Any) -> Any:
        gate, value = x[r, c] + bias[c], x[r, c + half] + bias[c + half]
        return gate / (1 + np.exp(-gate)) * value

    ta.foreach(element, out.with_fusion(Limit(limit)))


@swiglu.shape_function
def swiglu_shape(x: ta.RuntimeTensorSpec, bias: ta.RuntimeTensorSpec) -> tuple[int, int]:
    rows, columns = x.shape
    if columns % 2 or bias.shape != (columns,):
        raise ta.ShapeMismatch(f"x {x.shape} needs an even width, which bias {bias.shape} has too")
    return rows, columns // 2


def diffuse(session: ta.Session, plate: np.ndarray, steps: int) -> np.ndarray:
    u, spare = session.tensor(plate), session.zeros(plate.shape, plate.dtype)
    for _ in range(steps):
        u, spare = session.call(heat_step, u, out=spare, rate=RATE), u
    return u.get()


def diffuse_in_numpy(plate: np.ndarray, steps: int) -> np.ndarray:
    u = plate.copy()
    for _ in range(steps):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += RATE * (around - 4 * u[1:-1, 1:-1])
    return u


def swiglu_in_numpy(x: np.ndarray, bias: np.ndarray) -> np.ndarray:
    gate, value = np.split(x + bias, 2, axis=1)
    return np.clip(gate / (1 + np.exp(-gate)) * value, -8, 8)


def compare(work: str, ours: Any, in_numpy: Any) -> bool:
    ours()  # The first call compiles.
    results, seconds = [], []
    for run in (ours, in_numpy):
        start = time.perf_counter()
        results.append(run())
        seconds.append(time.perf_counter() - start)
    agrees = np.allclose(*results, rtol=1e-4, atol=1e-5)
    verdict = "the results agree" if agrees else "THE RESULTS DIFFER"
    print(f"{work}: {seconds[0] * 1e3:.1f} ms, NumPy {seconds[1] * 1e3:.1f} ms; {verdict}")
    return agrees


def join_ray() -> None:
    """Tensact uses the Ray that its app has joined: the one at RAY_ADDRESS, or on this machine."""
    import ray

    if not ray.is_initialized():
        ray.init(address="auto")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=1024, help="the side of the plate")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--placement", default="thread", choices=("thread", "process", "ray"))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(argv)
    size, steps = options.size, options.steps
    if size < 1 or steps < 0:
        parser.error("--size must be positive, and --steps not negative")

    rng = np.random.default_rng(0)
    plate = rng.uniform(15, 25, (size, size)).astype(np.float32)
    plate[0] = 100
    x = rng.standard_normal((size, 2 * size), np.float32) * 3
    bias = rng.standard_normal(2 * size, np.float32)
    try:
        if options.placement == "ray":
            join_ray()
        with ta.Runtime() as rt:
            s = rt.spawn(options.device, placement=options.placement).session()
            tensors = s.tensor(x), s.tensor(bias)
            heat_agrees = compare(
                f"Heat on {size} × {size}, to step {steps}",
                lambda: diffuse(s, plate, steps),
                lambda: diffuse_in_numpy(plate, steps),
            )
            swiglu_agrees = compare(
                f"SwiGLU of {size} × {2 * size}",
                lambda: s.call("swiglu", *tensors).get(),
                lambda: swiglu_in_numpy(x, bias),
            )
    except (ta.TensactError, ImportError, ConnectionError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0 if heat_agrees and swiglu_agrees else 1


if __name__ == "__main__":
    sys.exit(main())
