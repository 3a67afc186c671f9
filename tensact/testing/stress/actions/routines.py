"""Actions that send NumPy's own functions, and index by arrays."""

import numpy as np

from tensact.testing.stress.program import Program, Variable


def roll(p: Program, x: Variable) -> None:
    if x.twin.ndim:
        shift, axis = p.rng.randint(-3, 3), p.rng.randrange(x.twin.ndim)
        rolled = x.session.xp.roll(x.tensor, shift, axis)
        p.define(f"roll({x}, {shift}, {axis})", rolled, np.roll(x.twin, shift, axis), x)


def pick(p: Program, x: Variable) -> None:
    if x.twin.ndim > 1 and x.twin.size:
        rows, columns = ([p.rng.randrange(-n, n) for _ in range(2)] for n in x.twin.shape[:2])
        p.define(f"{x}[{rows}, {columns}]", x.tensor[rows, columns], x.twin[rows, columns], x)


def write_rows(p: Program, x: Variable) -> None:
    if x.twin.ndim and x.twin.size and x.twin.flags.writeable:
        rows = p.rng.sample(range(len(x.twin)), min(len(x.twin), 2))
        at = p.constant(x.session, np.array(rows))
        x.tensor[at.tensor] = x.twin[rows] = 3
        p.write(f"{x}[{at}] = 3", x, at)


def write_masked(p: Program, x: Variable) -> None:
    if x.twin.size and x.twin.flags.writeable:
        mask = p.noise(x.twin.shape, bool)
        x.tensor[mask] = x.twin[mask] = 2
        p.write(f"{x}[a random mask] = 2", x)


ACTIONS = {roll: 2, pick: 1, write_rows: 2, write_masked: 2}
