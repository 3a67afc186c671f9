"""Runs routines, with NumPy on the CPU and with CuPy on CUDA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import Any

import numpy as np

from tensact.backends.library.calls import Library, may_alias
from tensact.backends.library.own_routines import OWN_ROUTINES, RandomSource, check_key
from tensact.tensors import dtypes
from tensact.tensors.dtypes import FROM_ML_DTYPES, NAMES
from tensact.tensors.errors import BackendError, as_numpy_error
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.routines.templates import OPERAND, Template, filled, is_supported, with_slots
from tensact.tensors.spec import Role, Spec, spec_of

_ARRAY = np.ndarray  # Each use of `np.` is slow.
_USERS_ERRORS = (ValueError, TypeError, IndexError, ArithmeticError)


def _function(library: Library, name: str) -> Callable[..., Any]:
    if name in OWN_ROUTINES:
        return partial(OWN_ROUTINES[name], library.xp)
    function = library.function_named(name)
    if not name.endswith(".at"):
        return function

    def at(x: Any, key: tuple[Any, ...], *value: Any) -> None:
        check_key(library.xp, x, key)
        function(x, key, *value)

    return at


def _called(library: Library, name: str, function: Any, template: Template, values: Any) -> Any:
    args, kwargs = filled(template, values)
    try:
        return library.call_routine(name, function, args, kwargs)
    except _USERS_ERRORS as error:
        raise as_numpy_error(name, error) from error


def _exposed(library: Library, value: Any) -> Any:
    return value if type(value) is RandomSource else library.expose(value)


def _loader(library: Library, spec: Spec) -> Callable[[Any], Any]:
    if spec.role is Role.SCALAR:
        return spec.dtype.type
    return (lambda number: number) if spec.is_number else partial(_exposed, library)


def _may_be_shared(library: Library, array: Any, sources: Sequence[Any]) -> bool:
    """A quick test, since comparing addresses releases the GIL."""
    for x in sources:
        if x is array or getattr(x, "base", None) is array:
            return True
    return library.may_be_view(array)


def _kept(library: Library, outcome: Any, spec: Spec, sources: Sequence[Any]) -> Any:
    """What the library gave, as a value for a storage: compact, writable and nobody else's."""
    array = library.xp.asarray(outcome)
    if array.dtype != spec.dtype and NAMES[spec.dtype] not in FROM_ML_DTYPES:
        array = array.astype(spec.dtype, order="C")
    elif (
        not array.flags.c_contiguous
        or not getattr(array.flags, "writeable", True)
        or (_may_be_shared(library, array, sources) and may_alias(library.xp, array, sources))
    ):
        array = library.compact_copy(array)
    return array


def bind_routine(library: Library, plan: Plan) -> OpFunction:
    name, template = plan.op.name, plan.attributes[0]
    function = library.for_plan(_function(library, name), plan)
    loaders = [_loader(library, spec) for spec in plan.operands]

    def loaded(operands: Sequence[Any]) -> list[Any]:
        return list(map(call, loaders, operands))

    def in_place(*operands: Any) -> None:
        destination, *others = loaded(operands)
        apart = [
            x.copy() if isinstance(x, type(destination)) and _shares(library, x, destination) else x
            for x in others
        ]
        _called(library, name, function, template, [destination, *apart])
        library.write_back(operands[0], destination)

    def result(outcome: Any, spec: Spec, values: list[Any]) -> Any:
        values.append(array := _kept(library, outcome, spec, values))
        if array.shape != spec.shape:
            raise BackendError(f"{name}: gave shape {array.shape} where {spec} is due")
        return library.adopt(array, spec.dtype)

    def routine(*operands: Any) -> Any:
        values = loaded(operands)
        outcome = _called(library, name, function, template, values)
        if type(outcome) is RandomSource:
            return outcome
        if not plan.has_several:
            return result(outcome, plan.result, values)
        return [result(*pair, values) for pair in zip(outcome, plan.results, strict=True)]

    def direct(*operands: Any) -> Any:
        assert as_they_are is not None
        try:
            outcome = as_they_are(*operands)
        except _USERS_ERRORS as error:
            raise as_numpy_error(name, error) from error
        is_new = _is_new_array(library, outcome, plan.result, operands)
        return outcome if is_new else result(outcome, plan.result, [*operands])

    if plan.destination is not None:
        return in_place
    takes_only_arrays = template[0] == (OPERAND,) * len(plan.operands)
    is_direct = takes_only_arrays and not plan.has_several and name not in OWN_ROUTINES
    options = filled(((), template[1]), ())[1] if is_direct else {}
    as_they_are = library.direct_routine(function, plan, options) if is_direct else None
    return routine if as_they_are is None else direct


def _is_new_array(library: Library, outcome: Any, spec: Spec, operands: Sequence[Any]) -> bool:
    """Whether a storage can keep what NumPy gave, just as it is."""
    if type(outcome) is not _ARRAY or not outcome.flags.carray:
        return False
    if _may_be_shared(library, outcome, operands):
        return False
    return bool(outcome.shape == spec.shape and outcome.dtype == spec.dtype)


def _shares(library: Library, x: Any, destination: Any) -> bool:
    return bool(library.xp.may_share_memory(x, destination))


@dataclass(frozen=True)
class Unshaped:
    """A call of a routine whose results' shapes are known only once it has run."""

    name: str
    # Only for a function that its name does not find.
    function: Callable[..., Any] | None
    template: Template
    # A user's function could keep what it is given, or give what it has kept.
    has_functions: bool
    # The operands that stand for NumPy's integers. Not every size may be an array of rank 0.
    integers: tuple[int, ...] = ()

    def __call__(self, libraries: Callable[[str], Library], *operands: Any) -> tuple[Any, Any]:
        """What the routine returned, with a Slot for each array; and each array with its spec."""
        library = libraries(self.name)
        values = [_exposed(library, x) for x in operands]
        if self.name != "tensact.index":  # Of the others, some could write.
            values = [_read_only(x, self.has_functions) for x in values]
        for at in self.integers:
            values[at] = values[at][()]
        function = self.function or _function(library, self.name)
        kinds = library.xp.ndarray, np.generic
        slots, arrays = with_slots(
            _called(library, self.name, function, self.template, values),
            lambda leaf: isinstance(leaf, kinds) and is_supported(leaf.dtype),
        )
        results = []
        for array in arrays:
            spec = spec_of(array.shape, dtypes.resolve_dtype(self.name, array.dtype))
            values.append(_kept(library, array, spec, [array] if self.has_functions else values))
            is_scalar = isinstance(array, np.generic) or library.xp is not np
            results.append((library.adopt(values[-1], spec.dtype), spec, is_scalar))
        return slots, results


def _read_only(value: Any, as_copy: bool) -> Any:
    if isinstance(value, RandomSource):
        return value
    if as_copy:
        return value.copy()
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value
