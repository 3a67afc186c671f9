"""Runs a `Loop` as one generated CUDA kernel, and a second if blocks share a reduced output."""

import math
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tensact.backends.cuda import launch, reduction
from tensact.backends.cuda.allocation import allocate, empty
from tensact.backends.cuda.launch import Axis, Program, ceil_div
from tensact.backends.cuda.loop_sources import LoopWriter, writer_for
from tensact.backends.cuda.prelude import BLOCK, PACK_BYTES
from tensact.backends.cuda.provider import cupy
from tensact.backends.loops.array_checks import ArrayLayout, check_arrays
from tensact.backends.loops.expression import Loop, LoopCall
from tensact.tensors.dtypes import DType
from tensact.tensors.errors import InvalidArgument, Unsupported
from tensact.tensors.layout import Layout, broadcast_strides, merged_axes, row_major
from tensact.tensors.spec import Shape, Spec, spec_of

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

_Address = np.uint64

# The sources that `run_loop` has compiled. Single ops are not counted, and so never declined.
_compiled: set[str] = set()


class _Route(NamedTuple):
    program: Program
    grid: tuple[int]
    geometry: tuple[Any, ...]
    # Where blocks share a reduced output: the totals that they leave, and the pass over those.
    finish: "tuple[Spec, _Route] | None" = None


class Launch:
    """What calls with the same loop, shape and strides have in common.

    `layouts` are those of the writer's cursors. A pass over totals is given the `count` of terms
    that lie behind each output.
    """

    def __init__(
        self, writer: LoopWriter, shape: Shape, layouts: Sequence[Layout], count: int | None = None
    ) -> None:
        self.writer, closing, rank = writer, writer.loop.reduction, len(shape)
        strides = [broadcast_strides(layout.shape, layout.strides, rank) for layout in layouts]
        strides += [tuple(int(at == axis) for at in range(rank)) for axis in writer.axes]
        axes = list(zip(shape, zip(*(strides or [(0,) * rank]), strict=True), strict=True))
        reduced = sorted(closing.axes) if closing else range(rank)
        kept = [axis for at, axis in enumerate(axes) if at not in reduced]
        inner = [axes[at] for at in reduced]
        if not (writer.closing and writer.closing.fold.locates):
            # So that neighbouring threads touch neighbouring elements.
            inner.sort(key=lambda axis: -sum(map(abs, axis[1][: len(layouts)])))
        kept, inner = (merged_axes(part) or [(1, (0,) * writer.walkers)] for part in (kept, inner))
        self._outputs, self._terms = (math.prod(n for n, _ in part) for part in (kept, inner))
        self.is_idle = not (self._outputs and (self._terms or closing))
        if not self.is_idle:
            self.strided = self._strided_route(kept, inner, count)
            packed, moving = self._packed_route(inner) if count is None else (None, [])
            self._aligned = packed or self.strided
            # Each array's slot, and the bits of its address that must be zero to take that route.
            self._masks = [(x, PACK_BYTES - 1 if x in moving else 0) for x in writer.addressed]

    def route(self, arrays: Sequence[Any]) -> tuple[_Route, list[Any]]:
        """The route that the arrays' addresses allow, and those as the kernel's first arguments."""
        route, addresses = self._aligned, []
        for slot, mask in self._masks:
            address = arrays[slot].address
            addresses.append(_Address(address))
            if address & mask:
                route = self.strided
        return route, addresses

    def run(self, arrays: Sequence[Any], scalars: Sequence[Any], flags: Any = None) -> None:
        """Launch on the current stream, unchecked. The launch must not be idle."""
        (program, grid, geometry, finish), arguments = self.route(arrays)
        if finish:
            totals = empty(finish[0])
            out, arguments[-1] = arguments[-1], _Address(totals.address)
        for slot, number in self.writer.numbers:
            arguments.append(number(scalars[slot]))
        if flags is not None:
            arguments.append(flags)
        program.launch(grid, tuple(arguments) + geometry)
        if finish:
            program, grid, geometry, _ = finish[1]
            program.launch(grid, (_Address(totals.address), out, *geometry))

    def _strided_route(self, kept: list[Axis], inner: list[Axis], count: int | None) -> _Route:
        rank = max(len(kept), len(inner), _LEAST_RANK)
        program = self.writer.program(rank)
        if self.writer.closing is None:
            grid = launch.grid_of(ceil_div(self._terms, BLOCK))
            return _Route(program, grid, (np.int64(self._terms), launch.walk_argument(inner, rank)))
        grid, geometry, splits = reduction.share_out(kept, inner, rank, count)
        return _Route(program, grid, geometry, self._finish(splits))

    def _packed_route(self, axes: list[Axis]) -> tuple[_Route | None, list[int]]:
        """The route that loads packs, if the axes allow one, and the arrays it needs aligned."""
        writer, (size, moves) = self.writer, axes[0]
        if size == 1:  # Idle threads read a uniform input too, which would race with a write.
            moves = (1,) * len(moves)
        is_flat = len(axes) == 1 and size and self._outputs == 1 and set(moves) <= {0, 1}
        if not is_flat or len(writer.loop.steps) * writer.width > _MAX_PACKED_STEPS:
            return None, []
        geometry = (np.int64(size), *map(np.int32, moves))
        moving = [slot for slot, stride in zip(writer.cursors, moves, strict=False) if stride]
        if writer.closing:
            grid = reduction.packed_grid(size, writer.width)
            return _Route(writer.program(None), grid, geometry, self._finish(grid[0])), moving
        grid = launch.grid_of(ceil_div(size, BLOCK * writer.width))
        return _Route(writer.program(None), grid, geometry), moving

    def _finish(self, splits: int) -> "tuple[Spec, _Route] | None":
        closing, shape = self.writer.closing, (self._outputs, splits)
        if closing is None or splits == 1:
            return None
        last = Launch(closing.over_totals(), shape, [row_major(shape)], self._terms)
        return spec_of(shape, closing.total), last.strided


@lru_cache(maxsize=1024)
def _checked_launch(loop: Loop, shape: Shape, layouts: tuple[ArrayLayout, ...]) -> Launch:
    if len(loop.steps) > MAX_STEPS:
        raise Unsupported(f"run_loop: {len(loop.steps)} steps are more than {MAX_STEPS}")
    check_arrays(loop, shape, layouts, strides_in_bytes=False)
    writer = writer_for(loop)
    if writer.tables.keys() & writer.written or (
        loop.reduction and loop.reduction.array in writer.cursors
    ):
        raise Unsupported("run_loop: one index would write an element that another reads")
    planned = Launch(writer, shape, [Layout(*layouts[x][:2], 0) for x in writer.cursors])
    if not planned.is_idle:
        _require_room(writer, planned.strided.geometry)
    return planned


def _require_room(writer: LoopWriter, geometry: tuple[Any, ...]) -> None:
    """Refuse a loop whose parameters overflow. Each aligns to its size, a walk to 8 bytes."""
    sizes = [8] * len(writer.addressed) + [kind(0).itemsize for _, kind in writer.numbers]
    end = 0
    for size in (*sizes, *[8] * bool(writer.loop.checks), *(part.nbytes for part in geometry)):
        end += -end % (size if size <= PACK_BYTES else 8) + size
    if end > MAX_PARAMETER_BYTES:
        raise Unsupported(
            f"run_loop: {len(writer.addressed)} arrays and {len(writer.numbers)} numbers take "
            f"{end} bytes of parameters, and a CUDA kernel has {MAX_PARAMETER_BYTES}"
        )


def _plan(call: LoopCall) -> tuple[Launch, _Route | None]:
    """The route is None if there is nothing to do."""
    layouts = tuple([(x.layout.shape, x.layout.strides, x.dtype) for x in call.arrays])
    planned = _checked_launch(call.loop, call.shape, layouts)
    if planned.is_idle:
        return planned, None
    return planned, planned.route(call.arrays)[0]


def _compile(route: _Route) -> None:
    if route.finish:
        route.finish[1].program.load()  # If that fails, it must do so before any write.
    if route.program.body not in _compiled:
        if len(_compiled) >= MAX_COMPILED_LOOPS:
            raise Unsupported(f"run_loop: {MAX_COMPILED_LOOPS} loops are compiled already")
        # Threads that want a new loop together each compile it, so none waits.
        route.program.load()  # `has_compiled` must not count one that failed.
        _compiled.add(route.program.body)


def compile_loop(loop: Loop, shape: Shape, places: Sequence[tuple[Layout, DType]]) -> Launch:
    """Check a loop that has work to do, and compile it for these places in aligned buffers."""
    planned = _checked_launch(loop, shape, tuple((*x[:2], dtype) for x, dtype in places))
    arrays = [
        SimpleNamespace(address=x.offset * dtype.itemsize % PACK_BYTES) for x, dtype in places
    ]
    _compile(planned.route(arrays)[0])
    return planned


def run_loop(call: LoopCall) -> int | None:
    """Launch the loop on the current stream. Only a loop with checks waits for the stream."""
    (planned, route), checks = _plan(call), call.loop.checks
    for slot in planned.writer.written:
        if not call.arrays[slot].writable:
            raise InvalidArgument(f"run_loop: array {slot} is read-only")
    if route is None:
        return None
    _compile(route)
    if not checks:
        planned.run(call.arrays, call.scalars)
        return None
    # A thread that fails a check stores 1 in that check's flag.
    flags = allocate(lambda: cupy().zeros(len(checks), np.int32))
    planned.run(call.arrays, call.scalars, flags)
    # This waits for the stream, because no later op may use the result of a failed loop.
    failed = np.flatnonzero(flags.get())
    return int(failed[0]) if failed.size else None


def has_compiled(call: LoopCall) -> bool:
    try:
        _, route = _plan(call)
    except Unsupported:
        return False
    return route is None or route.program.body in _compiled
