"""The elementwise and analytic ops in plain Python."""

import cmath
import math
import operator
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from tensact.backends.lists import complex_math, real_math
from tensact.backends.lists.loading import loader, rounding, unchanged
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import KINDS
from tensact.tensors.plan import Kernel, Plan

Functions: TypeAlias = dict[ops.Op, Callable[..., Any]]


def _maximum(a: Any, b: Any) -> Any:
    return a if a > b or a != a else b


def _minimum(a: Any, b: Any) -> Any:
    return a if a < b or a != a else b


def _integer_power(base: int, exponent: int) -> int:
    if exponent < 0:
        return pow(base, exponent & 1, 2**64) if abs(base) == 1 else 0
    return pow(base, exponent, 2**64)


def _single(x: float) -> float:
    return array("f", (x,))[0]


_ANY_KIND: Functions = {
    ops.ADD: operator.add,
    ops.SUBTRACT: operator.sub,
    ops.MULTIPLY: operator.mul,
    ops.NEGATIVE: operator.neg,
    ops.CONJ: operator.methodcaller("conjugate"),
    ops.REAL: operator.attrgetter("real"),
    ops.IMAG: operator.attrgetter("imag"),
    ops.ABS: abs,
    ops.MAXIMUM: _maximum,
    ops.MINIMUM: _minimum,
    ops.CLIP: lambda x, low, high: _minimum(_maximum(x, low), high),
    ops.EQUAL: operator.eq,
    ops.NOT_EQUAL: operator.ne,
    ops.LESS: operator.lt,
    ops.LESS_EQUAL: operator.le,
    ops.GREATER: operator.gt,
    ops.GREATER_EQUAL: operator.ge,
    ops.LOGICAL_AND: operator.and_,
    ops.LOGICAL_OR: operator.or_,
    ops.LOGICAL_XOR: operator.xor,
    ops.LOGICAL_NOT: operator.not_,
    ops.WHERE: lambda condition, a, b: a if condition else b,
}
_INTEGER: Functions = {
    ops.FLOOR_DIVIDE: lambda a, b: a // b if b else 0,
    ops.REMAINDER: lambda a, b: a % b if b else 0,
    ops.SIGN: lambda x: (x > 0) - (x < 0),
    ops.POW: _integer_power,
}
_REAL: Functions = {
    ops.DIVIDE: real_math.divide,
    ops.FLOOR_DIVIDE: partial(real_math.floor_divide, _single),
    ops.REMAINDER: real_math.remainder,
    ops.SIGN: real_math.sign,
    ops.SQRT: real_math.sqrt,
    ops.RSQRT: real_math.rsqrt,
    ops.EXP: real_math.exp,
    ops.EXPM1: real_math.expm1,
    ops.LOG: real_math.log,
    ops.LOG1P: real_math.log1p,
    ops.SIN: real_math.sin,
    ops.COS: real_math.cos,
    ops.TANH: math.tanh,
    ops.ERF: math.erf,
    ops.POW: real_math.power,
}
_DOUBLE: Functions = {**_REAL, ops.FLOOR_DIVIDE: partial(real_math.floor_divide, float)}
_COMPLEX: Functions = {
    ops.DIVIDE: complex_math.divide,
    ops.ABS: complex_math.magnitude,
    ops.SIGN: complex_math.sign,
    ops.SQRT: cmath.sqrt,
    ops.RSQRT: complex_math.rsqrt,
    ops.EXP: complex_math.exp,
    ops.EXPM1: complex_math.expm1,
    ops.LOG: complex_math.log,
    ops.LOG1P: complex_math.log1p,
    ops.SIN: complex_math.sin,
    ops.COS: complex_math.cos,
    ops.TANH: complex_math.tanh,
    ops.POW: complex_math.power,
}
# These give a bool, or one of their operands.
_NEED_NO_ROUNDING = {
    *(ops.EQUAL, ops.NOT_EQUAL, ops.LESS, ops.LESS_EQUAL, ops.GREATER, ops.GREATER_EQUAL),
    *(ops.LOGICAL_AND, ops.LOGICAL_OR, ops.LOGICAL_XOR, ops.LOGICAL_NOT),
    *(ops.MAXIMUM, ops.MINIMUM, ops.CLIP, ops.WHERE),
}


def _function(plan: Plan) -> Callable[..., Any]:
    real = _DOUBLE if plan.dtype == dtypes.FLOAT64 else _REAL
    functions = {"f": real, "c": _COMPLEX}.get(KINDS[plan.dtype], _INTEGER)
    return functions.get(plan.op) or _ANY_KIND[plan.op]


def _bind(plan: Plan) -> Kernel:
    function, shape = _function(plan), plan.result.shape
    loaders = [loader(spec, plan.dtype, shape) for spec in plan.inputs]
    if plan.op is ops.WHERE:
        loaders[0] = loader(plan.inputs[0], dtypes.BOOL, shape)
    finish = unchanged if plan.op in _NEED_NO_ROUNDING else rounding(plan.result.dtype)
    if len(loaders) == 1:
        (load,) = loaders
        return lambda x: finish(list(map(function, load(x))))
    if len(loaders) == 3:
        first, second, third = loaders
        return lambda x, y, z: finish(list(map(function, first(x), second(y), third(z))))
    left, right = loaders
    if left is right is finish is unchanged:
        return lambda x, y: list(map(function, x, y))
    return lambda x, y: finish(list(map(function, left(x), right(y))))


BINDERS: dict[ops.Op, Callable[[Plan], Kernel]] = dict.fromkeys((*_ANY_KIND, *_REAL), _bind)
