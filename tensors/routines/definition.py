"""The op that stands for a routine. Its name is the function's, such as `numpy.linalg.inv`.

Its attributes are the template of its arguments, and the shape and dtype of each result, which the
sender has worked out. Names that start with `tensact.` are in backends/library/own_routines.py.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import Any, TypeAlias

from tensact.tensors.dtypes import DType
from tensact.tensors.ops import OPS, Op
from tensact.tensors.ops.checks import Outcome, Specs
from tensact.tensors.routines.templates import Template
from tensact.tensors.spec import Shape

Results: TypeAlias = tuple[tuple[Shape, DType], ...]

# These write their first operand, as does the method `at` of every ufunc.
_IN_PLACE = {"tensact.set_index", "numpy.fill_diagonal", "numpy.place", "numpy.putmask"}


def _as_declared(
    op: str, specs: Specs, arguments: Template, results: Results
) -> Outcome | list[Outcome]:
    outcomes = [Outcome(*result) for result in results]
    return outcomes[0] if len(outcomes) == 1 else outcomes


@cache
def routine_op(name: str) -> Op:
    writes = name in _IN_PLACE or name.endswith(".at")
    return Op(
        _as_declared,
        name=name,
        attributes=("arguments", "results"),
        is_routine=True,
        indices=range(sys.maxsize),  # Every operand keeps its own dtype.
        destination=0 if writes else None,
        reads_destination=writes,
    )


def op_named(name: str) -> Op:
    return OPS.get(name) or routine_op(name)


function_named: Callable[[str], Any] = cache(resolve_name)


@cache
def parameters_of(function: Any) -> tuple[inspect.Parameter, ...]:
    """Empty for a function whose signature NumPy does not give, as for some in C before 2.4."""
    try:
        return tuple(inspect.signature(function).parameters.values())
    except ValueError:
        return ()
