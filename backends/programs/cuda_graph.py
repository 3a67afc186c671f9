"""A program as one CUDA graph.

The graph owns its buffers, so values are copied in and out. Weights and caches are the exception:
it uses those of its first call where they lie, and so fits only calls that give the same ones.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensact.backends.cuda import kernels
from tensact.backends.cuda.allocation import empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.graphs import Graph
from tensact.backends.cuda.single_ops import assign, converted
from tensact.backends.execution.cuda_executor import CudaExecutor
from tensact.backends.programs.cuda_stages import (
    NumberTable,
    Stages,
    numbers_given_to,
    numbers_read_by,
)
from tensact.backends.programs.interpreter import Interpreter
from tensact.backends.programs.schedule import LoopStage, Schedule, StepStage
from tensact.tensors.dtypes import INT64, DType
from tensact.tensors.plan import Plan
from tensact.tensors.program import Program, Step
from tensact.tensors.spec import spec_of
from tensact.tensors.storage import Ref, Storage, new_storage


def can_capture(program: Program, schedule: Schedule) -> bool:
    steps = (program.steps[x.index_] for x in schedule.stages if isinstance(x, StepStage))
    return all(map(_only_launches, steps))


def _only_launches(step: Step) -> bool:
    """A number that is in no table would be an argument of a launch, which a graph fixes."""
    in_memory = len(step.places) + len(numbers_given_to(step))
    if not isinstance(step.action, Plan) or in_memory < len(step.operands):
        return False
    is_compact = all(layout is None or layout.is_compact for _, layout in step.places)
    return kernels.only_launches(step.action, is_compact)


def lasting_inputs(program: Program) -> set[int]:
    """The inputs that its steps take as weights or caches."""
    operands = (
        step.operands[at]
        for step in program.steps
        if isinstance(step.action, Plan)
        for at in kernels.lasting_operands(step.action)
    )
    return {x[0] for x in operands if isinstance(x, tuple) and x[0] < program.inputs}


class ProgramGraph:
    """Making one raises `Unsupported` or `OutOfMemory` if it does not fit, and runs nothing."""

    def __init__(
        self,
        executor: CudaExecutor,
        interpreter: Interpreter,
        program: Program,
        schedule: Schedule,
        in_place: Mapping[int, DeviceArray],
    ) -> None:
        self._graph = graph = Graph()
        self._written = [at for at in program.written if at not in in_place]
        # Weakly, so that dropping a tensor still frees it.
        self._in_place = {at: weakref.ref(array) for at, array in in_place.items()}
        inputs = [new_storage(spec) for spec in program.specs[: program.inputs]]
        results = [new_storage(program.specs[buffer]) for buffer in program.kept]
        with graph.rehearsing():
            for at, storage in enumerate(inputs):
                storage.data = in_place.get(at) or empty(storage.spec)
            self._tables = _new_tables(program, schedule)
            Stages(schedule, self._tables).run(executor, interpreter, program, inputs, (), results)
        graph.capture()
        self._inputs = {at: x.data for at, x in enumerate(inputs) if at not in in_place}
        self._results: list[DeviceArray] = [storage.data for storage in results]
        # What each table holds now. Most numbers are the same at each call.
        self._sent: dict[DType, bytes] = {}
        self.nbytes = graph.nbytes

    def fits(self, executor: CudaExecutor, inputs: Sequence[Ref]) -> bool:
        return all(array() is executor.read(inputs[at]) for at, array in self._in_place.items())

    def run(
        self,
        executor: CudaExecutor,
        inputs: Sequence[Ref],
        numbers: Sequence[Any],
        targets: Sequence[Storage],
        check: Callable[[], None] | None,
    ) -> None:
        """Given `check`, repeat until the first input is false, and call that in between."""
        arrays = list(map(executor.read, inputs))
        for at, own in self._inputs.items():
            assign(own, arrays[at])
        self._send(executor, numbers)
        executor.stream.hold(self._graph)
        self._graph.launch()
        while check and executor.session.download(self._inputs[0]):
            check()
            self._graph.launch()
        for at in self._written:
            assign(arrays[at], self._inputs[at])
        for target, result in zip(targets, self._results, strict=True):
            executor.store(target, converted(result, result.dtype))

    def _send(self, executor: CudaExecutor, numbers: Sequence[Any]) -> None:
        for dtype, table in self._tables.items():
            given = [numbers[at] for at in table.positions]
            if dtype == INT64:  # Attention's length may be any integer, and is clamped anyway.
                given = [min(max(x, -(2**63)), 2**63 - 1) for x in given]
            values = np.array(given, dtype)
            if (bits := values.tobytes()) != self._sent.get(dtype):
                assign(table.array, executor.stream.upload(values))
                self._sent[dtype] = bits


def _new_tables(program: Program, schedule: Schedule) -> dict[DType, NumberTable]:
    by_dtype: dict[DType, dict[int, int]] = {}
    for stage in schedule.stages:
        if isinstance(stage, LoopStage):
            read = list(numbers_read_by(stage).values())
        else:
            read = numbers_given_to(program.steps[stage.index_])
        for number, dtype in read:
            positions = by_dtype.setdefault(dtype, {})
            positions.setdefault(number, len(positions))
    return {
        dtype: NumberTable(empty(spec_of((len(positions),), dtype)), positions)
        for dtype, positions in by_dtype.items()
    }
