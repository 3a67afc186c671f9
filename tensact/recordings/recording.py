"""Recording: the handle to a recorded function, which sends all its ops as one message."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensact.actors.session.messages import RunProgram
from tensact.numpy_api.ufuncs import call_ufunc
from tensact.recordings import assumptions, nesting
from tensact.recordings.assumptions import Assumption
from tensact.recordings.outer_state import checked_trace
from tensact.recordings.recorder import Recorder, recorder_of, stand_in
from tensact.recordings.traces import Trace, outline_of_value
from tensact.sender import BaseTensor, Sender, check_writable, is_scalar, ref_of, sender_of
from tensact.tensors import foreign
from tensact.tensors.errors import (
    DTypeMismatch,
    InvalidArgument,
    NumberOutOfRange,
    ShapeMismatch,
)
from tensact.tensors.failure import stand_in_failure
from tensact.tensors.host import host_array
from tensact.tensors.input_numbers import NUMBER_TYPES, Formulas, InputNumber, applied, example_of
from tensact.tensors.layout import Layout
from tensact.tensors.program import Sent, placed_in, program_of
from tensact.tensors.spec import Spec, spec_of
from tensact.tensors.storage import Ref, Storage, View, new_storage, storage_of

_WIDER_NUMBERS = {int: (bool,), float: (bool, int), complex: (bool, int, float)}


class _Fixed(NamedTuple):
    """An argument or a result that is no tensor and no input number, such as a string."""

    value: Any


class _Result(NamedTuple):
    """A tensor that the function returned: one of the call's new storages, or of its inputs."""

    is_new: bool
    index_: int
    layout: Layout | None


def _is_array(value: Any) -> bool:
    return isinstance(value, BaseTensor | np.ndarray) or foreign.is_torch_tensor(value)


class Recording:
    """Made by `Session.record`. Call it as you would the function, from any thread."""

    def __init__(self, sender: Sender[Any], fn: Callable[..., Any], args: Sequence[Any]) -> None:
        if not callable(fn):
            raise InvalidArgument(f"record: {type(fn).__name__} is not callable")
        self._sender, self._session = sender, sender.session()
        self._name = str(getattr(fn, "__name__", type(fn).__name__))
        given: list[Any] = []
        self._form = nesting.flatten(tuple(args), given)
        self._is_flat = self._form is not None and not any(self._form[2])
        # For each leaf of the arguments: a tensor's spec, a number's type, or a fixed value.
        self._parameters: list[Spec | type | _Fixed] = list(map(self._parameter, given))
        roots = [fn, *(x.value for x in self._parameters if isinstance(x, _Fixed))]
        record = partial(self._record, fn, given)
        checked_trace(f"record: {self._name!r}", record, roots, sender.tensor_type)

    def _record(self, fn: Callable[..., Any], given: list[Any]) -> Trace:
        sender, start = self._sender, self._sender.mailbox.sent_ops
        stand_ins = list(map(self._stand_in, given, self._parameters))
        recorder, results = Recorder(sender), []  # type: ignore[var-annotated]

        def run() -> dict[int, Ref]:
            returned = fn(*(nested := nesting.rebuild(self._form, iter(stand_ins))))
            self._returns = nesting.flatten(returned, results)
            self._refuse_lost_changes(nested, [*stand_ins, *results])
            return {
                at: sender.readable(x, "record")
                for at, x in enumerate(results)
                if isinstance(x, BaseTensor)
            }

        with assumptions.collected() as assumed:
            refs = recorder.listen(run)
        arguments = [storage_of(ref_of(x)) for x in stand_ins if isinstance(x, BaseTensor)]
        kept = list(map(storage_of, refs.values()))
        made = {storage for step in recorder.sent for storage in step.made}
        first = [*arguments, *(storage for storage in kept if storage not in made)]
        self._program, inputs, numbers, buffers = program_of(recorder.sent, first, kept)
        self._closed_over = inputs[len(arguments) :]
        self._specs = [self._program.specs[buffer] for buffer in self._program.kept]
        self._frozen = [
            at for at, x in enumerate(dict.fromkeys(x for x in kept if x in made)) if x.frozen
        ]
        self._assumed = self._binding(
            assumed, len(arguments), buffers, recorder.sent, [*refs.values()]
        )
        self._number_count = len(numbers)
        self._results: list[Any] = []
        for at, x in enumerate(results):
            if at in refs:
                self._results.append(self._result(refs[at], buffers[storage_of(refs[at])]))
            elif isinstance(x, InputNumber):
                self._results.append(len(numbers))
                numbers.append(x)
            else:
                self._results.append(_Fixed(x))
        self._formulas = Formulas([x for x in stand_ins if isinstance(x, InputNumber)], numbers)
        # Whether it uses another recording's stand-ins, and so can be called only within that.
        self._is_inner = self._formulas.is_open or any(
            x.failure is stand_in_failure() for x in self._closed_over
        )
        self._fixed_numbers = numbers
        self._gives_one = self._returns is None and self._results == [_Result(True, 0, None)]
        values = [outline_of_value(x.value) if type(x) is _Fixed else x for x in self._results]
        returned = self._returns, values
        return Trace(self._program, self._closed_over, numbers, self._formulas, start, returned)

    def _binding(
        self,
        assumed: list[Assumption],
        arguments: int,
        buffers: dict[Storage, int],
        sent: Sequence[Sent],
        returned: Sequence[Ref],
    ) -> list[tuple[int, Assumption, bool]]:
        """Each assumption on an argument, with its position and whether writing that shows it."""
        program, binding = self._program, []
        written = {buffer for step in program.steps for buffer, _ in step.written}
        places = [(buffers[storage_of(x)], getattr(x, "layout", None)) for x in returned]
        later = assumptions.used_after_a_write(program, places) if assumed else set()
        pins = assumptions.pins_after_a_write(program, sent, returned) if assumed else None
        for each in assumed:
            if (at := buffers.get(storage_of(each.source), arguments)) < arguments:
                result = None if each.result is None else buffers.get(each.result)
                is_written_copy = result != at and result in written
                shown = each._replace(result=None) if is_written_copy else each
                is_over = pins is not None and each.pin is not None and id(each.pin) not in pins
                binding.append((at, shown, result in later and not is_over))
        return binding

    def __repr__(self) -> str:
        return f"Recording({self._name!r}, {len(self._program.steps)} ops, {self._session!r})"

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(f"{self!r} is a handle; record the function again on that session")

    def _refuse_lost_changes(self, args: Any, known: list[Any]) -> None:
        """The function had copies of the lists and dicts, so no caller sees what it put there."""
        leaves: list[Any] = []
        form, ids = nesting.flatten(args, leaves), set(map(id, known))
        for x, name in zip(leaves, nesting.leaf_names(form, "args"), strict=True):
            if isinstance(x, BaseTensor | InputNumber) and id(x) not in ids:
                raise InvalidArgument(
                    f"record: {self._name!r} sets {name}, which a call would not do; return that "
                    "value, or write into the tensor with [...] ="
                )

    def _parameter(self, value: Any) -> Spec | type | _Fixed:
        if isinstance(value, BaseTensor):
            is_plain = sender_of(value) is not self._sender or is_scalar(value)
            ref = self._sender.own("record", value) if is_plain else None
            return spec_of(value.shape, value.dtype) if ref is None else ref.spec
        if _is_array(value):
            array = host_array("record", value)
            return spec_of(array.shape, array.dtype)
        number = example_of(value)
        if not isinstance(number, NUMBER_TYPES):
            return _Fixed(value)
        plain = (
            kind for kind in (np.generic, bool, int, float, complex) if isinstance(number, kind)
        )
        return type(number) if (kind := next(plain)) is np.generic else kind

    def _stand_in(self, value: Any, parameter: Spec | type | _Fixed) -> Any:
        if isinstance(parameter, Spec):
            return self._sender.handle(stand_in(parameter))
        if isinstance(parameter, _Fixed):
            return value
        example = example_of(value)
        return InputNumber(parameter(example), partial(call_ufunc, self._session))

    def _result(self, ref: Ref, buffer: int) -> _Result:
        layout, program = ref.layout if isinstance(ref, View) else None, self._program
        if buffer < program.inputs:
            return _Result(False, buffer, layout)
        return _Result(True, program.kept.index(buffer), layout)

    def __call__(self, *args: Any) -> Any:
        sender, program = self._sender, self._program
        leaves: Sequence[Any] = args
        if not self._is_flat or len(args) != len(self._parameters):
            leaves = self._leaves(args)
        inputs: list[Any] = []
        numbers: list[Any] = []
        cost = program.cost
        for at, parameter in enumerate(self._parameters):
            value = leaves[at]
            if (ref := sender.view_behind(value)) is not None and ref.spec is parameter:
                inputs.append(ref)
            elif type(value) is parameter:
                numbers.append(value)
            else:
                cost += self._take_unusual(at, value, inputs, numbers)
        inputs += self._closed_over
        for at in program.written:
            check_writable(f"recording {self._name!r}", inputs[at])
        if self._assumed:
            self._check_strides(inputs)
        if numbers or self._is_inner:
            numbers = self._computed(numbers)
            sent = numbers[: self._number_count]
        else:
            numbers = sent = self._fixed_numbers
        targets = (
            [new_storage(self._specs[0])]
            if self._gives_one
            else list(map(new_storage, self._specs))
        )
        message = RunProgram(self._name, program, inputs, sent, targets, cost)
        ticket = sender.mailbox.send(message, cost)
        for storage in targets:
            storage.ticket = ticket
        for at in program.written:
            storage_of(inputs[at]).note_write(ticket)
        for at in self._frozen:
            sender.freeze(targets[at])
        if self._gives_one:
            return sender.handle(targets[0])
        results = [self._returned(x, inputs, numbers, targets) for x in self._results]
        return nesting.rebuild(self._returns, iter(results))

    def _check_strides(self, inputs: list[Any]) -> None:
        """Refuse a call that would not do what the function does with these arguments."""
        written = {storage_of(inputs[at]) for at in self._program.written}
        is_inner = recorder_of(self._sender.mailbox) is not None
        for at, assumption, is_used_later in self._assumed:
            ref = inputs[at]
            if type(ref) is not View and not (is_inner and type(ref) is Storage):
                continue
            shows = assumption.result is None or (is_used_later and storage_of(ref) in written)
            if (source := assumption.source_in(ref)) is not None:
                # The recording that this call is part of assumes the same.
                result = None if shows else source
                assumptions.assume(
                    assumption.what, source, assumption.question, result, is_new=False
                )
            elif shows:
                raise InvalidArgument(
                    f"recording {self._name!r}: its {assumption.what} was recorded for a compact "
                    f"{ref.spec} argument, and would act differently with these strides; pass a "
                    "compact tensor, such as x.copy()"
                )

    def _leaves(self, args: Sequence[Any]) -> list[Any]:
        leaves: list[Any] = []
        if not nesting.flatten_as(self._form, args, leaves):
            given, recorded = map(nesting.outline, (nesting.flatten(args, []), self._form))
            raise InvalidArgument(
                f"recording {self._name!r}: the arguments are {given}, but it takes {recorded}"
            )
        return leaves

    def _take_unusual(self, at: int, value: Any, inputs: list[Any], numbers: list[Any]) -> int:
        """Check and add one argument. Gives the bytes that it adds to the message."""
        parameter = self._parameters[at]

        def refuse(kind: type[Exception], given: object, recorded: object) -> NoReturn:
            name = nesting.leaf_names(self._form, "args")[at]
            raise kind(
                f"recording {self._name!r}: {name} is {given}, but {recorded} was recorded; "
                "record the function again for these arguments"
            )

        if isinstance(parameter, _Fixed):
            fixed = parameter.value
            if value is not fixed and (
                type(value) is not type(fixed) or (value == fixed) is not True
            ):
                refuse(InvalidArgument, repr(value), repr(fixed))
            return 0
        if isinstance(parameter, type):
            kind = type(example_of(value))
            fitting = (parameter, *_WIDER_NUMBERS.get(parameter, ()))
            is_whole = issubclass(kind, np.integer) and int in fitting
            is_python = issubclass(parameter, np.inexact) and kind in (int, float)
            if not (issubclass(kind, fitting) or is_whole or is_python):
                refuse(DTypeMismatch, f"of type {kind.__name__}", parameter.__name__)
            numbers.append(applied(parameter, value))
            return 0
        if not _is_array(value):
            refuse(InvalidArgument, f"of type {type(value).__name__}", f"a tensor of {parameter}")
        what, is_written = f"recording {self._name!r}", len(inputs) in self._program.written
        if not isinstance(value, BaseTensor):
            value = host_array(what, value)
        if (value.shape, value.dtype) != (parameter.shape, parameter.dtype):
            kind = ShapeMismatch if value.shape != parameter.shape else DTypeMismatch
            refuse(kind, spec_of(value.shape, value.dtype), parameter)
        if isinstance(value, BaseTensor):
            sender = self._sender
            if is_written and is_scalar(value):  # As in NumPy, a scalar never changes.
                sender.own(what, value)
                value = self._session.copy(value)
            inputs.append(sender.own(what, value) if is_written else sender.readable(value, what))
            return 0
        if is_written:
            raise InvalidArgument(f"{what}: it writes this argument, which must be a Tensor")
        if any(type(x) is _Result and x[:2] == (False, len(inputs)) for x in self._results):
            inputs.append(ref_of(self._session.tensor(value)))
            return 0
        inputs.append(self._sender.staged(value, value.dtype))
        return parameter.nbytes

    def _computed(self, numbers: list[Any]) -> list[Any]:
        is_symbolic = self._is_inner or InputNumber in map(type, numbers)
        if is_symbolic and recorder_of(self._sender.mailbox) is None:
            raise stand_in_failure().copy()
        try:
            return self._formulas(numbers, is_symbolic)
        except OverflowError:
            raise NumberOutOfRange(
                f"recording {self._name!r}: with {numbers}, a number is out of range for its dtype"
            ) from None

    def _returned(
        self, result: Any, inputs: list[Any], numbers: list[Any], targets: list[Storage]
    ) -> Any:
        if type(result) is int:
            return numbers[result]
        if type(result) is _Fixed:
            return result.value.copy() if isinstance(result.value, np.ndarray) else result.value
        sender, (is_new, index, layout) = self._sender, result
        whole = (targets if is_new else inputs)[index]
        ref = placed_in(whole, layout)
        if ref is None:  # A reshape of an argument that is not compact is a copy.
            ref = placed_in(ref_of(self._session.copy(sender.handle(whole))), layout)
        assert ref is not None
        return sender.handle(ref)
