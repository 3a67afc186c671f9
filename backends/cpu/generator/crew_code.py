"""Writes the two functions by which a crew shares out a job's items, as LLVM instructions.

A job is a function that takes three words: its first item, the one after its last, and the address
of its own words. A thread takes items off the count that is left, and only then reads which job
they belong to, which cannot end without them. So a helper that comes late does no harm, and the
leader never waits for one that has not begun.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from tensact.backends.cpu.generator.crew_layout import SEAT_BYTES, Board, Seat
from tensact.backends.cpu.generator.lane_flow import Carried, chosen
from tensact.backends.cpu.generator.lane_values import INT32, INT64
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.backends.cpu.generator.machine_code import new_function, word_reader

# An idle helper offers its core to others this many times, about 0.2 ms in all, and then sleeps.
_IDLE_YIELDS = 500
# The leader looks this often for the last items before it yields, which may cost it a time slice.
_BUSY_LOOKS = 100_000


class _Shared:
    """Words that several threads use."""

    def __init__(self, address: Lanes) -> None:
        self.address, self._builder = address, address.builder

    def read(self, field: int) -> Lanes:
        return self._at(field).emit("load_atomic", "seq_cst", 8)

    def write(self, field: int, value: Lanes | int) -> None:
        """The next `update` publishes it."""
        self._builder.store_atomic(self._word(value), self._at(field).value, "release", 8)

    def update(self, operation: str, field: int, value: Lanes | int) -> Lanes:
        """Gives the value from before."""
        place, builder = self._at(field).value, self._builder
        return Lanes(builder, builder.atomic_rmw(operation, place, self._word(value), "seq_cst"))

    def replace(self, field: int, old: Lanes | int, new: Lanes | int) -> Lanes:
        """Gives whether it still held `old`."""
        outcome = self._at(field).emit("cmpxchg", self._word(old), self._word(new), "seq_cst")
        return outcome.emit("extract_value", 1)

    def _word(self, value: Lanes | int) -> Any:
        return self.address.like(value).value

    def _at(self, field: int) -> Lanes:
        return (self.address + 8 * field).emit("inttoptr", INT64.as_pointer())


def _call(address: Lanes, *arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    address.builder.call(address.emit("inttoptr", kind.as_pointer()).value, arguments)


def _call_c(builder: Any, library: Any, name: str, *arguments: Any) -> None:
    address = ctypes.cast(library[name], ctypes.c_void_p).value
    _call(Lanes(builder, INT64(address)), *arguments)


def _yield_core(builder: Any) -> None:
    _call_c(builder, ctypes.CDLL(None), "sched_yield")


def _run(part: Any, job: Lanes, *words: Lanes) -> None:
    for at, word in enumerate(words):
        job.builder.store(word.value, job.builder.gep(part, [INT64(at)]))
    _call(job, part)


def _work(board: _Shared, part: Any) -> None:
    """Takes long runs of items at first, which stream best, and short ones to finish evenly."""
    builder = board.address.builder
    state, shares = Carried(builder, left=board.read(Board.LEFT)), board.read(Board.SHARES)
    with state.repeat(lambda: state["left"] > 0):
        left = state["left"]
        count = (left + shares - 1) / shares
        with builder.if_then(board.replace(Board.LEFT, left, left - count).value):
            first = board.read(Board.ITEMS) - left
            _run(part, board.read(Board.JOB), first, first + count, board.read(Board.WORDS))
            board.update("add", Board.DONE, count)
        state["left"] = board.read(Board.LEFT)


def _wake(board: _Shared, helpers: Lanes) -> None:
    builder = helpers.builder
    with Carried(builder).count(0, helpers.at_most(board.read(Board.HELPERS))) as helper:
        seat = _Shared(board.address + 8 * Board.SEATS + helper * SEAT_BYTES)
        with (
            builder.if_then((seat.read(Seat.IS_ASLEEP) > 0).value),
            builder.if_then((seat.update("xchg", Seat.IS_ASLEEP, 0) > 0).value),
        ):
            _call_c(builder, ctypes.pythonapi, "PyThread_release_lock", seat.read(Seat.LOCK).value)


def _write_leader() -> Any:
    """Its words are the board or 0, the helpers wanted, the job, its items, and the job's own."""
    builder, word = new_function()
    part = builder.alloca(INT64, 3)
    board, helpers, job, items = _Shared(word()), word(), word(), word()
    words = Lanes(builder, builder.ptrtoint(builder.function.args[0], INT64)) + 32
    with (
        builder.if_then(((helpers > 0) & (board.address > 0)).value),
        builder.if_then(board.replace(Board.IS_TAKEN, 0, 1).value),
    ):
        fields = (Board.JOB, job), (Board.WORDS, words), (Board.ITEMS, items), (Board.DONE, 0)
        for field, value in fields:
            board.write(field, value)
        board.update("xchg", Board.LEFT, items)
        _wake(board, helpers)
        _work(board, part)
        state = Carried(builder, looks=items.like(0))
        with state.repeat(lambda: board.read(Board.DONE) < items):
            with builder.if_then((state["looks"] > _BUSY_LOOKS).value):
                _yield_core(builder)
            state["looks"] += 1
        board.write(Board.IS_TAKEN, 0)
        builder.ret(INT32(0))
    _run(part, job, items.like(0), items, words)
    builder.ret(INT32(0))
    return builder.function


def _write_helper() -> Any:
    """Its words are the board and its seat. It returns once the board is closed."""
    builder, word = new_function()
    part = builder.alloca(INT64, 3)
    board, seat = _Shared(word()), _Shared(word())
    state = Carried(builder, idle=seat.address.like(0))
    with state.repeat(lambda: board.read(Board.IS_CLOSED) < 1):
        has_work, is_tired = board.read(Board.LEFT) > 0, state["idle"] > _IDLE_YIELDS
        with builder.if_else(has_work.value) as (busy, idle):
            with busy:
                _work(board, part)
            with idle, builder.if_else(is_tired.value) as (tired, fresh):
                with tired:
                    _sleep(board, seat)
                with fresh:
                    _yield_core(builder)
        state["idle"] = (state["idle"] + 1).unless(has_work | is_tired, 0)
    builder.ret(INT32(0))
    return builder.function


def _sleep(board: _Shared, seat: _Shared) -> None:
    """Whoever finds the flag set and clears it owes this helper one release of its lock."""
    builder = seat.address.builder
    seat.update("xchg", Seat.IS_ASLEEP, 1)
    is_wanted = (board.read(Board.LEFT) | board.read(Board.IS_CLOSED)) > 0

    def was_woken() -> Lanes:
        return seat.update("xchg", Seat.IS_ASLEEP, 0) < 1

    with builder.if_then(chosen([(is_wanted, was_woken)], lambda: is_wanted.like(1)).value):
        lock = seat.read(Seat.LOCK).value
        _call_c(builder, ctypes.pythonapi, "PyThread_acquire_lock", lock, INT32(1))


def _write_closer() -> Any:
    """Its word is the board."""
    builder, word = new_function()
    board = _Shared(word())
    board.update("xchg", Board.IS_CLOSED, 1)
    _wake(board, board.read(Board.HELPERS))
    builder.ret(INT32(0))
    return builder.function


def new_job() -> tuple[Any, Lanes, Lanes, Callable[[], Lanes]]:
    """Starts a job's function. Gives its builder, its range of items, and a reader of its words."""
    builder, word = new_function()
    first, last = word(), word()
    return (
        builder,
        first,
        last,
        word_reader(builder, word().emit("inttoptr", INT64.as_pointer()).value),
    )


def write_crew_function(name: str) -> Any:
    return {"leader": _write_leader, "helper": _write_helper, "closer": _write_closer}[name]()
