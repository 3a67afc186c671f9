"""Keeps our descriptors out of the app's way: off the standard three, and off its last ones."""

import os
import select
import weakref

_MAX_WATCHED = 128


class Descriptor:
    """An open descriptor, which is closed once nothing needs it any more."""

    def __init__(self, number: int) -> None:
        self._number = number
        weakref.finalize(self, os.close, number)

    def fileno(self) -> int:
        return self._number


def fill_standard_descriptors() -> None:
    """Open the null device on each of 0, 1 and 2 that is closed. No child inherits it.

    Otherwise the next socket or segment would get that number, and with it whatever is printed.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def descriptor_limit() -> int:
    return os.sysconf("SC_OPEN_MAX")


def descriptors_are_scarce() -> bool:
    """Whether half of the highest numbers are in use. The system gives those out last."""
    limit, probe = descriptor_limit(), select.poll()
    highest = range(limit - min(_MAX_WATCHED, limit // 4), limit)
    for descriptor in highest:
        probe.register(descriptor, 0)
    free = sum(events == select.POLLNVAL for _, events in probe.poll(0))
    return free <= len(highest) // 2
