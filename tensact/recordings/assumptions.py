"""What a recording has assumed about its arguments' strides.

A stand-in is compact. Most ops mean the same for any strides, but a few look at them, as `reshape`
does to choose between a view and a copy. A call is checked against each such choice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

from tensact.tensors.layout import Layout
from tensact.tensors.plan import Plan
from tensact.tensors.program import Nested, Place, Program, Sent, placed_in
from tensact.tensors.storage import Ref, Storage, View, layout_of, storage_of


class Assumption(NamedTuple):
    what: str
    source: Ref
    question: Callable[[Layout], object]
    # The view or copy that was chosen. The choice then shows only if this or `source` is written.
    # None if it shows in any case.
    result: Storage | None
    # The pin that the chosen view, and each view of that, holds. None if they were not followed.
    pin: object = None

    def source_in(self, argument: Ref) -> Ref | None:
        """`source`, with `argument` in place of the stand-in. None if the answer then differs."""
        layout = self.source.layout if isinstance(self.source, View) else None
        source = placed_in(argument, layout)
        if source is None:
            return None
        is_same = self.question(layout_of(source)) == self.question(layout_of(self.source))
        return source if is_same else None


_open: ContextVar[tuple[list[Assumption], ...]] = ContextVar("assumptions", default=())


@contextmanager
def collected() -> Iterator[list[Assumption]]:
    found: list[Assumption] = []
    token = _open.set((*_open.get(), found))
    try:
        yield found
    finally:
        _open.reset(token)


def assume(
    what: str,
    source: Ref,
    question: Callable[[Layout], object],
    result: Ref | None = None,
    *,
    is_new: bool = True,
) -> None:
    """Tell any open recording that `what` depends on this question about `source`.

    `is_new` says that no view of `result` exists yet.
    """
    if not (recordings := _open.get()):
        return
    pin = None
    if is_new and isinstance(result, View) and result.storage is storage_of(source):
        pin = result.pin = [result.pin]
    chosen = None if result is None else storage_of(result)
    for found in recordings:
        found.append(Assumption(what, source, question, chosen, pin))


def pins_after_a_write(
    program: Program, sent: Sequence[Sent], returned: Iterable[Ref]
) -> set[int] | None:
    """The ids of the pins of the views that are written, or used once an input has been.

    None if a nested program hides some of those uses.
    """
    refs, has_written = list(returned), False
    for step, (_, operands, _) in zip(program.steps, sent, strict=True):
        writes = any(buffer < program.inputs for buffer, _ in step.written)
        if (has_written or writes) and not isinstance(step.action, Plan):
            return None
        if has_written:
            refs += operands
        elif writes:
            refs.append(operands[cast(Plan, step.action).destination or 0])
        has_written = has_written or writes
    pins = set()
    for ref in refs:
        pin: Any = ref.pin if isinstance(ref, View) else None
        while pin is not None:
            pins.add(id(pin))
            pin = pin[0]
    return pins


def used_after_a_write(program: Program, returned: Iterable[Place]) -> set[int]:
    """The buffers that may stand for a reshape once the program has begun to write its inputs.

    An input that is used whole from then on, as in `x += x.reshape(-1).sum()`, is not among them.
    """
    places, has_written = list(returned), False
    for step in program.steps:
        has_written = has_written or any(buffer < program.inputs for buffer, _ in step.written)
        if has_written and isinstance(step.action, Nested):
            return set(range(len(program.specs)))
        if has_written:
            places += step.places
    return {buffer for buffer, layout in places if layout is not None or buffer >= program.inputs}


def is_compact(layout: Layout) -> bool:
    return layout.is_compact
