"""Chooses how a program runs on CUDA: as a graph, stage by stage, or else op by op."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from tensact.backends.cuda.faults import is_out_of_memory
from tensact.backends.cuda.single_ops import assign, converted
from tensact.backends.execution.cuda_executor import CudaExecutor
from tensact.backends.programs.cuda_graph import ProgramGraph, can_capture, lasting_inputs
from tensact.backends.programs.cuda_stages import Stages, loops_compute
from tensact.backends.programs.interpreter import Interpreter
from tensact.backends.programs.schedule import schedule
from tensact.tensors import dtypes
from tensact.tensors.errors import OutOfMemory, Unsupported
from tensact.tensors.program import Program
from tensact.tensors.spec import spec_of
from tensact.tensors.storage import Ref, Storage, View, new_storage, storage_of


class CudaProgram:
    """The choice is made once, so that each call rounds as the first did.

    A call that does not fit the graph makes the same launches stage by stage.
    """

    def __init__(
        self, executor: CudaExecutor, interpreter: Interpreter, program: Program, repeats: bool
    ) -> None:
        self._schedule, self._repeats = schedule(program, loops_compute), repeats
        self._new_graph = partial(ProgramGraph, executor, interpreter)
        self._has_chosen = False
        # Its data is the graph, so the session counts that memory, and frees it on closing.
        self._graph: Storage | None = None

    @cached_property
    def _stages(self) -> Stages | None:
        with suppress(Unsupported):
            return Stages(self._schedule)
        return None

    def _try_graph(self, executor: CudaExecutor, program: Program, inputs: Sequence[Ref]) -> None:
        lasting = (at for at in lasting_inputs(program) if isinstance(inputs[at], Storage))
        in_place = {at: executor.read(inputs[at]) for at in lasting}
        copied = [at for at in (*range(program.inputs), *program.written) if at not in in_place]
        copies = len(copied) + len(program.kept)
        saves_launches = self._repeats or len(self._schedule.stages) > copies + 1
        if not (saves_launches and can_capture(program, self._schedule)):
            return
        try:
            graph = self._new_graph(program, self._schedule, in_place)
        except Exception as error:
            if not (isinstance(error, Unsupported | OutOfMemory) or is_out_of_memory(error)):
                raise
        else:
            self._graph = new_storage(spec_of((graph.nbytes,), dtypes.BOOL))
            executor.store(self._graph, graph)

    def run(
        self,
        executor: CudaExecutor,
        interpreter: Interpreter,
        program: Program,
        inputs: Sequence[Ref],
        numbers: Sequence[Any],
        targets: Sequence[Storage],
        check: Callable[[], None] | None,
    ) -> bool:
        """False, with nothing changed, if it has to run op by op.

        Given `check`, repeat until the first input is false, and call that in between.
        """
        if any(storage_of(x).data is None for x in inputs):  # An op may yet overwrite its failure.
            return False
        if not self._has_chosen:
            self._try_graph(executor, program, inputs)
            self._has_chosen = True
        if self._graph is not None and self._graph.data.fits(executor, inputs):
            self._graph.data.run(executor, inputs, numbers, targets, check)
        elif self._stages is not None:
            compact = [_compact(executor, x) for x in inputs]
            self._stages.run(executor, interpreter, program, compact, numbers, targets)
            while check and executor.truth_of(compact[0]):
                check()
                self._stages.run(executor, interpreter, program, compact, numbers, targets)
            for at in program.written:
                if compact[at] is not inputs[at]:
                    assign(executor.read(inputs[at]), executor.read(compact[at]))
        else:
            return False
        for target in targets:
            executor.restore_memory(target)
        return True


def _compact(executor: CudaExecutor, ref: Ref) -> Ref:
    if not isinstance(ref, View) or ref.layout.is_compact:
        return ref
    copy = new_storage(ref.spec)
    executor.store(copy, converted(executor.read(ref), ref.spec.dtype))
    return copy
