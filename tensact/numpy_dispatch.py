"""NumPy's ufuncs and functions, as ops on the session of their Tensor arguments.

Most follow from the `ufunc=` and `numpy=` of the ops' definitions. This module adds `out=`, and the
functions that are no single op. Any other is refused, because NumPy's fallback would download the
tensor.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from tensact.sender import BaseSession, BaseTensor, T, check_writable, ref_of, sender_of
from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch, Unsupported
from tensact.tensors.host import shaped
from tensact.tensors.layout import broadcasts_to
from tensact.tensors.ops.definition import NUMPY_FUNCTIONS, UFUNCS
from tensact.tensors.ops.elementwise import as_bool
from tensact.tensors.rank_zero import ScalarSpec
from tensact.tensors.spec import Spec
from tensact.tensors.storage import layout_of

# A result converts to its own kind of dtype, or to a later one.
_KIND_ORDER = "buifc"


def _refuse(what: str) -> NoReturn:
    raise Unsupported(f"numpy.{what} does not take a Tensor; pass it tensor.get()")


def compute_and_assign(op: ops.Op, operands: Sequence[Any], out: T) -> T:
    """Send an op, and then an assignment that broadcasts and converts its result into `out`."""
    sender = sender_of(out)
    _require_fit(op.name, sender.plan(op, operands)[0].result, out)
    return sender.apply(ops.ASSIGN, (out, getattr(sender.session(), op.name)(*operands)))


def _require_fit(name: str, result: Spec | BaseTensor, out: BaseTensor) -> None:
    """As in NumPy, a result may broadcast to `out`, but not convert to a lower kind of dtype."""
    if result.shape != out.shape and (
        name == "matmul" or not broadcasts_to(result.shape, out.shape)
    ):
        raise ShapeMismatch(f"{name}: out has shape {out.shape}, the result {result.shape}")
    if _KIND_ORDER.index(KINDS[result.dtype]) > _KIND_ORDER.index(KINDS[out.dtype]):
        raise DTypeMismatch(f"{name}: out has dtype {out.dtype}, the result {result.dtype}")
    check_writable(name, ref_of(out))


def _require_tensor_out(name: str, out: object) -> None:
    if not isinstance(out, BaseTensor):
        raise Unsupported(
            f"numpy.{name}: writing into a NumPy array would download the Tensor; "
            "use tensor.get(), or leave the result on the session"
        )


def _into_out(name: str, result: T, out: T | None) -> T:
    if out is None:
        return result
    _require_tensor_out(name, out)
    _require_fit(name, result, out)
    return sender_of(result).apply(ops.ASSIGN, (out, result))


def call_ufunc(
    session: BaseSession[T],
    name: str,
    method: str,
    operands: Sequence[Any],
    options: dict[str, Any],
) -> Any:
    if method == "reduce" and (reduce := _FUNCTIONS.get(f"{name}.reduce")):
        options = {"axis": 0, **options, "out": options.get("out", (None,))[0]}
        return _call(f"{name}.reduce", reduce, session, operands, options)
    if method != "__call__":
        _refuse(f"{name}.{method}")
    (out, *_) = options.pop("out", (None,))
    if options:
        _refuse(f"{name} with {', '.join(options)}=")
    if name == "positive":
        return _into_out(name, positive(session, *operands), out)
    op, operands = _op_for_ufunc(name, operands)
    if out is None:
        return getattr(session, op.name)(*operands)
    _require_tensor_out(name, out)
    if op.kind is ops.Kind.ELEMENTWISE:
        try:
            return getattr(out.session, op.name)(*operands, out=out)
        except (DTypeMismatch, ShapeMismatch):
            pass  # The result may still fit, once it is broadcast or converted.
    return compute_and_assign(op, operands, out)


def _op_for_ufunc(name: str, operands: Sequence[Any]) -> tuple[ops.Op, Sequence[Any]]:
    if name in UFUNCS:
        return UFUNCS[name], operands
    if name == "square":
        is_bool = shaped(name, *operands).dtype == dtypes.BOOL  # NumPy squares a bool into int8.
        return ops.MULTIPLY, [*operands, np.int8(1) if is_bool else operands[0]]
    _refuse(name)


def positive(s: BaseSession[T], x: T) -> T:
    """A copy, which at rank 0 is a scalar, as any ufunc's result is."""
    return s.copy(x) if x.ndim else sender_of(s).apply(ops.GET_ELEMENT, (x, 0))


def call_function(
    session: BaseSession[T], function: Any, given: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    if name not in _FUNCTIONS:
        _refuse(name)
    return _call(name, _FUNCTIONS[name], session, given, options)


def _call(
    name: str, form: Any, session: BaseSession[T], given: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    options = dict(options)
    out = options.pop("out", None)
    try:
        call = _signature(form).bind(session, *given, **options)
    except TypeError as error:
        _refuse(f"{name} in this form ({error})")
    if out is None:
        return form(session, *given, **options)
    # Given no dtype, a function that takes one computes in that of `out`, if that is wider.
    takes_dtype = name == "mean" or "dtype" in call.signature.parameters
    if takes_dtype and call.arguments.get("dtype") is None:
        dtype = _wider_dtype(name, call.args[1], out)
        if dtype is not None and name == "mean":
            return _into_out(name, _mean_as(**call.arguments, dtype=dtype), out)
        call.arguments["dtype"] = dtype
    return _into_out(name, form(*call.args, **call.kwargs), out)


_signature = cache(inspect.signature)


def _wider_dtype(name: str, a: Any, out: BaseTensor) -> DType | None:
    """NumPy accumulates in the dtype of a wider `out`, where that of `a` might overflow."""
    _require_tensor_out(name, out)
    a = shaped(name, a)
    is_storage = any(dtypes.NAMES[x.dtype] in dtypes.FLOAT8S for x in (a, out))
    if is_storage or KINDS[out.dtype] not in "fc":
        return None
    if name == "mean" and KINDS[a.dtype] not in "fc":  # That is in float64 already.
        return None
    dtype = dtypes.promote(a.dtype, out.dtype)
    return None if dtype == a.dtype else dtype


def _mean_as(s: Any, a: Any, dtype: DType, axis: Any = None, keepdims: bool = False) -> Any:
    total = s.sum(a, axis, dtype=dtype, keepdims=keepdims)
    return s.divide(total, shaped("mean", a).size // max(total.size, 1))


def _truth(name: str, s: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return getattr(s, name)(as_bool(s, a), axis, dtype=bool, keepdims=keepdims)


def _ravel(s: BaseSession[T], a: T) -> T:
    """Unlike `reshape`, this gives a view only of what is compact."""
    return s.reshape(a if layout_of(ref_of(a)).is_compact else s.copy(a), -1)


def _swapaxes(s: BaseSession[T], a: T, axis1: int, axis2: int) -> T:
    order = list(range(a.ndim))
    axes = [arguments.integer("swapaxes", "axis", axis) for axis in (axis1, axis2)]
    (one,), (other,) = (_axes("swapaxes", axis, a.shape) for axis in axes)
    order[one], order[other] = other, one
    return s.permute_dims(a, order)


def _expand_dims(s: BaseSession[T], a: T, axis: Any) -> T:
    rank = a.ndim + len(arguments.integers("expand_dims", "axis", axis))
    new = _axes("expand_dims", axis, (1,) * rank)
    key = (None if at in new else slice(None) for at in range(rank))
    return sender_of(s).view(ops.SLICE, a, (*key, ...))


def _squeeze(s: BaseSession[T], a: T, axis: Any = None) -> T:
    ones = [at for at, length in enumerate(a.shape) if length == 1]
    dropped = ones if axis is None else _axes("squeeze", axis, a.shape)
    if not set(dropped) <= set(ones):
        raise InvalidArgument(f"squeeze: axis {axis} of shape {a.shape} is not of length 1")
    if not a.ndim:
        return s.reshape(a, ())  # A scalar stays one.
    key = (0 if at in dropped else slice(None) for at in range(a.ndim))
    return sender_of(s).view(ops.SLICE, a, (*key, ...))


def _axes(what: str, axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    return arguments.normalize_axes(what, arguments.integers(what, "axis", axis), shape)


# Each takes the session, then the arguments of NumPy's function that it can honour. Those that mean
# one op come from its definition.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **NUMPY_FUNCTIONS,
    "any": partial(_truth, "sum"),
    "all": partial(_truth, "prod"),
    "copy": lambda s, a: a[...] if type(ref_of(a).spec) is ScalarSpec else s.copy(a),
    "ravel": _ravel,
    "swapaxes": _swapaxes,
    "expand_dims": _expand_dims,
    "squeeze": _squeeze,
    "shape": lambda s, a: a.shape,
    "ndim": lambda s, a: a.ndim,
    "size": lambda s, a: a.size,
}
