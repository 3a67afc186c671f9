"""Actions that make aliases, and that freeze them."""

from typing import Any

import numpy as np

from tensact.sender import ref_of
from tensact.tensor import Tensor
from tensact.tensors.rank_zero import ScalarSpec
from tensact.testing.stress.checks import Array
from tensact.testing.stress.program import Program, Variable

SLICES = (slice(None), slice(1, None), slice(-1), slice(None, None, 2), slice(None, None, -1))


def is_scalar(x: Variable) -> bool:
    """Every twin is an array, so that it can be written. Only the tensor knows its kind."""
    return type(ref_of(x.tensor).spec) is ScalarSpec


def _define_view(p: Program, text: str, tensor: Tensor, twin: Array, x: Variable) -> None:
    """A scalar has no views, and gives copies."""
    define = p.define if is_scalar(x) else p.define_view
    define(text, tensor, twin, x)


def view(p: Program, x: Variable) -> None:
    key: Any = (*(p.choose(SLICES) for _ in x.twin.shape), ...)
    _define_view(p, f"{x}[{key}]", x.tensor[key], x.twin[key], x)


def transpose(p: Program, x: Variable) -> None:
    _define_view(p, f"{x}.T", x.tensor.T, x.twin.T, x)


def flip(p: Program, x: Variable) -> None:
    if x.twin.ndim:
        axis = p.rng.randrange(x.twin.ndim)
        p.define_view(
            f"flip({x}, {axis})", x.session.flip(x.tensor, axis), np.flip(x.twin, axis), x
        )


def broadcast(p: Program, x: Variable) -> None:
    if x.twin.size < 256:
        shape = (2, *x.twin.shape)
        copy = x.session.broadcast_to(x.tensor, shape).copy()
        p.define(f"broadcast_to({x}, {shape}).copy()", copy, np.broadcast_to(x.twin, shape), x)


def flatten(p: Program, x: Variable) -> None:
    if not x.twin.size:
        return
    text, tensor, twin = f"{x}.reshape(-1)", x.tensor.reshape(-1), x.twin.reshape(-1)
    if not x.twin.flags.writeable:
        # A shared frozen view keeps its strides and its twin does not, so only one may copy.
        p.define(f"{text}.freeze()", tensor.freeze(), twin, x).twin.flags.writeable = False
    elif np.may_share_memory(twin, x.twin):
        _define_view(p, text, tensor, twin, x)
    else:
        p.define(text, tensor, twin, x)


def freeze(p: Program, x: Variable) -> None:
    x.tensor.freeze()
    p.lines.append(f"{x}.freeze()")
    for variable in p.variables:
        if variable.cell is x.cell:
            variable.twin.flags.writeable = False


ACTIONS = {view: 8, transpose: 3, flip: 1, broadcast: 1, flatten: 2, freeze: 2}
