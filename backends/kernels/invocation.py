"""Runs a kernel on an executor.

Fusion folds queued ops into a kernel through `folds`, which maps the place in `call.refs` of an
argument whose IOSpec is `fused` to a hook on traced values (`traced.apply_plan` adds an op):

- For an input, `hook(read) -> value`. `read(ref)` gives the matching element of any tensor that
  broadcasts to the argument's shape. The argument's own storage is not touched, and needs no data.
- For an output, `hook(value, read, write)`. `value` has the argument's dtype, and
  `write(ref, value)` stores to the matching element of a tensor of the argument's shape and that
  value's dtype. The argument itself is written only if the hook does so. The storages that hooks
  write must be new, and listed in `also_made`, which allocates them.

A hook is called for each read or write that the kernel makes, at whatever index, and for the zeros
of what it leaves unwritten. Fold no tensor that the kernel also writes: that would count as a race.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from tensact.backends.cuda.allocation import empty
from tensact.backends.execution.cpu_executor import CpuExecutor
from tensact.backends.execution.cuda_executor import CudaExecutor, StreamExecutor
from tensact.backends.execution.executor import Executor
from tensact.backends.kernels.aliasing import is_same_view
from tensact.backends.kernels.frame import Argument, FoldedInput, FoldedOutput, Frame
from tensact.backends.kernels.signature import Signature, TensorParameter
from tensact.backends.kernels.slices import ManagedTensorSlice
from tensact.backends.kernels.specs import IOSpec, StaticTensorSpec, trace_slice_arg
from tensact.backends.kernels.versions import LocalVersion
from tensact.tensors import ops
from tensact.tensors.error_copies import copy_of_error
from tensact.tensors.errors import IndexOutOfRange, InvalidArgument, TensactError
from tensact.tensors.failure import Failure, Upstream
from tensact.tensors.plan import plan_for
from tensact.tensors.storage import Ref, Storage, View, layout_of, storage_of

if TYPE_CHECKING:
    from tensact.backends.kernels.registry import Kernel


class KernelSource(Protocol):
    """A kernel, a version of one, or in a worker what will become one on the session's thread."""

    name: str

    def _loaded(self) -> "Kernel": ...


class KernelCall(NamedTuple):
    """A call that has been checked."""

    kernel: KernelSource
    # Every tensor, outputs first, and how many of them each parameter takes.
    refs: Sequence[Ref]
    counts: Sequence[int]
    # One for each of `refs`.
    io_specs: Sequence[IOSpec]
    # How many of `refs`, from the first, are new storages.
    made: int
    scalars: Mapping[str, Any]
    # The size of the captured values that were copied for this call.
    captured_bytes: int = 0

    @property
    def cost(self) -> int:
        return self.captured_bytes + sum(ref.spec.nbytes for ref in self.refs[: self.made])

    def written(self) -> list[Storage]:
        return [storage_of(x) for x, io in zip(self.refs, self.io_specs, strict=True) if io.mut]

    def claim(self) -> bool:
        """Win the right to start. Cancelling any output cancels the call."""
        return all([storage_of(ref).claim() for ref in self.refs[: self.made]])  # noqa: C419


def members(
    signature: Signature, counts: Sequence[int]
) -> list[tuple[TensorParameter, str, StaticTensorSpec]]:
    """The parameter, name and declared spec of each tensor of a call."""
    parameters = zip(signature.outputs + signature.inputs, counts, strict=True)
    return [(each, *each.member(at)) for each, count in parameters for at in range(count)]


def describe(call: KernelCall) -> str:
    """As in `kernel 'scale'(out=3xfloat32, x=3xfloat32)`."""
    what = f"kernel {call.kernel.name!r}"
    try:
        named = members(call.kernel._loaded()._signature, call.counts)
    except TensactError:
        return what
    pairs = zip(named, call.refs, strict=True)
    return f"{what}({', '.join(trace_slice_arg(name, ref.spec) for (_, name, _), ref in pairs)})"


def run_kernel(
    executor: Executor,
    call: KernelCall,
    folds: Mapping[int, FoldedInput | FoldedOutput] | None = None,
    also_made: Sequence[Storage] = (),
) -> None:
    """If this raises, the caller must fail `call.written()` and `also_made`."""
    folds = folds or {}
    with contextlib.ExitStack() as scope:
        if isinstance(executor, StreamExecutor):
            scope.enter_context(executor.stream.current())  # The kernel may make another current.
        frame = scope.enter_context(_opened(call.kernel.name, executor))
        failed = _failed_outputs(executor, call, folds)
        kernel = call.kernel._loaded()
        if isinstance(call.kernel, LocalVersion):
            kernel = scope.enter_context(call.kernel.running())
        slices = _slices(frame, kernel, call, folds)
        new = [at for at in range(call.made) if at not in folds] + list(failed)
        for storage in dict.fromkeys([*(storage_of(call.refs[at]) for at in new), *also_made]):
            _allocate(executor, storage)
        for at in (*range(call.made), *failed):
            if slices[at].size:
                frame.blank[slices[at]._argument()] = slices[at]._zero
        if _call(kernel, call, slices) is not None:
            raise InvalidArgument("it returned a value; write to an output, or mark a view_kernel")
        if frame.fault is not None:
            raise IndexOutOfRange(frame.fault)
        for at, failure in failed.items():
            if {slices[at]._argument()} & {*frame.blank, *frame.padded}:
                raise Upstream(failure)
        while frame.blank:
            frame.blank.popitem()[1](())
        frame.close()
        if isinstance(executor, StreamExecutor):  # A kept raw view moves its storage.
            for ref in call.refs:
                executor.restore_memory(storage_of(ref))


def run_view_kernel(call: KernelCall) -> list[View] | View:
    """What a view kernel returns, as views. It runs on the caller's thread, and sees no data."""
    with _opened(call.kernel.name, None) as frame:
        kernel = call.kernel._loaded()
        result = _call(kernel, call, _slices(frame, kernel, call, {}))
        views = []
        for x in result if isinstance(result, list | tuple) else [result]:
            if not isinstance(x, ManagedTensorSlice) or x._hook is not None:
                raise InvalidArgument(f"a view kernel must return slices of its inputs, not {x!r}")
            views.append(View(*x._place()[1:]))
        return views if isinstance(result, list | tuple) else views[0]


@contextlib.contextmanager
def _opened(kernel: str, executor: Executor | None) -> Iterator[Frame]:
    frame = Frame(kernel, executor)
    try:
        yield frame
    except TensactError as error:
        error.__traceback__ = None  # A view kernel's caller would keep it, and the closures in it.
        named = copy_of_error(error)
        named.args = (f"kernel {kernel!r}: {error}",)
        raise named from error.__cause__
    finally:
        frame.close()


def _failed_outputs(
    executor: Executor, call: KernelCall, folds: Mapping[int, Any]
) -> dict[int, Failure]:
    """The outputs whose failure ends if they are overwritten whole. Any other failure raises."""
    failed = {}
    for at in reversed(range(call.made, len(call.refs))):
        ref, io_spec = call.refs[at], call.io_specs[at]
        storage = storage_of(ref)
        if io_spec.mut:
            executor.require_writable("call", storage)
        if storage.failure and not io_spec.readable and ref.spec.size == storage.spec.size:
            failed[at] = storage.failure
        elif at not in folds:
            executor._data(storage)
    return failed


def _allocate(executor: Executor, storage: Storage) -> None:
    spec, storage.failure = storage.spec, None
    if executor.memory.is_limited:
        executor.memory.reserve("call", storage)
    if isinstance(executor, CpuExecutor):
        executor.store(storage, np.empty(spec.shape, spec.dtype))
    elif isinstance(executor, CudaExecutor):
        executor.store(storage, empty(spec))
    else:
        executor.run(plan_for(ops.ZEROS, (spec.shape, spec.dtype), False), (), storage)


def _slices(
    frame: Frame, kernel: "Kernel", call: KernelCall, folds: Mapping[int, Any]
) -> list[ManagedTensorSlice]:
    slices, tensors = [], []
    for at, (parameter, name, declared) in enumerate(members(kernel._signature, call.counts)):
        ref = call.refs[at]
        tensors.append(Argument(name, storage_of(ref), layout_of(ref), folds.get(at)))
        frame.arguments[name] = tensors[-1]
        kind = parameter.kind._member if parameter.is_variadic else parameter.kind
        slices.append(kind(frame, name, declared))
    for at in range(call.made, len(tensors)):
        written = tensors[at]
        for other in tensors if call.io_specs[at].mut and written.layout.size else ():
            shares = other is not written and other.storage is written.storage
            if shares and is_same_view(other.layout, written.layout):
                other.twins.append(written.name)
                written.twins.append(other.name)
    return slices


def _call(kernel: "Kernel", call: KernelCall, slices: Sequence[ManagedTensorSlice]) -> Any:
    signature, remaining = kernel._signature, iter(slices)
    given = [
        each.kind(list(itertools.islice(remaining, count))) if each.is_variadic else next(remaining)
        for each, count in zip(signature.outputs + signature.inputs, call.counts, strict=True)
    ]
    return kernel._function(*given, **call.scalars)
