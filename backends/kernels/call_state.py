"""The state of a kernel's call while it runs: its arguments, and the loop that is being traced."""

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
from tensact.backends.kernels.lowering_cache import lower
from tensact.backends.kernels.ranges import rim
from tensact.backends.loops.expression import LoopCall
from tensact.backends.loops.traced import Axis, Element, Place, Traced
from tensact.tensors.errors import IndexOutOfRange, InvalidArgument, Unsupported
from tensact.tensors.layout import Layout
from tensact.tensors.spec import Shape
from tensact.tensors.storage import Ref, Storage, new_view, strided_view

# A CPU loop over fewer elements runs op by op, and so never waits for a compiler.
COMPILE_FROM = 1 << 15
MAX_TRACED_VALUES = 4096

# How fusion folds queued ops into a kernel. The docstring of `invocation` explains them.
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
    aliases: list[str] = field(default_factory=list)


class TracedExpression:
    """What one `foreach` has recorded so far."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        # Traced values name their loop by this token. A cycle through `self` would keep tensors.
        self.owner = object()
        self.writes: list[Write] = []
        # The writes as the kernel made them, before any fold.
        self.own_writes: list[Write] = []
        # For each value that a fold gave in place of a read, by its serial: that read's indices.
        self.folded: dict[int, Sequence[Traced]] = {}

    def read(self, place: Place, indices: Sequence[Traced]) -> Traced:
        """A loop reads before it writes, so a value that was written already is passed on."""
        element = Element(self.owner, place, indices)
        earlier = [write for write in self.writes if write.place.storage is place.storage]
        written = value_written(self.shape, element, earlier) if earlier else None
        return element if written is None else written

    def require_within_limit(self) -> None:
        """Only the kernel's own values count, so that a fold cannot make it fail."""
        roots = [x for write in self.own_writes for x in (write.value, *write.indices)]
        count = len(reachable(roots, lambda x: self.folded.get(x.serial, x.operands)))
        if count > MAX_TRACED_VALUES:
            raise InvalidArgument(
                f"foreach: {count} traced values are over the limit of {MAX_TRACED_VALUES}; a "
                "Python loop in the function is unrolled"
            )


class CallState:
    """Slices reach their data only through this, so `close` takes it away from all of them.

    A view kernel runs with no executor.
    """

    def __init__(self, kernel: str, executor: Executor | None) -> None:
        self.kernel = kernel
        self.is_open = True
        self.expression: TracedExpression | None = None
        self.arguments: dict[str, Argument] = {}
        # The outputs whose memory is still uninitialised, each with a function that zeroes a part.
        self.blank: dict[Argument, Callable[[tuple[slice, ...]], None]] = {}
        # The outputs that were blank until a write covered part of them. The rest got zeros.
        self.padded: set[Argument] = set()
        self.written: set[str] = set()
        # Set when a loop that overwrites values reads out of range. The call then fails, even if
        # the kernel catches the error.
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
        self.is_open, self.expression, self._executor = False, None, None
        self.arguments.clear()
        self.blank.clear()
        self.padded.clear()
        for loan in loans:
            loan.end()

    def array(self, storage: Storage, layout: Layout) -> Any:
        """The back end's own view of those elements."""
        executor = self.executor
        if isinstance(executor, CpuExecutor):  # NumPy checks the bounds, and far more quickly.
            return strided_view(executor.read(storage), *layout)
        return executor.session.view(executor.read(storage), *layout)

    def zero(self, storage: Storage, layout: Layout) -> None:
        if isinstance(self.executor, CpuExecutor):
            self.array(storage, layout)[...] = 0
        else:
            self.executor.session.assign(self.array(storage, layout), False)

    def lend(self, place: Place, writable: bool) -> Any:
        """A NumPy or CuPy view. If the kernel keeps it, `close` cuts it off from the tensor."""
        loan = loans_for(self.executor, [new_view(place.storage, place.layout)], [writable])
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
        if self.expression is not None:
            raise InvalidArgument("foreach cannot be called inside another foreach")
        self.expression = expression = TracedExpression(shape)
        try:
            body(tuple([Axis(expression.owner, axis) for axis in range(len(shape))]))
        finally:
            self.expression = None
        if not all(shape):
            return
        expression.require_within_limit()
        loops, layouts = lower(
            expression.owner, shape, expression.writes, expression.own_writes, self.array
        )
        written = [self.arguments[write.place.argument] for write in expression.own_writes]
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
        """Wraps the writes to those parts, and zeroes the rest of each blank output among them.

        The rim around a box is zeroed last, so that the loop touches new pages first, in order.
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
    """Subscripts that cover what `part` leaves of `whole`, or None if `part` is no box in it."""
    if part is None or len(part.shape) != len(whole.shape) or not whole.is_compact:
        return None
    starts = map(int, np.unravel_index(part.offset - whole.offset, whole.shape))
    box = tuple(range(start, start + n) for start, n in zip(starts, part.shape, strict=True))
    for inner, stride, length, due in zip(box, part.strides, *whole[:2], strict=True):
        if inner.stop > length or (len(inner) > 1 and stride != due):
            return None
    sides = rim(tuple(map(range, whole.shape)), box)
    return [tuple(slice(each.start, each.stop) for each in side) for side in sides]
