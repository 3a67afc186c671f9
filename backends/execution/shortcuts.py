"""Straight-line functions that run a small plan whose operands are already in the form it prefers.

A loop over the operands costs more than a small op's arithmetic. So the code is written out once
for each pattern of operands, from the pieces below.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from textwrap import indent
from typing import Any, TypeAlias

import numpy as np

from tensact.tensors.plan import Plan
from tensact.tensors.storage import Storage, strided_view

# Takes an op's operands and its target. False means that it has done nothing.
Shortcut: TypeAlias = Callable[[Sequence[Any], Storage], bool]

_MAX_OPERANDS = 6
_WHOLE_READS = ("array", "vector", "list")

_OUTLINE = """
def bind(kernel, plan, board, policy, picks, ledger):
    nbytes, tokens = plan.result.nbytes, ledger.tokens

    def shortcut(operands, target):
        {names}, = operands
{reads}
        if board.policy is not policy:
            return False
{ending}
        picks[{is_list:d}] += 1
        return True

    return shortcut
"""
# How each kind of operand is read. `#` stands for its position.
_READS = {
    "number": "v# = x#",
    "list": """
if type(x#) is not Storage or type(v# := x#.data) is not list:
    return False""",
    "array": """
if type(x#) is Storage:
    if type(v# := x#.data) is not ndarray:
        return False
elif type(v# := x#.storage.data) is ndarray:
    v# = strided_view(v#, x#.spec.shape, x#.strides, x#.offset)
else:
    return False""",
    "vector": """
if type(x#) is Storage:
    if type(v# := x#.data) is not ndarray:
        return False
elif type(v# := x#.storage.data) is ndarray and (stride := x#.strides[0]) > 0:
    v# = v#.ravel()[x#.offset : x#.offset + x#.spec.size * stride : stride]
else:
    return False""",
    # A single value that is only read is copied into the other form, which costs less than asking.
    "scalar as list": """
if type(x#) is not Storage or (v# := x#.data) is None:
    return False
if type(v#) is not list:
    v# = [v#.item()]""",
    "scalar as array": """
if type(x#) is not Storage or (v# := x#.data) is None:
    return False
if type(v#) is list:
    v# = array(v#[0], x#.spec.dtype)""",
    # The `out` of `x += y`. A kernel sees at once that an array which it gets twice is one view.
    "first again": """
if x# is not x0:
    return False
v# = v0""",
}
_ENDINGS = {
    "token": """
target.data = kernel({values})
target.token = tokens[nbytes]""",
    "entry": """
target.data = kernel({values})
ledger.entries[ref(target, ledger.forget)] = nbytes""",
    "in place": """
if target.sealed:
    return False
kernel({values})""",
}


@lru_cache(maxsize=1024)
def _binder(reads: tuple[str, ...], ending: str, is_list: bool) -> Callable[..., Shortcut]:
    places = range(len(reads))
    lines = "\n".join(_READS[kind].replace("#", str(at)) for at, kind in enumerate(reads))
    values = ", ".join(f"v{at}" for at in places)
    source = _OUTLINE.format(
        names=", ".join(f"x{at}" for at in places),
        reads=indent(lines, " " * 8),
        ending=indent(_ENDINGS[ending].format(values=values), " " * 8),
        is_list=is_list,
    )
    names: dict[str, Any] = {
        "Storage": Storage,
        "array": np.array,
        "ndarray": np.ndarray,
        "ref": weakref.ref,
        "strided_view": strided_view,
    }
    exec(compile(source, "<tensact shortcut>", "exec"), names)
    return names["bind"]  # type: ignore[no-any-return]


def binder_for(
    plan: Plan, is_list: bool, converts_scalars: bool, ending: str
) -> Callable[..., Shortcut] | None:
    """What makes the plan's shortcut, if it can have one. Its parameters are in `_OUTLINE`."""
    if not 0 < len(plan.operands) <= _MAX_OPERANDS:
        return None
    reads = []
    for at, spec in enumerate(plan.operands):
        if spec.is_number or (spec.is_host and not is_list):
            reads.append("number")
        elif spec.is_host:
            return None
        elif plan.has_out and at and at == plan.destination and reads[0] in _WHOLE_READS:
            reads.append("first again")
        elif converts_scalars and not spec.shape and at != plan.destination:
            reads.append("scalar as list" if is_list else "scalar as array")
        elif is_list:
            reads.append("list")
        else:
            reads.append("vector" if len(spec.shape) == 1 else "array")
    return _binder(tuple(reads), ending, is_list)
