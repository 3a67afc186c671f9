"""A wait that may have no limit, and that says in the log what it is waiting for."""

import logging
from collections.abc import Callable

from tensact.actors.core.scheduling import Deadline, scheduling

_QUIET_SECONDS = 30.0

_log = logging.getLogger("tensact")


def wait_patiently(
    what: str,
    wait: Callable[[float | None], bool],
    timeout: float | None,
    awaited: Callable[[], str],
) -> bool:
    """Repeat `wait(seconds)` until it is true or `timeout` is over.

    `awaited()` is logged after 30 seconds, and again each time that the wait has doubled.
    """
    deadline, waited = Deadline(timeout), 0.0
    while scheduling.rechecks:
        stretch, left = max(waited, _QUIET_SECONDS), deadline.left()
        if left is not None and left <= stretch:
            break
        if wait(stretch):
            return True
        waited += stretch
        _log.warning("%s has waited %.0f s for %s", what, waited, awaited())
    return wait(deadline.left())
