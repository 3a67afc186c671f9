"""Faults in the runtime. Each is a small function, and knows nothing of what fires it.

A fault notes its damage before it strikes. Call `Rig.repair` some time after one.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

from tensact.actors.core.replies import Waiter
from tensact.actors.session.messages import Sync
from tensact.sender import sender_of
from tensact.session import Session
from tensact.tensors import selection
from tensact.tensors.errors import RuntimeStateError, TensactError
from tensact.testing.stress.causes import Cause
from tensact.testing.stress.rig import Rig, is_planted

CONFIGS = (
    None,
    selection.default_config(),
    selection.performance_config(),
    selection.memory_config(),
    selection.TensorConfig(force_strided=True),
    selection.TensorConfig(force_list=True),
)
QUOTAS = (0, 256, 4096, 1 << 16, 1 << 21)


class Fault(NamedTuple):
    strike: Callable[[Rig, random.Random], None]
    weight: int


def close_session(rig: Rig, rng: random.Random) -> None:
    """Queued work finishes first."""
    _close(rig, rng.choice(rig.sessions), None)


def abort_session(rig: Rig, rng: random.Random) -> None:
    """Queued work fails."""
    _close(rig, rng.choice(rig.sessions), 0)


def _close(rig: Rig, session: Session, timeout: float | None) -> None:
    rig.damage.note(session, Cause(RuntimeStateError, f"{session.name} "))
    try:
        session.close(timeout)
    except TimeoutError:
        if timeout is None:
            raise
    except TensactError as error:
        if not is_planted(error):
            raise


def crash_session(rig: Rig, rng: random.Random) -> None:
    """The actor raises where it catches nothing, which takes its device down."""
    device = rng.choice(rig.mortal)
    session = rng.choice([each for each in rig.sessions if each.device is device])
    if sender_of(session).mailbox.dead is None:
        rig.note_loss(device)
        sender_of(session).mailbox.post(Sync(_Crashing("sync")))


class _Crashing(Waiter[None]):
    def settle(self, value: None) -> None:
        raise RuntimeError("planted crash")


def quota(rig: Rig, rng: random.Random) -> None:
    rig.replace(rng.randrange(len(rig.sessions)), memory_limit=rng.choice(QUOTAS))


def full_mailbox(rig: Rig, rng: random.Random) -> None:
    index, on_full = rng.randrange(len(rig.sessions)), rng.choice(["block", "raise"])
    rig.replace(index, max_pending_ops=rng.choice([1, 2]), on_full=on_full)


def drop_session(rig: Rig, rng: random.Random) -> None:
    """Nobody closes the old one, and it must lose nothing."""
    rig.replace(rng.randrange(len(rig.sessions)))


def change_selector(rig: Rig, rng: random.Random) -> None:
    rig.rt.selector.configure(rng.choice(CONFIGS))


# These need no clock, thread or signal.
FAULTS = {
    strike.__name__: Fault(strike, weight)
    for strike, weight in (
        (close_session, 3),
        (abort_session, 3),
        (crash_session, 1),
        (quota, 2),
        (full_mailbox, 3),
        (drop_session, 4),
        (change_selector, 3),
    )
}
