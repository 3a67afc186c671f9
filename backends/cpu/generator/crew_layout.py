"""Where each word lies in the memory that a crew's threads share."""

from enum import IntEnum

SEAT_BYTES = 16


class Board(IntEnum):
    """Words that change at different times are a cache line apart."""

    LEFT = 0
    JOB = 1
    WORDS = 2
    ITEMS = 3
    IS_CLOSED = 4
    DONE = 8
    IS_TAKEN = 16
    HELPERS = 24
    # A thread takes the items that are left, divided by this.
    SHARES = 25
    SEATS = 32


class Seat(IntEnum):
    """One helper's."""

    IS_ASLEEP = 0
    LOCK = 1
