"""The supported dtypes and how they promote."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from tensact.tensors.errors import DTypeMismatch

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = np.ndarray[Any, Any]
Number: TypeAlias = bool | int | float | complex

BOOL: DType = np.dtype("bool")
INT64: DType = np.dtype("int64")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
COMPLEX64: DType = np.dtype("complex64")
COMPLEX128: DType = np.dtype("complex128")
# Each single-precision dtype, and its double-precision twin.
DOUBLES: dict[DType, DType] = {FLOAT32: FLOAT64, COMPLEX64: COMPLEX128}

# These go by name, because ml_dtypes can take most of a second to import: see `by_name`.
HALVES = ("float16", "bfloat16")
FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
FROM_ML_DTYPES = ("bfloat16", *FLOAT8S)
ALL_NAMES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *FLOAT8S,
    *HALVES,
    *("float32", "float64", "complex64", "complex128"),
)

# For each dtype that `by_name` has given out. NumPy's own `name` is slow, and its `kind` is "V"
# for most of the ml_dtypes types.
NAMES: dict[DType, str] = {}
KINDS: dict[DType, str] = {}
PYTHON_DTYPES: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT64, complex: COMPLEX128}

_KIND_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
_REFUSED_KINDS = {
    "O": "object",
    "S": "byte string",
    "U": "string",
    "T": "string",
    "M": "datetime",
    "m": "timedelta",
}


@cache
def by_name(name: str) -> DType:
    """The dtype for one of ALL_NAMES."""
    dtype: DType
    if name in FROM_ML_DTYPES:
        import ml_dtypes

        dtype, kind = np.dtype(getattr(ml_dtypes, name)), "f"
    else:
        dtype = np.dtype(name)
        kind = dtype.kind
    KINDS[dtype], NAMES[dtype] = kind, name
    return dtype


for _name in set(ALL_NAMES) - set(FROM_ML_DTYPES):
    by_name(_name)


def resolve_dtype(what: str, value: Any) -> DType:
    """The supported dtype that `value` names, in native byte order."""
    if isinstance(value, str) and value in ALL_NAMES:
        return by_name(value)
    try:
        dtype = np.dtype(value) if value is not None else None
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None:
        raise DTypeMismatch(f"{what}: {value!r} is not a dtype")
    name = NAMES.get(dtype) or dtype.name
    if name not in ALL_NAMES:
        family = "structured" if dtype.names else _REFUSED_KINDS.get(dtype.kind, name)
        raise DTypeMismatch(
            f"{what}: {family} data (dtype {dtype}) is not supported; use {', '.join(ALL_NAMES)}"
        )
    return by_name(name)


def kind_rank(dtype: DType) -> int:
    """Orders bool below integers, those below floats, and those below complex."""
    return _KIND_RANKS[KINDS[dtype]]


def promote(a: DType, b: DType) -> DType:
    """NumPy 2's promotion, with bfloat16 standing where float16 does."""
    if a == b:
        return a
    if "bfloat16" not in (NAMES[a], NAMES[b]):
        return by_name(NAMES[np.promote_types(a, b)])
    # ml_dtypes' own answers differ between its versions.
    bfloat16, other = (a, b) if NAMES[a] == "bfloat16" else (b, a)
    if other == FLOAT16:
        return FLOAT32
    promoted = promote(FLOAT16, other)
    return bfloat16 if promoted == FLOAT16 else promoted


def promote_weak(strong: DType, weak: DType) -> DType:
    """The dtype of a tensor combined with a Python scalar, whose default dtype is `weak`."""
    if kind_rank(weak) <= kind_rank(strong):
        return strong
    return promote(strong, COMPLEX64) if KINDS[strong] == "f" else weak


def real_dtype(dtype: DType) -> DType:
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def working_dtype(dtype: DType) -> DType:
    """What sums and products are carried in: 16-bit floats would lose the small terms."""
    return FLOAT32 if NAMES[dtype] in HALVES else dtype


@cache
def integer_range(dtype: DType) -> tuple[int, int]:
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


def require_convertible(what: str, source: DType, target: DType) -> None:
    if KINDS[source] == "c" and KINDS[target] != "c":
        raise DTypeMismatch(f"{what}: converting {source} to {target} drops the imaginary part")
