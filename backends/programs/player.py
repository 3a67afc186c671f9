"""Plays a tape for one session, and runs in Python the few stages that are not on it."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

from tensact.backends.cpu.crew import crew_for
from tensact.backends.cpu.generator.code_cache import address_of
from tensact.backends.execution.cpu_executor import CpuExecutor
from tensact.backends.loops.expression import LoopCall
from tensact.backends.programs.call_words import MAX_WORK
from tensact.backends.programs.pieces import Constant
from tensact.backends.programs.schedule import LoopStage
from tensact.backends.programs.tape import CREW, SCRATCH, InPython, Segment, Tape
from tensact.backends.system.blas import call_blas
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors.dtypes import HostArray
from tensact.tensors.layout import Layout
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.program import Program, Step
from tensact.tensors.storage import Storage, new_storage, new_view, strided_view

# `Interpreter.act`: runs a step on storages.
Act: TypeAlias = Callable[[Step, list[Any], Sequence[Storage]], None]

# A session keeps so much scratch memory between calls, at most.
_MAX_IDLE_SCRATCH = 32 << 20
_ALIGNMENT = 64
# A tape that took less than this keeps the GIL the next time.
_BRIEF_SECONDS = 20e-6
_HOLDING_GIL = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)
_ALWAYS = array("b", [1])
_pack = struct.Struct("=6q").pack


class Scratch:
    """One session's scratch memory. A nested program takes a block of its own."""

    def __init__(self) -> None:
        self._idle: list[HostArray] = []

    def take(self, nbytes: int) -> HostArray:
        if self._idle and (block := self._idle.pop()).size >= nbytes:
            return block
        block = np.empty(nbytes + _ALIGNMENT, np.uint8)
        return block[-address_of(block) % _ALIGNMENT :]

    def give_back(self, block: HostArray) -> None:
        idle = sum(each.size for each in self._idle) if self._idle else 0
        if block.size + idle <= _MAX_IDLE_SCRATCH:
            self._idle.append(block)


class Frame:
    """The values of one run."""

    __slots__ = ("act", "arrays", "charge", "executor", "numbers", "program", "scratch")
    act: Act
    arrays: dict[int, Any]
    charge: Storage | None
    executor: CpuExecutor
    numbers: Sequence[Any]
    program: Program
    scratch: HostArray | None


_empty = np.empty  # Each use of `np.` is slow.


class Player:
    new_frame = Frame

    def __init__(self, tape: Tape, threads: ThreadPolicy) -> None:
        self.tape = tape
        self._table = array("q", bytes(8 * tape.table_size))
        self._crew = crew_for(threads, tape.helpers)
        self._table[CREW] = self._crew.address if self._crew else 0
        self._holding_gil = ctypes.cast(tape.player, _HOLDING_GIL)
        self._kernels: dict[Plan, OpFunction] = {}
        self._constants: dict[Plan, Any] = {}
        self._calls = [self._call(x) if isinstance(x, Segment) else None for x in tape.parts]
        self.is_all_native = len(tape.parts) == 1 and self._calls[0] is not None
        self._is_plain = all(part is None for _, part in tape.numbers)
        self.never_returns_early = self.is_all_native and not tape.fallbacks
        self.is_direct = self.never_returns_early and self._is_plain
        self._outputs = [(tape.specs[x].shape, tape.specs[x].dtype) for x in tape.outputs]
        self._slots = [slot for slot, _ in tape.numbers]
        # Getting the GIL back can take longer than a brief tape does.
        self._is_brief = False
        # Attention reads its lengths as it runs, so a brief call says nothing of the next.
        self._brief_seconds = _BRIEF_SECONDS if tape.job_work <= MAX_WORK else 0.0

    def _call(self, segment: Segment, flag: int = 0, rounds: int = 1, tables: int = 0) -> bytes:
        """`tables` is the address of one table for each round. Without it, all use our own."""
        words, table = self.tape.words.buffer_info()[0], tables or self._table.buffer_info()[0]
        step = 8 * len(self._table) if tables else 0
        flag = flag or _ALWAYS.buffer_info()[0]
        return _pack(words + 8 * segment.start, words + 8 * segment.stop, table, flag, rounds, step)

    def _play(self, call: bytes) -> int:
        declined: int = (
            self._holding_gil(call) if self._is_brief else call_blas(self.tape.player, call)
        )
        return declined

    def play_directly(
        self, arrays: list[HostArray], numbers: Sequence[Any], scratch: Scratch
    ) -> bool:
        """A shortcut for a tape that `is_direct`. It adds the outputs to the compact inputs.

        False, with nothing run, if the system refuses the memory or a number fits no word.
        """
        tape, call = self.tape, self._calls[0]
        assert call is not None
        try:
            for shape, dtype in self._outputs:
                arrays.append(_empty(shape, dtype))
            block = scratch.take(tape.scratch_bytes) if tape.scratch_bytes else None
        except MemoryError:
            return False
        words = [0 if block is None else address_of(block)]
        for at in tape.given_positions:
            words.append(address_of(arrays[at]))
        for slot in self._slots:
            words.append(numbers[slot])
        try:
            tape.pack_into(self._table, 8 * SCRATCH, *words)
        except struct.error:
            return False
        start = perf_counter()
        self._play(call)
        self._is_brief = perf_counter() - start < self._brief_seconds
        if block is not None:
            scratch.give_back(block)
        return True

    def play_rounds(
        self, arrays: list[list[HostArray]], numbers: list[list[Any]], scratch: Scratch
    ) -> bool:
        """Play a tape that `never_returns_early` once for each round, in one native call.

        Each list has what every round takes for one compact input, output or number. False, with
        nothing run, if a number fits no word.
        """
        tape, rounds, step = self.tape, len(arrays[0]), 8 * len(self._table)
        block = scratch.take(tape.scratch_bytes) if tape.scratch_bytes else None
        words: list[Iterable[Any]] = [[0 if block is None else address_of(block)] * rounds]
        words += [map(address_of, arrays[at]) for at in tape.given_positions]
        words += [map(attrgetter(part or "real"), numbers[slot]) for slot, part in tape.numbers]
        tables = self._table * rounds
        places = range(8 * SCRATCH, rounds * step, step)
        try:
            list(map(tape.pack_into, [tables] * rounds, places, *words))
        except struct.error:
            return False
        segment: Any = tape.parts[0]
        call_blas(tape.player, self._call(segment, rounds=rounds, tables=tables.buffer_info()[0]))
        if block is not None:
            scratch.give_back(block)
        return True

    def load(self, frame: Frame) -> bool:
        """Allocate the outputs, and fill the table. False if a number fits no word."""
        tape, arrays, numbers = self.tape, frame.arrays, frame.numbers
        for buffer, (shape, dtype) in zip(tape.outputs, self._outputs, strict=True):
            arrays[buffer] = np.empty(shape, dtype)
        if self._is_plain:
            values = [numbers[slot] for slot in self._slots]
        else:
            values = [getattr(numbers[slot], part or "real") for slot, part in tape.numbers]
        scratch = 0 if frame.scratch is None else address_of(frame.scratch)
        addresses = [address_of(arrays[buffer]) for buffer in tape.given]
        try:
            tape.pack_into(self._table, 8 * SCRATCH, scratch, *addresses, *values)
        except struct.error:
            return False
        return True

    def play(self, frame: Frame) -> None:
        start = perf_counter()
        for part, call in zip(self.tape.parts, self._calls, strict=True):
            if call is None:
                self._in_python(part, frame)  # type: ignore[arg-type]
            elif declined := self._play(call):
                self._finish(part, declined, frame)  # type: ignore[arg-type]
        self._is_brief = perf_counter() - start < self._brief_seconds

    def repeat(self, frame: Frame, rounds: int) -> None:
        """Play it so many times, or until its first input is false."""
        flag = frame.arrays[0]
        if self.is_all_native:
            segment: Any = self.tape.parts[0]
            call = self._call(segment, address_of(flag), rounds)
            if declined := call_blas(self.tape.player, call):
                self._finish(segment, declined, frame)
            return
        for _ in range(rounds):
            if not flag:
                break
            self.play(frame)

    def _finish(self, segment: Segment, declined: int, frame: Frame) -> None:
        """The library raises the error of the step that declined, or else gives its result."""
        while declined:
            index, following = self.tape.fallbacks[segment.start + declined - 1]
            step = frame.program.steps[index]
            outcome = self._computed(step, frame)
            for buffer in step.made:
                self._array(frame, buffer, None)[...] = outcome
            segment = Segment(following, segment.stop)
            declined = self._play(self._call(segment))

    def _array(self, frame: Frame, buffer: int, layout: Layout | None) -> Any:
        whole = frame.arrays.get(buffer)
        if whole is None:
            spec = self.tape.specs[buffer]
            whole = np.ndarray(spec.shape, spec.dtype, frame.scratch, self.tape.offsets[buffer])
        return whole if layout is None else strided_view(whole, *layout)

    def _computed(self, step: Step, frame: Frame) -> Any:
        plan: Any = step.action
        kernel = self._kernels.get(plan)
        if kernel is None:
            kernel = self._kernels[plan] = frame.executor.strided_kernel(plan)
        numbers = frame.numbers
        return kernel(
            *[numbers[x] if isinstance(x, int) else self._array(frame, *x) for x in step.operands]
        )

    def _in_python(self, part: InPython, frame: Frame) -> None:
        stage, launch, dying, is_constant = part
        for buffer in dying:
            frame.arrays.pop(buffer, None)
        if isinstance(stage, LoopStage):
            assert launch is not None
            arrays = [self._array(frame, *window) for window in stage.arrays]
            numbers = [
                x.value if isinstance(x, Constant) else frame.numbers[x] for x in stage.scalars
            ]
            launch.run(LoopCall(stage.loop, stage.shape, arrays, numbers), frame.executor.threads)
            return
        step = frame.program.steps[stage.index_]
        if isinstance(step.action, Plan):
            outcome = self._constants.get(step.action) if is_constant else None
            if outcome is None:
                outcome = self._computed(step, frame)
                if is_constant:
                    self._constants[step.action] = outcome
            results = outcome if step.action.has_several else [outcome]
        else:
            results = self._on_storages(step, frame)
        for buffer, result in zip(step.made, results, strict=False):
            frame.arrays[buffer] = result
            if (entry := self.tape.entries.get(buffer)) is not None:
                self._table[entry] = address_of(result)

    def _on_storages(self, step: Step, frame: Frame) -> list[Any]:
        """For a kernel or a nested program."""
        specs, storages = self.tape.specs, {}
        arrays = {buffer: self._array(frame, buffer, None) for buffer, _ in step.places}
        for buffer, whole in arrays.items():
            storages[buffer] = new_storage(specs[buffer])
            storages[buffer].data = whole

        def operand(x: Any) -> Any:
            if isinstance(x, int):
                return frame.numbers[x]
            return storages[x[0]] if x[1] is None else new_view(storages[x[0]], x[1])

        made = [new_storage(specs[buffer]) for buffer in step.made]
        frame.act(step, list(map(operand, step.operands)), made)
        for buffer, _ in step.written:  # It may have moved the values, or made a list of them.
            if (written := frame.executor.read(storages[buffer])) is not arrays[buffer]:
                arrays[buffer][...] = written
        return list(map(frame.executor.read, made))
