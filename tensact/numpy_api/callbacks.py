"""NumPy's functions that call a function of the user's on parts of an array.

That function runs on the caller and is given Tensors, since it may well use `xp` or other Tensors.
What it is given is a copy, so it cannot write the argument.
"""

from typing import Any

import numpy as np

from tensact.numpy_api.creation import as_tensor
from tensact.tensors import arguments
from tensact.tensors.errors import InvalidArgument, ShapeMismatch


def _apply_along_axis(s: Any, func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    x = as_tensor(s, arr)
    (axis,) = arguments.normalize_axes("apply_along_axis", (axis,), x.shape)
    rows, results = s.copy(np.moveaxis(x, axis, -1)), None
    for at in np.ndindex(rows.shape[:-1]):
        result = as_tensor(s, func1d(rows[at], *args, **kwargs))
        if results is None:
            results = s.zeros(rows.shape[:-1] + result.shape, result.dtype)
        results[at] = result
    if results is None:
        raise ShapeMismatch(f"apply_along_axis: shape {x.shape} has no slice along axis {axis}")
    added = range(x.ndim - 1, results.ndim)
    return s.copy(np.moveaxis(results, added, range(axis, axis + len(added))))


def _apply_over_axes(s: Any, func: Any, a: Any, axes: Any) -> Any:
    x = s.copy(as_tensor(s, a))
    for given in arguments.integers("apply_over_axes", "axes", axes):
        (axis,) = arguments.normalize_axes("apply_over_axes", (given,), x.shape)
        result = as_tensor(s, func(x, axis))
        if result.ndim not in (x.ndim, x.ndim - 1):
            raise ShapeMismatch(f"apply_over_axes: func made shape {result.shape} of {x.shape}")
        x = result if result.ndim == x.ndim else np.expand_dims(result, axis)
    return x


def _piecewise(s: Any, x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    """It waits for the size of each piece that has a function."""
    x, masks = as_tensor(s, x), as_tensor(s, condlist, bool)
    masks = masks[None] if masks.ndim <= min(x.ndim, 1) else masks
    pieces = list(masks)
    if len(funclist) == len(pieces) + 1:
        pieces.append(~masks.any(0))
    if len(funclist) != len(pieces):
        count = len(masks)
        raise InvalidArgument(
            f"piecewise: {count} conditions take {count} or {count + 1} functions"
        )
    result = s.zeros(x.shape, x.dtype)
    for mask, piece in zip(pieces, funclist, strict=True):
        if not callable(piece):
            result[mask] = piece
        elif (values := x[mask]).size:
            result[mask] = piece(values, *args, **kw)
    return result


FORMS: dict[str, Any] = {
    "apply_along_axis": _apply_along_axis,
    "apply_over_axes": _apply_over_axes,
    "piecewise": _piecewise,
}
