"""Turns a program into a tape: a list of native calls that one function plays outside the GIL.

A tape holds no address of any tensor. Each word of a call is a constant plus an entry of a table,
which is filled at each run with the addresses of the buffers and the bits of the numbers. So
sessions share tapes, and a long program compiles nothing but its distinct loops.
"""

import struct
from array import array
from functools import lru_cache
from typing import Any, NamedTuple

from tensact.backends.cpu.generator.code_cache import TapeForm, code_for
from tensact.backends.cpu.generator.generated import Launch, launch_of
from tensact.backends.cpu.generator.loop_rules import require_supported
from tensact.backends.cpu.generator.tape_code import MAX_WORDS
from tensact.backends.loops.builder import LoopBuilder
from tensact.backends.programs.call_words import Address, Number
from tensact.backends.programs.native_calls import native_call
from tensact.backends.programs.pieces import Constant, Cutter, Piece, Window
from tensact.backends.programs.schedule import (
    LoopStage,
    Stage,
    StepStage,
    buffers_of,
    last_stages,
    loop_of,
    schedule,
)
from tensact.tensors import ops
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import Unsupported
from tensact.tensors.layout import Layout
from tensact.tensors.plan import Plan
from tensact.tensors.program import Program
from tensact.tensors.spec import Spec

# The table starts with a zero, for constants, and the addresses of the crew and the scratch memory.
ZERO, CREW, SCRATCH = 0, 1, 2
_ALIGNMENT = 64
_PAGE = 4096
_MAX_CONSTANT_BYTES = 64 << 10
_PACKED_AS = {"b": "q", "i": "q", "u": "Q", "f": "d", "c": "d"}


class Segment(NamedTuple):
    """Instructions in a row, as offsets in words."""

    start: int
    stop: int


class InPython(NamedTuple):
    """A step that has no native form, or a loop that is split over threads."""

    stage: Stage
    launch: Launch | None
    # The buffers, made by such steps, that are no longer needed when it begins.
    dying: list[int]
    # Whether its results are small, never change, and so need computing only once.
    is_constant: bool


class Tape(NamedTuple):
    words: "array[int]"
    parts: list[Segment | InPython]
    specs: list[Spec]
    # For each instruction that may decline, by its offset: its step, and the next instruction.
    fallbacks: dict[int, tuple[int, int]]
    # Where each buffer lies: at an offset in the scratch memory, or at an entry of the table.
    offsets: dict[int, int]
    scratch_bytes: int
    entries: dict[int, int]
    table_size: int
    # What fills the table from `SCRATCH` on: the buffers that exist from the start, then numbers.
    given: list[int]
    # The same buffers, by their places among the inputs and then the outputs.
    given_positions: list[int]
    numbers: list[tuple[int, str | None]]
    pack_into: Any
    # The kept buffers that must be allocated first, since no step in Python makes them.
    outputs: list[int]
    player: Any
    # Holds the machine code, which the cache may drop.
    code: list[Any]
    # The most that any of its jobs can use.
    helpers: int
    # The most multiply-adds that its jobs may do in all.
    job_work: int


@lru_cache(maxsize=1024)
def _supports(plan: Plan) -> bool:
    builder = LoopBuilder(plan.inputs[0].shape)
    values = [
        builder.scalar(0, plan.dtype) if spec.is_number else builder.load(at, spec.dtype, at)
        for at, spec in enumerate(plan.inputs)
    ]
    if plan.op.kind is ops.Kind.REDUCTION:
        builder.reduce(plan, None, values[0], -1)
    else:
        builder.store(None, builder.apply_plan(plan, values), -1)
    try:
        require_supported(builder.finish().loop)
    except Unsupported:
        return False
    return True


def _launch(stage: LoopStage, specs: list[Spec]) -> Launch:
    layouts = []
    for buffer, (shape, strides, _) in stage.arrays:
        dtype = specs[buffer].dtype
        layouts.append((shape, tuple([n * dtype.itemsize for n in strides]), dtype))
    return launch_of(stage.loop, stage.shape, tuple(layouts))


def _with_a_kept_axis(stage: LoopStage) -> LoopStage:
    """A loop that keeps no axis leaves its total for Python to finish. So it is given one."""
    reduction = stage.loop.reduction
    if reduction is None or len(reduction.axes) < len(stage.shape):
        return stage
    reduction = reduction._replace(axes=tuple(axis + 1 for axis in reduction.axes))
    arrays = [
        Window(buffer, Layout((1, *shape), (0, *strides), offset))
        for buffer, (shape, strides, offset) in stage.arrays
    ]
    loop = stage.loop._replace(reduction=reduction)
    return LoopStage(loop, (1, *stage.shape), tuple(arrays), stage.scalars)


class _Instruction(NamedTuple):
    code: Any
    words: list[Any]
    # The step that Python runs if this declines.
    step: int | None


class _Writer:
    def __init__(self, program: Program, has_threads: bool) -> None:
        self._program, self._has_threads = program, has_threads
        self._stages, self._specs = schedule(program, _supports)
        self._last_stages = last_stages(self._stages)
        self._cutter = Cutter(program, _supports)
        self._jobs: set[Any] = set()
        self._helpers = self._job_work = 0

    def _loop(self, stage: LoopStage) -> list[_Instruction] | Launch:
        if self._has_threads and (launch := _launch(stage, self._specs)).is_split:
            code_for(launch.form)
            return launch
        native = _with_a_kept_axis(stage)
        launch = _launch(native, self._specs)
        words = launch.words(native.arrays, lambda slot, dtype: self._scalar(stage, slot, dtype))
        if len(words) > MAX_WORDS:
            return _launch(stage, self._specs)
        return [_Instruction(code_for(launch.form), words, None)]

    def _scalar(self, stage: LoopStage, slot: int, dtype: DType) -> list[Any]:
        source, kind = stage.scalars[slot], KINDS[dtype]
        if isinstance(source, Constant):
            bits = struct.unpack("q", struct.pack(_PACKED_AS[kind], source.value))[0]
            return [bits, 0] if kind == "c" else [bits]
        parts = ("real", "imag") if kind == "c" else (None,)
        return [Number(source, _PACKED_AS[kind], part) for part in parts]

    def _step(self, stage: StepStage) -> list[_Instruction] | None:
        plan, operands, made = self._program.steps[stage.index_]
        if not isinstance(plan, Plan) or len(made) > 1:
            return None
        result = self._cutter.whole(made[0]) if made else None
        call = native_call(
            plan, list(map(self._cutter.source, operands)), result, self._has_threads
        )
        if call is None:
            return None
        if call.job is not None:
            self._jobs.add(call.job)
            self._helpers = max(self._helpers, call.helpers)
            self._job_work += call.work
        first: Any = []
        if call.accumulates and result:
            zeros = Piece(None, (Constant(0),), result, result.layout.shape)
            first = self._loop(loop_of(zeros, self._specs))
        instruction = _Instruction(call.code, call.words, stage.index_)
        return [*first, instruction] if isinstance(first, list) else None

    def write(self) -> Tape:
        program = self._program
        forms = [self._loop(x) if isinstance(x, LoopStage) else self._step(x) for x in self._stages]
        made_in_python = [
            buffer
            for stage, form in zip(self._stages, forms, strict=True)
            if isinstance(stage, StepStage) and form is None
            for buffer in program.steps[stage.index_].made
        ]
        in_python = set(made_in_python)
        outputs = [buffer for buffer in program.kept if buffer not in in_python]
        offsets, scratch_bytes = self._plan_scratch(
            {*range(program.inputs), *outputs, *made_in_python}
        )
        instructions = [each for form in forms if isinstance(form, list) for each in form]
        used = [word for each in instructions for word in each.words if type(word) is not int]
        addressed = {word.buffer for word in used if isinstance(word, Window)}
        starting = [*range(program.inputs), *outputs]
        given = [x for x in starting if x in addressed]
        numbers = list(dict.fromkeys(word for word in used if isinstance(word, Number)))
        later = [buffer for buffer in made_in_python if buffer in addressed]
        table = {each: SCRATCH + 1 + at for at, each in enumerate([*given, *numbers, *later])}
        words, parts, fallbacks = self._assemble(forms, table, offsets, in_python)
        player = code_for(TapeForm("player"))
        return Tape(
            words,
            parts,
            self._specs,
            fallbacks,
            offsets,
            scratch_bytes,
            entries={buffer: table[buffer] for buffer in later},
            table_size=SCRATCH + 1 + len(table),
            given=given,
            given_positions=[at for at, x in enumerate(starting) if x in addressed],
            numbers=[(number.slot, number.part) for number in numbers],
            pack_into=struct.Struct(
                f"={1 + len(given)}q{''.join(number.format for number in numbers)}"
            ).pack_into,
            outputs=outputs,
            player=player.function,
            code=[player, *self._jobs, *{each.code for each in instructions}],
            helpers=self._helpers,
            job_work=self._job_work,
        )

    def _plan_scratch(self, elsewhere: set[int]) -> tuple[dict[int, int], int]:
        """Each buffer takes the place that one of its size has just left, which is in the cache."""
        last_uses, end = self._last_stages, 0
        offsets: dict[int, int] = {}
        vacant: dict[int, list[int]] = {}
        for at, stage in enumerate(self._stages):
            sizes = {
                buffer: -(-self._specs[buffer].nbytes // _ALIGNMENT) * _ALIGNMENT
                for buffer in buffers_of(stage)
                if buffer not in elsewhere
            }
            for buffer, size in sizes.items():
                if buffer in offsets:
                    continue
                if not vacant.get(size):
                    vacant[size] = [end]
                    # Loads and stores that are whole pages apart would get in each other's way.
                    end += size + (5 * _ALIGNMENT if size >= _PAGE else 0)
                offsets[buffer] = vacant[size].pop()
            for buffer, size in sizes.items():
                if last_uses[buffer] == at:
                    vacant[size].append(offsets[buffer])
        return offsets, end

    def _assemble(
        self, forms: list[Any], table: dict[Any, int], offsets: dict[int, int], made: set[int]
    ) -> tuple["array[int]", list[Segment | InPython], dict[int, tuple[int, int]]]:
        words, fallbacks, last_uses = array("q"), {}, self._last_stages
        parts: list[Segment | InPython] = []
        temporary = made.difference(self._program.kept)
        dying: list[int] = []
        changing = {*self._program.kept, *(x for s in self._program.steps for x, _ in s.written)}
        for at, (stage, form) in enumerate(zip(self._stages, forms, strict=True)):
            if not isinstance(form, list):
                parts.append(InPython(stage, form, dying, self._is_constant(stage, changing)))
                dying = []
            for code, arguments, step in form if isinstance(form, list) else ():
                start = len(words)
                words.extend([code.address, len(arguments)])
                for word in arguments:
                    words.extend(self._entry(word, table, offsets))
                if step is not None:
                    fallbacks[start] = step, len(words)
                if parts and isinstance(parts[-1], Segment):
                    start = parts.pop().start  # type: ignore[union-attr]
                parts.append(Segment(start, len(words)))
            dying += [x for x in buffers_of(stage) if x in temporary and last_uses[x] == at]
        return words, parts, fallbacks

    def _is_constant(self, stage: Stage, changing: set[int]) -> bool:
        if not isinstance(stage, StepStage):
            return False
        plan, operands, made = self._program.steps[stage.index_]
        if not isinstance(plan, Plan) or operands or plan.op.name.startswith("tensact.random"):
            return False
        return plan.cost <= _MAX_CONSTANT_BYTES and changing.isdisjoint(made)

    def _entry(self, word: Any, table: dict[Any, int], offsets: dict[int, int]) -> tuple[int, int]:
        if isinstance(word, Number):
            return table[word], 0
        if word is Address.CREW:
            return CREW, 0
        if not isinstance(word, Window):
            return ZERO, word
        start = word.layout.offset * self._specs[word.buffer].dtype.itemsize
        return (
            (SCRATCH, offsets[word.buffer] + start)
            if word.buffer in offsets
            else (table[word.buffer], start)
        )


def write_tape(program: Program, has_threads: bool) -> Tape:
    """This compiles, so it may take long."""
    return _Writer(program, has_threads).write()
