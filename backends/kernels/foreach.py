"""`foreach`: a function of the index, traced into one loop."""

from collections.abc import Callable
from typing import Any

from tensact.backends.kernels import hooks, subscripts
from tensact.backends.kernels.slices import ManagedTensorSlice, state_of
from tensact.backends.loops.traced import Traced
from tensact.tensors.errors import InvalidArgument


def foreach(func: Callable[..., Any] | hooks.ElementwiseFusion, out: ManagedTensorSlice) -> None:
    """Store `func(index)` at every index of `out`. `func` is traced once, and becomes one loop.

    The index is a tuple, which at rank 1 is also an integer; or `func` takes one argument an axis.
    It may write other slices too, and then need not return a value.
    """
    if not isinstance(out, ManagedTensorSlice):
        raise InvalidArgument(f"foreach: out must be a kernel's slice, not {type(out).__name__}")
    target = state_of(out)
    target.require_writable()
    function: Any = getattr(func, "compute", func)
    if not callable(function):
        raise InvalidArgument(f"foreach: {type(func).__name__} is not callable")
    count, call = hooks.required_arguments(function), target.call
    if count not in (None, 1, out.rank):
        raise InvalidArgument(
            f"foreach: the function takes {count} indices, but argument {target.name!r} has shape "
            f"{out.shape}"
        )

    def body(index: tuple[Traced, ...]) -> None:
        value = function(subscripts.as_index(index)) if count == 1 else function(*index)
        assert call.expression is not None
        if value is not None or not call.expression.writes:
            target.write(index, value)

    call.loop(out.shape, body)
