"""Library calls on the CPU, which go to NumPy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cpu import normals, scans
from tensact.backends.cpu.conversion import COMPILED_FROM, convert, convert_into
from tensact.backends.cpu.elementwise import in_slabs
from tensact.backends.cpu.order_statistics import BY_SORTING
from tensact.backends.library.calls import Library
from tensact.backends.system.blas import call_blas
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors.dtypes import FLOAT8S, FROM_ML_DTYPES, HALVES, NAMES, DType, HostArray, Number
from tensact.tensors.ops import OperationType
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.routines.definition import function_named
from tensact.tensors.spec import Spec

_QUICKER = {**BY_SORTING, "numpy.histogram": scans.histogram}


class _ThreadedNumpy:
    """NumPy, with a `copyto` that splits a plain copy over the session's threads."""

    def __init__(self, threads: ThreadPolicy) -> None:
        self._threads = threads

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def copyto(self, destination: HostArray, source: HostArray, **options: Any) -> None:
        if options:
            np.copyto(destination, source, **options)
        else:
            convert_into(source, destination, self._threads)


class NumpyLibrary(Library):
    def __init__(self, threads: ThreadPolicy, result_size: int) -> None:
        self._threads = threads
        self.xp = _ThreadedNumpy(threads) if result_size >= COMPILED_FROM else np

    def bind(self, plan: Plan) -> OpFunction:
        kernel = self._bind_direct(plan) if _needs_no_loading(plan) else super().bind(plan)
        return partial(call_blas, kernel) if plan.op.category is OperationType.MATRIX_OP else kernel

    def _bind_direct(self, plan: Plan) -> OpFunction:
        """Passes the operands on as they are, which saves a small op a few microseconds."""
        op, dtype = plan.op, plan.result.dtype
        attributes = dict(zip(op.attributes, plan.attributes, strict=True))
        assert callable(op.library)
        function = partial(op.library, self.xp, **attributes)

        def kernel(*operands: Any) -> Any:
            x = np.asarray(function(*operands))
            is_new = x.base is None and x.flags.c_contiguous and id(x) not in map(id, operands)
            return x if is_new and x.dtype == dtype else self._own(x, plan.result, dtype, operands)

        return kernel

    def function_named(self, name: str) -> Any:
        return _QUICKER.get(name) or function_named(name)

    def call_routine(
        self, name: str, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        if name == "tensact.set_index":
            args = _in_row_major_order(*args)
        return call_blas(partial(function, *args, **kwargs))  # Many of them enter BLAS.

    def for_plan(self, function: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
        """A large call of one of NumPy's own ufuncs is split over the session's threads."""
        if plan.op.name == "tensact.random.draw" and plan.result.size >= normals.COMPILED_FROM:
            return partial(normals.draw, function)
        if not isinstance(function, np.ufunc) or function.signature or function.nout > 1:
            return function
        is_plain = plan.op.name.startswith("numpy.") and not plan.attributes[0][1]
        if not is_plain or plan.result.size < COMPILED_FROM:
            return function
        formula = in_slabs(lambda *x: function(*x[:-1], out=x[-1]), plan, self._threads)
        return lambda *inputs: formula(*inputs, self.empty(plan.result))

    def direct_routine(
        self, function: Callable[..., Any], plan: Plan, options: dict[str, Any]
    ) -> OpFunction | None:
        for spec in (*plan.operands, plan.result):
            if spec.is_number or NAMES[spec.dtype] in FROM_ML_DTYPES:
                return None
        return partial(call_blas, partial(function, **options) if options else function)

    def compact_copy(self, array: HostArray) -> HostArray:
        return convert(array, array.dtype, self._threads)

    def expose(self, value: HostArray) -> HostArray:
        return value.view(f"u{value.itemsize}") if NAMES[value.dtype] in FROM_ML_DTYPES else value

    def adopt(self, array: HostArray, dtype: DType) -> HostArray:
        return array.view(dtype) if NAMES[dtype] in FROM_ML_DTYPES else array

    def empty(self, spec: Spec) -> HostArray:
        return np.empty(spec.shape, spec.dtype)

    def constant(self, number: Number, dtype: DType) -> HostArray:
        return np.array(number, dtype)

    def convert(self, value: HostArray, dtype: DType) -> HostArray:
        return convert(value, dtype, self._threads)

    def assign(self, destination: HostArray, value: Any) -> None:
        convert_into(value, destination, self._threads)


def _in_row_major_order(x: HostArray, key: tuple[Any, ...], value: Any) -> list[Any]:
    """So that the last value for an element wins. NumPy writes in the order of memory."""
    shapes, indices = set(), list(key)
    for at, index in enumerate(key):
        if type(index) is np.ndarray and index.dtype.kind != "b" and index.size > 1:
            indices[at] = np.ascontiguousarray(index)
            shapes.add(index.shape)
    # Indices that broadcast leave the order of some axes to the value.
    return [x, tuple(indices), np.asarray(value, order="C") if len(shapes) > 1 else value]


def _needs_no_loading(plan: Plan) -> bool:
    """Whether NumPy can take the operands as they are, and gives one new, non-empty result."""
    if plan.has_out or plan.has_several or not plan.result.size or not callable(plan.op.library):
        return False
    values = [spec for at, spec in enumerate(plan.inputs) if at not in plan.op.indices]
    is_numpys = NAMES[plan.dtype] not in (*HALVES, *FLOAT8S)
    return is_numpys and all(spec.dtype == plan.dtype and not spec.is_number for spec in values)
