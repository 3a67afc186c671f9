"""Gives each open session of a device a name of its own."""

import itertools
import re
import weakref
from collections.abc import Callable

from tensact.actors.session.mailbox import Mailbox
from tensact.tensors.errors import InvalidArgument

MAX_NAME_LENGTH = 100


def check_name(what: str, name: object) -> None:
    """Refuse a name that would not show as one line of text."""
    if not isinstance(name, str):
        raise InvalidArgument(f"{what}: name must be a string, not {type(name).__name__}")
    if len(name) > MAX_NAME_LENGTH:
        raise InvalidArgument(
            f"{what}: name has {len(name)} characters, and may have at most {MAX_NAME_LENGTH}"
        )
    if not name.strip() or not name.isprintable():
        raise InvalidArgument(f"{what}: name must be printable and not blank, not {name!r}")


class SessionNames:
    """It takes no lock, which Ctrl-C could leave held."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._numbers = itertools.count()
        self._holders: dict[str, weakref.ref[Mailbox]] = {}

    def claim(self, wanted: str | None, make: Callable[[str], Mailbox]) -> Mailbox:
        """`make(name)`. A name that an open session has gets the first free one of #2, #3..."""
        if wanted is None:
            return make(f"{self._device}/session-{next(self._numbers)}")
        check_name("session", wanted)
        if re.fullmatch(r"session-[0-9]+", wanted):
            raise InvalidArgument(f"session: names like {wanted!r} are for sessions without one")
        self._release_ended()
        name, copies = f"{self._device}/{wanted}", itertools.count(2)
        while True:
            if name not in self._holders:
                holder = weakref.ref(mailbox := make(name))
                if self._holders.setdefault(name, holder) is holder:
                    return mailbox
            name = f"{self._device}/{wanted}#{next(copies)}"

    def _release_ended(self) -> None:
        holders = self._holders
        for name, holder in holders.copy().items():
            if (mailbox := holder()) is not None and mailbox.dead is None:
                continue
            # One line without a call, so no other thread can claim the name in between.
            if name in holders and holders[name] is holder: del holders[name]  # noqa: E701  # fmt: skip
