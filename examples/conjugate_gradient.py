"""Solve A x = b for several b at once, on sessions that share one frozen sparse matrix.

python examples/conjugate_gradient.py [MATRIX] [--device cuda:0] [--placement process]

Each solve is one recording of conjugate gradients, with a Jacobi preconditioner. It needs SciPy.
"""

import argparse
import gzip
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from numpy.typing import NDArray

import tensact as ta

Array = NDArray[np.float64]
Matrix = scipy.sparse.csr_array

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


def conjugate_gradient(matrix, jacobi, b, x, target, limit):
    """Improve x until |b - A x|² is within `target`. All of it runs on the session."""

    def goes_on(state):
        _, r, _, _, iterations, least = state
        return (r @ r > target) & (iterations < limit) & (least >= 0)

    def step(state):
        x, r, p, rz, iterations, least = state
        ap = matrix @ p
        curvature = p @ ap
        alpha = rz / curvature
        x, r = x + alpha * p, r - alpha * ap
        z = jacobi * r
        previous, rz = rz, r @ z
        # A p·Ap below zero proves that the matrix is not positive definite.
        return x, r, z + rz / previous * p, rz, iterations + 1, np.minimum(least, curvature)

    r = b - matrix @ x
    z = jacobi * r
    x, *_, iterations, least = b.session.while_loop(goes_on, step, (x, r, z, r @ z, 0, 0.0))
    return x, iterations, least


class Solver:
    """Solves on a session of its own, with one message for each solve."""

    def __init__(self, session: ta.Session, matrix: ta.SparseMatrix, jacobi: ta.Tensor) -> None:
        solve = partial(conjugate_gradient, matrix.to(session), jacobi.to(session))
        vector = session.zeros(matrix.shape[0])
        self._solve = session.record(solve, vector, vector, 1.0, 1)

    def start(self, b: Array, x: Array, tolerance: float, limit: int) -> Callable[[], tuple]:
        """Gives a function that waits for x, the iterations and the least p·Ap."""
        # Solving for b / scale keeps the squared norms in range, whatever the units of b.
        scale = np.abs(b).max() or 1.0
        b = b / scale
        x, iterations, least = self._solve(b, x / scale, (0.99 * tolerance) ** 2 * (b @ b), limit)
        return lambda: (x.get() * scale, iterations.item(), least.item())


@contextmanager
def solvers_on(device: ta.Device, matrix: Matrix, count: int) -> Iterator[list[Solver]]:
    with ExitStack() as sessions:
        shared = sessions.enter_context(device.session()).sparse(matrix).freeze()
        diagonal = shared.diagonal()
        # Any multiple of 1 / diagonal will do, and this one is free of the matrix's units.
        jacobi = (diagonal.max() / diagonal).freeze()
        opened = (sessions.enter_context(device.session(threads=1)) for _ in range(count))
        yield [Solver(session, shared, jacobi) for session in opened]


def solve_with(
    solvers: list[Solver], matrix: Matrix, rhs_list: list[Array], tolerance: float, limit: int
) -> tuple[list[Array], list[int]]:
    """The solutions, each with a true relative residual within `tolerance`, and the iterations."""
    pairs = list(zip(solvers, rhs_list, strict=True))
    waits = [solver.start(b, np.zeros_like(b), tolerance, limit) for solver, b in pairs]
    solutions, counts = [], []
    for i, ((solver, b), wait) in enumerate(zip(pairs, waits, strict=True)):
        done = 0
        while True:
            x, iterations, least = wait()
            done, residual = done + iterations, relative_residual(matrix, x, b)
            if least < 0:
                raise Unsolvable(
                    f"the matrix is not positive definite, as right-hand side {i} showed by "
                    f"iteration {done}"
                )
            if residual <= tolerance:
                break
            if done >= limit or not iterations or not np.isfinite(residual):
                raise Unsolvable(
                    f"right-hand side {i} did not converge to {tolerance:g} by iteration {done}; "
                    f"its residual is {residual:.2e}"
                )
            # The recurrence has drifted from the true residual, so it starts again from x.
            wait = solver.start(b, x, tolerance, limit - done)
        solutions.append(x)
        counts.append(done)
    return solutions, counts


def solve_all(
    device: ta.Device,
    matrix: Matrix,
    rhs_list: list[Array],
    tolerance: float = 1e-8,
    max_iterations: int | None = None,
) -> tuple[list[Array], list[int]]:
    limit = 20 * matrix.shape[0] if max_iterations is None else max_iterations
    with solvers_on(device, matrix, len(rhs_list)) as solvers:
        return solve_with(solvers, matrix, rhs_list, tolerance, limit)


def solve_with_scipy(matrix: Matrix, rhs_list: list[Array], tolerance: float) -> list[Array]:
    """The same solves, one after another, with the same preconditioner."""
    diagonal = matrix.diagonal()
    jacobi = diagonal.max() / diagonal
    inverse = scipy.sparse.linalg.LinearOperator(matrix.shape, lambda r: jacobi * r, dtype=float)
    with np.errstate(all="ignore"):
        return [scipy.sparse.linalg.cg(matrix, b, rtol=tolerance, M=inverse)[0] for b in rhs_list]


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
            limit, times = args.max_iterations or 20 * matrix.shape[0], [time.perf_counter()]
            with solvers_on(device, matrix, args.rhs) as solvers:
                for _ in range(2):  # The first time includes recording and compiling.
                    solutions, iterations = solve_with(
                        solvers, matrix, rhs_list, args.tolerance, limit
                    )
                    times.append(time.perf_counter())
    except (Unsolvable, ta.TensactError, ImportError, ConnectionError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    for i, (x, b, count) in enumerate(zip(solutions, rhs_list, iterations, strict=True)):
        print(f"b{i}: relative residual {relative_residual(matrix, x, b):.2e} at iteration {count}")
    first, again = np.diff(times)
    print(f"solved in {first:.3g} s with compiling, and again in {again:.3g} s", flush=True)
    start = time.perf_counter()
    solve_with_scipy(matrix, rhs_list, args.tolerance)
    print(f"scipy.sparse.linalg.cg takes {time.perf_counter() - start:.3g} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
