"""What a rule gives, and the checks that many rules share."""

from functools import lru_cache, reduce
from typing import NamedTuple, TypeAlias

from tensact.tensors import dtypes
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import (
    DTypeMismatch,
    InvalidArgument,
    ShapeMismatch,
    Unsupported,
)
from tensact.tensors.spec import Role, Shape, Spec

Specs: TypeAlias = tuple[Spec, ...]


class Outcome(NamedTuple):
    shape: Shape
    dtype: DType
    # What the operands are converted to first, where that is not the result's dtype.
    operand_dtype: DType | None = None
    # Whether the old values of `out` count towards the result.
    accumulates: bool = False


def broadcast_shapes(op: str, *shapes: Shape) -> Shape:
    common: Shape = ()
    for shape in shapes:
        if shape and shape != common:
            if common:
                return _broadcast_unlike(op, shapes)
            common = shape
    return common


def _broadcast_unlike(op: str, shapes: tuple[Shape, ...]) -> Shape:
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, length in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = length
            elif length not in (1, result[axis]):
                given = " and ".join(map(str, shapes))
                raise ShapeMismatch(f"{op}: shapes {given} do not broadcast")
    return tuple(result)


def require_arithmetic(op: str, dtype: DType) -> None:
    if dtypes.NAMES[dtype] in dtypes.FLOAT8S:
        raise Unsupported(f"{op}: {dtype} is for storage; convert it with astype first")


def promoted(op: str, specs: Specs) -> DType:
    return _promoted(op, *[(spec.dtype, spec.is_weak) for spec in specs])


@lru_cache(maxsize=1024)
def _promoted(op: str, *operands: tuple[DType, bool]) -> DType:
    for dtype, _ in operands:
        require_arithmetic(op, dtype)
    strong = [dtype for dtype, is_weak in operands if not is_weak]
    # The highest kind first, as in NumPy: int16 and uint16 each fit float32, but int32 does not.
    strong.sort(key=dtypes.kind_rank, reverse=True)
    weak = [dtype for dtype, is_weak in operands if is_weak]
    return reduce(dtypes.promote_weak, weak, reduce(dtypes.promote, strong or weak))


def require_tensors(op: str, *specs: Spec) -> None:
    for spec in specs:
        if spec.is_number:
            raise InvalidArgument(f"{op}: takes a tensor where a scalar was given")


def require_real(op: str, dtype: DType) -> None:
    if KINDS[dtype] == "c":
        raise Unsupported(f"{op}: {dtype} is not supported; take its real, imag or abs first")


def require_real_floats(op: str, *specs: Spec) -> None:
    require_tensors(op, *specs)
    for spec in specs:
        require_arithmetic(op, spec.dtype)
        if KINDS[spec.dtype] != "f":
            raise Unsupported(f"{op}: takes real float dtypes, not {spec.dtype}")


def require_indices(op: str, *specs: Spec) -> None:
    for spec in specs:
        if KINDS[spec.dtype] not in "iu":
            raise DTypeMismatch(f"{op}: indices must be integers, not {spec.dtype}")


def require_fitting_scalar(op: str, name: str, scalar: Spec, dtype: DType) -> None:
    """Rank 0, and either of that dtype or a Python number of no higher kind."""
    if scalar.shape:
        raise ShapeMismatch(f"{op}: {name} has shape {scalar.shape}, but must have shape ()")
    weak = scalar.role is Role.WEAK
    if dtypes.kind_rank(scalar.dtype) > dtypes.kind_rank(dtype) or (
        not weak and scalar.dtype != dtype
    ):
        given = type(scalar.dtype.type().item()).__name__ if weak else scalar.dtype
        raise DTypeMismatch(f"{op}: {name} is {given}, but the tensors are {dtype}")


def inexact(dtype: DType) -> DType:
    """The smallest float or complex dtype that holds `dtype`."""
    return dtype if KINDS[dtype] in "fc" else dtypes.promote(dtype, dtypes.FLOAT16)
