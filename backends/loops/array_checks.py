"""Whether a loop's arrays fit it. Generated code reads raw memory, so a misfit must stop here."""

from collections.abc import Sequence
from typing import TypeAlias

from tensact.backends.loops.expression import Load, Lookup, Loop
from tensact.tensors.dtypes import DType
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.layout import Layout, broadcasts_to
from tensact.tensors.spec import Shape

# An array's shape, strides and dtype.
ArrayLayout: TypeAlias = tuple[Shape, tuple[int, ...], DType]


def check_arrays(
    loop: Loop, shape: Shape, layouts: Sequence[ArrayLayout], *, strides_in_bytes: bool
) -> None:
    def require(slot: int, dtype: DType, fits: bool, wanted: str) -> None:
        own, _, found = layouts[slot]
        if found != dtype or not fits:
            raise InvalidArgument(
                f"run_loop: array {slot} is {found} of shape {own}, not {dtype} {wanted}"
            )

    def is_compact(slot: int) -> bool:
        own, strides, dtype = layouts[slot]
        layout, unit = Layout(own, strides, 0), dtype.itemsize if strides_in_bytes else 1
        return layout.size < 2 or layout.runs() == [(layout.size, unit)]

    for step in loop.steps:
        if isinstance(step, Load):
            fits = broadcasts_to(layouts[step.array][0], shape)
            require(step.array, step.dtype, fits, f"that broadcasts to {shape}")
        elif isinstance(step, Lookup):
            require(step.array, step.dtype, is_compact(step.array), "in a compact table")
    for slot, value in loop.stores:
        own, strides, _ = layouts[slot]
        fits = own == shape and Layout(own, strides, 0).is_injective
        require(slot, loop.steps[value].dtype, fits, f"of shape {shape} with no broadcast axis")
    if loop.reduction:
        slot, _, _, axes, dtype = loop.reduction
        kept = tuple(n for axis, n in enumerate(shape) if axis not in axes)
        with_ones = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
        fits = layouts[slot][0] in (kept, with_ones) and is_compact(slot)
        require(slot, dtype, fits, f"in a compact array of shape {kept}")
