"""What a native call on a tape is made of."""

import enum
from typing import Any, NamedTuple, TypeAlias

from tensact.backends.programs.pieces import Constant, Source, Window

# Larger work gains nothing from a native call, and the op's own kernel may use threads for it.
MAX_WORK = 1 << 18


class Number(NamedTuple):
    """One of the call's numbers, or its real or imaginary part, packed by `struct`'s format."""

    slot: int
    format: str
    part: str | None = None


class Address(enum.Enum):
    CREW = "of the session that plays the tape, or 0 if it has none"


# A constant, the address at which a window starts, or what else is known only when it is played.
Word: TypeAlias = int | Window | Number | Address


def word_of(source: Source, number_format: str = "d") -> Word:
    """For a step's operand."""
    assert not isinstance(source, Constant)
    return source if isinstance(source, Window) else Number(source, number_format)


class NativeCall(NamedTuple):
    """It returns 0, or else the step must be run again by its library, to get the error."""

    code: Any
    words: list[Word]
    # Whether the result must start as zeros.
    accumulates: bool = False
    # The code of the job that it shares with the crew, the helpers that it can use, and the most
    # multiply-adds that it may do.
    job: Any = None
    helpers: int = 0
    work: int = 0
