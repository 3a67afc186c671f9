"""Brings a list kernel's operands into the dtype and shape that it computes in."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from tensact.tensors import dtypes
from tensact.tensors.dtypes import DType
from tensact.tensors.layout import Layout, broadcast, row_major
from tensact.tensors.rounding import ListMap, Values, caster, rounder
from tensact.tensors.spec import Shape, Spec

Loader: TypeAlias = Callable[[Any], Values]


def unchanged(values: Values) -> Values:
    return values


def rounding(dtype: DType) -> ListMap:
    return rounder(dtype) or unchanged


def zero_of(dtype: DType) -> Any:
    return caster(dtypes.BOOL, dtype)([False])[0]


def gather(values: Values, layout: Layout) -> Values:
    return [values[position] for position in layout.positions()]


def loader(spec: Spec, dtype: DType, shape: Shape) -> Loader:
    """Gives an operand as a list of `dtype` that fills `shape`."""
    size = math.prod(shape)
    if spec.is_number:
        return lambda number: [number] * size
    cast = unchanged if spec.dtype == dtype else caster(spec.dtype, dtype)
    if spec.size == size:
        return cast
    if spec.size == 1:
        return lambda values: cast(values) * size
    layout = broadcast(row_major(spec.shape), shape)
    return lambda values: gather(cast(values), layout)
