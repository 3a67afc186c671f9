"""Solve A x = b for several b at once, on sessions that share one frozen matrix.

python examples/conjugate_gradient.py [MATRIX] [--device cuda:0] [--placement process]
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import tensact as ta

Array = NDArray[np.float64]

CHECK_EVERY = 20
MAX_ROWS = 10_000  # The matrix is held dense, and this many rows take 800 MB.


class Unsolvable(Exception):
    """The matrix does not suit conjugate gradients, or they did not converge."""


def poisson_matrix(side: int = 36) -> Array:
    """The five-point Laplacian on a square grid."""
    identity = np.eye(side)
    line = 2 * identity - np.eye(side, k=1) - np.eye(side, k=-1)
    return np.kron(identity, line) + np.kron(line, identity)


def load_matrix(path: str | Path) -> Array:
    """A symmetric positive definite matrix from a .mtx or .npy file, as dense float64."""
    path = Path(path)
    if not path.is_file():
        raise Unsolvable(f"{path}: no such file")
    try:
        stored = _read(path)
    except ImportError as error:
        raise Unsolvable(f"{path}: reading .mtx needs SciPy (pip install scipy)") from error
    except Exception as error:  # The readers raise many types for a damaged file.
        if isinstance(error, Unsolvable):
            raise
        raise Unsolvable(f"{path}: cannot be read: {error}") from error
    if stored.dtype.kind not in "biuf":
        raise Unsolvable(f"{path}: the matrix must be real, not {stored.dtype}")
    matrix = np.array(stored, dtype=np.float64, order="C")
    if not np.isfinite(matrix).all():
        raise Unsolvable(f"{path}: the matrix has entries that are not finite")
    if np.abs(matrix - matrix.T).max() > 1e-12 * np.abs(matrix).max():
        raise Unsolvable(f"{path}: the matrix is not symmetric")
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise Unsolvable(f"{path}: the matrix is not positive definite") from None
    return matrix


def _read(path: Path) -> np.ndarray:
    """Checks the shape in the header before it allocates for the entries."""
    if path.suffix.lower() == ".npy":
        mapped = np.lib.format.open_memmap(path, mode="r")
        _check_shape(path, mapped.shape)
        return mapped
    if not path.name.lower().endswith((".mtx", ".mtx.gz")):
        raise Unsolvable(f"{path}: expected a .mtx or .npy file")
    import scipy.io

    _check_shape(path, scipy.io.mminfo(path)[:2])
    stored = scipy.io.mmread(path)
    return stored if isinstance(stored, np.ndarray) else stored.toarray()


def _check_shape(path: Path, shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] == 0:
        raise Unsolvable(f"{path}: the matrix must be square and not empty, but has shape {shape}")
    if shape[0] > MAX_ROWS:
        raise Unsolvable(f"{path}: too large to hold dense: {shape[0]:,} rows, over {MAX_ROWS:,}")


def right_hand_sides(matrix: Array, count: int) -> list[Array]:
    """A·1, then A·x for seeded random x."""
    rng, rows = np.random.default_rng(0), len(matrix)
    return [matrix @ (rng.standard_normal(rows) if i else np.ones(rows)) for i in range(count)]


def relative_residual(matrix: Array, x: Array, b: Array) -> float:
    """|b - A x| / |b|, computed afresh by NumPy."""
    scale = np.abs(b).max() or 1.0
    return float(np.linalg.norm((b - matrix @ x) / scale) / (np.linalg.norm(b / scale) or 1.0))


class Solver:
    """One solve on one session. Its scalars are tensors, so no iteration waits for a value."""

    def __init__(self, matrix: ta.Tensor, b: Array) -> None:
        self.session = s = matrix.session
        self.matrix = matrix
        # Solving for b / scale keeps the squared norms in range, whatever the units of b.
        self.scale = np.abs(b).max() or 1.0
        b = b / self.scale
        self.initial_rr = float(b @ b)
        # r is A x - b, the residual's negative, which saves negating alpha.
        self.x, self.r, self.p = s.zeros(b.shape, dtype=b.dtype), s.tensor(-b), s.tensor(b)
        self.rr = s.norm_squared(self.r)

    def advance(self, iterations: int):
        """Queue some iterations. Returns futures of |r|² and x as they stand after them."""
        s, x, r, p, rr = self.session, self.x, self.r, self.p, self.rr
        for _ in range(iterations):
            ap = self.matrix @ p
            alpha = rr / s.vdot(p, ap)
            s.axpby(alpha, p, 1.0, x)
            s.axpby(alpha, ap, 1.0, r)
            previous, rr = rr, s.norm_squared(r)
            s.axpby(-1.0, r, rr / previous, p)
        self.rr = rr
        return rr.fetch(), x.fetch()


def solve_all(
    device: ta.Device,
    matrix: Array,
    rhs_list: list[Array],
    tolerance: float = 1e-8,
    max_iterations: int | None = None,
    check_every: int = CHECK_EVERY,
    numbered_from: int = 0,
) -> tuple[list[Array], list[int]]:
    """The solutions, each with a true relative residual within `tolerance`, and the iterations."""
    limit = 20 * len(matrix) if max_iterations is None else max_iterations
    with device.session() as loader:
        shared = loader.tensor(matrix).freeze()
        solvers = [Solver(shared.to(device.session(threads=1)), b) for b in rhs_list]
    solutions, iterations = {}, {}
    try:
        done, block = 0, min(check_every, limit)
        checks = {i: solver.advance(block) for i, solver in enumerate(solvers)}
        while checks:
            done += block
            block = min(check_every, limit - done)
            for i, (rr_future, x_future) in list(checks.items()):
                solver, b = solvers[i], rhs_list[i]
                # The next block is queued before this one is read, so the session never idles.
                checks[i] = solver.advance(block)
                rr, x = float(rr_future.result()), x_future.result() * solver.scale
                # The recurrence drifts from the true residual, so it only says when to look.
                looks_solved = rr <= tolerance**2 * solver.initial_rr
                if looks_solved and relative_residual(matrix, x, b) <= tolerance:
                    solutions[i], iterations[i] = x, done
                    del checks[i]
                elif not b.any():
                    solutions[i], iterations[i] = b.copy(), 0
                    del checks[i]
                elif np.isnan(rr) and check_every > 1:
                    # It hit the exact solution between two checks, and went on to divide 0 by 0.
                    (solutions[i],), (iterations[i],) = solve_all(
                        device, matrix, [b], tolerance, limit, check_every=1, numbered_from=i
                    )
                    del checks[i]
                elif done >= limit or not np.isfinite(rr):
                    raise Unsolvable(
                        f"right-hand side {numbered_from + i} did not converge to {tolerance:g} by "
                        f"iteration {done}; its residual is {relative_residual(matrix, x, b):.2e}"
                    )
    finally:
        for solver in solvers:
            solver.session.close()
    order = range(len(solvers))
    return [solutions[i] for i in order], [iterations[i] for i in order]


def join_ray() -> None:
    """Tensact uses the Ray that its app has joined: the one at RAY_ADDRESS, or on this machine."""
    import ray

    if not ray.is_initialized():
        ray.init(address="auto")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("matrix", nargs="?", help="a .mtx or .npy file; default: a Poisson problem")
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda:N or auto")
    parser.add_argument(
        "--placement",
        choices=("thread", "process", "ray"),
        default="thread",
        help="where the device runs (default thread); ray joins a running cluster",
    )
    parser.add_argument("--rhs", type=int, default=4, help="right-hand sides (default 4)")
    parser.add_argument("--tolerance", type=float, default=1e-8, help="default 1e-8")
    parser.add_argument("--max-iterations", type=int, help="default 20 times the rows")
    args = parser.parse_args(argv)
    if not 1 <= args.rhs <= 256:
        parser.error(f"--rhs must be from 1 to 256, not {args.rhs}")
    if not 0 < args.tolerance < 1:
        parser.error(f"--tolerance must be between 0 and 1, not {args.tolerance}")
    if args.max_iterations is not None and args.max_iterations < 1:
        parser.error(f"--max-iterations must be at least 1, not {args.max_iterations}")
    try:
        matrix = poisson_matrix() if args.matrix is None else load_matrix(args.matrix)
        rhs_list = right_hand_sides(matrix, args.rhs)
        name = args.matrix or "Poisson problem"
        print(f"{name}: {len(matrix)} × {len(matrix)}, sessions: {args.rhs}")
        if args.placement == "ray":
            join_ray()
        # The sessions are the parallelism, so BLAS threads would only compete with them.
        with ta.Runtime(blas_threads=1) as rt:
            device = rt.spawn(args.device, placement=args.placement, threads=1)
            start = time.perf_counter()
            solutions, iterations = solve_all(
                device, matrix, rhs_list, args.tolerance, args.max_iterations
            )
            elapsed = time.perf_counter() - start
    except (Unsolvable, ta.TensactError, ImportError, ConnectionError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    for i, (x, b, count) in enumerate(zip(solutions, rhs_list, iterations, strict=True)):
        print(f"b{i}: relative residual {relative_residual(matrix, x, b):.2e} at iteration {count}")
    print(f"solved in {elapsed:.2f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
