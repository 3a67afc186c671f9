"""Library calls on the CPU, which go to NumPy."""

from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cpu.conversion import convert, convert_into
from tensact.backends.library.calls import Library
from tensact.backends.system.blas import call_blas
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors.dtypes import FROM_ML_DTYPES, NAMES, DType, HostArray, Number
from tensact.tensors.ops import OperationType
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.spec import Spec


class NumpyLibrary(Library):
    xp = np

    def __init__(self, threads: ThreadPolicy) -> None:
        self._threads = threads

    def bind(self, plan: Plan) -> Kernel:
        kernel = super().bind(plan)
        return partial(call_blas, kernel) if plan.op.category is OperationType.MATRIX_OP else kernel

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
