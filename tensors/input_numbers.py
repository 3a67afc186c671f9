"""Stand-ins for the numbers that a recording takes, and for what its function computes from them.

Arithmetic on them is noted, and Python does it again on the caller's thread at each call.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tensact.tensors.errors import DTypeMismatch, InvalidArgument

_serials = itertools.count()
NUMBER_TYPES = (bool, int, float, complex, np.number, np.bool_)


class NumberIsInput(InvalidArgument):
    """An input number was used where its value is needed at once."""


def _operators(function: Callable[..., Any]) -> tuple[Any, Any]:
    def method(self: "InputNumber", *other: Any) -> Any:
        is_known = all(isinstance(x, (InputNumber, *NUMBER_TYPES)) for x in other)
        return applied(function, self, *other) if is_known else NotImplemented

    def reflected(self: "InputNumber", other: Any) -> Any:
        return applied(function, other, self) if isinstance(other, NUMBER_TYPES) else NotImplemented

    return method, reflected


class InputNumber:
    """`example` is its value in the recorded call, which shows its type.

    `call_ufunc` sends a ufunc to its session, when some other operand is an array or a tensor.
    """

    def __init__(
        self,
        example: Any,
        call_ufunc: Callable[..., Any],
        function: Callable[..., Any] | None = None,
        operands: Sequence[Any] = (),
    ) -> None:
        self.example, self.call_ufunc, self.function, self.operands = (
            example,
            call_ufunc,
            function,
            operands,
        )
        self.serial = next(_serials)  # Greater than its operands'.

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__, __ne__ = _operators(operator.eq)[0], _operators(operator.ne)[0]
    __invert__ = _operators(operator.invert)[0]
    __neg__, __pos__, __abs__ = (_operators(f)[0] for f in (operator.neg, operator.pos, abs))

    @property
    def real(self) -> Any:
        return applied(operator.attrgetter("real"), self)

    @property
    def imag(self) -> Any:
        return applied(operator.attrgetter("imag"), self)

    def __repr__(self) -> str:
        return f"<an input {type(self.example).__name__} of a recording>"

    def _value_is_needed(self, *_: Any, **__: Any) -> NoReturn:
        raise NumberIsInput(
            f"{self!r} changes with each call, so it cannot set a shape, a count or a branch, or "
            "go to `float` or `math`. Let the function close over a number that stays fixed; use "
            "xp.where or s.while_loop to branch, and NumPy's functions in place of `math`"
        )

    __bool__ = __int__ = __index__ = __float__ = __complex__ = __round__ = _value_is_needed
    __array__ = __hash__ = bit_length = _value_is_needed

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        # NumPy hands its scalars over as arrays of rank 0.
        given = [x[()] if type(x) is np.ndarray and not x.ndim else x for x in operands]
        is_plain = method == "__call__" and ufunc.nout == 1 and not options
        if is_plain and all(isinstance(x, (InputNumber, *NUMBER_TYPES)) for x in given):
            return applied(ufunc, *given)
        return self.call_ufunc(ufunc, method, given, options)


def example_of(value: Any) -> Any:
    return value.example if isinstance(value, InputNumber) else value


def is_computed_from(number: Any, source: InputNumber) -> bool:
    unvisited, seen = [number], set()
    while unvisited and unvisited[-1] is not source:
        if isinstance(x := unvisited.pop(), InputNumber) and x.serial not in seen:
            seen.add(x.serial)
            unvisited += x.operands
    return bool(unvisited)


def applied(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, now if none of them is an input, and else at each call."""
    first = next((x for x in operands if isinstance(x, InputNumber)), None)
    example = function(*map(example_of, operands))
    return example if first is None else InputNumber(example, first.call_ufunc, function, operands)


class Formulas:
    """Computes the numbers that a call needs from those that it is given."""

    def __init__(self, inputs: Sequence[InputNumber], wanted: Sequence[Any]) -> None:
        places = {id(x): at for at, x in enumerate(inputs)}
        found, unvisited = {}, [x for x in wanted if isinstance(x, InputNumber)]
        while unvisited:
            x = unvisited.pop()
            if x.function is not None and id(x) not in found:
                found[id(x)] = x
                unvisited += [each for each in x.operands if isinstance(each, InputNumber)]
        ordered = sorted(found.values(), key=operator.attrgetter("serial"))
        # Values that are the same at each call. They include the inputs of an outer recording.
        self._fixed: list[Any] = []
        places |= {id(x): len(inputs) + at for at, x in enumerate(ordered)}

        def place_of(x: Any) -> int:
            if id(x) not in places:
                self._fixed.append(x)
                places[id(x)] = -len(self._fixed)
            return places[id(x)]

        self._steps = [
            (x.function, list(map(place_of, x.operands)), type(x.example)) for x in ordered
        ]
        self._wanted = list(map(place_of, wanted))
        self._fixed.reverse()  # Their places count from the end.
        self.is_open = any(isinstance(x, InputNumber) for x in self._fixed)

    def outline(self) -> object:
        """Equal for formulas that compute the same from their inputs."""

        def operand(place: int) -> object:
            if place >= 0:
                return place
            value = self._fixed[place]
            return [value.serial] if isinstance(value, InputNumber) else repr(value)

        steps = [(getattr(f, "__name__", type(f)), [*map(operand, at)]) for f, at, _ in self._steps]
        return steps, list(map(operand, self._wanted))

    def __call__(self, given: list[Any], is_recorded: bool = False) -> list[Any]:
        """Within another recording, `given` and the results may be input numbers themselves."""
        at = len(given)
        values = given + [None] * len(self._steps) + self._fixed
        for function, places, kind in self._steps:
            assert function is not None
            operands = [values[place] for place in places]
            values[at] = value = (
                applied(function, *operands) if is_recorded else function(*operands)
            )
            if type(value) is not kind and not isinstance(value, InputNumber):
                raise DTypeMismatch(
                    f"these numbers give {value!r} where the recording has a {kind.__name__}"
                )
            at += 1
        return [values[place] for place in self._wanted]
