"""One run of a kernel: its arguments' state, and the loops that it runs on an executor."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tensact.backends.cpu.backend import CpuSession
from tensact.backends.cuda.allocation import as_cupy
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.execution.cpu_executor import CpuExecutor
from tensact.backends.execution.executor import Executor
from tensact.backends.execution.executors import loans_for
from tensact.backends.execution.loans import Loans
from tensact.backends.interface.built_in_session import KernelSession, native_of
from tensact.backends.kernels.interpreter import interpret
from tensact.backends.kernels.lowering import Write, reachable, value_written
from tensact.backends.kernels.recipes import lower
from tensact.backends.kernels.traced import Axis, Element, Place, Traced
from tensact.backends.loops.expression import LoopCall
from tensact.tensors.errors import IndexOutOfRange, InvalidArgument, Unsupported
from tensact.tensors.layout import Layout
from tensact.tensors.spec import Shape
from tensact.tensors.storage import Ref, Storage, View, strided_view

# A CPU loop over fewer elements runs op by op, and so never waits for a compiler.
COMPILE_FROM = 1 << 15
MAX_TRACED_VALUES = 4096

# The seam for fusion, which `invocation` describes.
ReadAt: TypeAlias = Callable[[Ref], Traced]
WriteAt: TypeAlias = Callable[[Ref, Traced], None]
FoldedInput: TypeAlias = Callable[[ReadAt], Traced]
FoldedOutput: TypeAlias = Callable[[Traced, ReadAt, WriteAt], None]


@dataclass(eq=False)
class Argument:
    """One tensor of a call, which all slices of it share."""

    name: str
    storage: Storage
    layout: Layout
    fold: Any = None
    # The names of the other arguments that are the very same view, if one of them is written.
    twins: list[str] = field(default_factory=list)


class Trace:
    """What one `foreach` has recorded so far."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        # Its values refer to this and not to the trace: a cycle would delay freeing tensors.
        self.owner = object()
        self.writes: list[Write] = []
        # The writes as the kernel made them, before any fold.
        self.covered: list[Write] = []
        # By serial, the values that a fold gave in place of a read, and that read's indices.
        self.folded: dict[int, Sequence[Traced]] = {}

    def read(self, place: Place, indices: Sequence[Traced]) -> Traced:
        """A loop reads before it writes, so a value that was written already is passed on."""
        element = Element(self.owner, place, indices)
        earlier = [write for write in self.writes if write.place.storage is place.storage]
        written = value_written(self.shape, element, earlier) if earlier else None
        return element if written is None else written

    def require_within_limit(self) -> None:
        """Only the kernel's own values count, so that a fold cannot make it fail."""
        roots = [x for write in self.covered for x in (write.value, *write.indices)]
        count = len(reachable(roots, lambda x: self.folded.get(x.serial, x.operands)))
        if count > MAX_TRACED_VALUES:
            raise InvalidArgument(
                f"foreach: {count} traced values are over the limit of {MAX_TRACED_VALUES}; a "
                "Python loop in the function is unrolled"
            )


class Frame:
    """Slices refer to this and hold no data, so `close` takes everything away from them.

    A view kernel's has no executor.
    """

    def __init__(self, kernel: str, executor: Executor | None) -> None:
        self.kernel = kernel
        self.is_open = True
        self.trace: Trace | None = None
        self.arguments: dict[str, Argument] = {}
        # The outputs whose memory holds what it held before, and what gives zeros to a part of one.
        self.blank: dict[Argument, Callable[[tuple[slice, ...]], None]] = {}
        # Those of them that a write has covered only in part.
        self.padded: set[Argument] = set()
        self.written: set[str] = set()
        # A failed check's error, if its loop may have overwritten values. It cannot be caught.
        self.fault: str | None = None
        self._executor = executor
        self._loans: list[Loans] = []

    @property
    def executor(self) -> Executor:
        if self._executor is None:
            raise InvalidArgument("a view kernel moves no data, so it cannot read or write any")
        return self._executor

    def close(self) -> None:
        loans, self._loans = self._loans, []
        self.is_open, self.trace, self._executor = False, None, None
        self.arguments.clear()
        self.blank.clear()
        self.padded.clear()
        for loan in loans:
            loan.end()

    def window(self, storage: Storage, layout: Layout) -> Any:
        executor = self.executor
        if isinstance(executor, CpuExecutor):  # NumPy checks the bounds, and far more quickly.
            return strided_view(executor.read(storage), layout)
        return executor.session.view(executor.read(storage), *layout)

    def zero(self, storage: Storage, layout: Layout) -> None:
        if isinstance(self.executor, CpuExecutor):
            self.window(storage, layout)[...] = 0
        else:
            self.executor.session.assign(self.window(storage, layout), False)

    def lend(self, place: Place, writable: bool) -> Any:
        """A NumPy or CuPy view. One that is kept ends up with memory that is nobody else's."""
        loan = loans_for(self.executor, [View(place.storage, place.layout)], [writable])
        self._loans.append(loan)
        lent: list[Any] = []
        loan.call(lambda _, value: lent.append(value))
        value = lent.pop()
        if not isinstance(value, np.ndarray | DeviceArray):
            raise Unsupported(
                f"argument {place.argument!r} has no raw view: its back end holds a "
                f"{type(value).__name__}"
            )
        return as_cupy(value) if isinstance(value, DeviceArray) else value

    def loop(self, shape: Shape, body: Callable[[tuple[Traced, ...]], None]) -> None:
        """Trace `body` once, and run its writes at every index of `shape`."""
        session = self.executor.session
        if self.trace is not None:
            raise InvalidArgument("foreach cannot be called inside another foreach")
        self.trace = trace = Trace(shape)
        try:
            body(tuple([Axis(trace.owner, axis) for axis in range(len(shape))]))
        finally:
            self.trace = None
        if not all(shape):
            return
        trace.require_within_limit()
        loops, layouts = lower(trace.owner, shape, trace.writes, trace.covered, self.window)
        written = [self.arguments[write.place.argument] for write in trace.covered]
        overwrites = any(argument not in self.blank for argument in written)
        with self.writing(list(zip(written, layouts, strict=True))):
            for call, faults in loops:
                failed = _run(session, call)
                if failed is not None:
                    if overwrites:
                        self.fault = self.fault or faults[failed]
                    raise IndexOutOfRange(faults[failed])

    @contextmanager
    def writing(self, parts: Sequence[tuple[Argument, Layout | None]]) -> Iterator[None]:
        """Around writes to those parts. A blank output gets zeros wherever they do not reach.

        A rim gets them last, so that it is the loop that first touches new pages, in its order.
        """
        arguments = [argument for argument, _ in parts]
        rims, taken = [], {}
        for argument, layout in parts:
            if argument not in self.blank:
                continue
            zero = taken[argument] = self.blank.pop(argument)
            if layout is None or layout.size < argument.layout.size:
                self.padded.add(argument)
                keys = _rim(argument.layout, layout) if arguments.count(argument) == 1 else None
                rims.append((zero, keys))
        try:
            for zero, keys in rims:
                if keys is None:
                    zero(())
            yield
            for zero, keys in rims:
                for key in keys or ():
                    zero(key)
        except BaseException:
            self.blank.update(taken)  # The kernel may catch this and go on.
            raise
        self.written.update(argument.name for argument in arguments)


def _run(session: Any, call: LoopCall) -> int | None:
    native = native_of(session, KernelSession)  # type: ignore[type-abstract]
    if not isinstance(native, CpuSession) or math.prod(call.shape) >= COMPILE_FROM:
        try:
            failed: int | None = (native or session).run_loop(call)
        except Unsupported:
            pass
        else:
            return failed
    return interpret(session, call)


def _rim(whole: Layout, part: Layout | None) -> list[tuple[slice, ...]] | None:
    """Subscripts of `whole` that cover what `part` does not, if that is a box in it."""
    if part is None or len(part.shape) != len(whole.shape) or not whole.is_compact:
        return None
    starts = map(int, np.unravel_index(part.offset - whole.offset, whole.shape))
    box = [slice(start, start + n) for start, n in zip(starts, part.shape, strict=True)]
    keys = []
    for axis, (span, length) in enumerate(zip(box, whole.shape, strict=True)):
        steps_alike = part.shape[axis] == 1 or part.strides[axis] == whole.strides[axis]
        if span.stop > length or not steps_alike:
            return None
        sides = slice(0, span.start), slice(span.stop, length)
        keys += [(*box[:axis], side) for side in sides if side.start < side.stop]
    return keys
