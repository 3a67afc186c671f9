"""Runs a `Loop` as one generated CUDA kernel, and a second if blocks share a reduced output."""

import math
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensact.backends.cuda import launch, reduction, sources
from tensact.backends.cuda.allocation import allocate, empty
from tensact.backends.cuda.launch import Axis, Program, ceil_div
from tensact.backends.cuda.loop_sources import Closing, LoopWriter
from tensact.backends.cuda.prelude import BLOCK, PACK_BYTES
from tensact.backends.cuda.provider import cupy
from tensact.backends.loops.array_checks import ArrayLayout, check_arrays
from tensact.backends.loops.expression import Loop, LoopCall
from tensact.tensors.dtypes import NAMES
from tensact.tensors.errors import InvalidArgument, Unsupported
from tensact.tensors.layout import Layout, broadcast
from tensact.tensors.spec import Shape, spec_of

# CuPy never unloads a kernel, so dropping one would free nothing: further loops are declined.
MAX_COMPILED_LOOPS = 2048
# Compiling cannot be interrupted, so this bounds how long it may take.
MAX_STEPS = 1024
# What every GPU takes.
MAX_PARAMETER_BYTES = 4096
# A packed kernel repeats the steps for each element of a pack, and a long loop gains nothing by it.
_MAX_PACKED_STEPS = 2048
# Loops of this rank or less share a kernel.
_LEAST_RANK = 4
_MAX_LAUNCHES = 1024

# A loop, and how many axes its walks have room for: None if it is packed.
_Form: TypeAlias = tuple[Loop, int | None]

_programs: dict[_Form, Program] = {}


class _Route(NamedTuple):
    form: _Form
    grid: tuple[int]
    geometry: tuple[Any, ...]
    # How many totals it leaves for each of a reduction's outputs. With 1, that is the result.
    splits: int = 1


class _Launch:
    """What calls with the same loop, shape and strides have in common."""

    def __init__(self, loop: Loop, shape: Shape, layouts: tuple[ArrayLayout, ...]) -> None:
        if len(loop.steps) > MAX_STEPS:
            raise Unsupported(f"run_loop: {len(loop.steps)} steps are more than {MAX_STEPS}")
        check_arrays(loop, shape, layouts, strides_in_bytes=False)
        self._loop = loop
        self._writer = writer = LoopWriter(loop)
        self._written = [store.array for store in loop.stores]
        if loop.reduction:
            self._written.append(loop.reduction.array)
        if writer.tables.keys() & self._written or (
            loop.reduction and loop.reduction.array in writer.cursors
        ):
            raise Unsupported("run_loop: one index would write an element that another reads")
        self._addressed = [*writer.cursors, *writer.tables]
        self._numbers = [
            (slot, np.dtype(sources.number_type(NAMES[dtype])).type)
            for slot, dtype in writer.scalars.items()
        ]
        axes = self._axes(shape, layouts)
        reduced = loop.reduction.axes if loop.reduction else range(len(shape))
        kept = [axis for at, axis in enumerate(axes) if at not in reduced]
        inner = [axes[at] for at in sorted(reduced)]
        if not (writer.closing and writer.closing.fold.locates):
            inner.sort(key=lambda axis: -sum(map(abs, axis[1][: len(writer.cursors)])))
        kept, inner = (launch.merged(part, writer.walkers) for part in (kept, inner))
        self._outputs, self._terms = (math.prod(n for n, _ in part) for part in (kept, inner))
        self.is_idle = not (self._outputs and (self._terms or loop.reduction))
        if self.is_idle:
            return
        self._strided = self._strided_route(kept, inner, max(len(shape), _LEAST_RANK))
        self._require_room(self._strided.geometry)
        self._packed, self._moving = self._packed_route(inner)

    def route(self, call: LoopCall) -> _Route:
        if self._packed is None or any(call.arrays[x].address % PACK_BYTES for x in self._moving):
            return self._strided
        return self._packed

    def run(self, call: LoopCall) -> int | None:
        loop, arrays, closing = self._loop, call.arrays, self._writer.closing
        for slot in self._written:
            if not arrays[slot].writable:
                raise InvalidArgument(f"run_loop: array {slot} is read-only")
        if self.is_idle:
            return None
        form, grid, geometry, splits = self.route(call)
        last = None
        if closing and splits > 1:
            last = _finishing(closing, self._outputs, splits, self._terms)
            last.program.load()  # If that fails, it must do so before anything is written.
        program = _programs.get(form) or self._generate(form)
        arguments: list[Any] = [np.uint64(arrays[slot].address) for slot in self._addressed]
        arguments += [number(call.scalars[slot]) for slot, number in self._numbers]
        flags = None  # A thread that fails a check stores 1 in that check's flag.
        if loop.checks:
            flags = allocate(lambda: cupy().zeros(len(loop.checks), np.int32))
            arguments.append(flags)
        if loop.reduction and closing:
            out = arrays[loop.reduction.array]
            totals = out if splits == 1 else empty(spec_of((self._outputs, splits), closing.total))
            program.launch(grid, (*arguments, np.uint64(totals.address), *geometry))
            if last:
                last.run(out.address, totals.address)
        else:
            program.launch(grid, (*arguments, *geometry))
        if flags is None:
            return None
        # This waits for the stream, because no later op may use the result of a failed loop.
        failed = np.flatnonzero(flags.get())
        return int(failed[0]) if failed.size else None

    def _axes(self, shape: Shape, layouts: tuple[ArrayLayout, ...]) -> list[Axis]:
        writer, rank = self._writer, len(shape)
        strides = [broadcast(Layout(*layouts[x][:2], 0), shape).strides for x in writer.cursors]
        strides += [tuple(int(at == axis) for at in range(rank)) for axis in writer.axes]
        return launch.axes_of(shape, strides or [(0,) * rank])

    def _strided_route(self, kept: list[Axis], inner: list[Axis], rank: int) -> _Route:
        form = self._loop, rank
        if self._loop.reduction is None:
            grid = launch.grid_of(ceil_div(self._terms, BLOCK))
            return _Route(form, grid, (np.int64(self._terms), launch.walk_argument(inner, rank)))
        return _Route(form, *reduction.share_out(kept, inner, self._terms, rank=rank))

    def _packed_route(self, axes: list[Axis]) -> tuple[_Route | None, list[int]]:
        """The route that loads packs, if the axes allow one, and the arrays it needs aligned."""
        writer, (size, moves) = self._writer, axes[0]
        if size == 1:  # Idle threads read a uniform input too, which would race with a write.
            moves = (1,) * len(moves)
        is_flat = len(axes) == 1 and size and self._outputs == 1 and set(moves) <= {0, 1}
        if not is_flat or len(self._loop.steps) * writer.width > _MAX_PACKED_STEPS:
            return None, []
        form, geometry = (self._loop, None), (np.int64(size), *map(np.int32, moves))
        moving = [slot for slot, stride in zip(writer.cursors, moves, strict=False) if stride]
        if self._loop.reduction:
            grid = reduction.packed_grid(size, writer.width)
            return _Route(form, grid, geometry, grid[0]), moving
        return _Route(form, launch.grid_of(ceil_div(size, BLOCK * writer.width)), geometry), moving

    def _require_room(self, geometry: tuple[Any, ...]) -> None:
        """Refuse a loop whose parameters overflow. Each aligns to its size, a walk to 8 bytes."""
        pointers = bool(self._loop.checks) + bool(self._loop.reduction)
        sizes = [8] * len(self._addressed) + [number(0).itemsize for _, number in self._numbers]
        end = 0
        for size in (*sizes, *[8] * pointers, *(argument.nbytes for argument in geometry)):
            end += -end % (size if size <= PACK_BYTES else 8) + size
        if end > MAX_PARAMETER_BYTES:
            raise Unsupported(
                f"run_loop: {len(self._addressed)} arrays and {len(self._numbers)} numbers take "
                f"{end} bytes of parameters, and a CUDA kernel has {MAX_PARAMETER_BYTES}"
            )

    def _generate(self, form: _Form) -> Program:
        """Compile a loop. Threads that want a new one together each compile it, so none waits."""
        if len(_programs) >= MAX_COMPILED_LOOPS:
            raise Unsupported(f"run_loop: {MAX_COMPILED_LOOPS} loops are compiled already")
        rank, writer = form[1], self._writer
        program = writer.packed() if rank is None else writer.strided(rank)
        program.load()  # `has_compiled` must not count one that failed.
        return _programs.setdefault(form, program)


@lru_cache(_MAX_LAUNCHES)
def _finishing(closing: Closing, outputs: int, splits: int, terms: int) -> reduction.Pass:
    fold, total, carried, result = closing
    program = sources.finishing_reduction(fold, carried, result)
    return reduction.finishing_pass(program, total, outputs, splits, terms)


_launch = lru_cache(_MAX_LAUNCHES)(_Launch)


def _launch_for(call: LoopCall) -> _Launch:
    layouts = tuple([(x.layout.shape, x.layout.strides, x.dtype) for x in call.arrays])
    return _launch(call.loop, call.shape, layouts)


def run_loop(call: LoopCall) -> int | None:
    """Launch the loop on the current stream. Only a loop with checks waits for the stream."""
    return _launch_for(call).run(call)


def has_compiled(call: LoopCall) -> bool:
    try:
        planned = _launch_for(call)
    except Unsupported:
        return False
    return planned.is_idle or planned.route(call).form in _programs
