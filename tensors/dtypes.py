"""The supported dtypes and how they promote."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tensact.tensors.errors import DTypeMismatch

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = np.ndarray[Any, Any]
Number: TypeAlias = bool | int | float | complex

BOOL: DType = np.dtype("bool")
UINT8: DType = np.dtype("uint8")
INT64: DType = np.dtype("int64")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
COMPLEX64: DType = np.dtype("complex64")
COMPLEX128: DType = np.dtype("complex128")
FLOAT8_E4M3FN: DType = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT8_E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)

HALVES = (FLOAT16, BFLOAT16)
FLOAT8S = (FLOAT8_E4M3FN, FLOAT8_E5M2)

# NumPy's own `kind` is "V" for most of the ml_dtypes types.
KINDS: dict[DType, str] = {
    BOOL: "b",
    **{np.dtype(f"int{bits}"): "i" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): "u" for bits in (8, 16, 32, 64)},
    **dict.fromkeys((*FLOAT8S, *HALVES, FLOAT32, FLOAT64), "f"),
    **dict.fromkeys((COMPLEX64, COMPLEX128), "c"),
}
BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in KINDS}
NAMES: dict[DType, str] = {dtype: name for name, dtype in BY_NAME.items()}
PYTHON_DTYPES: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT64, complex: COMPLEX128}

_CANONICAL = {dtype: dtype for dtype in KINDS}
_KIND_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
_REFUSED_KINDS = {
    "O": "object",
    "S": "byte string",
    "U": "string",
    "T": "string",
    "M": "datetime",
    "m": "timedelta",
}


def resolve_dtype(what: str, value: Any) -> DType:
    """The supported dtype that `value` names, in native byte order."""
    try:
        dtype = np.dtype(value) if value is not None else None
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None:
        raise DTypeMismatch(f"{what}: {value!r} is not a dtype")
    known = _CANONICAL.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    if known is None:
        family = "structured" if dtype.names else _REFUSED_KINDS.get(dtype.kind, dtype.name)
        raise DTypeMismatch(
            f"{what}: {family} data (dtype {dtype}) is not supported; use {', '.join(BY_NAME)}"
        )
    return known


def kind_rank(dtype: DType) -> int:
    """Orders bool below integers, those below floats, and those below complex."""
    return _KIND_RANKS[KINDS[dtype]]


def promote(a: DType, b: DType) -> DType:
    """NumPy 2's promotion, with bfloat16 standing where float16 does."""
    if a == b:
        return a
    if BFLOAT16 not in (a, b):
        return _CANONICAL[np.promote_types(a, b)]
    # ml_dtypes' own answers differ between its versions.
    other = b if a == BFLOAT16 else a
    if other == FLOAT16:
        return FLOAT32
    promoted = promote(FLOAT16, other)
    return BFLOAT16 if promoted == FLOAT16 else promoted


def promote_weak(strong: DType, weak: DType) -> DType:
    """The dtype of a tensor combined with a Python scalar, whose default dtype is `weak`."""
    if kind_rank(weak) <= kind_rank(strong):
        return strong
    return promote(strong, COMPLEX64) if KINDS[strong] == "f" else weak


def real_dtype(dtype: DType) -> DType:
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def working_dtype(dtype: DType) -> DType:
    """What sums and products are carried in: 16-bit floats would lose the small terms."""
    return FLOAT32 if dtype in HALVES else dtype


def integer_range(dtype: DType) -> tuple[int, int]:
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


def require_convertible(what: str, source: DType, target: DType) -> None:
    if KINDS[source] == "c" and KINDS[target] != "c":
        raise DTypeMismatch(f"{what}: converting {source} to {target} drops the imaginary part")
