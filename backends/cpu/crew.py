"""Threads that share a job of a few microseconds, also in the middle of a tape.

`ThreadPolicy.split` hands out Python calls, which takes longer than a layer's product does. A
crew's helpers live in native code. They stay awake briefly after a job, since the next often
follows at once.
"""

import ctypes
import os
import struct
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensact.backends.cpu.generator.code_cache import AnyForm, CrewForm, address_of, code_for
from tensact.backends.cpu.generator.crew_layout import SEAT_BYTES, Board, Seat
from tensact.backends.system.interrupts import uninterrupted
from tensact.backends.system.threads import ThreadPolicy, crew_slot
from tensact.tensors.dtypes import HostArray

# The multiply-adds that keep a further thread busy for longer than it takes to join in.
_WORK_A_THREAD = 1 << 16
_CACHE_LINE = 64


class Job(NamedTuple):
    """A native function over a range of items, all but for the addresses of its operands."""

    form: AnyForm
    items: int
    work: int
    # The words that follow the operands'.
    geometry: tuple[int, ...]

    @property
    def helpers(self) -> int:
        return max(0, min(self.items, self.work // _WORK_A_THREAD) - 1)


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


# Python's own locks, which native code can wait on without the GIL.
_new_lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_free_lock = _python_api("PyThread_free_lock", None, ctypes.c_void_p)


class _Board:
    """The helpers hold this, so it lasts as long as any of them."""

    def __init__(self, seats: int) -> None:
        block = np.zeros(Board.SEATS + (seats * SEAT_BYTES + _CACHE_LINE) // 8, np.int64)
        self.words: HostArray = block[-address_of(block) % _CACHE_LINE // 8 :]
        self.words[Board.SHARES] = 1
        self.address = address_of(self.words)
        self.helper, self.closer = code_for(CrewForm("helper")), code_for(CrewForm("closer"))

    def add_seat(self, number: int) -> int:
        """Gives its address."""
        if not (lock := _new_lock()):
            raise MemoryError
        weakref.finalize(self, _free_lock, lock).atexit = False
        _acquire(lock, 0)
        seat = Board.SEATS + number * SEAT_BYTES // 8
        self.words[seat + Seat.LOCK] = lock
        self.words[Board.HELPERS], self.words[Board.SHARES] = number + 1, 2 * (number + 2)
        return self.address + 8 * seat

    def serve(self, seat: int) -> None:
        self.helper.function(struct.pack("=2q", self.address, seat))

    def close(self) -> None:
        self.closer.function(struct.pack("=q", self.address))


class Crew:
    def __init__(self, most_helpers: int) -> None:
        self.process = os.getpid()
        self._board, self._most = _Board(most_helpers), most_helpers
        self._threads: list[threading.Thread] = []
        self._hiring = threading.Lock()  # Taken only on threads that Ctrl-C cannot reach.
        self.address = self._board.address
        weakref.finalize(self, self._board.close).atexit = False

    def hire(self, helpers: int) -> None:
        """Start those that are missing. A job gets done with however few there are."""
        if len(self._threads) < min(helpers, self._most) and not sys.is_finalizing():
            uninterrupted(self._start, helpers)

    def _start(self, helpers: int) -> None:
        with self._hiring:
            while (number := len(self._threads)) < min(helpers, self._most):
                thread = threading.Thread(
                    target=self._board.serve,
                    args=(self._board.add_seat(number),),
                    name=f"tensact-crew_{number}",
                    daemon=True,
                )
                try:
                    thread.start()
                except RuntimeError:  # The system has no thread to give.
                    self._most = number
                    return
                self._threads.append(thread)

    def close(self) -> None:
        self._most = 0
        self._board.close()
        if not sys.is_finalizing():
            for thread in self._threads:
                thread.join()


def crew_for(threads: ThreadPolicy, helpers: int) -> Crew | None:
    """None if the caller must work alone."""
    slot = crew_slot(threads)
    if slot is None or not helpers or threads.threads == 1:
        return None
    if not slot or slot[0].process != os.getpid():  # A forked child has none of its parent's.
        slot[:] = [Crew(threads.threads - 1)]
    crew: Crew = slot[0]
    crew.hire(helpers)
    return crew


def run_job(job: Job, operands: Sequence[int], threads: ThreadPolicy) -> None:
    """`operands` are addresses, or the bits of numbers."""
    # Each is held while it runs, because the cache may drop it.
    leader, code = code_for(CrewForm("leader")), code_for(job.form)
    crew = crew_for(threads, helpers := job.helpers)
    words = crew.address if crew else 0, helpers, code.address, job.items, *operands, *job.geometry
    leader.function(struct.pack(f"={len(words)}q", *words))
