"""Launches a formula over broadcast operands: arithmetic, conversion, copying and filling."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensact.backends.cuda import launch, sources
from tensact.backends.cuda.allocation import empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.formulas import COPY, Formula
from tensact.backends.cuda.launch import Strides
from tensact.backends.cuda.prelude import BLOCK, DTYPE_CODES, PACK_BYTES
from tensact.tensors.dtypes import NAMES, DType, HostArray
from tensact.tensors.layout import Layout, broadcast
from tensact.tensors.spec import Spec, spec_of

_NULL = np.uint64(0)
_ZERO = np.int32(0)


class _Reach(NamedTuple):
    """An input overlaps the output if its address less the output's lies between the bounds."""

    below: int
    above: int
    # At an equal address, each element is read only by the thread that then writes it.
    same_order: bool


class _Route(NamedTuple):
    """All that a launch takes from the strides."""

    walk: HostArray
    # For each input, whether it is compact (1) or one value (0). None if packs cannot be used.
    moves: tuple[Any, ...] | None
    reaches: tuple[_Reach, ...]


class Map:
    """`result = formula(*inputs)`, with the inputs converted to `dtype` first.

    The input at `disjoint` is known to share no element with the output.
    """

    def __init__(
        self,
        formula: Formula,
        inputs: Sequence[Spec],
        dtype: DType,
        result: Spec,
        disjoint: int | None = None,
    ) -> None:
        self._inputs, self._result = inputs, result
        self._tensors = [at for at, spec in enumerate(inputs) if not spec.is_number]
        self._numbers = [at for at, spec in enumerate(inputs) if spec.is_number]
        self._may_overlap = [at for at in self._tensors if at != disjoint]
        self._number = np.dtype(sources.number_type(NAMES[dtype])).type
        self._codes = [
            _ZERO if spec.is_number else np.int32(DTYPE_CODES[NAMES[spec.dtype]]) for spec in inputs
        ]
        self._blank = [
            _NULL,
            np.int64(result.size),
            *(_NULL, self._number(0), _ZERO) * len(inputs),
        ]
        width = PACK_BYTES // max(dtype.itemsize, result.dtype.itemsize)
        self._packed = None  # Packs are loaded as they lie.
        if all(inputs[at].dtype == dtype for at in self._tensors):
            self._packed = sources.packed_map(formula, NAMES[dtype], NAMES[result.dtype], width)
        self._strided = sources.strided_map(formula, NAMES[dtype], NAMES[result.dtype])
        self._packed_grid = launch.grid_of(launch.ceil_div(result.size, BLOCK * width))
        self._strided_grid = launch.grid_of(launch.ceil_div(result.size, BLOCK))
        self._routes: dict[tuple[Strides, ...], _Route] = {}

    def new(self, *inputs: Any) -> DeviceArray:
        out = empty(self._result)
        if self._result.size:
            self._launch(self._route(out, inputs), out, inputs)
        return out

    def into(self, out: DeviceArray, inputs: Sequence[Any]) -> None:
        """Write the result to `out`, as if every input were read first."""
        if not self._result.size:
            return
        route, start = self._route(out, inputs), out.address
        for at in self._may_overlap:
            below, above, same_order = route.reaches[at]
            distance = inputs[at].address - start
            if below < distance < above and (distance or not same_order):
                # The pool reuses the copy's memory only for later work on this stream.
                copy = converted(inputs[at], inputs[at].dtype)
                inputs = [*inputs[:at], copy, *inputs[at + 1 :]]
                route = self._route(out, inputs)
        self._launch(route, out, inputs)

    def _launch(self, route: _Route, out: DeviceArray, inputs: Sequence[Any]) -> None:
        # The output and size, then an address, a number and a mode for each input.
        arguments, moves = self._blank.copy(), route.moves
        address_bits = out.address
        arguments[0] = np.uint64(address_bits)
        for at in self._numbers:
            arguments[3 * at + 3] = self._number(inputs[at])
        for at in self._tensors:
            address = inputs[at].address
            arguments[3 * at + 2] = np.uint64(address)
            if moves and moves[at]:
                address_bits |= address
        if self._packed and moves and not address_bits % PACK_BYTES:
            arguments[4::3] = moves
            self._packed.launch(self._packed_grid, tuple(arguments))
        else:
            arguments[4::3] = self._codes
            self._strided.launch(self._strided_grid, (*arguments, route.walk))

    def _route(self, out: DeviceArray, inputs: Sequence[Any]) -> _Route:
        key = (out.layout.strides, *[inputs[at].layout.strides for at in self._tensors])
        route = self._routes.get(key)
        if route is None:
            if len(self._routes) >= launch.MAX_ROUTES:
                self._routes.clear()
            route = self._routes[key] = self._find_route(out, inputs)
        return route

    def _find_route(self, out: DeviceArray, inputs: Sequence[Any]) -> _Route:
        shape = self._result.shape
        strides = [out.layout.strides]
        for spec, value in zip(self._inputs, inputs, strict=True):
            layout = Layout((), (), 0) if spec.is_number else value.layout
            strides.append(broadcast(layout, shape).strides)
        axes = launch.merged(launch.in_memory_order(launch.axes_of(shape, strides)), len(strides))

        def extent(operand: int, itemsize: int) -> tuple[int, int]:
            ends = [(length - 1) * own[operand] * itemsize for length, own in axes]
            return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + itemsize

        out_low, out_high = extent(0, out.dtype.itemsize)
        reaches = []
        for operand, spec in enumerate(self._inputs, 1):
            low, high = extent(operand, spec.dtype.itemsize)
            same_order = spec.dtype.itemsize == out.dtype.itemsize and all(
                own[operand] == own[0] for _, own in axes
            )
            reaches.append(_Reach(out_low - high, out_high - low, same_order))
        length, (out_stride, *moves) = axes[0]
        is_flat = len(axes) == 1 and (out_stride == 1 or length == 1) and set(moves) <= {0, 1}
        if length == 1:
            # Idle threads read a uniform input too, which would race with the write.
            moves = [int(not spec.is_number) for spec in self._inputs]
        return _Route(
            launch.walk_argument(axes),
            tuple(map(np.int32, moves)) if is_flat else None,
            tuple(reaches),
        )


@lru_cache(maxsize=1024)
def copier(source: Spec, result: Spec, formula: Formula = COPY) -> Map:
    return Map(formula, (source,), result.dtype, result)


def converted(array: DeviceArray, dtype: DType) -> DeviceArray:
    """A new, compact array that holds `array` as `dtype`."""
    return copier(spec_of(array.shape, array.dtype), spec_of(array.shape, dtype)).new(array)
