"""NumPy's functions that are a few of our ops, and so can fuse and run on any back end."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tensact.numpy_api import routines
from tensact.numpy_api.creation import as_tensor
from tensact.numpy_api.views import ravel
from tensact.sender import BaseTensor, sender_of
from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.dtypes import KINDS
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch, Unsupported
from tensact.tensors.host import Handle, first_of, shaped
from tensact.tensors.ops.elementwise import as_bool
from tensact.tensors.spec import Shape

_ARRAYS = (Handle, np.ndarray)


def _parts(s: Any, arrays: Any) -> list[Any]:
    """Tensors and NumPy arrays. A NumPy array travels with the op that joins it."""
    parts = []
    for x in arrays:
        parts.append(x if isinstance(x, _ARRAYS) else as_tensor(s, x))
    return parts


def _converted(s: Any, parts: list[Any], dtype: Any, casting: Any) -> list[Any]:
    if dtype is None:
        return parts
    for x in parts:
        if not np.can_cast(x.dtype, dtype, casting):
            raise DTypeMismatch(f"{x.dtype} does not cast to {dtype} under the rule {casting!r}")
    return [as_tensor(s, x, dtype) for x in parts]


def _concatenate(
    s: Any, arrays: Any, axis: int | None = 0, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    if axis is None and isinstance(arrays, list | tuple):  # Then a Python number is weak.
        arrays = [x if type(x) in dtypes.PYTHON_DTYPES else _parts(s, [x])[0] for x in arrays]
        arrays = [
            np.array(x, np.result_type(*arrays)) if type(x) in dtypes.PYTHON_DTYPES else x
            for x in arrays
        ]
    parts = _parts(s, arrays)
    if dtype is None and type(axis) is int and parts:  # `s.concat` has nothing more to check.
        return sender_of(s).apply(ops.CONCAT, parts, (axis,))
    return s.concat(parts if dtype is None else _converted(s, parts, dtype, casting), axis)


def _stack(
    s: Any, arrays: Any, axis: int = 0, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    return s.stack(_converted(s, _parts(s, arrays), dtype, casting), axis)


def _hstack(s: Any, tup: Any, **options: Any) -> Any:
    parts = [np.atleast_1d(x) for x in _parts(s, tup)]
    return _concatenate(s, parts, int(bool(parts) and parts[0].ndim > 1), **options)


def _vstack(s: Any, tup: Any, **options: Any) -> Any:
    return _concatenate(s, [np.atleast_2d(x) for x in _parts(s, tup)], 0, **options)


def _column_stack(s: Any, tup: Any) -> Any:
    return s.concat([x if x.ndim > 1 else x.reshape(x.size, 1) for x in _parts(s, tup)], 1)


def _depth(blocks: Any) -> int:
    if isinstance(blocks, tuple):
        raise Unsupported("block: only lists arrange blocks")
    depths = set(map(_depth, blocks)) if isinstance(blocks, list) else {-1}
    if len(depths) != 1:
        raise InvalidArgument("block: no list may be empty, and all must be nested equally deep")
    return depths.pop() + 1


def _block(s: Any, arrays: Any) -> Any:
    def joined(blocks: Any, depth: int) -> Any:
        if not depth:
            return as_tensor(s, blocks)
        parts = [joined(block, depth - 1) for block in blocks]
        rank = max(depth, *(x.ndim for x in parts))
        return s.concat([x.reshape((1,) * (rank - x.ndim) + x.shape) for x in parts], -depth)

    depth = _depth(arrays)
    return joined(arrays, depth) if depth else s.copy(as_tensor(s, arrays))


def _meshgrid(
    s: Any, *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise InvalidArgument(f"meshgrid: indexing is 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    grids: Sequence[Any] = [
        x.reshape([x.size if at == axis else 1 for at in range(len(xi))])
        for x, axis in zip(map(partial(as_tensor, s), xi), axes, strict=True)
    ]
    grids = grids if sparse else np.broadcast_arrays(*grids)
    return tuple(map(s.copy, grids) if copy else grids)


def _outer(s: Any, a: Any, b: Any) -> Any:
    a, b = as_tensor(s, a), as_tensor(s, b)
    a, b = a if a.ndim == 1 else ravel(s, a), b if b.ndim == 1 else ravel(s, b)
    return s.multiply(a[:, None], b)


def _outer_of_vectors(s: Any, x1: Any, x2: Any) -> Any:
    if not np.ndim(x1) == np.ndim(x2) == 1:
        raise ShapeMismatch(f"outer: shapes {np.shape(x1)} and {np.shape(x2)} must be vectors'")
    return _outer(s, x1, x2)


def _vdot(s: Any, a: Any, b: Any) -> Any:
    a, b = shaped("vdot", a), shaped("vdot", b)
    return s.vdot(a, b) if a.shape == b.shape else s.vdot(a.ravel(), b.ravel())


def _truth(name: str, s: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return getattr(s, name)(as_bool(s, a), axis, dtype=bool, keepdims=keepdims)


def _mean(s: Any, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    if dtype is None:
        return s.mean(a, axis, keepdims=keepdims)
    if KINDS[dtypes.resolve_dtype("mean", dtype)] not in "fc":
        raise Unsupported("mean: an integer dtype truncates")
    total = s.sum(a, axis, dtype=dtype, keepdims=keepdims)
    return s.divide(total, shaped("mean", a).size // max(total.size, 1))


def _var(s: Any, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    a = as_tensor(s, a)
    if a.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64) or not a.size:
        raise Unsupported("var: this is left to NumPy")
    mean = s.mean(a, axis, keepdims=True)
    if type(ddof) is not int or (freedom := a.size // mean.size - ddof) <= 0:
        raise Unsupported("var: this is left to NumPy")
    return s.divide(s.sum_squares(s.subtract(a, mean), axis, keepdims=keepdims), freedom)


def _std(s: Any, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return s.sqrt(_var(s, a, axis, ddof=ddof, keepdims=keepdims))


def _round(s: Any, a: Any, decimals: int = 0) -> Any:
    if decimals or KINDS[a.dtype] != "f":
        raise Unsupported("round: this is not rint")
    return np.rint(a)


@lru_cache(maxsize=1024)
def _roll_keys(shape: Shape, shift: int, axis: int) -> tuple[Any, Any, tuple[int]] | None:
    """The keys of the two parts in their new order, and concat's attributes. None if none moves."""
    (axis,) = arguments.normalize_axes("roll", (axis,), shape)
    before, cut = (slice(None),) * axis, -shift % shape[axis]
    first, second = slice(cut, None), slice(cut)
    if not cut:
        return None
    return ((*before, first), (*before, second), (axis,)) if axis else (first, second, (axis,))


def _rolled_once(s: Any, x: Any, shift: int, axis: int) -> Any:
    if (keys := _roll_keys(x.shape, shift, axis)) is None:
        return s.copy(x)
    return sender_of(s).apply(ops.CONCAT, (x[keys[0]], x[keys[1]]), keys[2])


def _roll(s: Any, a: Any, shift: Any, axis: Any = None) -> Any:
    """A join of two views, which fuses with the ops that read it."""
    if type(shift) is int is type(axis) and isinstance(a, BaseTensor) and a.size:
        return _rolled_once(s, a, shift, axis)
    shifts = list(shift) if isinstance(shift, (list, tuple)) else [shift]
    axes = list(axis) if isinstance(axis, (list, tuple)) else [axis or 0]
    a = as_tensor(s, a)
    if not a.size or len(shifts) != len(axes) or {*map(type, shifts + axes)} != {int}:
        raise Unsupported("roll: this is left to NumPy")
    x = a.reshape(-1) if axis is None else a
    for by, each in zip(shifts, axes, strict=True):
        x = _rolled_once(s, x, by, each)
    return x.reshape(a.shape) if axis is None and a.ndim != 1 else x


def _norm(s: Any, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_euclidean = ord is None and (axis is None or type(axis) is int)
    if not is_euclidean or KINDS[x.dtype] not in "fc" or x.dtype.itemsize < 4:
        raise Unsupported("norm: this is left to NumPy")
    if axis is None and not keepdims:
        return s.sqrt(s.norm_squared(x))
    return s.sqrt(s.sum_squares(x, axis, keepdims=keepdims))


def _triangle(name: str, s: Any, m: Any, k: int = 0) -> Any:
    """As in NumPy, a vector stands for each row of a square."""
    return getattr(s, name)(s.broadcast_to(m, m.shape * 2) if m.ndim == 1 else m, k=k)


def _bincount(s: Any, x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    """A `minlength` is taken for the number of bins, so that nothing waits."""
    length, x = arguments.at_least("bincount", "minlength", minlength, 0), as_tensor(s, x)
    weights = None if weights is None else as_tensor(s, weights)
    fits = weights is None or (weights.shape == x.shape and np.can_cast(weights.dtype, float))
    if length < 2 or x.ndim != 1 or not np.can_cast(x.dtype, np.intp) or not fits:
        raise Unsupported("bincount: the number of bins depends on the data")
    dtype = dtypes.INT64 if weights is None else dtypes.FLOAT64
    return routines.send(s, "tensact.bincount", (length,), dtype, x, weights, length)


def _are_up_to(limit: int, q: Any) -> bool:
    return not q.size or bool(q.min() >= 0 and q.max() <= limit)


def _quantile(name: str, limit: int, s: Any, a: Any, q: Any, /, **options: Any) -> Any:
    """A probe has made-up values, so it cannot see that q is out of range."""
    if first_of((Handle,), q) is None and not _are_up_to(limit, np.asarray(q)):
        raise InvalidArgument(f"{name}: q must be from 0 to {limit}")
    return routines.call(s, f"numpy.{name}", (a, q), options)


FORMS: dict[str, Any] = {
    "all": partial(_truth, "prod"),
    "any": partial(_truth, "sum"),
    "append": lambda s, arr, values, axis=None: _concatenate(s, _parts(s, [arr, values]), axis),
    "around": _round,
    "bincount": _bincount,
    "block": _block,
    "column_stack": _column_stack,
    "concatenate": _concatenate,
    "dstack": lambda s, tup: s.concat([np.atleast_3d(x) for x in _parts(s, tup)], 2),
    "hstack": _hstack,
    "linalg.diagonal": lambda s, x, *, offset=0: s.diagonal(x, offset=offset),
    "linalg.matmul": lambda s, x1, x2: s.matmul(x1, x2),
    "linalg.norm": _norm,
    "linalg.outer": _outer_of_vectors,
    "mean": _mean,
    "meshgrid": _meshgrid,
    "outer": _outer,
    **{name: partial(_quantile, name, 100) for name in ("percentile", "nanpercentile")},
    **{name: partial(_quantile, name, 1) for name in ("quantile", "nanquantile")},
    "roll": _roll,
    "round": _round,
    "stack": _stack,
    "std": _std,
    **{name: partial(_triangle, name) for name in ("tril", "triu")},
    "var": _var,
    "vdot": _vdot,
    "vstack": _vstack,
}
