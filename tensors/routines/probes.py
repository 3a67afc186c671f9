"""Finds a routine's results before it runs, by first calling NumPy on tiny arrays: a probe.

NumPy then checks the arguments and picks the dtypes itself. Long axes shrink to 4, 5, 6 and so on,
in order, so a probe fails where the shapes do not fit, and its results' lengths can be mapped back.
The lengths that NumPy computes come from the rules in shapes.py.
"""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensact.tensors import dtypes
from tensact.tensors.dtypes import DType
from tensact.tensors.errors import as_numpy_error
from tensact.tensors.routines.definition import Results, function_named, parameters_of
from tensact.tensors.routines.shapes import KEEP_LENGTHS, RULES, Blank
from tensact.tensors.routines.templates import Template, filled, is_supported, with_slots
from tensact.tensors.spec import Shape
from tensact.tensors.trees import map_leaves

# An array's shape and dtype, or a number's type.
Described: TypeAlias = tuple[Shape, DType] | type

# Lengths up to this one can have a meaning of their own, as 1 has in broadcasting.
_KEPT_LENGTH = 3
_MAX_PROBE_ELEMENTS = 1 << 16
# The parameters that set a size, which a probe must not be as large as.
_SIZES = {"M", "N", "bins", "correction", "ddof", "k", "kth", "n", "new_shape", "num", "pad_width"}
_SIZES |= {"repeats", "reps", "s"}
_TAKE_INDICES = ("numpy.choose", "numpy.take", "numpy.take_along_axis")
# These check their shapes before any work, and made-up values never fail their probes.
_CHECK_SHAPES_FIRST = ("numpy.linalg.", "numpy.fft.", "numpy.einsum", "numpy.tensordot")


class Forecast(NamedTuple):
    # What the routine returns, with a Slot for each result.
    slots: Any
    results: Results


@cache
def is_ufunc_routine(name: str) -> bool:
    function = function_named(name)
    return isinstance(getattr(function, "__self__", function), np.ufunc)


def has_static_shapes(name: str) -> bool:
    return name in KEEP_LENGTHS or name in RULES or is_ufunc_routine(name)


@lru_cache(maxsize=4096)
def forecast(name: str, template: Template, operands: tuple[Described, ...]) -> Forecast | None:
    """None if only running the routine can tell. Raises what NumPy would for wrong arguments."""
    shapes = [x[0] for x in operands if isinstance(x, tuple)]
    long = sorted({n for shape in shapes for n in shape if n > _KEPT_LENGTH})
    lengths = [*range(_KEPT_LENGTH + 1), *long]
    tiny = tuple(
        (tuple(map(lengths.index, x[0])), x[1]) if isinstance(x, tuple) else x for x in operands
    )
    if any(math.prod(x[0]) > _MAX_PROBE_ELEMENTS for x in tiny if isinstance(x, tuple)):
        return None
    try:
        probed = _probe(name, template, tiny)
    except (TypeError, OverflowError, np.exceptions.AxisError) as error:
        raise as_numpy_error(name, error) from None
    except Exception:
        if name.startswith(_CHECK_SHAPES_FIRST) or isinstance(function_named(name), np.ufunc):
            _raise_with_true_shapes(name, template, operands)
        return None
    if probed is None:
        return None
    try:
        if name in RULES:
            due = _by_rule(name, template, operands, len(probed.results))
        else:
            due = [tuple(lengths[n] for n in shape) for shape, _ in probed.results]
    except (TypeError, ValueError, LookupError):
        return None
    pairs = zip(due, probed.results, strict=True)
    return Forecast(probed.slots, tuple((shape, dtype) for shape, (_, dtype) in pairs))


def _by_rule(
    name: str, template: Template, operands: tuple[Described, ...], count: int
) -> list[Shape]:
    blanks = [Blank(x[0] if isinstance(x, tuple) else ()) for x in operands]
    args, kwargs = filled(template, blanks)
    due = RULES[name](*args, **kwargs)
    return [tuple(map(int, shape)) for shape in (due if isinstance(due, list) else [due] * count)]


@lru_cache(maxsize=4096)
def _probe(name: str, template: Template, operands: tuple[Described, ...]) -> Forecast | None:
    function = function_named(name)
    args, kwargs = filled(template, [_made_up(name, x) for x in operands])
    for at, parameter in enumerate(parameters_of(function)[: len(args)]):
        if parameter.name in _SIZES:
            args[at] = map_leaves(_small, args[at])
    for key in _SIZES.intersection(kwargs):
        kwargs[key] = map_leaves(_small, kwargs[key])
    with np.errstate(all="ignore"):
        slots, results = with_slots(function(*args, **kwargs), lambda _: True)
    arrays = [np.asarray(result) for result in results]
    if not arrays or not all(is_supported(array.dtype) for array in arrays):
        return None
    return Forecast(slots, tuple((x.shape, dtypes.resolve_dtype(name, x.dtype)) for x in arrays))


def _small(size: Any) -> Any:
    return type(size)(min(max(size, -1), 1)) if isinstance(size, int | np.integer) else size


def _made_up(name: str, operand: Described) -> Any:
    if not isinstance(operand, tuple):
        return operand(1)
    shape, dtype = operand
    if name.startswith("numpy.linalg.") and len(shape) > 1:
        return np.zeros(shape, dtype) + np.eye(*shape[-2:], dtype=dtype)
    return np.full(shape, not (name in _TAKE_INDICES or name.endswith(".reduceat")), dtype)


def _raise_with_true_shapes(name: str, template: Template, operands: tuple[Described, ...]) -> None:
    """The probe's own error would name its tiny shapes."""
    values = [
        np.broadcast_to(np.ones((), x[1]), x[0]) if isinstance(x, tuple) else x(1) for x in operands
    ]
    args, kwargs = filled(template, values)
    try:
        with np.errstate(all="ignore"):
            function_named(name)(*args, **kwargs)
    except Exception as error:
        raise as_numpy_error(name, error) from None
