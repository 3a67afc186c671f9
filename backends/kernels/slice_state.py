"""What lies behind a `ManagedTensorSlice`, and how `foreach` reads and writes through it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from tensact.backends.kernels import hooks, subscripts
from tensact.backends.kernels.call_state import Argument, CallState
from tensact.backends.kernels.lowering import Write
from tensact.backends.kernels.specs import IOSpec, StaticTensorSpec
from tensact.backends.loops.traced import Place, Traced, as_dtype
from tensact.tensors.dtypes import DType
from tensact.tensors.errors import InvalidArgument, RuntimeStateError
from tensact.tensors.layout import Layout, broadcast
from tensact.tensors.storage import Ref, layout_of, storage_of


class SliceState(NamedTuple):
    """Some elements of one argument. It holds no storage, so a kept slice keeps no memory alive."""

    call: CallState
    name: str
    io_spec: IOSpec
    declared: StaticTensorSpec
    dtype: DType
    layout: Layout
    hook: Any
    # The view rules, each with its parameter, that lead here from the whole argument.
    path: tuple[tuple[Callable[..., Any], Any], ...] = ()

    def refuse(self, reason: str) -> NoReturn:
        self.argument()
        raise InvalidArgument(f"argument {self.name!r} {reason}")

    def argument(self) -> Argument:
        """Raises if the kernel has returned."""
        if not self.call.is_open:
            raise RuntimeStateError(
                f"argument {self.name!r} of kernel {self.call.kernel!r} was used after that "
                "kernel returned"
            )
        return self.call.arguments[self.name]

    def require_readable(self) -> Argument:
        argument, expression = self.argument(), self.call.expression
        if not self.io_spec.readable:
            self.refuse("is an output, and cannot be read")
        if argument.aliases:
            pending = expression.own_writes if expression else ()
            written = self.call.written.union(write.place.argument for write in pending)
            for alias in written.intersection(argument.aliases):
                self.refuse(f"is read after the same tensor was written as {alias!r}")
        return argument

    def require_writable(self) -> Argument:
        if not self.io_spec.mut:
            self.refuse("is an input, and cannot be written")
        return self.argument()

    def place(self, other: Ref | None = None) -> Place:
        """This slice's elements, or the matching ones of a tensor that fusion has folded in."""
        argument = self.argument()
        if other is None:
            return Place(self.name, argument.storage, self.layout)
        matching = broadcast(layout_of(other), argument.layout.shape)
        for rule, parameter in self.path:
            matching = rule(matching, parameter)
        return Place(self.name, storage_of(other), matching)

    def viewed(self, rule: Callable[..., Layout | None], parameter: Any) -> "SliceState":
        self.argument()
        if self.hook is not None:
            self.refuse("has a fusion, so it takes only an element's index; slice it first")
        try:
            layout = rule(self.layout, parameter)
        except InvalidArgument as error:
            raise type(error)(f"argument {self.name!r}: {error}") from None
        if layout is None:
            self.refuse(f"cannot be reshaped to {parameter} without a copy")
        return self._replace(layout=layout, path=(*self.path, (rule, parameter)))

    def read(self, indices: tuple[Traced, ...]) -> Traced:
        """Trace a read: through the hook, or else through a fold, or else from the storage."""
        argument, hook = self.require_readable(), self.hook
        if hook is not None:
            method = hook.load if hooks.protocol_of(hook) is hooks.InputFusion else hook.compute
            value = method(subscripts.as_index(indices))
            return _as_traced(f"the fusion of {self.name!r}", value, self.dtype)
        if argument.fold is None:
            return self._read_at(indices, None)
        folded: Traced = argument.fold(partial(self._read_at, indices))
        assert self.call.expression is not None
        self.call.expression.folded[folded.serial] = indices
        return folded

    def _read_at(self, indices: Sequence[Traced], other: Ref | None) -> Traced:
        assert self.call.expression is not None
        return self.call.expression.read(self.place(other), indices)

    def write(self, indices: tuple[Traced, ...], value: Any) -> None:
        """Trace a write: first through any hook, and then through a fold or to the storage."""
        argument, hook, expression = self.require_writable(), self.hook, self.call.expression
        assert expression is not None
        what = f"argument {self.name!r}"
        if hook is not None:
            protocol, index = hooks.protocol_of(hook), subscripts.as_index(indices)
            if protocol is hooks.ElementwiseFusion:
                value = hook.compute(index)
            elif protocol is hooks.ComputeOutputFusion:
                value = hook.compute(index, _as_traced(what, value, self.dtype))
            else:
                hook.store(index, _as_traced(what, value, self.dtype))
                return

        def write_at(other: Ref | None, stored: Traced) -> None:
            expression.writes.append(Write(self.place(other), indices, stored))

        value = as_dtype(what, value, self.dtype)
        expression.own_writes.append(Write(self.place(), indices, value))
        if argument.fold is None:
            write_at(None, value)
        else:
            argument.fold(value, partial(self._read_at, indices), write_at)


def _as_traced(what: str, value: Any, dtype: DType) -> Traced:
    """A traced value keeps its dtype, and a number takes this one."""
    return value if isinstance(value, Traced) else as_dtype(what, value, dtype)
