"""NumPy's and SciPy's ufuncs and their methods: as our op where there is one, or as a routine."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tensact.numpy_api import routines, writes
from tensact.numpy_api.creation import as_tensor
from tensact.numpy_api.dispatch import call_named, has_float8
from tensact.sender import BaseSession, BaseTensor, T, sender_of
from tensact.tensors import dtypes, ops
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch, Unsupported
from tensact.tensors.host import Handle, first_of
from tensact.tensors.ops.definition import UFUNCS


def positive(s: BaseSession[T], x: Any) -> T:
    """A copy, which at rank 0 is a scalar, as any ufunc's result is."""
    x = as_tensor(s, x)
    return s.copy(x) if x.ndim else sender_of(s).apply(ops.GET_ELEMENT, (x, 0))


def _square(s: BaseSession[T], x: Any) -> T:
    is_bool = np.result_type(getattr(x, "dtype", 0)) == dtypes.BOOL or type(x) is bool
    return s.multiply(x, np.int8(1) if is_bool else x)  # NumPy squares a bool into int8.


REFUSALS = (InvalidArgument, Unsupported, DTypeMismatch)
_COMPOSED: dict[Any, Callable[..., Any]] = {
    np.positive: positive,
    np.square: _square,
    np.divmod: lambda s, x, y: (s.floor_divide(x, y), s.remainder(x, y)),
}


@lru_cache(maxsize=4096)
def _identify(ufunc: Any) -> tuple[str, bool, ops.Op | None]:
    """Its name as a routine, whether that name finds it, and our op that means it."""
    for package in ("numpy", "scipy.special"):
        if routines.is_found_by(name := f"{package}.{ufunc.__name__}", ufunc):
            return name, True, UFUNCS.get(ufunc.__name__)
    return ufunc.__name__, False, None


@lru_cache(maxsize=256)
def wraps_arrays(kind: type) -> bool:
    """Whether this is a type such as xarray's, which unwraps its array and then calls again.

    pandas does not: it would hand a ufunc back to the Tensor, so its objects count as data.
    """
    is_known = issubclass(kind, BaseTensor | np.ndarray) or hasattr(kind, "__pandas_priority__")
    return not is_known and hasattr(kind, "__array_ufunc__")


@lru_cache(maxsize=4096)
def method_name(ufunc: Any) -> str | None:
    """The session's method that means this ufunc. Whatever it refuses, `call_ufunc` may take."""
    op = _identify(ufunc)[2]
    return None if op is None else op.name


def call_ufunc(
    s: BaseSession[T], ufunc: Any, method: str, operands: Sequence[Any], options: dict[str, Any]
) -> Any:
    name, is_found, op = _identify(ufunc)
    if method != "__call__":
        return _call_method(s, f"{name}.{method}", ufunc, method, is_found, operands, options)
    outs = options.pop("out", None)
    for operand in operands:
        if type(operand) in (list, tuple) and first_of((Handle,), operand) is not None:
            operands = [as_tensor(s, x) if type(x) in (list, tuple) else x for x in operands]
            break
    if op is not None and not options:
        try:
            if outs is None:
                return getattr(s, op.name)(*operands)
            return _op_into(op, operands, outs[0])
        except (Unsupported, DTypeMismatch):
            if has_float8(operands):
                raise
    where, casting = options.pop("where", True), options.get("casting", "same_kind")
    for out in outs or ():
        if out is not None:
            writes.require_tensor_out(name, out)
    options.pop("order", None)
    options.pop("subok", None)
    if has_float8(operands) and ufunc is not np.positive:
        raise Unsupported(f"{name}: float8 is for storage; convert it with astype first")
    if ufunc is np.power and where is not True and np.ndim(operands[1]):
        exponents = as_tensor(s, operands[1])  # A negative one that is left out must not fail it.
        operands = operands[0], s.where(as_tensor(s, where), exponents, exponents.dtype.type(1))
    if ufunc in _COMPOSED and not options:
        outcome = _COMPOSED[ufunc](s, *operands)
    elif is_found:
        outcome = routines.call(s, name, operands, options)
    else:
        outcome = routines.call_and_wait(s, name, operands, options, ufunc)
    if outs is None:
        return outcome
    pairs = zip(outcome if ufunc.nout > 1 else [outcome], outs, strict=True)
    results = tuple(writes.into_out(name, result, out, casting, where) for result, out in pairs)
    return results if ufunc.nout > 1 else results[0]


def _op_into(op: ops.Op, operands: Sequence[Any], out: T) -> Any:
    writes.require_tensor_out(op.name, out)
    if op.kind is ops.Kind.ELEMENTWISE:
        try:
            return getattr(sender_of(out).session(), op.name)(*operands, out=out)
        except (DTypeMismatch, ShapeMismatch):
            pass  # The result may still fit, once it is broadcast or converted.
    return writes.compute_and_assign(op, operands, out)


def _call_method(
    s: BaseSession[T],
    name: str,
    ufunc: Any,
    method: str,
    is_found: bool,
    operands: Sequence[Any],
    options: dict[str, Any],
) -> Any:
    if method == "at":
        if not is_found:
            raise Unsupported(f"{name}: only NumPy's and SciPy's own ufuncs can write a Tensor")
        return writes.ufunc_at(s, name, ufunc, *operands)
    if method == "outer":
        x, y = (as_tensor(s, operand) for operand in operands)
        return call_ufunc(
            s, ufunc, "__call__", (x[(slice(None),) * x.ndim + (None,) * y.ndim], y), options
        )
    options = {"axis": 0, **options, "out": options.get("out", (None,))[0]}
    if options.get("dtype", 0) is None:
        del options["dtype"]
    return call_named(s, name, None if is_found else getattr(ufunc, method), operands, options)
