"""The shapes and dtypes of elementwise results, for every family of elementwise ops."""

from functools import reduce
from typing import NoReturn

from tensact.tensors import dtypes
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import DTypeMismatch, Unsupported
from tensact.tensors.ops.checks import (
    Outcome,
    Specs,
    broadcast_shapes,
    inexact,
    promoted,
    require_real,
    require_tensors,
)
from tensact.tensors.spec import Role


def arithmetic(op: str, specs: Specs) -> Outcome:
    return Outcome(broadcast_shapes(op, *[spec.shape for spec in specs]), promoted(op, specs))


def signed_arithmetic(op: str, specs: Specs) -> Outcome:
    outcome = arithmetic(op, specs)
    if outcome.dtype == dtypes.BOOL:
        raise Unsupported(f"{op}: bool is not supported; convert it with astype first")
    return outcome


def division(op: str, specs: Specs) -> Outcome:
    shape, dtype, *_ = arithmetic(op, specs)
    return Outcome(shape, dtype if KINDS[dtype] in "fc" else dtypes.FLOAT64)


def ordering(op: str, specs: Specs) -> Outcome:
    outcome = arithmetic(op, specs)
    require_real(op, outcome.dtype)
    return outcome


def power(op: str, specs: Specs) -> Outcome:
    shape, dtype, *_ = arithmetic(op, specs)
    return Outcome(shape, dtypes.by_name("int8") if dtype == dtypes.BOOL else dtype)


def floored(op: str, specs: Specs) -> Outcome:
    outcome = power(op, specs)
    require_real(op, outcome.dtype)
    return outcome


def real_valued(op: str, specs: Specs) -> Outcome:
    shape, dtype, *_ = arithmetic(op, specs)
    return Outcome(shape, dtypes.real_dtype(dtype), dtype)


def refuse_mixed_signs(op: str, specs: Specs) -> NoReturn:
    """For uint64 with a signed integer, which promote to float64."""
    given = " and ".join(str(spec.dtype) for spec in specs)
    raise DTypeMismatch(f"{op}: no dtype holds both {given} exactly; convert one with astype")


def equality(op: str, specs: Specs) -> Outcome:
    shape, dtype, *_ = arithmetic(op, specs)
    if KINDS[dtype] == "f" and all(KINDS[spec.dtype] in "iu" for spec in specs):
        refuse_mixed_signs(op, specs)
    return Outcome(shape, dtypes.BOOL, dtype)


def comparison(op: str, specs: Specs) -> Outcome:
    require_real(op, promoted(op, specs))
    return equality(op, specs)


def logical(op: str, specs: Specs) -> Outcome:
    """Each operand is converted to bool: whatever is not zero is true."""
    shape, dtype, *_ = arithmetic(op, specs)
    require_real(op, dtype)
    return Outcome(shape, dtypes.BOOL)


def where(op: str, specs: Specs) -> Outcome:
    condition = specs[0]
    require_tensors(op, condition)
    if condition.dtype != dtypes.BOOL:
        raise DTypeMismatch(f"{op}: the condition must be bool, not {condition.dtype}")
    return Outcome(broadcast_shapes(op, *(spec.shape for spec in specs)), promoted(op, specs[1:]))


def analytic(op: str, specs: Specs) -> Outcome:
    shape, dtype, *_ = arithmetic(op, specs)
    if KINDS[dtype] in "iu":
        # As in NumPy, each becomes a float first: float16 holds int8 and uint8, but not int16.
        own = [x.dtype for x in specs if x.role is not Role.WEAK and x.dtype != dtypes.BOOL]
        dtype = reduce(dtypes.promote, map(inexact, own or [dtype]))
    return Outcome(shape, inexact(dtype))


def real_analytic(op: str, specs: Specs) -> Outcome:
    outcome = analytic(op, specs)
    require_real(op, outcome.dtype)
    return outcome


def astype(op: str, specs: Specs, dtype: DType) -> Outcome:
    (x,) = specs
    require_tensors(op, x)
    dtypes.require_convertible(op, x.dtype, dtype)
    return Outcome(x.shape, dtype)
