"""Solve A x = b for several b at once, on sessions that share one frozen matrix.

python examples/conjugate_gradient.py [MATRIX] [--device cuda:0] [--placement process]
"""

import argparse
import gzip
import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import tensact as ta

Array = NDArray[np.float64]

CHECK_EVERY = 20
MAX_ROWS = 10_000  # The matrix is held dense, and this many rows take 800 MB.
# What a Matrix Market banner may say. An entry's mirror across the diagonal is it times the sign.
FIELDS = ("real", "double", "integer", "unsigned-integer", "pattern", "complex")
MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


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
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    # Only a comment may hold more than ASCII, so its encoding does not matter.
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        return _read_matrix_market(path, file)


def _read_matrix_market(path: Path, file: Iterator[str]) -> Array:
    """scipy.io.mmread is not used: it takes 4,5 for 4, and crashes on some last lines."""
    layout, field, symmetry = _parse_banner(next(file, ""))
    if field == "complex":
        raise Unsolvable(f"{path}: the matrix must be real, not complex")
    lines = ((n, text) for n, line in enumerate(file, 2) if (text := line.split("%")[0].strip()))
    sizes = _numbers(itertools.islice(lines, 1), 2 if layout == "array" else 3).ravel()
    if not sizes.size or not all(size >= 0 and size.is_integer() for size in sizes):
        raise ValueError("the banner must be followed by the matrix's sizes, as whole numbers")
    _check_shape(path, (n := int(sizes[0]), int(sizes[1])))
    sign = MIRROR_SIGNS[symmetry]
    if layout == "coordinate":
        count, width = int(sizes[2]), 2 if field == "pattern" else 3
    else:
        count, width = n * (n + sign) // 2 if sign else n * n, 1
    entries = _numbers(itertools.islice(lines, count), width)
    if len(entries) < count:
        raise ValueError(f"it is truncated: it has {len(entries)} of its {count} entries")
    if extra := next(lines, None):
        raise ValueError(f"line {extra[0]}: there are more than the {count} entries declared")

    matrix = np.zeros((n, n))
    if layout == "coordinate":
        places = entries[:, :2]
        if (wrong := ~np.isin(places, np.arange(1, n + 1))).any():
            raise ValueError(f"the index {places[wrong][0]:g} is not a whole number from 1 to {n}")
        rows, columns = places.T.astype(int) - 1
        np.add.at(matrix, (rows, columns), 1 if field == "pattern" else entries[:, 2])
    elif sign:  # The lower triangle, column by column. A skew matrix's has no diagonal.
        matrix.T[~np.tri(n, k=-1 if sign > 0 else 0, dtype=bool)] = entries[:, 0]
    else:
        matrix.T.flat = entries[:, 0]
    if sign:
        mirror = matrix.T.copy()
        np.fill_diagonal(mirror, 0)
        if np.logical_and(matrix, mirror).any():
            raise ValueError(f"it gives an entry and its mirror, so say general, not {symmetry}")
        mirror *= sign
        matrix += mirror
    return matrix


def _parse_banner(line: str) -> list[str]:
    """The layout, the field and the symmetry."""
    words = line.lower().lstrip("% \t").split()
    choices = (["matrixmarket"], ["matrix"], ["coordinate", "array"], FIELDS, MIRROR_SIGNS)
    if len(words) < len(choices) or words[0] != "matrixmarket":
        raise ValueError(
            f"line 1 is {line.strip()[:80]!r}, not a banner in ASCII or UTF-8 such as "
            "'%%MatrixMarket matrix coordinate real general'"
        )
    for word, allowed in zip(words, choices, strict=False):
        if word not in allowed:
            raise ValueError(f"line 1 has {word!r} in place of {' or '.join(allowed)}")
    return words[2:5]


def _numbers(lines: Iterable[tuple[int, str]], width: int) -> Array:
    """A row for each numbered line, which must hold exactly `width` numbers."""
    number, text = 0, ""

    def texts() -> Iterator[str]:
        nonlocal number, text
        yield "0 " * width  # loadtxt holds every line to the width of the first.
        for line in lines:
            number, text = line
            yield text

    try:
        return np.loadtxt(texts(), comments=None, ndmin=2)[1:]
    except ValueError:
        expected = "one number" if width == 1 else f"{width} numbers with spaces between"
        raise ValueError(
            f"line {number} is {text[:80]!r}; expected {expected}, written as 2, 4.5 or 4.5e+01"
        ) from None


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
