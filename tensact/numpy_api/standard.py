"""The functions of `xp` in which the Array API standard differs from NumPy, or adds to it.

Each takes the namespace's session first.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensact.numpy_api import creation, routines
from tensact.numpy_api.creation import as_tensor
from tensact.numpy_api.dispatch import FORMS, session_named
from tensact.sender import BaseSession, BaseTensor, is_scalar, sender_of
from tensact.tensors import dtypes
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import LinAlgError
from tensact.tensors.host import Handle, first_of
from tensact.tensors.routines.templates import is_supported
from tensact.tensors.spec import MAX_RANK

VERSION = "2025.12"
VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", VERSION)
_STANDARD_DTYPES = [
    name for name in dtypes.ALL_NAMES if name not in (*dtypes.HALVES, *dtypes.FLOAT8S)
]


def _stays_numpys(x: Any) -> bool:
    """Whether it holds strings or objects, which no tensor can."""
    return first_of((Handle,), x) is None and not is_supported(np.asarray(x).dtype)


def _sort(
    s: Any,
    x: Any,
    /,
    axis: int | None = -1,
    kind: Any = None,
    order: Any = None,
    *,
    descending: bool = False,
    stable: bool | None = None,
) -> Any:
    """A sorted copy. Only with `stable=True` do 0.0 and -0.0 keep their order among each other."""
    if _stays_numpys(x) and not descending:
        return np.sort(x, axis, kind, order, stable=stable)
    x, axis = (np.ravel(as_tensor(s, x)), 0) if axis is None else (as_tensor(s, x), axis)
    stable = stable if KINDS[x.dtype] in "fc" else None  # Equal integers cannot be told apart.
    if not descending:
        return np.sort(x, axis, kind, order, stable=stable)
    return np.flip(np.sort(np.flip(x, axis) if stable else x, axis, kind, stable=stable), axis)


def _argsort(
    s: Any,
    x: Any,
    /,
    axis: int | None = -1,
    kind: Any = None,
    order: Any = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Any:
    """The indices that sort x. Unless told otherwise, equal values keep their order."""
    options: dict[str, Any] = {"kind": kind} if kind else {"stable": stable}
    if _stays_numpys(x) and not descending:
        return s.tensor(np.argsort(x, axis, order=order, **options))
    x, axis = (np.ravel(as_tensor(s, x)), 0) if axis is None else (as_tensor(s, x), axis)
    if not descending or not x.ndim:
        return np.argsort(x, axis, order=order, **options)
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, **options), axis)


def _asarray(
    s: Any,
    obj: Any,
    /,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
) -> Any:
    """`obj` as a Tensor. One that is a Tensor already is copied only if need be."""
    own = sender_of(obj).session() if isinstance(obj, BaseTensor) else s
    return FORMS["numpy.asarray"](session_named(own, device), obj, dtype, order, copy=copy)


def _astype(s: Any, x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    """x in `dtype`, on `device` if one is given."""
    x = as_tensor(s, x)
    if (target := session_named(x.session, device)) is not x.session:
        x, copy = x.to(target), False
    return creation.astype(s, x, dtype, copy=copy)


def _eigen(name: str, s: Any, x: Any) -> Any:
    """The results are complex, where NumPy's dtype depends on their values."""
    x = as_tensor(s, x)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise LinAlgError(f"{name}: the last two axes of shape {x.shape} must be equal")
    x = x if x.dtype.itemsize > 2 or KINDS[x.dtype] != "f" else x.astype(dtypes.FLOAT32)
    dtype = dtypes.promote(x.dtype if KINDS[x.dtype] in "fc" else dtypes.FLOAT64, dtypes.COMPLEX64)
    if name == "eigvals":
        return routines.send(x.session, "numpy.linalg.eigvals", x.shape[:-1], dtype, x)
    results = (x.shape[:-1], dtype), (x.shape, dtype)
    return _EigResult(*routines.send_several(x.session, "numpy.linalg.eig", results, x))


_EigResult = type(np.linalg.eig(np.empty((0, 0))))


def _frequencies(function: Any) -> Callable[..., Any]:
    def frequencies(
        s: Any, n: int, /, d: float = 1.0, *, dtype: Any = None, device: Any = None
    ) -> Any:
        """The frequencies of the bins of a transform of n samples, which lie `d` apart."""
        s, n = session_named(s, device), operator.index(n)
        return as_tensor(s, routines.call(s, f"numpy.fft.{function}", (n,), {"d": d}), dtype)

    return frequencies


def _finfo(s: Any, type: Any, /) -> Any:
    """The limits of a float dtype, or of a tensor's."""
    dtype = dtypes.resolve_dtype("finfo", type.dtype) if isinstance(type, BaseTensor) else type
    if getattr(np.dtype(dtype), "name", "") not in dtypes.FROM_ML_DTYPES:
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


class Info:
    """What the namespace supports. A device is a Session."""

    def __init__(self, session: BaseSession[Any]) -> None:
        self._session = session

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> BaseSession[Any]:
        return self._session

    def devices(self) -> tuple[BaseSession[Any], ...]:
        """Only the namespace's own session is listed, but any other can be given as a device."""
        return (self._session,)

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        session_named(self._session, device)
        floats = {"real floating": dtypes.FLOAT64, "complex floating": dtypes.COMPLEX128}
        return floats | {"integral": dtypes.INT64, "indexing": dtypes.INT64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        session_named(self._session, device)
        found = {name: np.dtype(name) for name in _STANDARD_DTYPES}
        return {name: x for name, x in found.items() if kind is None or np.isdtype(x, kind)}


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "__array_namespace_info__": Info,
    "argsort": _argsort,
    "asarray": _asarray,
    "astype": _astype,
    "fft.fftfreq": _frequencies("fftfreq"),
    "fft.rfftfreq": _frequencies("rfftfreq"),
    "finfo": _finfo,
    "iinfo": lambda s, type, /: np.iinfo(type.dtype if isinstance(type, BaseTensor) else type),
    "isscalar": lambda s, x, /: is_scalar(x) if isinstance(x, BaseTensor) else np.isscalar(x),
    "linalg.eig": lambda s, x, /: _eigen("eig", s, x),
    "linalg.eigvals": lambda s, x, /: _eigen("eigvals", s, x),
    "sort": _sort,
    # Sorted, unlike NumPy's, because scikit-learn counts on that.
    "unique_values": lambda s, x, /: np.unique(as_tensor(s, x), equal_nan=False),
}
