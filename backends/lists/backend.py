"""The reference back end: every tensor is a list of Python numbers."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensact.backends.cpu import kernels as cpu_kernels
from tensact.backends.interface.backend import Backend
from tensact.backends.interface.built_in_session import KernelSession
from tensact.backends.interface.session import BackendSession
from tensact.backends.lists import kernels
from tensact.backends.lists.loading import gather
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors.aliasing import overlap
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.host import host_array
from tensact.tensors.layout import Layout, row_major
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.rounding import Values
from tensact.tensors.spec import Shape
from tensact.tensors.storage import to_list, to_strided


@dataclass(frozen=True, eq=False)
class ListArray:
    """A layout over a flat list, which its views share."""

    values: Values
    dtype: DType
    layout: Layout
    writable: bool = True

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def read(self) -> Values:
        return gather(self.values, self.layout)

    def write(self, values: Values) -> None:
        for position, value in zip(self.layout.positions(), values, strict=True):
            self.values[position] = value


class ListSession(KernelSession):
    _array_type = ListArray

    def upload(self, array: HostArray, /) -> ListArray:
        source = host_array("upload", array)
        return ListArray(to_list(source), source.dtype, row_major(source.shape))

    def download(self, x: ListArray, /) -> HostArray:
        spec = self._reach("download", x)
        return to_strided(x.read(), spec)

    def _window(self, x: ListArray, layout: Layout) -> ListArray:
        placed = layout._replace(offset=x.layout.offset + layout.offset)
        return ListArray(x.values, x.dtype, placed, x.writable)

    def _bind_new(self, plan: Plan) -> OpFunction | None:
        if not kernels.has_kernel(plan.op):
            on_numpy = cpu_kernels.bind(plan, ThreadPolicy(1))
            return on_numpy and partial(self._on_numpy, plan, on_numpy)
        kernel, result = kernels.bind(plan), plan.result

        def on_lists(*operands: Any) -> ListArray | None:
            lists = [x.read() if isinstance(x, ListArray) else x for x in operands]
            values = kernel(*lists)
            if plan.destination is None:
                return ListArray(values, result.dtype, row_major(result.shape))
            operands[plan.destination].write(lists[plan.destination])
            return None

        return on_lists

    def _on_numpy(self, plan: Plan, kernel: OpFunction, *operands: Any) -> Any:
        arrays = [self.download(x) if isinstance(x, ListArray) else x for x in operands]
        result = kernel(*arrays)
        if plan.destination is None:
            return list(map(self.upload, result)) if plan.has_several else self.upload(result)
        return operands[plan.destination].write(to_list(arrays[plan.destination]))

    def _locate(self, x: ListArray) -> tuple[ListArray, Layout]:
        return ListArray(x.values, x.dtype, row_major((len(x.values),)), x.writable), x.layout

    def _overlaps(self, x: ListArray, compact: ListArray) -> bool:
        return x.values is compact.values and overlap(x.layout, compact.layout)

    def _is_writable(self, x: ListArray) -> bool:
        return x.writable


class ListBackend(Backend):
    """Holds every tensor as a list. An op with no list kernel runs on NumPy copies of them."""

    def scope(self) -> AbstractContextManager[BackendSession]:
        return nullcontext(ListSession())
