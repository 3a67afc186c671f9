"""Actions that call a user's kernel. None is registered, so that no name of the user's is taken."""

import numpy as np

from tensact.backends.kernels.foreach import foreach
from tensact.backends.kernels.slices import InputTensor, MutableInputTensor, OutputTensor
from tensact.testing.stress.program import Program, Variable


def multiply_add(out: OutputTensor, x: InputTensor, y: InputTensor, *, factor: int) -> None:
    foreach(lambda i: x[i] * y[i] + factor * x[i], out)


def subtract_from(x: MutableInputTensor, y: InputTensor) -> None:
    foreach(lambda i: x[i] - y[i], x)


def reverse(out: OutputTensor, x: InputTensor) -> None:
    foreach(lambda i: x[x.size - 1 - i], out)


def call(p: Program, x: Variable) -> None:
    y, factor = p.partner(x, same_dtype=True), p.choose([2, 3])
    tensor = x.session.call(multiply_add, x.tensor, y.tensor, factor=factor)
    twin = x.twin * y.twin + factor * x.twin
    p.define(f"call(multiply_add, {x}, {y}, factor={factor})", tensor, twin, x, y)


def call_with_index_arithmetic(p: Program, x: Variable) -> None:
    if x.twin.ndim == 1:
        p.define(f"call(reverse, {x})", x.session.call(reverse, x.tensor), x.twin[::-1], x)


def call_in_place(p: Program, x: Variable) -> None:
    if not x.twin.flags.writeable:
        return
    y = p.partner(x, same_dtype=True)
    if y.cell is x.cell:  # A kernel that reads what it writes elsewhere would be a race.
        y = p.upload(x.session, x.twin.shape, x.twin.dtype)
    if p.rng.random() < 0.5:
        x.session.call(subtract_from, x.tensor, y.tensor)
        np.subtract(x.twin, y.twin, out=x.twin)
        p.write(f"call(subtract_from, {x}, {y})", x, y)
    else:
        x.session.call(multiply_add, y.tensor, y.tensor, out=x.tensor, factor=2)
        x.twin[...] = y.twin * y.twin + 2 * y.twin
        allocation = p.origin(x.session)  # A failed output needs new memory.
        text = f"call(multiply_add, {y}, {y}, out={x}, factor=2)"
        p.write(text, x, y, allocation, overwrites=True)


ACTIONS = {call: 3, call_with_index_arithmetic: 1, call_in_place: 2}
