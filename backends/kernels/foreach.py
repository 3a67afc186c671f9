"""`foreach`: a function of the index, traced into one loop."""

from collections.abc import Callable
from typing import Any

from tensact.backends.kernels import hooks, subscripts
from tensact.backends.kernels.slices import ManagedTensorSlice
from tensact.backends.kernels.traced import Traced
from tensact.tensors.errors import InvalidArgument


def foreach(func: Callable[..., Any] | hooks.ElementwiseFusion, out: ManagedTensorSlice) -> None:
    """Store `func(index)` at every index of `out`. `func` is traced once, and becomes one loop.

    The index is a tuple, which at rank 1 is also an integer; or `func` takes one argument an axis.
    It may write other slices too, and then need not return a value.
    """
    if not isinstance(out, ManagedTensorSlice):
        raise InvalidArgument(f"foreach: out must be a kernel's slice, not {type(out).__name__}")
    out._writable()
    function: Any = getattr(func, "compute", func)
    if not callable(function):
        raise InvalidArgument(f"foreach: {type(func).__name__} is not callable")
    count, frame = hooks.required_arguments(function), out._frame
    if count not in (None, 1, out.rank):
        raise InvalidArgument(
            f"foreach: the function takes {count} indices, but argument {out._name!r} has shape "
            f"{out.shape}"
        )

    def body(index: tuple[Traced, ...]) -> None:
        value = function(subscripts.as_index(index)) if count == 1 else function(*index)
        assert frame.trace is not None
        if value is not None or not frame.trace.writes:
            out._write(index, value)

    frame.loop(out.shape, body)
