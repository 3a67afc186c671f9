"""The steps of random programs. Each does one thing to a tensor, and the same to its twin.

A program is a list of step seeds, and any sublist of one is a program too. An odd seed plants a
fault. To add a step, write a function in its family's module and give it a weight in that
module's STEPS. A step that does not suit its variable returns.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from tensact.session import Session
from tensact.testing.stress.program import Program, Variable
from tensact.testing.stress.steps import (
    creation,
    elementwise,
    failing,
    in_place,
    kernels,
    moving,
    reductions,
    structure,
    views,
)

Step: TypeAlias = Callable[[Program, Variable], None]

FAULT_SHARE = 0.08
STEPS: dict[Step, int] = {
    step: weight
    for family in (creation, views, in_place, moving, elementwise, reductions, structure, kernels)
    for step, weight in family.STEPS.items()
}
FAULT_STEPS: dict[Step, int] = dict(failing.STEPS)


def step_seeds(
    seed: int | Sequence[int], faults: bool = False, length: int | None = None
) -> list[int]:
    """A program: by default of 5 to 29 steps."""
    rng = random.Random(str(seed))
    return [
        2 * rng.getrandbits(31) + (faults and rng.random() < FAULT_SHARE)
        for _ in range(rng.randrange(5, 30) if length is None else length)
    ]


def send_steps(
    p: Program, seeds: Sequence[int], tables: Sequence[dict[Step, int]] = ()
) -> Iterator[Session]:
    """Send a whole program, then fetch every variable.

    Before each step it yields the session that the step begins on, so that a coroutine can wait.
    `tables` stand in for STEPS and FAULT_STEPS.
    """
    for seed in seeds:
        p.begin_step(seed)
        table = (tables or (STEPS, FAULT_STEPS))[seed % 2]
        step = p.rng.choices(list(table), list(table.values()))[0]
        if not p.variables:
            p.attempt(creation.upload, None)
        if p.variables:
            x = p.choose_variable(p.variables)
            yield x.session
            with np.errstate(all="ignore"):
                p.attempt(step, x)
    for x in p.variables:
        moving.snapshot(p, x)
