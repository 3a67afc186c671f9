"""Shares a reduction's terms out to threads, in an order fixed by shape, strides and alignment."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensact.backends.cuda import launch
from tensact.backends.cuda.launch import Axis, ceil_div, power_of_two_from
from tensact.backends.cuda.prelude import BLOCK

# Several times what a large GPU runs at once, so that the last wave's idle share is small.
_BUSY_BLOCKS = 4096
# Outputs that fill a GPU at one thread each.
_MANY_OUTPUTS = 1 << 17
_WARP = 32
# The least work that is worth another thread in a block, and another block.
_TERMS_A_THREAD = 4
_LOADS_A_SPLIT = 16


def _size(axes: Sequence[Axis]) -> int:
    return math.prod(length for length, _ in axes)


def _team_and_gap(kept: Sequence[Axis], reduced: Sequence[Axis]) -> tuple[int, int]:
    """How many threads of a block share an output, and how far apart they lie."""
    outputs, team = _size(kept), min(BLOCK, power_of_two_from(_size(reduced) // _TERMS_A_THREAD))
    if outputs == 1 or max(map(abs, kept[-1][1])) >= max(map(abs, reduced[-1][1])):
        return team, 1
    # Outputs lie closer together than terms do, so neighbouring threads take outputs.
    width = BLOCK if outputs >= _MANY_OUTPUTS else min(_WARP, power_of_two_from(outputs))
    team = min(team, BLOCK // width)
    return team, BLOCK // team


def share_out(
    kept: list[Axis], reduced: list[Axis], rank: int, count: int | None
) -> tuple[tuple[int], tuple[Any, ...], int]:
    """The grid, arguments and splits of a strided reduction, whose walks hold `rank` axes.

    A pass over totals is given the `count` of terms behind each output, and is not split again.
    """
    outputs, terms, (team, gap) = _size(kept), _size(reduced), _team_and_gap(kept, reduced)
    tiles = ceil_div(outputs, BLOCK // team)
    wanted = min(_BUSY_BLOCKS // tiles, terms // (team * _LOADS_A_SPLIT))
    splits = max(wanted, 1) if count is None else 1
    arguments = (
        *map(np.int64, (outputs, terms, count or terms)),
        *map(np.int32, (team, gap, splits)),
        *(launch.walk_argument(axes, rank) for axes in (kept, reduced)),
    )
    return launch.grid_of(tiles * splits), arguments, splits


def packed_grid(terms: int, width: int) -> tuple[int]:
    """For a reduction to one output that reads `width` terms at a time."""
    blocks = ceil_div(terms, BLOCK * width * _LOADS_A_SPLIT)
    return launch.grid_of(max(1, min(blocks, _BUSY_BLOCKS)))
