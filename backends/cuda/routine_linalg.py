"""The parts of NumPy's linear algebra and FFTs that CuPy lacks, or does not broadcast."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensact.backends.cuda.routine_indexing import on_device


def _vecdot(xp: Any, x1: Any, x2: Any, axis: int = -1) -> Any:
    terms = xp.moveaxis(x1, axis, -1).conj() * xp.moveaxis(x2, axis, -1)
    return terms.sum(axis=-1, dtype=terms.dtype)


def _solve(xp: Any, a: Any, b: Any) -> Any:
    if b.ndim == 1:
        return _solve(xp, a, b[:, None])[..., 0]
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return xp.linalg.solve(*(xp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)))


def _cholesky(xp: Any, a: Any, upper: bool = False) -> Any:
    if not upper:
        return xp.linalg.cholesky(a)
    return xp.linalg.cholesky(a.swapaxes(-1, -2)).swapaxes(-1, -2)


def _eigen(name: str, xp: Any, a: Any) -> Any:
    """CuPy's results are always complex, as NumPy's are from 2.5. Before, only if they must be."""
    if not xp.isfinite(a).all():
        raise np.linalg.LinAlgError("Array must not contain infs or NaNs")
    outcome = getattr(xp.linalg, name)(a)
    values = outcome[0] if name == "eig" else outcome
    is_always_complex = a.dtype.kind == "c" or np.iscomplexobj(np.linalg.eigvals(np.eye(1)))
    if is_always_complex or values.dtype.kind != "c" or values.imag.any():
        return outcome
    return (values.real, outcome[1].real) if name == "eig" else values.real


def _svdvals(xp: Any, x: Any) -> Any:
    return xp.linalg.svd(x, compute_uv=False)


def _relative_tolerance(xp: Any, a: Any, rtol: Any) -> Any:
    eps = np.finfo(a.dtype if a.dtype.kind in "fc" else float).eps
    return on_device(xp, max(a.shape[-2:]) * eps if rtol is None else rtol)


def _pinv(xp: Any, a: Any, rcond: Any = 1e-15, **options: Any) -> Any:
    if "rtol" in options:  # Leaving it out means something else than None does.
        rcond = _relative_tolerance(xp, a, options.pop("rtol"))
    return xp.linalg.pinv(a, rcond, **options)


def _matrix_rank(xp: Any, a: Any, tol: Any = None, rtol: Any = None) -> Any:
    if a.ndim < 2:
        return xp.linalg.matrix_rank(a)
    singular = _svdvals(xp, a)
    if tol is None:
        cutoff = singular[..., :1] * _relative_tolerance(xp, a, rtol)[..., None]
    else:
        cutoff = on_device(xp, tol)[..., None]
    return (singular > cutoff).sum(axis=-1)


def _vector_norm(xp: Any, x: Any, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    kept = [at for at in range(x.ndim) if at not in axes]
    length = math.prod(x.shape[at] for at in axes)
    rows = xp.transpose(x, [*kept, *axes]).reshape((*(x.shape[at] for at in kept), length))
    if not length and ord == math.inf:
        ord = 1  # Both are zero, but CuPy has no maximum of nothing.
    norms = xp.linalg.norm(rows, ord, -1)
    shape = [1 if at in axes else n for at, n in enumerate(x.shape)]
    return norms.reshape(shape) if keepdims else norms


def _polyfit(xp: Any, x: Any, y: Any, deg: int, **options: Any) -> Any:
    return xp.polyfit(x, y.copy(), deg, **options)  # CuPy multiplies y by the weights in place.


def _fourier(name: str, xp: Any, a: Any, s: Any = None, **options: Any) -> Any:
    """CuPy does not know that a length of -1 means the whole axis."""
    if s is not None:
        axes = options.get("axes") or range(-len(s), 0)
        s = [a.shape[axis] if n == -1 else n for n, axis in zip(s, axes, strict=True)]
    return getattr(xp.fft, name)(a, s, **options)


ADAPTERS: dict[str, Callable[..., Any]] = {
    **{
        f"fft.{kind}{rank}": partial(_fourier, kind + rank)
        for kind in ("fft", "ifft", "rfft", "irfft")
        for rank in "2n"
    },
    "linalg.cholesky": _cholesky,
    "linalg.cross": lambda xp, x1, x2, axis=-1: xp.cross(x1, x2, axis=axis),
    "linalg.eig": partial(_eigen, "eig"),
    "linalg.eigvals": partial(_eigen, "eigvals"),
    "linalg.matrix_norm": lambda xp, x, keepdims=False, ord="fro": xp.linalg.norm(
        x, ord, (-2, -1), keepdims
    ),
    "linalg.matrix_rank": _matrix_rank,
    "linalg.multi_dot": lambda xp, arrays: reduce(xp.dot, arrays),
    "linalg.pinv": _pinv,
    "linalg.solve": _solve,
    "linalg.svdvals": _svdvals,
    "linalg.tensordot": lambda xp, x1, x2, axes=2: xp.tensordot(x1, x2, axes),
    "linalg.trace": lambda xp, x, offset=0, dtype=None: xp.trace(x, offset, -2, -1, dtype),
    "linalg.vecdot": _vecdot,
    "linalg.vector_norm": _vector_norm,
    "matvec": lambda xp, x1, x2: xp.matmul(x1, x2[..., None])[..., 0],
    "polyfit": _polyfit,
    "vecdot": _vecdot,
    "vecmat": lambda xp, x1, x2: xp.matmul(x1.conj()[..., None, :], x2)[..., 0, :],
}
