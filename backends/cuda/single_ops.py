"""Runs one elementwise op, copy, conversion, fill or reduction as a short loop."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from tensact.backends.cuda.allocation import empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.generated import Launch
from tensact.backends.cuda.launch import Strides
from tensact.backends.cuda.loop_sources import writer_for
from tensact.backends.loops.expression import Apply, Load, Loop, Reduce, Scalar, Step, Store
from tensact.tensors import ops
from tensact.tensors.dtypes import NAMES, DType
from tensact.tensors.spec import Shape, Spec, spec_of

# How many sets of strides an op remembers its launch for.
_MAX_LAUNCHES = 32

# An input's position, and the distances from the output's address at which it must be copied first:
# those in the range, unless it is walked as the output is and the distance is zero.
_Hazard: TypeAlias = tuple[int, range, bool]


class SingleOp:
    """`op(*inputs)` with the inputs converted to `dtype` first.

    `reduce` makes those values the terms of a reduction: it gives the op, the shape and the axes.
    The input at `disjoint` is known to share no element with the output.
    """

    def __init__(
        self,
        op: ops.Op,
        inputs: Sequence[Spec],
        dtype: DType,
        result: Spec,
        *,
        reduce: tuple[ops.Op, Shape, Sequence[int]] | None = None,
        disjoint: int | None = None,
    ) -> None:
        # An operand's slot is its position, and the output comes after the inputs.
        count, name = len(inputs), op.name
        steps: list[Step] = [
            Scalar(at, dtype) if spec.is_number else Load(at, spec.dtype)
            for at, spec in enumerate(inputs)
        ]
        steps += [Apply(ops.ASTYPE, (at,), dtype) for at in range(count)]
        operands = tuple(range(count, len(steps)))
        if reduce is None:
            self._shape = result.shape
            loop = Loop((*steps, Apply(op, operands, result.dtype)), (Store(count, len(steps)),))
        else:
            closing_op, self._shape, axes = reduce
            closing = Reduce(count, closing_op, len(steps), tuple(axes), result.dtype)
            loop = Loop((*steps, Apply(op, operands, dtype)), (), closing)
            name = closing_op.name if op is ops.COPY else f"{closing_op.name}_{name}"
        kinds = ["number" if spec.is_number else NAMES[spec.dtype] for spec in (*inputs, result)]
        self._writer = writer_for(loop, "_".join((name, *kinds)))
        self._result, self._walked = result, list(self._writer.cursors)
        self._may_overlap = [at for at in self._walked if at not in (count, disjoint)]
        self._launches: dict[tuple[Strides, ...], tuple[Launch, list[_Hazard]]] = {}

    def new(self, *inputs: Any) -> DeviceArray:
        out = empty(self._result)
        if self._result.size:
            operands = (*inputs, out)
            self._planned(operands)[0].run(operands, operands)
        return out

    def into(self, out: DeviceArray, inputs: Sequence[Any]) -> None:
        """Write the result to `out`, as if every input were read first."""
        if not self._result.size:
            return
        operands, start = [*inputs, out], out.address
        launch, hazards = self._planned(operands)
        for at, overlapping, same_order in hazards:
            distance = inputs[at].address - start
            if (distance or not same_order) and distance in overlapping:
                # The pool reuses the copy's memory only for later work on this stream.
                operands[at] = converted(inputs[at], inputs[at].dtype)
                launch = self._planned(operands)[0]
        launch.run(operands, operands)

    def _planned(self, operands: Sequence[Any]) -> tuple[Launch, list[_Hazard]]:
        key: tuple[Strides, ...] = ()
        for at in self._walked:  # Quicker than a comprehension.
            key += (operands[at].layout.strides,)
        planned = self._launches.get(key)
        if planned is None:
            if len(self._launches) >= _MAX_LAUNCHES:
                self._launches.clear()
            launch = Launch(self._writer, self._shape, [operands[x].layout for x in self._walked])
            hazards = [_hazard(at, operands[at], operands[-1]) for at in self._may_overlap]
            planned = self._launches[key] = launch, hazards
        return planned


def _hazard(at: int, x: DeviceArray, out: DeviceArray) -> _Hazard:
    def bytes_around_address(array: DeviceArray) -> tuple[int, int]:
        (size,), _, start = array.layout._replace(offset=0).span()
        return start * array.dtype.itemsize, (start + size) * array.dtype.itemsize

    (low, high), (out_low, out_high) = bytes_around_address(x), bytes_around_address(out)
    # At an equal address, each element is then read only by the thread that writes it.
    same_order = x.dtype.itemsize == out.dtype.itemsize and x.layout.runs() == out.layout.runs()
    return at, range(out_low - high + 1, out_high - low), same_order


@lru_cache(maxsize=1024)
def copier(source: Spec, result: Spec, op: ops.Op = ops.COPY) -> SingleOp:
    return SingleOp(op, (source,), result.dtype, result)


def converted(array: DeviceArray, dtype: DType) -> DeviceArray:
    """A new, compact array that holds `array` as `dtype`."""
    return copier(spec_of(array.shape, array.dtype), spec_of(array.shape, dtype)).new(array)


def assign(destination: DeviceArray, value: DeviceArray) -> None:
    """Copy between arrays of one shape and dtype."""
    spec = spec_of(value.shape, value.dtype)
    copier(spec, spec).into(destination, (value,))
