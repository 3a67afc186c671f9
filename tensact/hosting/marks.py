"""`@ta.batched`."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from tensact.actors.hosting.members import is_generator, mark_batched
from tensact.actors.session.batches import BatchRule
from tensact.tensors.errors import InvalidArgument

Method = TypeVar("Method", bound=Callable[..., Any])


@overload
def batched(method: Method, /) -> Method: ...
@overload
def batched(*, max_batch_size: int = ..., max_delay: float = ...) -> Callable[[Method], Method]: ...
def batched(method: Any = None, /, *, max_batch_size: int = 32, max_delay: float = 0.002) -> Any:
    """Mark a hosted method that takes a list of requests, and gives a result for each.

    Each caller passes one request, and may add `timeout=`. A batch starts once `max_batch_size`
    requests wait, or the oldest has waited `max_delay` seconds. A batch that fails is run again in
    halves, so the method must be safe to repeat.

    >>> class Doubler:
    ...     @ta.batched(max_batch_size=8)
    ...     def double(self, requests):
    ...         return [2 * x for x in requests]
    >>> device.host(lambda s: Doubler()).double(21).result()
    42
    """
    rule = BatchRule.checked("batched", max_batch_size, max_delay)

    def mark(method: Method) -> Method:
        function = getattr(method, "__func__", method)  # That of a static or a class method.
        if not callable(function):
            raise InvalidArgument(f"batched: {method!r} is no method; give the options by keyword")
        if is_generator(function):
            raise InvalidArgument("batched: a generator streams, and so cannot take a batch")
        mark_batched(function, rule)
        return method

    return mark if method is None else mark(method)
