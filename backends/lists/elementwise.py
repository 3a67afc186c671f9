"""Arithmetic and comparisons in plain Python."""

import cmath
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from tensact.backends.lists import ieee
from tensact.backends.lists.loading import loader, rounding, unchanged
from tensact.tensors import ops
from tensact.tensors.dtypes import KINDS
from tensact.tensors.plan import OpFunction, Plan

Functions: TypeAlias = dict[ops.Op, Callable[..., Any]]


def _maximum(a: Any, b: Any) -> Any:
    return a if a > b or a != a else b


def _minimum(a: Any, b: Any) -> Any:
    return a if a < b or a != a else b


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
    ops.EQUAL: operator.eq,
    ops.NOT_EQUAL: operator.ne,
    ops.LESS: operator.lt,
    ops.LESS_EQUAL: operator.le,
    ops.GREATER: operator.gt,
    ops.GREATER_EQUAL: operator.ge,
}
_REAL: Functions = {ops.DIVIDE: ieee.divide, ops.SQRT: ieee.sqrt}
_COMPLEX: Functions = {
    ops.DIVIDE: ieee.divide_complex,
    ops.SQRT: cmath.sqrt,
    ops.ABS: ieee.magnitude,
}
# These give a bool, or one of their operands.
_NEED_NO_ROUNDING = {
    *(ops.EQUAL, ops.NOT_EQUAL, ops.LESS, ops.LESS_EQUAL, ops.GREATER, ops.GREATER_EQUAL),
    *(ops.MAXIMUM, ops.MINIMUM),
}


def _function(plan: Plan) -> Callable[..., Any]:
    functions = _COMPLEX if KINDS[plan.dtype] == "c" else _REAL
    return functions.get(plan.op) or _ANY_KIND[plan.op]


def _bind(plan: Plan) -> OpFunction:
    function, shape = _function(plan), plan.result.shape
    loaders = [loader(spec, plan.dtype, shape) for spec in plan.inputs]
    finish = unchanged if plan.op in _NEED_NO_ROUNDING else rounding(plan.result.dtype)
    if len(loaders) == 1:
        (load,) = loaders
        return lambda x: finish(list(map(function, load(x))))
    left, right = loaders
    if left is right is finish is unchanged:
        return lambda x, y: list(map(function, x, y))
    return lambda x, y: finish(list(map(function, left(x), right(y))))


BINDERS: dict[ops.Op, Callable[[Plan], OpFunction]] = dict.fromkeys((*_ANY_KIND, *_REAL), _bind)
