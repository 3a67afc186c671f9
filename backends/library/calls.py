"""Runs an op by its library call, with NumPy on the CPU and with CuPy on CUDA."""

import abc
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from tensact.tensors import dtypes
from tensact.tensors.dtypes import DType, Number
from tensact.tensors.errors import Unsupported
from tensact.tensors.ops import Kind, Op
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.spec import Spec


class Library(abc.ABC):
    """How a back end's values become arrays of `xp`, and back.

    The libraries lack bfloat16 and float8, so those are exposed as unsigned integers of their size.
    """

    xp: Any

    @abc.abstractmethod
    def expose(self, value: Any) -> Any:
        """An array of `xp` over the same memory."""

    @abc.abstractmethod
    def adopt(self, array: Any, dtype: DType) -> Any:
        """The reverse of `expose`, for a compact array that nothing else refers to."""

    @abc.abstractmethod
    def empty(self, spec: Spec) -> Any: ...

    @abc.abstractmethod
    def constant(self, number: Number, dtype: DType) -> Any:
        """`number` as a value of rank 0."""

    @abc.abstractmethod
    def convert(self, value: Any, dtype: DType) -> Any:
        """A new, compact copy of `value` in `dtype`."""

    @abc.abstractmethod
    def assign(self, destination: Any, value: Any) -> None: ...

    @abc.abstractmethod
    def function_named(self, name: str) -> Callable[..., Any]:
        """This library's form of a routine, such as `numpy.linalg.inv`."""

    @abc.abstractmethod
    def call_routine(
        self, name: str, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
    ) -> Any: ...

    def for_plan(self, function: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
        """A routine's function, or a quicker form of it for this plan."""
        return function

    def direct_routine(
        self, function: Callable[..., Any], plan: Plan, options: dict[str, Any]
    ) -> OpFunction | None:
        """A function of the plan's operands, if they are NumPy's and need no conversion."""
        return None

    def write_back(self, value: Any, array: Any) -> None:  # noqa: B027
        """Called once `array` has been written, in case `expose` had to copy `value` for it."""

    def compact_copy(self, array: Any) -> Any:
        return array.copy(order="C")

    def working_dtype(self, op: Op, dtype: DType) -> DType:
        """The dtype in which the library gets an operand of `dtype`, or gives such a result."""
        return dtype if op.kind is Kind.MOVEMENT else dtypes.working_dtype(dtype)

    def may_be_view(self, array: Any) -> bool:
        """False if the array is known to own its memory, which saves comparing addresses."""
        return array.base is not None

    def bind(self, plan: Plan) -> OpFunction:
        call = plan.op.library or plan.op.ufunc
        if call is None:
            raise Unsupported(f"{plan.op.name}: this back end has no kernel for it")
        return self.bind_call(plan, call)

    def bind_call(self, plan: Plan, call: str | Callable[..., Any]) -> OpFunction:
        """Compute the plan by `call`, which has the form of an op's `library`."""
        op, count = plan.op, len(plan.inputs)
        function = attrgetter(call)(self.xp) if isinstance(call, str) else partial(call, self.xp)
        attributes = dict(zip(op.attributes, plan.attributes, strict=True))
        loaders = [
            partial(self._load_index, spec)
            if at in op.indices
            else partial(self._load, spec, plan.dtype, self.working_dtype(op, plan.dtype))
            for at, spec in enumerate(plan.inputs)
        ]
        due = [(spec, self.working_dtype(op, spec.dtype)) for spec in plan.results]
        is_empty = not any(spec.size for spec in plan.results)
        # Indices are checked even where they select nothing.
        has_indices = any(spec.size for at, spec in enumerate(plan.inputs) if at in op.indices)

        def kernel(*operands: Any) -> Any:
            if is_empty and not (has_indices and op.checks_indices):
                results = [self.empty(spec) for spec in plan.results]
            else:
                arrays = [load(x) for load, x in zip(loaders, operands, strict=False)]
                outcome = function(*arrays, **attributes)
                pairs = zip(outcome if plan.has_several else [outcome], due, strict=True)
                results = [self._own(x, spec, working, arrays) for x, (spec, working) in pairs]
            if plan.has_out:
                self.assign(operands[count], results[0])
            return results if plan.has_several else results[0]

        return kernel

    def _load_index(self, spec: Spec, operand: Any) -> Any:
        return operand if spec.is_number else self.expose(operand)

    def _load(self, spec: Spec, dtype: DType, working: DType, operand: Any) -> Any:
        if spec.is_number:
            operand = self.constant(operand, dtype)
        elif spec.dtype != dtype:
            operand = self.convert(operand, dtype)
        return self.expose(operand if working == dtype else self.convert(operand, working))

    def _own(self, outcome: Any, spec: Spec, working: DType, sources: Sequence[Any]) -> Any:
        """What the library gave, as a new, compact value. It may have given a view."""
        xp = self.xp
        array = xp.asarray(outcome)
        is_view = self.may_be_view(array) or any(array is source for source in sources)
        if not array.flags.c_contiguous or (is_view and may_alias(xp, array, sources)):
            array = array.copy(order="C")
        value = self.adopt(array, working)
        return value if value.dtype == spec.dtype else self.convert(value, spec.dtype)


def may_alias(xp: Any, array: Any, sources: Sequence[Any]) -> bool:
    return any(isinstance(x, xp.ndarray) and xp.may_share_memory(array, x) for x in sources)
