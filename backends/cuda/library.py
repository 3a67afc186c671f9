"""Library calls on CUDA, which go to CuPy on the current stream."""

from collections.abc import Callable
from typing import Any

from tensact.backends.cuda import routines
from tensact.backends.cuda.allocation import allocate, as_cupy, cupy_dtype, empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.provider import cupy
from tensact.backends.cuda.single_ops import assign, converted, copier
from tensact.backends.library.calls import Library
from tensact.tensors import dtypes
from tensact.tensors.dtypes import DType, Number
from tensact.tensors.layout import row_major
from tensact.tensors.ops import Kind, Op, OperationType
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.spec import WEAK_SPECS, Spec, spec_of


class CupyLibrary(Library):
    def __init__(self) -> None:
        self.xp = cupy()

    def bind(self, plan: Plan) -> OpFunction:
        if plan.op.kind is Kind.OTHER:
            largest = max(plan.size, *(spec.size for spec in plan.results))
            routines.require_countable(plan.op.name, largest)
        return super().bind(plan)

    def bind_call(self, plan: Plan, call: str | Callable[..., Any]) -> OpFunction:
        kernel = super().bind_call(plan, call)
        # CuPy's own CUDA kernels and cuSOLVER take memory that no pool of ours hands out.
        return lambda *operands: allocate(lambda: kernel(*operands))

    def function_named(self, name: str) -> Any:
        return routines.function_named(name)

    def for_plan(self, function: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
        routines.require_countable(plan.op.name, max(spec.size for spec in plan.results))
        return function

    def call_routine(
        self, name: str, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        return routines.call(name, function, args, kwargs)

    def working_dtype(self, op: Op, dtype: DType) -> DType:
        """CuPy's arithmetic flushes float32 subnormals to zero, so it is given doubles.

        Matrix ops go to cuBLAS or cuSOLVER, and lookups do no arithmetic in CuPy.
        """
        working = super().working_dtype(op, dtype)
        computes = op.kind is not Kind.MOVEMENT and op.category is OperationType.SEQUENTIAL
        return dtypes.DOUBLES.get(working, working) if computes else working

    def may_be_view(self, array: Any) -> bool:
        return True  # What CuPy's `as_strided` gives has no `base`.

    def expose(self, value: DeviceArray) -> Any:
        return as_cupy(value)

    def adopt(self, array: Any, dtype: DType) -> DeviceArray:
        if array.dtype != cupy_dtype(dtype):
            dtype = dtypes.resolve_dtype("adopt", array.dtype)
        return DeviceArray(array.data, dtype, row_major(array.shape))

    def empty(self, spec: Spec) -> DeviceArray:
        return empty(spec)

    def constant(self, number: Number, dtype: DType) -> DeviceArray:
        return copier(WEAK_SPECS[int], spec_of((), dtype)).new(number)

    def convert(self, value: DeviceArray, dtype: DType) -> DeviceArray:
        return converted(value, dtype)

    def assign(self, destination: DeviceArray, value: DeviceArray) -> None:
        assign(destination, value)
