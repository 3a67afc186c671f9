"""Calls a routine in CuPy as NumPy means it, or raises `Unsupported`."""

import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

import numpy as np

from tensact.backends.cuda import (
    fft_plans,
    routine_indexing,
    routine_linalg,
    routine_statistics,
    ufunc_methods,
)
from tensact.backends.cuda.allocation import allocate
from tensact.backends.cuda.provider import cupy
from tensact.tensors.errors import BackendError, TensactError, Unsupported
from tensact.tensors.routines import definition
from tensact.tensors.trees import map_leaves

# For what CuPy lacks, or means differently. Each takes `xp`, and then NumPy's arguments.
_ADAPTERS = routine_indexing.ADAPTERS | routine_linalg.ADAPTERS | routine_statistics.ADAPTERS

# NumPy's names for parameters that CuPy takes only as device arrays, and only as host values.
_ON_DEVICE = """
    a aweights ar ar1 ar2 arr array b condition element fp fweights indices m p sorter
    test_elements to_begin to_end v w weights x x1 x2 xp y
"""
_ON_HOST = "M N axes axis deg dims k kth minlength n new_shape num pad_width range reps s shape"
_DEVICE_PARAMETERS, _HOST_PARAMETERS = set(_ON_DEVICE.split()), set(_ON_HOST.split())

# CuPy gives plain tuples for these, or named ones of its own.
_GIVE_NAMED_TUPLES = re.compile(
    r"numpy\.(linalg\.(eig|eigh|qr|slogdet|svd)|unique_(all|counts|inverse))$"
)
_PYTHON_BOOLS = ("numpy.allclose", "numpy.array_equal", "numpy.array_equiv")
_USE_FFT = re.compile("fft|convolve|correlate|polymul|poly$")
# How Python and CuPy word a TypeError about a keyword, dtype or kind of argument that CuPy lacks.
_LACKS = re.compile("unexpected keyword|Wrong (type|arguments)|Unsupported type|Implicit conv")


def require_countable(name: str, size: int) -> None:
    """CuPy's scans and factorizations count elements in a C int, unchecked."""
    if size >= 2**31:
        raise BackendError(f"{name}: CuPy takes below 2**31 elements, not {size}")


def function_named(name: str) -> Any:
    xp, (package, _, path) = cupy(), name.partition(".")
    if package == "numpy" and path in _ADAPTERS:
        return partial(_ADAPTERS[path], xp)
    owner, _, method = name.rpartition(".")
    if method in ufunc_methods.METHODS:
        ufunc = ufunc_methods.Ufunc(definition.function_named(owner), function_named(owner))
        return partial(ufunc_methods.METHODS[method], xp, ufunc)
    try:
        return attrgetter(path)(xp) if package == "numpy" else resolve_name(f"cupyx.{name}")
    except (AttributeError, ImportError):
        raise Unsupported(f"{name}: CuPy lacks it; move the tensor to a CPU session") from None


def call(name: str, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    xp = cupy()
    map_leaves(
        lambda x: require_countable(name, x.size) if isinstance(x, xp.ndarray) else None,
        (args, list(kwargs.values())),
    )
    if name == "tensact.set_index":
        function = partial(routine_indexing.set_index, xp)

    def attempt() -> Any:
        if _USE_FFT.search(name):
            fft_plans.note_use()
        placed, options = _placed(xp, name, args, kwargs)
        return function(*placed, **options)

    try:
        # Otherwise a failed factorization gives NaN. The setting is this thread's alone.
        with import_module("cupyx").errstate(linalg="raise"):
            # Any other write can be repeated, since no operand overlaps its destination.
            outcome = attempt() if name.endswith(".at") else allocate(attempt)
    except (NotImplementedError, TypeError) as error:
        is_lack = isinstance(error, NotImplementedError) or _LACKS.search(str(error))
        if isinstance(error, TensactError) or not is_lack:
            raise
        raise Unsupported(
            f"{name}: CuPy cannot do this ({error}); move the tensor to a CPU session"
        ) from error
    if (
        isinstance(outcome, tuple)
        and _GIVE_NAMED_TUPLES.match(name)
        and kwargs.get("mode") != "raw"
    ):
        return type(definition.function_named(name)(np.eye(1)))(*outcome)
    return bool(outcome) if name in _PYTHON_BOOLS else outcome


def _placed(
    xp: Any, name: str, args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with data on the device and sizes on the host."""
    # The numbers among these operands must stay weak.
    if not name.startswith("numpy.") or name == "numpy.where" or name.endswith(".at"):
        return args, kwargs
    try:
        theirs = definition.function_named(name)
    except (AttributeError, ImportError, ValueError):
        return args, kwargs
    if isinstance(theirs, np.ufunc):
        return args, kwargs

    def place(parameter: str, value: Any) -> Any:
        if parameter in _HOST_PARAMETERS:
            return map_leaves(lambda x: x.tolist() if hasattr(x, "dtype") else x, value)
        is_order = parameter == "p" and name == "numpy.linalg.cond"
        if parameter in _DEVICE_PARAMETERS and value is not None and not is_order:
            return routine_indexing.on_device(xp, value)
        return value

    leading = definition.parameters_of(theirs)[: len(args)]
    names = [p.name if p.kind < p.VAR_POSITIONAL else "" for p in leading]
    placed = [*map(place, names, args), *args[len(names) :]]
    return placed, {key: place(key, value) for key, value in kwargs.items()}
