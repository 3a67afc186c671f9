"""Runs a program's schedule on CUDA, with one or two launches for each of its loops."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tensact.backends.cuda import formulas, generated, kernels
from tensact.backends.cuda.allocation import empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.execution.cuda_executor import CudaExecutor
from tensact.backends.loops.expression import Apply, Lookup, Loop, Scalar, Step, Store
from tensact.backends.programs.interpreter import Interpreter, new_buffers
from tensact.backends.programs.pieces import Constant
from tensact.backends.programs.schedule import LoopStage, Schedule, StepStage, last_stages
from tensact.tensors import ops
from tensact.tensors.dtypes import INT64, DType
from tensact.tensors.layout import Layout, element_of, row_major
from tensact.tensors.plan import Plan
from tensact.tensors.program import Program
from tensact.tensors.program import Step as ProgramStep
from tensact.tensors.storage import Ref, Storage, new_storage


def loops_compute(plan: Plan) -> bool:
    op = plan.op
    if op.kind is ops.Kind.REDUCTION:
        return op in formulas.REDUCTIONS
    is_ours = op in formulas.ELEMENTWISE and not formulas.is_left_to_cupy(op, plan.dtype)
    return is_ours or op in (ops.COPY, ops.ASTYPE)


class NumberTable(NamedTuple):
    """A call's numbers in GPU memory: the position in `array` of each that is read as its dtype."""

    array: DeviceArray
    positions: dict[int, int]

    def element(self, number: int) -> DeviceArray:
        return self.array.under(element_of(self.array.layout, self.positions[number]))


class _CompiledLoop(NamedTuple):
    launch: generated.Launch
    stage: LoopStage
    tables: list[DeviceArray]


class Stages:
    """A schedule whose loops are compiled. `Unsupported` if one is past the limits on loops.

    Given `tables`, its launches read the call's numbers from those, and not from their arguments.
    """

    def __init__(
        self, schedule: Schedule, tables: Mapping[DType, NumberTable] | None = None
    ) -> None:
        self._specs, self._tables = schedule.specs, tables
        self._stages = [
            x if isinstance(x, StepStage) else self._compiled(x, tables) for x in schedule.stages
        ]
        self._dying: list[list[int]] = [[] for _ in self._stages]
        for buffer, at in last_stages(schedule.stages).items():
            self._dying[at].append(buffer)

    def run(
        self,
        executor: CudaExecutor,
        interpreter: Interpreter,
        program: Program,
        inputs: Sequence[Ref],
        numbers: Sequence[Any],
        targets: Sequence[Storage],
    ) -> None:
        """The inputs must be compact, and those that are written apart from the others."""
        buffers = new_buffers(program, inputs, targets)
        buffers += [None] * (len(self._specs) - len(buffers))
        for stage, dying in zip(self._stages, self._dying, strict=True):
            if isinstance(stage, StepStage):
                step = program.steps[stage.index_]
                interpreter.run_step(program, step, buffers, self._numbers_for(step, numbers))
            else:
                self._launch(executor, stage, buffers, numbers)
            for buffer in dying:
                buffers[buffer] = None

    def _numbers_for(self, step: ProgramStep, numbers: Sequence[Any]) -> Any:
        """The step's numbers by position: the call's own, or their elements in the tables."""
        if self._tables is None:
            return numbers
        return {at: self._tables[dtype].element(at) for at, dtype in numbers_given_to(step)}

    def _launch(
        self,
        executor: CudaExecutor,
        loop: _CompiledLoop,
        buffers: list[Ref | None],
        numbers: Sequence[Any],
    ) -> None:
        arrays = []
        for buffer, (shape, strides, offset) in loop.stage.arrays:
            buffers[buffer] = ref = buffers[buffer] or new_storage(self._specs[buffer])
            if isinstance(ref, Storage) and ref.data is None:
                executor.store(ref, empty(ref.spec))
            whole = executor.read(ref)
            arrays.append(whole.under(Layout(shape, strides, whole.layout.offset + offset)))
        scalars = [x.value if isinstance(x, Constant) else numbers[x] for x in loop.stage.scalars]
        loop.launch.run(arrays + loop.tables, scalars)

    def _compiled(
        self, stage: LoopStage, tables: Mapping[DType, NumberTable] | None
    ) -> _CompiledLoop:
        read: list[DeviceArray] = []
        if tables is not None:
            stage, read = _reading_tables(stage, tables)
        places = [(layout, self._specs[buffer].dtype) for buffer, layout in stage.arrays]
        places += [(row_major(x.shape), x.dtype) for x in read]
        return _CompiledLoop(generated.compile_loop(stage.loop, stage.shape, places), stage, read)


def numbers_given_to(step: ProgramStep) -> list[tuple[int, DType]]:
    """Those of the step's numbers that it can read from a table: which ones, and as what."""
    dtype = kernels.number_dtype(step.action) if isinstance(step.action, Plan) else None
    return [] if dtype is None else [(x, dtype) for x in step.operands if isinstance(x, int)]


def numbers_read_by(stage: LoopStage) -> dict[int, tuple[int, DType]]:
    """For each of its scalars that is one of the call's numbers: which one, and as what."""
    return {
        step.slot: (source, step.dtype)
        for step in stage.loop.steps
        if isinstance(step, Scalar) and isinstance(source := stage.scalars[step.slot], int)
    }


def _reading_tables(
    stage: LoopStage, tables: Mapping[DType, NumberTable]
) -> tuple[LoopStage, list[DeviceArray]]:
    """Each number becomes its position in a table. The tables are the loop's last arrays."""
    read, scalars = numbers_read_by(stage), list(stage.scalars)
    dtypes = list(dict.fromkeys(dtype for _, dtype in read.values()))
    table_slots = {}
    for slot, (number, dtype) in read.items():
        scalars[slot] = Constant(tables[dtype].positions[number])
        table_slots[slot] = len(stage.arrays) + dtypes.index(dtype)
    loop = _with_lookups(stage.loop, tuple(table_slots.items()))
    return stage._replace(loop=loop, scalars=tuple(scalars)), [tables[x].array for x in dtypes]


@lru_cache(maxsize=1024)
def _with_lookups(loop: Loop, table_slots: tuple[tuple[int, int], ...]) -> Loop:
    """A schedule's loop has no lookups or checks of its own, so none needs renumbering."""
    tables = dict(table_slots)
    steps: list[Step] = []
    moved: list[int] = []
    for step in loop.steps:
        if isinstance(step, Scalar) and step.slot in tables:
            steps += [Scalar(step.slot, INT64), Lookup(tables[step.slot], len(steps), step.dtype)]
        elif isinstance(step, Apply):
            steps.append(Apply(step.op, tuple(moved[x] for x in step.operands), step.dtype))
        else:
            steps.append(step)
        moved.append(len(steps) - 1)
    stores = tuple(Store(array, moved[value]) for array, value in loop.stores)
    reduction = loop.reduction and loop.reduction._replace(value=moved[loop.reduction.value])
    return Loop(tuple(steps), stores, reduction)
