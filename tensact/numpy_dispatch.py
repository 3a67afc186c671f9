"""NumPy's ufuncs and functions, as ops on the session of their Tensor arguments.

Whatever has no op is refused, because NumPy's fallback would download the tensor.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch, Unsupported
from tensact.tensors.host import Handle, shaped
from tensact.tensors.layout import broadcasts_to
from tensact.tensors.ops.definition import NUMPY_FUNCTIONS, UFUNCS
from tensact.tensors.ops.elementwise import BITWISE, as_bool
from tensact.tensors.rank_zero import ScalarSpec
from tensact.tensors.spec import Spec
from tensact.tensors.storage import layout_of

if TYPE_CHECKING:
    from tensact.session import Session
    from tensact.tensor import Tensor

_KIND_ORDER = "buifc"
_ACCUMULATORS = ("sum", "prod", "mean", "add.reduce", "multiply.reduce")


def _refuse(what: str) -> NoReturn:
    raise Unsupported(f"numpy.{what} does not take a Tensor; pass it tensor.get()")


def augmented(x: "Tensor", name: str, other: Any) -> "Tensor":
    """`x += other` and its kin. A scalar declines, so Python computes `x = x + other`."""
    if type(x._ref.spec) is ScalarSpec:
        return NotImplemented  # type: ignore[no-any-return]
    if name != "matmul":
        try:  # As `into` begins, spelled out to save a call.
            getattr(x._session, name)(x, other, out=x)
        except (DTypeMismatch, ShapeMismatch):
            pass
        else:
            return x
    return _assigned(x, name, x, other)


def augmented_bitwise(x: "Tensor", name: str, other: Any) -> "Tensor":
    return augmented(x, _logical_form(name, (x, other)), other)


def into(out: "Tensor", name: str, *operands: Any) -> "Tensor":
    """An op into `out`. As in NumPy, its result broadcasts, and converts to no lower kind."""
    if name != "matmul":
        try:
            getattr(out._session, name)(*operands, out=out)
        except (DTypeMismatch, ShapeMismatch):
            pass
        else:
            return out
    return _assigned(out, name, *operands)


def _assigned(out: "Tensor", name: str, *operands: Any) -> "Tensor":
    """The op, and then an assignment that broadcasts and converts its result."""
    session = out._session
    _require_room(name, session._result_of(ops.OPS[name], operands), out)
    return session._apply(ops.ASSIGN, (out, getattr(session, name)(*operands)))


def _require_room(name: str, result: "Spec | Tensor", out: "Tensor") -> None:
    """`out` can take `result`."""
    if result.shape != out.shape and (
        name == "matmul" or not broadcasts_to(result.shape, out.shape)
    ):
        raise ShapeMismatch(f"{name}: out has shape {out.shape}, the result {result.shape}")
    if _KIND_ORDER.index(KINDS[result.dtype]) > _KIND_ORDER.index(KINDS[out.dtype]):
        raise DTypeMismatch(f"{name}: out has dtype {out.dtype}, the result {result.dtype}")
    out._session._check_writable(name, out._ref)


def _require_tensor_out(name: str, out: object) -> None:
    if not isinstance(out, Handle):
        raise Unsupported(
            f"numpy.{name}: writing into a NumPy array would download the Tensor; "
            "use tensor.get(), or leave the result on the session"
        )


def _written(name: str, result: "Tensor", out: "Tensor | None") -> "Tensor":
    if out is None:
        return result
    _require_tensor_out(name, out)
    _require_room(name, result, out)
    return result._session._apply(ops.ASSIGN, (out, result))


def _logical_form(name: str, operands: Sequence[Any]) -> str:
    for operand in operands:
        dtype = shaped(name, operand).dtype
        if dtype != dtypes.BOOL:
            raise Unsupported(f"{name}: takes bool operands only, not {dtype}")
    return BITWISE[name]


def call_ufunc(
    x: "Tensor", name: str, method: str, operands: Sequence[Any], options: dict[str, Any]
) -> "Tensor":
    session = x._session
    if method == "reduce" and (reduce := _FUNCTIONS.get(f"{name}.reduce")):
        options = {"axis": 0, **options, "out": options.get("out", (None,))[0]}
        reduced: Tensor = _call(f"{name}.reduce", reduce, session, operands, options)
        return reduced
    if method != "__call__":
        _refuse(f"{name}.{method}")
    (out, *_) = options.pop("out", (None,))
    if options:
        _refuse(f"{name} with {', '.join(options)}=")
    if name == "square":
        is_bool = shaped(name, *operands).dtype == dtypes.BOOL  # Which gives int8.
        op, operands = "multiply", [*operands, np.int8(1) if is_bool else operands[0]]
    elif name == "isnan":
        op, operands = "not_equal", [*operands, *operands]
    elif name in BITWISE:
        op = _logical_form(name, operands)
    else:
        op = UFUNCS[name].name if name in UFUNCS else ""
    if name in _UFUNC_FORMULAS:
        return _written(name, _UFUNC_FORMULAS[name](session, shaped(name, *operands)), out)
    if not op:
        _refuse(name)
    if out is None:
        result: Tensor = getattr(session, op)(*operands)
        return result
    _require_tensor_out(name, out)
    return into(out, op, *operands)


def positive(s: "Session", x: "Tensor") -> "Tensor":
    """A copy, which at rank 0 is a scalar, as any ufunc's result is."""
    return s.copy(x) if x.ndim else s._apply(ops.GET_ELEMENT, (x, 0))


def _is_infinite(s: "Session", x: "Tensor") -> "Tensor":
    if KINDS[x.dtype] != "c":
        return s.equal(s.abs(x), math.inf)
    return s.logical_or(_is_infinite(s, s.real(x)), _is_infinite(s, s.imag(x)))


_UFUNC_FORMULAS: dict[str, Callable[..., "Tensor"]] = {
    "positive": positive,
    "isinf": _is_infinite,
    "isfinite": lambda s, x: s.equal(s.multiply(x, False), 0),  # Zero times the rest is NaN.
}


def call_function(
    x: "Tensor", function: Any, given: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    if name not in _FUNCTIONS:
        _refuse(name)
    return _call(name, _FUNCTIONS[name], x._session, given, options)


def _call(
    name: str, form: Any, session: "Session", given: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    options = dict(options)
    out = options.pop("out", None)
    try:
        call = _signature(form).bind(session, *given, **options)
    except TypeError as error:
        _refuse(f"{name} in this form ({error})")
    if out is not None and name in _ACCUMULATORS and call.arguments.get("dtype") is None:
        dtype = _wider_dtype(name, call.arguments["a"], out)
        if dtype is not None:
            wide = _mean_as if name == "mean" else form
            return _written(name, wide(**{**call.arguments, "dtype": dtype}), out)
    return _written(name, form(session, *given, **options), out)


_signature = cache(inspect.signature)


def _wider_dtype(name: str, a: Any, out: "Tensor") -> DType | None:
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


def _mean_as(s: "Session", a: Any, dtype: DType, axis: Any = None, keepdims: bool = False) -> Any:
    total = s.sum(a, axis, dtype=dtype, keepdims=keepdims)
    return total / (shaped("mean", a).size // max(total.size, 1))


def _truth(name: str, s: "Session", a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return getattr(s, name)(as_bool(s, a), axis, dtype=bool, keepdims=keepdims)


def _ravel(s: "Session", a: "Tensor") -> "Tensor":
    """Unlike `reshape`, this gives a view only of what is compact."""
    return s.reshape(a if layout_of(a._ref).is_compact else s.copy(a), -1)


def _swapaxes(s: "Session", a: "Tensor", axis1: int, axis2: int) -> "Tensor":
    order = list(range(a.ndim))
    axes = [arguments.integer("swapaxes", "axis", axis) for axis in (axis1, axis2)]
    (one,), (other,) = (_axes("swapaxes", axis, a.shape) for axis in axes)
    order[one], order[other] = other, one
    return s.permute_dims(a, order)


def _expand_dims(s: "Session", a: "Tensor", axis: Any) -> "Tensor":
    rank = a.ndim + len(arguments.integers("expand_dims", "axis", axis))
    new = _axes("expand_dims", axis, (1,) * rank)
    return a[(*(None if at in new else slice(None) for at in range(rank)), ...)]


def _squeeze(s: "Session", a: "Tensor", axis: Any = None) -> "Tensor":
    ones = [at for at, length in enumerate(a.shape) if length == 1]
    dropped = ones if axis is None else _axes("squeeze", axis, a.shape)
    if not set(dropped) <= set(ones):
        raise InvalidArgument(f"squeeze: axis {axis} of shape {a.shape} is not of length 1")
    if not a.ndim:
        return s.reshape(a, ())  # A scalar stays one.
    return a[(*(0 if at in dropped else slice(None) for at in range(a.ndim)), ...)]


def _axes(what: str, axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    return arguments.normalize_axes(what, arguments.integers(what, "axis", axis), shape)


# Each takes the session, then the arguments of NumPy's function that it can honour. Those that mean
# one op come from its definition.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **NUMPY_FUNCTIONS,
    "any": partial(_truth, "sum"),
    "all": partial(_truth, "prod"),
    "copy": lambda s, a: a[...] if type(a._ref.spec) is ScalarSpec else s.copy(a),
    "ravel": _ravel,
    "swapaxes": _swapaxes,
    "expand_dims": _expand_dims,
    "squeeze": _squeeze,
    "shape": lambda s, a: a.shape,
    "ndim": lambda s, a: a.ndim,
    "size": lambda s, a: a.size,
}
