"""The actions of random programs. Each does the same to a tensor and to its NumPy twin.

A program is a list of seeds, one for each action, and any sublist of one is a program too. An odd
seed plants a fault. To add an action, write a function in its family's module and give it a weight
in that module's ACTIONS. An action that does not suit its variable does nothing.

Actions import the conformance suite only as they run, because it loads ml_dtypes, which is slow.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from tensact.session import Session
from tensact.testing.stress.actions import (
    creation,
    elementwise,
    failing,
    hosted,
    in_place,
    kernels,
    moving,
    recordings,
    reductions,
    routines,
    sparse,
    structure,
    transformer,
    views,
    windows,
)
from tensact.testing.stress.program import Program, Variable

Action: TypeAlias = Callable[[Program, Variable], None]

FAULT_SHARE = 0.08
_FAMILIES = (
    creation,
    views,
    in_place,
    moving,
    elementwise,
    reductions,
    structure,
    kernels,
    sparse,
    windows,
    transformer,
    routines,
    recordings,
    hosted,
)
ACTIONS: dict[Action, int] = {
    action: weight for family in _FAMILIES for action, weight in family.ACTIONS.items()
}
FAULT_ACTIONS: dict[Action, int] = {
    **failing.ACTIONS,
    **recordings.FAULT_ACTIONS,
    **hosted.FAULT_ACTIONS,
}
# For programs that mostly wait for one answer after another.
WAITING_ACTIONS: dict[Action, int] = {
    **ACTIONS,
    **dict.fromkeys((moving.add_and_wait, hosted.call_and_wait), sum(ACTIONS.values())),
}


def action_seeds(
    seed: int | Sequence[int], faults: bool = False, length: int | None = None
) -> list[int]:
    """A program: by default of 5 to 29 actions."""
    rng = random.Random(str(seed))
    return [
        2 * rng.getrandbits(31) + (faults and rng.random() < FAULT_SHARE)
        for _ in range(rng.randrange(5, 30) if length is None else length)
    ]


def draw_action(rng: random.Random, seed: int, tables: Sequence[dict[Action, int]]) -> Action:
    """`rng` has just been given that seed."""
    table = (tables or (ACTIONS, FAULT_ACTIONS))[seed % 2]
    return rng.choices(list(table), list(table.values()))[0]


def send_actions(
    p: Program, seeds: Sequence[int], tables: Sequence[dict[Action, int]] = ()
) -> Iterator[Session]:
    """Send a whole program, then fetch every variable.

    Before each action it yields that action's first session, so that a coroutine can wait for room.
    `tables` stand in for ACTIONS and FAULT_ACTIONS.
    """
    for seed in seeds:
        p.begin_action(seed)
        action = draw_action(p.rng, seed, tables)
        if not p.variables:
            p.attempt(creation.upload, None)
        if p.variables:
            x = p.choose_variable(p.variables)
            yield x.session
            with np.errstate(all="ignore"):
                p.attempt(action, x)
    for x in p.variables:
        moving.snapshot(p, x)
    if p.visits:
        hosted.leave(p)
