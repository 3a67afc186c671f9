"""Runs a session's programs: natively once their tapes are ready, and until then op by op."""

import enum
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensact.backends.execution.cpu_executor import CpuExecutor
from tensact.backends.execution.cuda_executor import CudaExecutor
from tensact.backends.execution.executor import Executor
from tensact.backends.programs.cuda_program import CudaProgram
from tensact.backends.programs.interpreter import Interpreter, last_uses, new_buffers
from tensact.backends.programs.tapes import Order, order_for
from tensact.tensors import dtypes
from tensact.tensors.aliasing import overlap
from tensact.tensors.errors import OutOfMemory
from tensact.tensors.failure import Upstream
from tensact.tensors.program import Nested, Program
from tensact.tensors.spec import spec_of
from tensact.tensors.storage import Ref, Storage, View, layout_of, new_storage, storage_of

if TYPE_CHECKING:
    from tensact.backends.programs.player import Frame, Player, Scratch

# A native loop comes back about this often, to see whether it should stop, and to let a fork by.
_SLICE_SECONDS = 0.02


class Compiling(enum.Enum):
    NEVER = enum.auto()
    IN_BACKGROUND = enum.auto()
    AT_ONCE = enum.auto()


class Prepared:
    """What a session keeps for one program."""

    def __init__(self, program: Program) -> None:
        self.dying = last_uses(program)
        self.order: Order | None = None
        self.player: Player | None = None
        self.on_cuda: CudaProgram | None = None


def _never_stop() -> None:
    pass


_ARRAY = np.ndarray  # Each use of `np.` is slow.


class Runner:
    """Belongs to one session's thread."""

    def __init__(self, executor: Executor, compiling: Compiling) -> None:
        self._executor = executor
        self._cpu = executor if isinstance(executor, CpuExecutor) else None
        self._compiling = compiling if self._cpu else Compiling.NEVER
        # Under a memory limit, a graph's idle buffers would take the room of later ops.
        can_fuse = compiling is not Compiling.NEVER and not executor.memory.is_limited
        self._cuda = executor if isinstance(executor, CudaExecutor) and can_fuse else None
        self._scratch: Scratch | None = None
        self._check: Callable[[], None] = _never_stop

    def run(
        self,
        program: Program,
        inputs: Sequence[Ref],
        numbers: Sequence[Any],
        targets: Sequence[Storage],
        check: Callable[[], None] = _never_stop,
    ) -> None:
        """If this raises, the caller must fail the targets and the inputs that it writes.

        `check` is called between the iterations of a loop, and raises to stop it.
        """
        self._check = check
        try:
            for at in program.written:
                self._executor.require_writable("a recording", storage_of(inputs[at]))
            self._run_once(program, inputs, numbers, targets)
        finally:
            self._check = _never_stop

    def player_of(self, program: Program) -> "Player | None":
        """None until its tape is ready. The first call asks for that."""
        prepared: Prepared = program.prepared or self._prepare(program)
        if prepared.player is None and self._compiling is not Compiling.NEVER:
            assert self._cpu is not None
            if prepared.order is None:
                prepared.order = order_for(program.outline(), self._cpu.threads.threads > 1)
                prepared.order.place(program, self._compiling is Compiling.AT_ONCE)
            if prepared.order.tape is not None:
                from tensact.backends.programs.player import Player, Scratch

                self._scratch = self._scratch or Scratch()
                prepared.player = Player(prepared.order.tape, self._cpu.threads)
        return prepared.player

    def _prepare(self, program: Program) -> Prepared:
        program.prepared = prepared = Prepared(program)
        return prepared

    def _run_once(
        self,
        program: Program,
        inputs: Sequence[Ref],
        numbers: Sequence[Any],
        targets: Sequence[Storage],
    ) -> None:
        if self._cuda and self._run_on_cuda(program, inputs, numbers, targets):
            return
        player = self.player_of(program)
        if player is None or not self.play(player, program, inputs, numbers, targets):
            self._interpret(program, inputs, numbers, targets)

    def _run_nested(
        self,
        nested: Nested,
        inputs: Sequence[Ref],
        numbers: Sequence[Any],
        targets: Sequence[Storage],
    ) -> None:
        program = nested.program
        if not nested.repeats:
            self._run_once(program, inputs, numbers, targets)
            return
        while self._executor.truth_of(inputs[0]):
            self._check()
            if self._cuda and self._run_on_cuda(program, inputs, numbers, (), True):
                return
            player = self.player_of(program)
            if player is not None and self.play(player, program, inputs, numbers, (), True):
                return
            self._interpret(program, inputs, numbers, ())

    def _run_on_cuda(
        self,
        program: Program,
        inputs: Sequence[Ref],
        numbers: Sequence[Any],
        targets: Sequence[Storage],
        repeats: bool = False,
    ) -> bool:
        """False, with nothing changed, if it has to run op by op."""
        executor, prepared = self._cuda, program.prepared or self._prepare(program)
        assert executor is not None
        if program.written and _writes_an_alias(program, inputs):
            return False
        interpreter = Interpreter(executor, self._run_nested)
        prepared.on_cuda = prepared.on_cuda or CudaProgram(executor, interpreter, program, repeats)
        check = self._check if repeats else None
        return prepared.on_cuda.run(executor, interpreter, program, inputs, numbers, targets, check)

    def _interpret(
        self,
        program: Program,
        inputs: Sequence[Ref],
        numbers: Sequence[Any],
        targets: Sequence[Storage],
    ) -> None:
        interpreter = Interpreter(self._executor, self._run_nested)
        buffers = new_buffers(program, inputs, targets)
        for step, dying in zip(program.steps, program.prepared.dying, strict=True):
            interpreter.run_step(program, step, buffers, numbers)
            for buffer in dying:
                buffers[buffer] = None

    def play(
        self,
        player: "Player",
        program: Program,
        inputs: Sequence[Ref],
        numbers: Sequence[Any],
        targets: Sequence[Storage],
        repeats: bool = False,
    ) -> bool:
        """Run the tape. False, with nothing changed, if it cannot run on these inputs."""
        executor, tape = self._cpu, player.tape
        assert executor is not None
        assert self._scratch is not None
        if program.written and _writes_an_alias(program, inputs):
            return False
        if player.is_direct and not repeats and not executor.memory.is_limited:
            wholes: list[Any] = []
            for ref in inputs:
                if type(ref) is not Storage or type(ref.data) is not _ARRAY:
                    break
                wholes.append(ref.data)
            else:
                if not player.play_directly(wholes, numbers, self._scratch):
                    return False
                for at, target in enumerate(targets, len(inputs)):
                    executor.store_unreserved(target, wholes[at])
                return True
        frame = player.new_frame()
        try:
            frame.arrays = arrays = dict(enumerate(map(executor.read, inputs)))
        except Upstream:  # The program may never read that input, or may overwrite all of it.
            return False
        frame.executor, frame.program, frame.numbers = executor, program, numbers
        if executor.memory.is_limited:
            frame.charge = self._reserve(targets, player)
            if frame.charge is None:
                return False
        scattered = {}
        for at, ref in enumerate(inputs):
            if type(ref) is View and not arrays[at].flags.c_contiguous:
                scattered[at], arrays[at] = arrays[at], np.ascontiguousarray(arrays[at])
        if not player.is_all_native:
            frame.act = Interpreter(executor, self._run_nested).act
        try:
            frame.scratch = self._scratch.take(tape.scratch_bytes) if tape.scratch_bytes else None
            if not player.load(frame):
                return False
        except MemoryError:  # Op by op it may need less. If not, that raises the error.
            return False
        if repeats:
            self._repeat(player, frame)
        else:
            player.play(frame)
        if frame.scratch is not None:
            self._scratch.give_back(frame.scratch)
        for at, array in scattered.items():
            if at in program.written:
                array[...] = arrays[at]
        for buffer, target in zip(program.kept, targets, strict=True):
            executor.store(target, arrays[buffer])
        return True

    def play_rounds(
        self,
        player: "Player",
        inputs: list[list[Storage]],
        numbers: list[list[Any]],
        targets: list[list[Storage]],
    ) -> bool:
        """`Player.play_rounds`, where an input may be the target of an earlier round."""
        assert self._cpu is not None
        assert self._scratch is not None
        try:
            new = {x: np.empty(x.spec.shape, x.spec.dtype) for each in targets for x in each}
            arrays = {x: self._cpu.read(x) for x in set().union(*inputs) - new.keys()} | new
            given = [[*map(arrays.__getitem__, each)] for each in (*inputs, *targets)]
            if not player.play_rounds(given, numbers, self._scratch):
                return False
        except (MemoryError, Upstream):
            return False
        for target, array in new.items():
            self._cpu.store_unreserved(target, array)
        return True

    def _reserve(self, targets: Sequence[Storage], player: "Player") -> Storage | None:
        """The charge for the scratch memory lasts as long as the storage that this gives."""
        scratch = new_storage(spec_of((player.tape.scratch_bytes,), dtypes.BOOL))
        try:
            for storage in (*targets, scratch):
                self._executor.memory.reserve("a recording", storage)
        except OutOfMemory:  # Op by op it may need less. If not, that raises the error.
            for storage in targets:
                self._executor.memory.release(storage)
            return None
        return scratch

    def _repeat(self, player: "Player", frame: "Frame") -> None:
        rounds = 1
        while frame.arrays[0]:
            self._check()
            start = time.perf_counter()
            player.repeat(frame, rounds)
            each = max(time.perf_counter() - start, 1e-9) / rounds
            rounds = max(1, min(64 * rounds, int(_SLICE_SECONDS / each)))


def _writes_an_alias(program: Program, inputs: Sequence[Ref]) -> bool:
    """A tape takes its inputs to be apart, and may reorder or fuse the ops on them."""
    storages = list(map(storage_of, inputs))
    if len(set(storages)) == len(storages):
        return False
    return any(
        other != at and storage is storages[at] and overlap(layout_of(ref), layout_of(inputs[at]))
        for at in program.written
        for other, (storage, ref) in enumerate(zip(storages, inputs, strict=True))
    )
