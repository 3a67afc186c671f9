"""Solve A x = b for several b at once, on sessions that share one frozen sparse matrix.

python examples/conjugate_gradient.py [MATRIX] [--device cuda:0] [--placement process]

It runs conjugate gradients with a Jacobi preconditioner, and needs SciPy.
"""

import argparse
import gzip
import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

import tensact as ta

Array = NDArray[np.float64]
Matrix = scipy.sparse.csr_array

CHECK_EVERY = 20
DEFAULT_SIDE = 500
# What a Matrix Market banner may say. An entry's mirror across the diagonal is it times the sign.
FIELDS = ("real", "double", "integer", "unsigned-integer", "pattern", "complex")
MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


class Unsolvable(Exception):
    """The matrix does not suit conjugate gradients, or they did not converge."""


def poisson_matrix(side: int = DEFAULT_SIDE) -> Matrix:
    """The five-point Laplacian on a square grid."""
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return Matrix(scipy.sparse.kronsum(line, line))


def load_matrix(path: str | Path) -> Matrix:
    """A symmetric matrix from a .mtx or .npy file, as sparse float64."""
    path = Path(path)
    if not path.is_file():
        raise Unsolvable(f"{path}: no such file")
    try:
        matrix = _read(path)
    except Exception as error:  # The readers raise many types for a damaged file.
        if isinstance(error, Unsolvable):
            raise
        raise Unsolvable(f"{path}: cannot be read: {error}") from error
    if not np.isfinite(matrix.data).all():
        raise Unsolvable(f"{path}: the matrix has entries that are not finite")
    if abs(matrix - matrix.T).max() > 1e-12 * abs(matrix).max():
        raise Unsolvable(f"{path}: the matrix is not symmetric")
    if not _has_positive_minors(matrix):
        raise Unsolvable(f"{path}: the matrix is not positive definite")
    return matrix


def _has_positive_minors(matrix: Matrix) -> bool:
    """Those of 1 × 1 and 2 × 2. A full test would cost a factorization, so `Solver` watches too."""
    diagonal, upper = matrix.diagonal(), scipy.sparse.triu(matrix, 1, "coo")
    if (diagonal <= 0).any():
        return False
    roots = np.sqrt(diagonal)
    return bool((np.abs(upper.data) < roots[upper.row] * roots[upper.col]).all())


def _read(path: Path) -> Matrix:
    """Allocates for the entries that the file holds, never for the sizes that it declares."""
    if path.suffix.lower() == ".npy":
        mapped = np.lib.format.open_memmap(path, mode="r")
        _check_shape(path, mapped.shape)
        if mapped.dtype.kind not in "biuf":
            raise Unsolvable(f"{path}: the matrix must be real, not {mapped.dtype}")
        return Matrix(np.asarray(mapped, np.float64))
    if not path.name.lower().endswith((".mtx", ".mtx.gz")):
        raise Unsolvable(f"{path}: expected a .mtx or .npy file")
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    # Only a comment may hold more than ASCII, so its encoding does not matter.
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        return _read_matrix_market(path, file)


def _read_matrix_market(path: Path, file: Iterator[str]) -> Matrix:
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

    if layout == "coordinate":
        places = entries[:, :2]
        if (wrong := (places < 1) | (places > n) | (places != np.floor(places))).any():
            raise ValueError(f"the index {places[wrong][0]:g} is not a whole number from 1 to {n}")
        if count < n:
            raise Unsolvable(
                f"{path}: the matrix is not positive definite: {count:,} entries cannot fill "
                f"a diagonal of {n:,}"
            )
        rows, columns = places.T.astype(int) - 1
    elif sign:  # The lower triangle, column by column. A skew matrix's has no diagonal.
        columns, rows = np.triu_indices(n, 0 if sign > 0 else 1)
    else:
        columns, rows = np.divmod(np.arange(count), n)
    values = np.ones(count) if width == 2 else entries[:, -1]
    matrix = Matrix((values, (rows, columns)), shape=(n, n))
    if sign:
        mirror = (scipy.sparse.tril(matrix, -1) + scipy.sparse.triu(matrix, 1)).T
        if (matrix != 0).multiply(mirror != 0).count_nonzero():
            raise ValueError(f"it gives an entry and its mirror, so say general, not {symmetry}")
        matrix = Matrix(matrix + sign * mirror)
    matrix.eliminate_zeros()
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


def right_hand_sides(matrix: Matrix, count: int) -> list[Array]:
    """A·1, then A·x for seeded random x."""
    rng, rows = np.random.default_rng(0), matrix.shape[0]
    return [matrix @ (rng.standard_normal(rows) if i else np.ones(rows)) for i in range(count)]


def relative_residual(matrix: Matrix, x: Array, b: Array) -> float:
    """|b - A x| / |b|, computed afresh by SciPy."""
    scale = np.abs(b).max() or 1.0
    return float(np.linalg.norm((b - matrix @ x) / scale) / (np.linalg.norm(b / scale) or 1.0))


class Solver:
    """One solve on one session. Its scalars are tensors, so no iteration waits for a value."""

    def __init__(self, matrix: ta.SparseMatrix, jacobi: ta.Tensor, b: Array) -> None:
        self.session = s = matrix.session
        self.matrix, self.jacobi = matrix, jacobi
        # Solving for b / scale keeps the squared norms in range, whatever the units of b.
        self.scale = np.abs(b).max() or 1.0
        b = b / self.scale
        self.initial_rr = float(b @ b)
        # r is A x - b, the residual's negative, which saves negating alpha.
        self.x, self.r = s.zeros(b.shape, dtype=b.dtype), s.tensor(-b)
        self.p = -(jacobi * self.r)
        self.rz = -s.vdot(self.r, self.p)
        # The least p·Ap so far. Below zero, it proves that the matrix is not positive definite.
        self.curvature = s.zeros((), dtype=b.dtype)

    def advance(self, iterations: int):
        """Queue some iterations. Returns futures of |r|², the least p·Ap and x after them."""
        s, x, r, p, rz, least = self.session, self.x, self.r, self.p, self.rz, self.curvature
        for _ in range(iterations):
            ap = self.matrix @ p
            curvature = s.vdot(p, ap)
            alpha, least = rz / curvature, s.minimum(least, curvature)
            s.axpby(alpha, p, 1.0, x)
            s.axpby(alpha, ap, 1.0, r)
            z = self.jacobi * r
            previous, rz = rz, s.vdot(r, z)
            s.axpby(-1.0, z, rz / previous, p)
        self.rz, self.curvature = rz, least
        return s.norm_squared(r).fetch(), least.fetch(), x.fetch()


def solve_all(
    device: ta.Device,
    matrix: Matrix,
    rhs_list: list[Array],
    tolerance: float = 1e-8,
    max_iterations: int | None = None,
    check_every: int = CHECK_EVERY,
    numbered_from: int = 0,
) -> tuple[list[Array], list[int]]:
    """The solutions, each with a true relative residual within `tolerance`, and the iterations."""
    limit = 20 * matrix.shape[0] if max_iterations is None else max_iterations
    with device.session() as loader:
        shared = loader.sparse(matrix).freeze()
        diagonal = shared.diagonal()
        # Any multiple of 1 / diagonal will do, and this one is free of the matrix's units.
        jacobi = (diagonal.max() / diagonal).freeze()
        sessions = [device.session(threads=1) for _ in rhs_list]
        solvers = [
            Solver(shared.to(s), jacobi.to(s), b) for s, b in zip(sessions, rhs_list, strict=True)
        ]
    solutions, iterations = {}, {}
    try:
        done, block = 0, min(check_every, limit)
        checks = {i: solver.advance(block) for i, solver in enumerate(solvers)}
        while checks:
            done += block
            block = min(check_every, limit - done)
            for i, (rr_future, curvature_future, x_future) in list(checks.items()):
                solver, b = solvers[i], rhs_list[i]
                # The next block is queued before this one is read, so the session never idles.
                checks[i] = solver.advance(block)
                rr, x = float(rr_future.result()), x_future.result() * solver.scale
                if curvature_future.result() < 0:
                    raise Unsolvable(
                        f"the matrix is not positive definite, as right-hand side "
                        f"{numbered_from + i} showed by iteration {done}"
                    )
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
    parser.add_argument(
        "--side",
        type=int,
        default=DEFAULT_SIDE,
        help=f"the Poisson problem has this many unknowns squared (default {DEFAULT_SIDE})",
    )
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
    if not 1 <= args.side <= 10_000:
        parser.error(f"--side must be from 1 to 10000, not {args.side}")
    if not 0 < args.tolerance < 1:
        parser.error(f"--tolerance must be between 0 and 1, not {args.tolerance}")
    if args.max_iterations is not None and args.max_iterations < 1:
        parser.error(f"--max-iterations must be at least 1, not {args.max_iterations}")
    try:
        matrix = poisson_matrix(args.side) if args.matrix is None else load_matrix(args.matrix)
        rhs_list = right_hand_sides(matrix, args.rhs)
        name = args.matrix or "Poisson problem"
        print(f"{name}: {matrix.shape[0]:,} unknowns, {matrix.nnz:,} entries, sessions: {args.rhs}")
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
    except (Unsolvable, ta.TensactError, ImportError, ConnectionError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    for i, (x, b, count) in enumerate(zip(solutions, rhs_list, iterations, strict=True)):
        print(f"b{i}: relative residual {relative_residual(matrix, x, b):.2e} at iteration {count}")
    print(f"solved in {elapsed:.2f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
