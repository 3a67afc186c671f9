"""The measured cost model that picks list or strided when no config is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.plan import Plan

# Converting holds the GIL and a list takes four times the memory, whatever time it would save.
MAX_LIST_ELEMENTS = 8192
# Lists are measured on operands of one shape and dtype; casts and index lists cost more.
_IRREGULAR_FACTOR = 4
# Prices are fitted at two small sizes and understate longer lists, so a near tie goes to strided.
_LIST_MARGIN = 1.2


class Price(NamedTuple):
    """Nanoseconds in each form: a fixed part, and a part for each unit of work."""

    list_fixed: float
    list_each: float
    strided_fixed: float
    strided_each: float

    def at(self, work: int) -> tuple[float, float]:
        return (
            self.list_fixed + self.list_each * work,
            self.strided_fixed + self.strided_each * work,
        )


@dataclass(frozen=True)
class CostTable:
    """Prices by dtype group and row. The row "convert" prices conversion into each form."""

    prices: Mapping[tuple[str, str], Price]

    def op_costs(self, plan: Plan) -> tuple[float, float] | None:
        """Nanoseconds as (list, strided), or None where lists are not worth considering."""
        row = plan.op.priced_as
        price = None if row is None else self.prices.get((dtype_group(plan.dtype), row))
        if price is None or plan.size > MAX_LIST_ELEMENTS or plan.result.size > MAX_LIST_ELEMENTS:
            return None
        as_list, as_strided = price.at(work_of(plan))
        return as_list * (_LIST_MARGIN if _is_regular(plan) else _IRREGULAR_FACTOR), as_strided

    def conversion_costs(self, dtype: DType, elements: int) -> tuple[float, float]:
        """Nanoseconds (to list, to strided)."""
        price = self.prices.get((dtype_group(dtype), "convert"))
        return (price or self.prices["float32", "convert"]).at(elements)


@cache
def dtype_group(dtype: DType) -> str:
    """The measured dtype that stands for this one."""
    if KINDS[dtype] in "biu":
        return "int64"
    return "complex128" if KINDS[dtype] == "c" else dtypes.NAMES[dtype]


def work_of(plan: Plan) -> int:
    """The units that a `Price` counts: multiply-adds for a product, or else elements visited."""
    if plan.op is ops.MATMUL or plan.op is ops.LINEAR:
        return plan.result.size * plan.operands[0].shape[-1]
    if plan.op is ops.ATTENTION:
        return (plan.operands[0].size + plan.result.size) * plan.operands[1].shape[-2]
    return 0 if plan.op.position is not None else max(plan.size, plan.result.size)


def _is_regular(plan: Plan) -> bool:
    """Whether the plan is like those that were measured: it casts and rearranges nothing."""
    is_matmul, is_sum = plan.op is ops.MATMUL, plan.op.priced_as == ops.SUM.name
    sizes = 1, max(plan.size, plan.result.size)
    for spec in plan.operands:
        if not spec.is_number and (
            spec.dtype != plan.dtype
            or (len(spec.shape) > 2 if is_matmul else not is_sum and spec.size not in sizes)
        ):
            return False
    return plan.dtype != dtypes.COMPLEX64 and (not is_sum or plan.result.size == 1)
