"""Traced values: what kernels and folds compute with. They record ops, and hold no data."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from tensact.backends.loops.builder import plan_step
from tensact.backends.loops.composed_ufuncs import COMPOSED
from tensact.backends.loops.expression import is_step
from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.dtypes import BOOL, INT64, DType, Number
from tensact.tensors.errors import InvalidArgument, Unsupported
from tensact.tensors.layout import Layout
from tensact.tensors.ops.bitwise import Bitwise, logical_if_bool
from tensact.tensors.ops.definition import UFUNCS, Attributes
from tensact.tensors.ops.elementwise import Elementwise
from tensact.tensors.ops.float_parts import FloatParts
from tensact.tensors.plan import Plan, plan_for
from tensact.tensors.spec import spec_of
from tensact.tensors.storage import Storage

_serials = itertools.count()


def _operator(name: str, reflected: bool = False) -> Callable[..., "Traced"]:
    def method(*operands: Any) -> Any:
        return _ufunc(name, operands[::-1] if reflected else operands)

    return method


def _both_ways(name: str) -> tuple[Callable[..., "Traced"], Callable[..., "Traced"]]:
    return _operator(name), _operator(name, reflected=True)


class Traced:
    """One value at each index of a loop. `==` is traced too, so use `serial` as a dict key."""

    def __init__(self, dtype: DType, operands: Sequence["Traced"] = ()) -> None:
        self.dtype = dtype
        self.operands = operands
        self.serial = next(_serials)  # Greater than its operands'.

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("power")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("left_shift")
    __rshift__, __rrshift__ = _both_ways("right_shift")
    __divmod__, __rdivmod__ = _both_ways("divmod")
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")
    __eq__: Any = _operator("equal")
    __ne__: Any = _operator("not_equal")
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("absolute"), _operator("invert")
    conj = conjugate = _operator("conjugate")
    real, imag = property(_operator("real")), property(_operator("imag"))

    def astype(self, dtype: DTypeLike) -> "Traced":
        return _OPS.astype(self, dtype)

    def __repr__(self) -> str:
        return f"<traced {self.dtype}>"

    def __bool__(self) -> NoReturn:
        raise InvalidArgument(
            "Python cannot branch on a traced value; use np.where in place of `if`, & | ~ in "
            "place of `and`, `or` and `not`, and np.maximum and np.minimum for max and min"
        )

    def _as_number(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgument(
            "a traced value is not a number; use NumPy's ufuncs in place of `math`, .astype() to "
            "convert it, and pass a table that it indexes as a tensor"
        )

    __float__ = __int__ = __index__ = __complex__ = __round__ = __array__ = _as_number

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            raise Unsupported(f"numpy.{ufunc.__name__} is traced only as a call without keywords")
        return _ufunc(ufunc.__name__, operands)

    def __array_function__(self, function: Any, _: Any, given: Any, options: Any) -> Any:
        if function.__name__ not in _FUNCTIONS:
            raise Unsupported(f"numpy.{function.__name__} cannot be traced")
        if options.pop("out", None) is not None:
            raise Unsupported(f"numpy.{function.__name__} is traced only without out=")
        return _FUNCTIONS[function.__name__](*given, **options)


class Constant(Traced):
    def __init__(self, number: Number, dtype: DType) -> None:
        super().__init__(dtype)
        self.number = number


class Axis(Traced):
    """The index along one axis of the loop that `owner` stands for."""

    def __init__(self, owner: object, axis: int) -> None:
        super().__init__(INT64)
        self.owner = owner
        self.axis = axis


class Applied(Traced):
    def __init__(self, plan: Plan, operands: Sequence[Traced]) -> None:
        super().__init__(plan.result.dtype, operands)
        self.plan = plan


class Place(NamedTuple):
    """Some elements of a storage, and the kernel's argument that errors call them by."""

    argument: str
    storage: Storage
    layout: Layout


class Element(Traced):
    """A read. Its operands are the indices, one for each axis, as int64."""

    def __init__(self, owner: object, place: Place, indices: Sequence[Traced]) -> None:
        super().__init__(place.storage.spec.dtype, indices)
        self.owner = owner
        self.place = place


class SoleIndex(Applied):
    """A rank-1 index: an integer, which also unpacks as the index of any other rank does."""

    def __init__(self, index: Traced) -> None:
        super().__init__(plan_for(ops.COPY, (), False, spec_of((), INT64)), [index])

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Traced]:
        return iter(self.operands)

    def __getitem__(self, key: Any) -> Any:
        return tuple(self.operands)[key]


class Indices(tuple[Traced, ...]):
    """An index of any other rank. A plain tuple would answer `i == 0` with a silent False."""

    __slots__ = ()

    def _compare(self, other: object) -> NoReturn:
        raise InvalidArgument(
            f"the index has {len(self)} axes, and cannot be compared with {other!r:.80}; compare "
            "one of them, as in i[0] == 0"
        )

    __eq__ = __ne__ = _compare


def apply_plan(plan: Plan, inputs: Sequence[Traced | Number]) -> Traced:
    """A planned elementwise op, without its `out`. Numbers are as `convert_scalars` left them."""
    return Applied(plan, [x if isinstance(x, Traced) else Constant(x, plan.dtype) for x in inputs])


def as_dtype(what: str, value: Any, dtype: DType) -> Traced:
    """A traced value or a number, converted as assignment converts it."""
    if isinstance(value, Traced):
        dtypes.require_convertible(what, value.dtype, dtype)
        return value if value.dtype == dtype else value.astype(dtype)
    spec, number = arguments.require_scalar(what, "the value", _unboxed(value))
    dtypes.require_convertible(what, spec.dtype, dtype)
    numbers: list[Any] = [None, number]
    plan_for(ops.ASSIGN, (), False, spec_of((), dtype), spec).convert_scalars(numbers)
    return Constant(numbers[1], dtype)


def _unboxed(value: Any) -> Any:
    """NumPy hands its scalars to `__array_ufunc__` as arrays of rank 0."""
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value


class _Recorder(Elementwise[Traced], Bitwise[Traced], FloatParts[Traced]):
    def _apply(
        self, op: ops.Op, operands: Sequence[Any], attributes: Attributes = (), out: Any = None
    ) -> Traced:
        plan, inputs = plan_step(op, map(_unboxed, operands), attributes, Traced)
        # The bounds of indices are worked out from the plainest form of an expression.
        if op in (ops.FLOOR, ops.CEIL, ops.TRUNC) and dtypes.KINDS[plan.dtype] != "f":
            return as_dtype(op.name, inputs[0], plan.dtype)
        if (logical := logical_if_bool(op, plan.dtype)) is not op:
            return self._apply(logical, operands)
        return apply_plan(plan, inputs)


_OPS = _Recorder()


def _ufunc(name: str, operands: Sequence[Any]) -> Any:
    if name == "power" and _is_square(*operands):
        return _OPS.multiply(operands[0], operands[0])
    op = UFUNCS.get(name) or ops.OPS.get(name)
    if op is not None and op.fusible:
        return getattr(_OPS, op.name)(*operands)
    if name not in COMPOSED:
        raise Unsupported(f"numpy.{name} cannot be traced")
    return COMPOSED[name](*operands)


def _is_square(x: Any, exponent: Any) -> bool:
    return type(exponent) is int and exponent == 2 and x.dtype != BOOL


def _where(condition: Any, x: Any, y: Any) -> Traced:
    return _OPS.where(as_dtype("where", condition, BOOL), x, y)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Traced:
    return _OPS.clip(a, **{"min": a_min, "max": a_max, **bounds})


def _round(a: Any, decimals: int = 0) -> Any:
    if decimals:
        raise Unsupported("numpy.round is traced only without decimals; scale the value instead")
    return a if dtypes.KINDS[a.dtype] in "iu" else np.rint(a)


# The NumPy functions that mean an op which can be a step, and three with forms of their own here.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: partial(form, _OPS)
    for op in filter(is_step, ops.OPS.values())
    for name, form in op.numpy.items()
} | {"where": _where, "clip": _clip, "round": _round}
