"""The process's tapes, which are written on the compiler's thread."""

import os
from collections.abc import Hashable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from tensact.backends.cpu.generator.background import compile_later
from tensact.tensors.program import Program

if TYPE_CHECKING:
    from tensact.backends.programs.tape import Tape

_MAX_TAPES = 256


class Order:
    """A tape that has been asked for. If writing it fails, its program goes on op by op."""

    def __init__(self, outline: Hashable, has_threads: bool) -> None:
        self.tape: Tape | None = None
        self._has_threads = has_threads
        self._placed_by: int | None = None  # A forked child must ask its own compiler.

    def place(self, program: Program, at_once: bool) -> None:
        if at_once and self.tape is None:
            self._write(program)
        elif self.tape is None and self._placed_by != os.getpid():
            self._placed_by = os.getpid()
            compile_later(partial(self._write, program))

    def _write(self, program: Program) -> None:
        from tensact.backends.programs.tape import write_tape

        self.tape = write_tape(program, self._has_threads)


order_for = lru_cache(_MAX_TAPES)(Order)
