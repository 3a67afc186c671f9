"""Convolution over any number of spatial axes, as matrix products over blocks of windows."""

import math
from typing import Any

import numpy as np

from tensact.tensors import arguments, dtypes
from tensact.tensors.errors import ShapeMismatch, Unsupported
from tensact.tensors.ops.checks import Outcome, Specs, promoted, require_tensors
from tensact.tensors.ops.definition import OPS, Dispatch, Op, OperationType, ShapeLike, T
from tensact.tensors.windows import (
    Padding,
    PaddingLike,
    PerAxis,
    Slide,
    block_size,
    blocks,
    covered,
    padding_argument,
    per_axis_argument,
    slides,
    windows,
)

# BLAS packs the weights anew for each product, which only this many columns repay.
_EFFICIENT_COLUMNS = 512
# Bands take up to 128 times the memory of their weights.
_MAX_BANDED_WEIGHTS = 1 << 16


def _conv(
    op: str, specs: Specs, stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int
) -> Outcome:
    require_tensors(op, *specs)
    x, weight, *bias = (spec.shape for spec in specs)
    rank = len(weight) - 2
    if rank < 1 or len(x) - rank not in (1, 2) or 0 in weight[2:]:
        raise ShapeMismatch(
            f"{op}: x has shape {x} and weight {weight}, but they must be (batch, channels, "
            "*spatial) and (out channels, channels / groups, *window), with no empty window"
        )
    if x[-rank - 1] != weight[1] * groups or weight[0] % groups:
        raise ShapeMismatch(
            f"{op}: with groups={groups}, weight {weight} does not fit the {x[-rank - 1]} channels "
            f"of x {x}; it must be (a multiple of groups, channels / groups, *window)"
        )
    if bias and bias[0] != weight[:1]:
        raise ShapeMismatch(f"{op}: bias has shape {bias[0]}, but must have {weight[:1]}")
    dtype = promoted(op, specs)
    if dtype == dtypes.BOOL:
        raise Unsupported(f"{op}: bool is not supported; convert it with astype first")
    axes = slides(op, x[-rank:], weight[2:], stride, padding, dilation)
    return Outcome((*x[: -rank - 1], weight[0], *(each.stops for each in axes)), dtype)


def _convolved(
    xp: Any, x: Any, weight: Any, bias: Any = None, *, groups: int, **geometry: Any
) -> Any:
    rank = weight.ndim - 2
    axes = slides("conv", x.shape[-rank:], weight.shape[2:], **geometry)
    lead, stops = x.shape[: -rank - 1], [each.stops for each in axes]
    x = x.reshape(math.prod(lead), groups, weight.shape[1], *x.shape[-rank:])
    out = xp.empty((len(x), groups, len(weight) // groups, *stops), x.dtype)
    if not (_suits_bands(x, weight, axes[-1]) and _fill_by_bands(x, weight, axes, out)):
        _fill_by_windows(xp, x, weight, axes, out)
    if bias is not None:
        out += bias.reshape(groups, -1, *[1] * rank)
    return out.reshape(*lead, len(weight), *stops)


def _fill_by_windows(xp: Any, x: Any, weight: Any, axes: list[Slide], out: Any) -> None:
    """x and `out` are (image, group, channel, *spatial). Each window becomes a matrix's column."""
    batch, groups, outputs, *stops = out.shape
    depth = math.prod(weight.shape[1:])
    matrices = xp.ascontiguousarray(weight).reshape(groups, outputs, depth)
    per_stop = max(depth, outputs, x.shape[2] * math.prod(each.stride for each in axes))
    most = max(block_size(x) // per_stop, min(4 * outputs, 2 * _EFFICIENT_COLUMNS))
    for group, images, *part in blocks((groups, batch, *stops), most):
        patches = windows(xp, covered(xp, x[images, group], axes, part, 0), axes)
        _multiply(xp, matrices[group], patches, out[(images, group, slice(None), *part)])


def _multiply(xp: Any, matrices: Any, patches: Any, target: Any) -> None:
    """From (image, group, channel, *window, *stop) to (image, group, output, *stop)."""
    images, groups, outputs, *stops = target.shape
    depth, columns = matrices.shape[-1], math.prod(stops)
    target = target.reshape(images, groups, outputs, columns)  # A view: blocks are contiguous.
    if images > 1 and columns < min(4 * outputs, _EFFICIENT_COLUMNS):
        # Small images share one product.
        patches = xp.ascontiguousarray(xp.moveaxis(patches, 0, -len(stops) - 1))
        product = xp.matmul(matrices, patches.reshape(groups, depth, images * columns))
        target[...] = xp.moveaxis(product.reshape(groups, outputs, images, columns), 2, 0)
        return
    # BLAS reads a window of one element in place, but cannot read windows that overlap.
    if depth > patches.shape[2] or patches.strides[-1] != patches.itemsize:
        patches = xp.ascontiguousarray(patches)
    xp.matmul(matrices, patches.reshape(images, groups, depth, columns), out=target)


def _suits_bands(x: Any, weight: Any, last: Slide) -> bool:
    """With one channel in and out, windows as columns cost a copy for every multiplication."""
    is_thin = (len(weight), weight.shape[1]) == (x.shape[1], 1)
    is_wide = last.size >= 5 and last.stops >= 32 and last.stride == last.dilation == 1
    is_host_blas = isinstance(x, np.ndarray) and x.dtype.kind in "fc"
    return is_thin and is_wide and is_host_blas and weight.size <= _MAX_BANDED_WEIGHTS


def _fill_by_bands(x: Any, weight: Any, axes: list[Slide], out: Any) -> bool:
    """Computes each run of neighbouring results from one wider window, by a banded matrix.

    The band's zeros would spread a NaN or an infinity, so it gives up if a result is NaN.
    """
    *outer, last = axes
    run = 16 if last.size < 64 else 64
    wider = last._replace(size=last.size + run - 1, stride=run, stops=-(-last.stops // run))
    axes, rank = [*outer, wider], len(axes)
    bands = np.zeros((*weight.shape[:-1], wider.size, run), x.dtype)
    for at in range(run):
        bands[..., at : at + last.size, at] = weight
    bands = bands.reshape(len(weight), -1, run)
    shape = (*x.shape[:2], *(each.stops for each in axes))
    most = max(block_size(x) // (2 * bands.shape[1]), run)  # The rows and their product both count.
    for images, group, *part in blocks(shape, most):
        patches = windows(np, covered(np, x[images, group, 0], axes, part, 0), axes)
        rows = np.ascontiguousarray(np.moveaxis(patches, range(-rank, 0), range(2, 2 + rank)))
        product = rows.reshape(*rows.shape[:2], -1, bands.shape[1]) @ bands[group]
        if np.isnan(product).any():
            return False
        part[-1] = slice(part[-1].start * run, part[-1].stop * run)
        target = out[images, group, 0][(..., *part)]
        target[...] = product.reshape(*target.shape[:-1], -1)[..., : target.shape[-1]]
    return True


class Convolution(Dispatch[T]):
    @Op(
        _conv,
        attributes=("stride", "padding", "dilation", "groups"),
        library=_convolved,
        category=OperationType.MATRIX_OP,
    )
    def conv(
        self,
        x: T,
        weight: T,
        /,
        bias: T | None = None,
        *,
        stride: ShapeLike = 1,
        padding: PaddingLike = 0,
        dilation: ShapeLike = 1,
        groups: int = 1,
    ) -> T:
        """PyTorch's convolution, which does not flip the window, over any number of axes.

        x is (batch, channels, *spatial), and `weight` (out channels, channels / groups, *window).
        `padding` is a number, a number or (low, high) for each axis, "same" or "valid".
        """
        attributes = (
            per_axis_argument("conv", "stride", stride),
            padding_argument("conv", padding),
            per_axis_argument("conv", "dilation", dilation),
            arguments.at_least("conv", "groups", groups, 1),
        )
        operands = (x, weight) if bias is None else (x, weight, bias)
        return self._apply(OPS["conv"], operands, attributes)
