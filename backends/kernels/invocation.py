"""Runs a kernel on an executor.

Fusion folds queued ops into a kernel through `folds`. That maps the position in `call.refs` of a
fused argument to a fold: a function on traced values, which adds ops with `traced.apply_plan`.

- For an input, `fold(read) -> value`. `read(ref)` gives the matching element of any tensor that
  broadcasts to the argument's shape. The argument's own storage is not touched, and needs no data.
- For an output, `fold(value, read, write)`. `value` has the argument's dtype, and
  `write(ref, value)` stores to the matching element of a tensor of the argument's shape and that
  value's dtype. The argument itself is written only if the fold does so. The storages that folds
  write must be new, and listed in `also_made`, which allocates them.

A fold is called for each read or write that the kernel makes, at whatever index, and for the zeros
of what it leaves unwritten. Fold no tensor that the kernel also writes: that would count as a race.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensact.backends.cuda.allocation import empty
from tensact.backends.execution.cpu_executor import CpuExecutor
from tensact.backends.execution.cuda_executor import CudaExecutor, StreamExecutor
from tensact.backends.execution.executor import Executor
from tensact.backends.kernels import direct_access
from tensact.backends.kernels.call_state import Argument, CallState, FoldedInput, FoldedOutput
from tensact.backends.kernels.registry import KernelDefinition
from tensact.backends.kernels.signature import Signature, TensorParameter
from tensact.backends.kernels.slice_state import SliceState
from tensact.backends.kernels.slices import ManagedTensorSlice, state_of
from tensact.backends.kernels.specs import IOSpec, StaticTensorSpec, trace_slice_arg
from tensact.backends.kernels.variadics import slice_class_of
from tensact.backends.kernels.versions import LocalVersion
from tensact.tensors import ops
from tensact.tensors.aliasing import is_same_view
from tensact.tensors.error_copies import copy_of_error
from tensact.tensors.errors import IndexOutOfRange, InvalidArgument, TensactError
from tensact.tensors.failure import Failure, Upstream
from tensact.tensors.plan import plan_for
from tensact.tensors.storage import Ref, Storage, View, layout_of, new_view, storage_of


class KernelSource(Protocol):
    """A kernel's definition, a version of it, or its pickle, which a worker loads on first use."""

    name: str

    def loaded(self) -> KernelDefinition: ...


class KernelCall(NamedTuple):
    """A call that has been checked."""

    kernel: KernelSource
    # Every tensor, outputs first, and how many of them each parameter takes.
    refs: Sequence[Ref]
    counts: Sequence[int]
    # One for each of `refs`.
    io_specs: Sequence[IOSpec]
    # The first `made` of `refs` are new storages.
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
        """Mark the call as started. Gives False if any of its outputs was cancelled first."""
        return all([storage_of(ref).claim() for ref in self.refs[: self.made]])  # noqa: C419


def members(
    signature: Signature, counts: Sequence[int]
) -> list[tuple[TensorParameter, str, StaticTensorSpec]]:
    """The parameter, name and declared spec of each tensor of a call."""
    parameters = zip(signature.outputs + signature.inputs, counts, strict=True)
    return [(each, *each.member(at)) for each, count in parameters for at in range(count)]


def named_tensors(call: KernelCall) -> list[str]:
    """As in `out=3xfloat32`. Empty if the kernel cannot be loaded, which fails the call itself."""
    try:
        named = members(call.kernel.loaded().signature, call.counts)
    except TensactError:
        return []
    pairs = zip(named, call.refs, strict=True)
    return [trace_slice_arg(name, ref.spec) for (_, name, _), ref in pairs]


def describe(call: KernelCall) -> str:
    return f"kernel {call.kernel.name!r}({', '.join(named_tensors(call))})"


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
        state = scope.enter_context(_opened(call.kernel.name, executor))
        failed = _failed_outputs(executor, call, folds)
        kernel = call.kernel.loaded()
        if isinstance(call.kernel, LocalVersion):
            kernel = scope.enter_context(call.kernel.running())
        slices = _slices(state, kernel, call, folds)
        new = [at for at in range(call.made) if at not in folds] + list(failed)
        for storage in dict.fromkeys([*(storage_of(call.refs[at]) for at in new), *also_made]):
            _allocate(executor, storage)
        for at in (*range(call.made), *failed):
            if slices[at].layout.size:
                state.blank[slices[at].argument()] = partial(direct_access.zero, slices[at])
        if _call(kernel, call, slices) is not None:
            raise InvalidArgument("it returned a value; write to an output, or mark a view_kernel")
        if state.fault is not None:
            raise IndexOutOfRange(state.fault)
        for at, failure in failed.items():
            if {slices[at].argument()} & {*state.blank, *state.padded}:
                raise Upstream(failure)
        while state.blank:
            state.blank.popitem()[1](())
        state.close()
        if isinstance(executor, StreamExecutor):  # A kept raw view moves its storage.
            for ref in call.refs:
                executor.restore_memory(storage_of(ref))


def run_view_kernel(call: KernelCall) -> list[View] | View:
    """What a view kernel returns, as views. It runs on the caller's thread, and sees no data."""
    with _opened(call.kernel.name, None) as state:
        kernel = call.kernel.loaded()
        result = _call(kernel, call, _slices(state, kernel, call, {}))
        views = []
        for x in result if isinstance(result, list | tuple) else [result]:
            if not isinstance(x, ManagedTensorSlice) or state_of(x).hook is not None:
                raise InvalidArgument(f"a view kernel must return slices of its inputs, not {x!r}")
            views.append(new_view(*state_of(x).place()[1:]))
        return views if isinstance(result, list | tuple) else views[0]


@contextlib.contextmanager
def _opened(kernel: str, executor: Executor | None) -> Iterator[CallState]:
    state = CallState(kernel, executor)
    try:
        yield state
    except TensactError as error:
        error.__traceback__ = None  # It would keep the kernel's local variables alive.
        named = copy_of_error(error)
        named.args = (f"kernel {kernel!r}: {error}",)
        raise named from error.__cause__
    finally:
        state.close()


def _failed_outputs(
    executor: Executor, call: KernelCall, folds: Mapping[int, Any]
) -> dict[int, Failure]:
    """The failed outputs that a whole overwrite would mend. Any other failed argument raises."""
    failed = {}
    for at in reversed(range(call.made, len(call.refs))):
        ref, io_spec = call.refs[at], call.io_specs[at]
        storage = storage_of(ref)
        if io_spec.mut:
            executor.require_writable("call", storage)
        if storage.failure and not io_spec.readable and ref.spec.size == storage.spec.size:
            failed[at] = storage.failure
        elif at not in folds and storage.data is None:
            executor.read(storage)  # This raises the reason why it has no data.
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
    state: CallState, kernel: KernelDefinition, call: KernelCall, folds: Mapping[int, Any]
) -> list[SliceState]:
    slices, tensors = [], []
    for at, (parameter, name, declared) in enumerate(members(kernel.signature, call.counts)):
        ref, hook = call.refs[at], kernel.signature.hooks.get(name)
        layout, dtype = layout_of(ref), ref.spec.dtype
        tensors.append(Argument(name, storage_of(ref), layout, folds.get(at)))
        state.arguments[name] = tensors[-1]
        slices.append(SliceState(state, name, parameter.io_spec, declared, dtype, layout, hook))
    for at in range(call.made, len(tensors)):
        written = tensors[at]
        for other in tensors if call.io_specs[at].mut and written.layout.size else ():
            shares = other is not written and other.storage is written.storage
            if shares and is_same_view(other.layout, written.layout):
                other.aliases.append(written.name)
                written.aliases.append(other.name)
    return slices


def _call(kernel: KernelDefinition, call: KernelCall, slices: Sequence[SliceState]) -> Any:
    signature, remaining, given = kernel.signature, iter(slices), []
    for each, count in zip(signature.outputs + signature.inputs, call.counts, strict=True):
        group = [*map(slice_class_of(each.kind), itertools.islice(remaining, count))]
        given.append(each.kind(group) if each.is_variadic else group[0])
    return kernel.function(*given, **call.scalars)
