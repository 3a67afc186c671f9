"""`s.while_loop`: a loop whose test and body are recorded once, and repeated on the session."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensact.numpy_api.creation import as_tensor
from tensact.recordings import nesting
from tensact.recordings.outer_state import checked_trace
from tensact.recordings.recorder import Recorder, recorder_of
from tensact.recordings.recording import Recording
from tensact.recordings.traces import Trace
from tensact.sender import BaseSession, BaseTensor, ref_of, sender_of
from tensact.tensors import dtypes, ops
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch
from tensact.tensors.input_numbers import Formulas, example_of
from tensact.tensors.program import Nested, program_of
from tensact.tensors.storage import storage_of


def while_loop(
    s: BaseSession[Any], cond: Callable[[Any], Any], body: Callable[[Any], Any], state: Any
) -> Any:
    sender = sender_of(s)
    if not callable(cond) or not callable(body):
        raise InvalidArgument("while_loop: cond and body must be functions of the state")
    outer = recorder_of(sender.mailbox)
    if outer is None:

        def while_loop(state: Any) -> Any:
            return s.while_loop(cond, body, state)  # type: ignore[attr-defined]

        return Recording(sender, while_loop, [state])(state)
    leaves: list[Any] = []
    form = nesting.flatten(state, leaves)
    names = nesting.leaf_names(form, "state")
    carried = [s.copy(_as_tensor(s, x, name)) for x, name in zip(leaves, names, strict=True)]
    state = nesting.rebuild(form, iter(carried))
    ask = partial(_flag, s, cond)
    vars(ask)["__name__"] = "cond"
    test = Recording(sender, ask, [state])
    flag = s.copy(test(state))

    def iterate() -> None:
        results: list[Any] = []
        if (returned := body(nesting.rebuild(form, iter(carried)))) is None:
            raise InvalidArgument("while_loop: body gives None; return the new state")
        if not nesting.flatten_as(form, returned, results):
            given, due = map(nesting.outline, (nesting.flatten(returned, []), form))
            raise InvalidArgument(f"while_loop: body gives {given}, but the state is {due}")
        _carry(s, carried, results, names)
        sender.apply(ops.ASSIGN, (flag, test(state)))

    def record() -> Trace:
        inner, start = Recorder(sender), sender.mailbox.sent_ops
        inner.listen(iterate)
        program, inputs, numbers, _ = program_of(inner.sent, [storage_of(ref_of(flag))], ())
        return Trace(program, inputs, numbers, Formulas((), numbers), start)

    trace = checked_trace("while_loop: body", record, [body, cond], sender.tensor_type)
    outer.add(Nested(trace.program, repeats=True), [*trace.closed_over, *trace.numbers], ())
    return state


def _as_tensor(s: BaseSession[Any], value: Any, name: str, dtype: Any = None) -> Any:
    try:
        return as_tensor(s, value, dtype)
    except DTypeMismatch as error:
        raise DTypeMismatch(f"while_loop: {name} must be a tensor or a number: {error}") from None


def _flag(s: BaseSession[Any], cond: Callable[[Any], Any], state: Any) -> Any:
    x = _as_tensor(s, cond(state), "what cond gives")
    if x.size != 1:
        raise ShapeMismatch(f"while_loop: cond gives shape {x.shape}; reduce it with any or all")
    return s.reshape(x if x.dtype == dtypes.BOOL else s.not_equal(x, 0), ())


def _carry(s: BaseSession[Any], carried: list[Any], results: list[Any], names: list[str]) -> None:
    """Replace each of the state's tensors, as if all at once."""
    sender, own = sender_of(s), {storage_of(ref_of(x)) for x in carried}
    updates = []
    for old, new, name in zip(carried, results, names, strict=True):
        weak = dtypes.PYTHON_DTYPES.get(type(example_of(new)))
        dtype = None if weak is None else dtypes.promote_weak(old.dtype, weak)
        new = new if isinstance(new, BaseTensor) else _as_tensor(s, new, name, dtype)
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            kind = ShapeMismatch if new.shape != old.shape else DTypeMismatch
            raise kind(
                f"while_loop: body makes {name} {new.dtype}{list(new.shape)}, but it starts as "
                f"{old.dtype}{list(old.shape)}; start it as what it becomes"
            )
        ref = sender.readable(new, "while_loop")
        if ref is not ref_of(old):
            new = sender.handle(ref)
            updates.append((old, s.copy(new) if storage_of(ref) in own else new))
    for old, new in updates:
        sender.apply(ops.ASSIGN, (old, new))
