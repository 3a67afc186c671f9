"""A policy is the immutable snapshot that the selector publishes and sessions pick from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensact.tensors.costs import MAX_LIST_ELEMENTS, CostTable
from tensact.tensors.measured_costs import MEASURED_COSTS
from tensact.tensors.plan import Plan
from tensact.tensors.selection import TensorConfig, apply_config
from tensact.tensors.spec import Spec
from tensact.tensors.storage import Representation

# Nanoseconds to arrange a move into lists, and the move back that the next op often needs.
_MOVE_COST = 5000.0


class Held(NamedTuple):
    """How an operand is held just now."""

    spec: Spec
    is_list: bool
    pinned: bool
    # Nanoseconds lost so far by leaving it in this representation.
    regret: float
    # Whether its back end has only this representation.
    fixed: bool = False


@dataclass(frozen=True)
class Explanation:
    """What the selector would pick, and why."""

    representation: Representation
    reason: str

    def __str__(self) -> str:
        return f"{self.representation}: {self.reason}"


@dataclass(frozen=True, eq=False)
class Policy:
    config: TensorConfig | None = None
    costs: CostTable = MEASURED_COSTS

    def preference(self, plan: Plan) -> tuple[bool, tuple[float, float] | None]:
        """Whether the op prefers lists, and its costs where conversions may overrule that."""
        if self.config is not None:
            return not apply_config(plan.size, plan.op.category, self.config)[0], None
        costs = self.costs.op_costs(plan)
        return costs is not None and costs[0] < costs[1], costs

    def weigh(self, costs: tuple[float, float], operands: Sequence[Held]) -> tuple[float, float]:
        """An op's costs as (list, strided), with the conversions that each form needs.

        Time already lost by leaving an operand unconverted counts against its conversion. So a
        tensor that is used once stays as it is, and one in steady use loses at most the price of
        one conversion before it moves.
        """
        as_list, as_strided = costs
        prefers_list = as_list < as_strided
        regret = 0.0
        # A single value is read in either form, at a cost that is not worth weighing.
        operands = [operand for operand in operands if operand.spec.shape]
        for spec, is_list, pinned, lost, _ in operands:
            to_list, to_strided = self.costs.conversion_costs(spec.dtype, spec.size)
            if is_list:
                as_strided += to_strided
            else:
                as_list += to_list
            if is_list != prefers_list and not pinned:
                regret += lost
        if prefers_list:
            if not all(operand.is_list for operand in operands):
                as_list += _MOVE_COST
            return max(costs[0], as_list - regret), as_strided
        return as_list, max(costs[1], as_strided - regret)

    def explain(self, plan: Plan, operands: Sequence[Held]) -> Explanation:
        if plan.destination is not None and operands[0].pinned:
            return Explanation("strided", "its destination is frozen or has live views")
        costs = self.costs.op_costs(plan)
        if self.config is not None:
            strided, reason = apply_config(plan.size, plan.op.category, self.config)
        elif plan.op.priced_as is None:
            strided, reason = True, f"{plan.op.name} is not priced, and so runs strided"
        elif costs is None:
            strided = True
            reason = f"lists are kept to {MAX_LIST_ELEMENTS} elements of the dtypes they suit"
        else:
            as_list, as_strided = self.weigh(costs, operands)
            strided = as_strided <= as_list
            reason = (
                f"{plan.op.name} on {plan.size} elements costs about {as_list:.0f} ns as a list "
                f"and {as_strided:.0f} ns strided, conversions included"
            )
        if not strided and any(operand.pinned for operand in operands):
            reason += "; the storage is frozen or has live views, so it is read and stays strided"
        return Explanation("strided" if strided else "list", reason)


class PolicyBoard:
    """Where the selector publishes. Reading it takes no message and no lock."""

    __slots__ = ("policy",)

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
