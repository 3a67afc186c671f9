"""Vector passes over one row, for compiled code. Importing this module imports Numba.

Each is called with the row's length, then a tuple of rows as (flat array, start), then a tuple of
floats. Sums are float64, and their order depends only on the length.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from numba import types
from numba.extending import intrinsic

from tensact.backends.cpu.generator.lanes import Lanes
from tensact.backends.cpu.row_sweeps import Place, Variable, sweep

_LANES = 8


def _row_pass(results: int) -> Callable[[Callable[..., Sequence[Lanes]]], Any]:
    """For `formula(length, lane count, *rows, *floats)`, which gives that many float64s."""

    def decorate(formula: Callable[..., Sequence[Lanes]]) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            length, rows, floats = arguments
            length, operands = Lanes(builder, length), []
            for at, (array_type, _) in enumerate(signature.args[1]):
                array, start = (builder.extract_value(rows, [at, field]) for field in (0, 1))
                data = context.make_array(array_type)(context, builder, array).data
                operands.append(builder.gep(data, [start]))
            for at in range(len(signature.args[2])):
                operands.append(Lanes(builder, builder.extract_value(floats, at)))
            zero = Lanes(builder, context.get_constant(types.float64, 0))
            outputs = [Variable(zero) for _ in range(results)]
            with builder.if_else((length < _LANES).value) as branches:
                for branch, count in zip(branches, (1, _LANES), strict=True):
                    with branch:
                        values = formula(length, count, *operands)
                        for output, value in zip(outputs, values, strict=True):
                            output.set(value)
            values = [output.get().value for output in outputs]
            return context.make_tuple(builder, signature.return_type, values)

        def typed(typing_context: Any, length: Any, rows: Any, floats: Any) -> Any:
            return types.Tuple([types.float64] * results)(types.intp, rows, floats), build

        typed.__name__ = typed.__qualname__ = formula.__name__
        return intrinsic(typed)

    return decorate


@_row_pass(0)
def subtract_peak(length: Lanes, count: int, x: Any, out: Any) -> Sequence[Lanes]:
    """out = x - max(x). A NaN need not win, as it spoils the row's sum in any case."""
    peaks = Variable(Place(length.like(0), count).load(x))
    for place in sweep(length, count):
        peaks.set(peaks.get().at_least(place.load(x)))
    peak = peaks.get().folded(Lanes.at_least)
    for place in sweep(length, count):
        place.store(out, place.load(x) - peak)
    return ()


@_row_pass(1)
def total(length: Lanes, count: int, x: Any) -> Sequence[Lanes]:
    sums = Variable(Place(length.like(0), count).load(x).resized(8).like(0))
    for place in sweep(length, count):
        sums.set(sums.get() + place.once(place.load(x), 0).resized(8))
    return (sums.get().folded(operator.add),)


@_row_pass(0)
def scale(length: Lanes, count: int, x: Any, factor: Lanes) -> Sequence[Lanes]:
    """In place."""
    # Read before the store that it overlaps, which the load would otherwise have to wait for.
    end = Place(length - count, count)
    last = end.load(x)
    factor = factor.resized(last.itemsize)
    for place in sweep(length & -count, count):
        place.store(x, place.load(x) * factor)
    end.store(x, last * factor)
    return ()


@_row_pass(2)
def moments(length: Lanes, count: int, x: Any, origin: Lanes) -> Sequence[Lanes]:
    """The sums of x - origin and of its square."""
    sums, squares = (Variable(origin.like(0).repeated(count)) for _ in range(2))
    for place in sweep(length, count):
        deviation = place.once(place.load(x).resized(8) - origin, 0)
        sums.set(sums.get() + deviation)
        squares.set(squares.get() + deviation * deviation)
    return sums.get().folded(operator.add), squares.get().folded(operator.add)


@_row_pass(0)
def standardize(
    length: Lanes, count: int, x: Any, weight: Any, bias: Any, out: Any, *floats: Lanes
) -> Sequence[Lanes]:
    """out = (x - origin - offset) * factor * weight + bias, where x's dtype holds `origin`."""
    for place in sweep(length, count):
        value = place.load(x)
        origin, offset, factor = (number.resized(value.itemsize) for number in floats)
        value = (value - origin - offset) * factor
        place.store(out, value.multiply_add(place.load(weight), place.load(bias)))
    return ()
