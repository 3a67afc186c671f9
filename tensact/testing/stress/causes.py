"""The model of failure: which errors a value may have, given the faults in its own past."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensact.device import Device
from tensact.session import Session
from tensact.tensors.errors import Cancelled, DeviceLost, OutOfMemory, Overloaded, RuntimeStateError


class Cause(NamedTuple):
    """An error of exactly this type, whose message holds `text`."""

    kind: type[BaseException]
    text: str = ""

    def explains(self, error: BaseException) -> bool:
        return type(error) is self.kind and self.text in str(error)

    def __str__(self) -> str:
        return f"{self.kind.__name__}({self.text!r})" if self.text else self.kind.__name__


class PlantedError(Exception):
    """Raised on purpose by the stress tester."""


def planted_text(action: int) -> str:
    return f"planted by action {action}."


def loss_of(device: Device) -> Cause:
    return Cause(DeviceLost, f"{device.name} was lost")


CANCELLED = Cause(Cancelled)
# The errors of a session that has ended, which say nothing of how its ops went.
ENDINGS = (DeviceLost, RuntimeStateError)


class Damage:
    """What has been done to each session. A fault is noted here before it strikes."""

    def __init__(self) -> None:
        self._causes: weakref.WeakKeyDictionary[Session, tuple[Cause, ...]]
        self._causes = weakref.WeakKeyDictionary()

    def note(self, session: Session, cause: Cause) -> None:
        self._causes[session] = (*self._causes.get(session, ()), cause)

    def endings(self, session: Session) -> list[Cause]:
        return self._of(session, ENDINGS)

    def quotas(self, session: Session) -> list[Cause]:
        return self._of(session, (OutOfMemory,))

    def refusals(self, session: Session) -> list[Cause]:
        """What a call that sends to the session may raise."""
        return self._of(session, (*ENDINGS, Overloaded))

    def _of(self, session: Session, kinds: tuple[type, ...]) -> list[Cause]:
        return [cause for cause in self._causes.get(session, ()) if cause.kind in kinds]


@dataclass(eq=False, slots=True)
class Origin:
    """One op in a value's past. A later `cancel` changes it, so `resolve` comes last."""

    session: Session
    reads: Sequence["Origin"] = ()
    # The fault planted in this very op.
    planted: Cause | None = None
    # For an in-place op: what the destination held, and whether all of that is replaced.
    before: "Origin | None" = None
    replaces: bool = False
    allocates: bool = True

    must_fail: bool = False
    causes: set[Cause] = field(default_factory=set)


def resolve(origins: Iterable[Origin], damage: Damage) -> None:
    """Work out, oldest first, whether each must fail and with what it may."""
    for origin in origins:
        before, quotas = origin.before, damage.quotas(origin.session)
        reads, causes = list(origin.reads), origin.causes
        if origin.planted is CANCELLED:  # It never looked at its operands.
            reads = []
        if before is not None and not origin.replaces:
            reads = [before] if before.must_fail else [before, *reads]
        elif before is not None and (quotas or any(read.causes for read in reads)):
            # A failed storage that finds no room, or no values, to revive with may stay as it was.
            causes |= before.causes
        for read in reads:
            causes |= read.causes
        if any(read.must_fail for read in reads):
            origin.must_fail = True
        elif origin.planted is CANCELLED:
            origin.must_fail = True
            causes.add(CANCELLED)
        else:
            causes.update(quotas if origin.allocates else ())
            if origin.planted is not None:
                origin.must_fail = True
                causes.add(origin.planted)
        causes.update(damage.endings(origin.session))
