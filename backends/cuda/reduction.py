"""Launches reductions. Terms are added in an order fixed by shape, strides and alignment."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensact.backends.cuda import launch, sources
from tensact.backends.cuda.allocation import empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.formulas import Fold
from tensact.backends.cuda.launch import Axis, Program, Strides, ceil_div
from tensact.backends.cuda.prelude import BLOCK, DTYPE_CODES, PACK_BYTES
from tensact.tensors.dtypes import NAMES, DType
from tensact.tensors.spec import MAX_RANK, Shape, Spec, spec_of

# Several times what a large GPU runs at once, so that the last wave's idle share is small.
_BUSY_BLOCKS = 4096
# Outputs that fill a GPU at one thread each.
_MANY_OUTPUTS = 1 << 17
_WARP = 32
# The least work that is worth another thread in a block, and another block.
_TERMS_A_THREAD = 4
_LOADS_A_SPLIT = 16


class Pass(NamedTuple):
    """One launch, which leaves `splits` totals for each output."""

    program: Program
    grid: tuple[int]
    arguments: tuple[Any, ...]  # Those after the addresses.
    splits: int

    def run(self, *addresses: int) -> None:
        self.program.launch(self.grid, (*map(np.uint64, addresses), *self.arguments))


class _Route(NamedTuple):
    first: Pass
    # Where the first pass splits: its totals, and the pass that adds them up.
    finish: tuple[Spec, Pass] | None


def _power_of_two_from(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _size(axes: Sequence[Axis]) -> int:
    return math.prod(length for length, _ in axes)


def _team_and_gap(kept: Sequence[Axis], reduced: Sequence[Axis]) -> tuple[int, int]:
    """How many threads of a block share an output, and how far apart they lie."""
    outputs, team = _size(kept), min(BLOCK, _power_of_two_from(_size(reduced) // _TERMS_A_THREAD))
    if outputs == 1 or max(map(abs, kept[-1][1])) >= max(map(abs, reduced[-1][1])):
        return team, 1
    # Outputs lie closer together than terms do, so neighbouring threads take outputs.
    width = BLOCK if outputs >= _MANY_OUTPUTS else min(_WARP, _power_of_two_from(outputs))
    team = min(team, BLOCK // width)
    return team, BLOCK // team


def share_out(
    kept: list[Axis],
    reduced: list[Axis],
    count: int,
    *,
    may_split: bool = True,
    rank: int = MAX_RANK,
) -> tuple[tuple[int], tuple[Any, ...], int]:
    """The grid, arguments and splits of a `sources.strided_fold`, whose walks hold `rank` axes.

    `count` is of the whole reduction's terms for each output.
    """
    outputs, terms, (team, gap) = _size(kept), _size(reduced), _team_and_gap(kept, reduced)
    tiles = ceil_div(outputs, BLOCK // team)
    wanted = min(_BUSY_BLOCKS // tiles, terms // (team * _LOADS_A_SPLIT))
    splits = max(wanted, 1) if may_split else 1
    arguments = (
        *map(np.int64, (outputs, terms, count)),
        *map(np.int32, (team, gap, splits)),
        *(launch.walk_argument(axes, rank) for axes in (kept, reduced)),
    )
    return launch.grid_of(tiles * splits), arguments, splits


def packed_grid(terms: int, width: int) -> tuple[int]:
    """For a `sources.whole_fold` that reads `width` terms at a time."""
    blocks = ceil_div(terms, BLOCK * width * _LOADS_A_SPLIT)
    return launch.grid_of(max(1, min(blocks, _BUSY_BLOCKS)))


def finishing_pass(program: Program, total: DType, outputs: int, splits: int, count: int) -> Pass:
    rows, columns = (outputs, (splits,)), (splits, (1,))
    grid, arguments, _ = share_out([rows], [columns], count, may_split=False)
    return Pass(program, grid, (_code(total), *arguments), 1)


def _code(dtype: DType) -> Any:
    return np.int32(DTYPE_CODES[NAMES[dtype]])


class Reduction:
    """`fold` over `axes` of operands that all have `shape`, into a new array.

    The operands, of `operand_dtypes`, are converted to `dtype`, and the terms carried in `total`.
    With `packs`, whole compact operands are read 16 bytes at a time.
    """

    def __init__(
        self,
        fold: Fold,
        operand_dtypes: Sequence[DType],
        shape: Shape,
        axes: Sequence[int],
        *,
        dtype: DType,
        total: DType,
        result: Spec,
        packs: bool = False,
    ) -> None:
        self._dtypes, self._shape, self._axes = operand_dtypes, shape, sorted(axes)
        self._locates = fold.locates
        self._total, self._result = total, result
        self._width = PACK_BYTES // dtype.itemsize
        carried = fold.carried_as(total)
        names = NAMES[dtype], carried, NAMES[result.dtype]
        self._strided = sources.strided_reduction(fold, *names)
        self._packed = sources.packed_reduction(fold, *names, self._width) if packs else None
        self._finishing = sources.finishing_reduction(fold, *names[1:])
        self._routes: dict[tuple[Any, ...], _Route] = {}

    def __call__(self, *operands: DeviceArray) -> DeviceArray:
        out = empty(self._result)
        if not self._result.size:
            return out
        addresses = [operand.address for operand in operands]
        aligned = not math.gcd(*addresses) % PACK_BYTES
        strides = [operand.layout.strides for operand in operands]
        key = (aligned, *strides)
        route = self._routes.get(key)
        if route is None:
            if len(self._routes) >= launch.MAX_ROUTES:
                self._routes.clear()
            route = self._routes[key] = self._find_route(strides, aligned)
        if route.finish is None:
            route.first.run(out.address, *addresses)
            return out
        spec, last = route.finish
        totals = empty(spec)
        route.first.run(totals.address, *addresses)
        last.run(out.address, totals.address)
        return out

    def _find_route(self, strides: Sequence[Strides], aligned: bool) -> _Route:
        axes, count = launch.axes_of(self._shape, strides), len(strides)
        kept = launch.merged((axis for at, axis in enumerate(axes) if at not in self._axes), count)
        reduced = [axes[at] for at in self._axes]
        reduced = launch.merged(
            reduced if self._locates else launch.in_memory_order(reduced), count
        )
        terms = _size(reduced)
        if (
            self._packed
            and aligned
            and self._result.size == 1
            and reduced == [(terms, (1,) * count)]
        ):
            grid = packed_grid(terms, self._width)
            first = Pass(self._packed, grid, (np.int64(terms),), grid[0])
        else:
            grid, arguments, splits = share_out(kept, reduced, terms)
            first = Pass(self._strided, grid, (*map(_code, self._dtypes), *arguments), splits)
        outputs, splits = self._result.size, first.splits
        if splits == 1:
            return _Route(first, None)
        last = finishing_pass(self._finishing, self._total, outputs, splits, terms)
        return _Route(first, (spec_of((outputs, splits), self._total), last))
