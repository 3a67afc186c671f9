"""Works out a matmul or a dot_general as a batched matrix product, and caches the outcome."""

import math
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from tensact.tensors.layout import Layout, permuted, reshaped, row_major
from tensact.tensors.ops.contraction import DimensionNumbers, Sides, sides_of
from tensact.tensors.spec import Shape

Strides: TypeAlias = tuple[int, ...]

MAX_CACHED_PRODUCTS = 1024


class Matrices(NamedTuple):
    """An operand as a batch of matrices: its axes in `order`, then merged into `shape`."""

    order: Shape
    # (*batch, rows, columns). In a matmul, a batch axis of length 1 may broadcast.
    shape: Shape
    # In elements, from the operand's first element; or row-major, where it needs a copy.
    strides: Strides
    # Whether the operand, in `order`, must first be copied into compact memory: its axes do not
    # merge, or its matrices are neither row-major nor column-major, as BLAS needs them.
    needs_copy: bool


class Product(NamedTuple):
    """left @ right, of `shape`, has the op's result in row-major order."""

    left: Matrices
    right: Matrices
    # (*batch, rows, columns). Batch axes stay apart, since their strides need not merge.
    shape: Shape
    inner: int


def product_of(
    numbers: DimensionNumbers | None,
    x_shape: Shape,
    x_strides: Strides,
    y_shape: Shape,
    y_strides: Strides,
    itemsize: int = 1,
) -> Product:
    """For operands that the op's rule has accepted. `numbers` is None for a matmul.

    Strides count elements, or bytes if `itemsize` is given.
    """
    x = Layout(x_shape, tuple(stride // itemsize for stride in x_strides), 0)
    y = Layout(y_shape, tuple(stride // itemsize for stride in y_strides), 0)
    if numbers is None:
        own, other = _matmul_sides(x_shape, y_shape)
    else:
        own, other = sides_of("dot_general", (x_shape, y_shape), numbers)
    # Terms may be summed in any order, so follow the memory of the larger operand.
    larger, axes = (x, own.contracting) if x.size >= y.size else (y, other.contracting)
    order = sorted(range(len(axes)), key=lambda at: -larger.strides[axes[at]])
    rank = max(len(own.batch), len(other.batch))
    left = _matrices(x, rank, own.batch, own.free, tuple(own.contracting[at] for at in order))
    right = _matrices(
        y, rank, other.batch, tuple(other.contracting[at] for at in order), other.free
    )
    batch = (m if n == 1 else n for n, m in zip(left.shape[:-2], right.shape[:-2], strict=True))
    return Product(left, right, (*batch, left.shape[-2], right.shape[-1]), left.shape[-1])


def suits_blas(shape: Shape, strides: Strides) -> bool:
    """Whether the last two axes are row-major or column-major, with any leading dimension."""
    (rows, columns), (down, across) = shape[-2:], strides[-2:]
    return ((across == 1 or columns == 1) and (down >= columns or rows == 1)) or (
        (down == 1 or rows == 1) and (across >= rows or columns == 1)
    )


def _matmul_sides(x: Shape, y: Shape) -> tuple[Sides, Sides]:
    own, other = tuple(range(len(x))), tuple(range(len(y)))
    if len(y) == 1:
        return Sides((), own[:-1], own[-1:]), Sides((), (), other)
    if math.prod(y[:-2]) == 1:  # One matrix on the right, so all of x's rows make one product.
        return Sides((), own[:-1], own[-1:]), Sides((), other[:-2] + other[-1:], other[-2:-1])
    return Sides(own[:-2], own[-2:-1], own[-1:]), Sides(other[:-2], other[-1:], other[-2:-1])


def _matrices(layout: Layout, rank: int, batch: Shape, rows: Shape, columns: Shape) -> Matrices:
    order, lengths = batch + rows + columns, layout.shape
    leading = (1,) * (rank - len(batch)) + tuple(lengths[axis] for axis in batch)
    sides = tuple(math.prod(lengths[axis] for axis in axes) for axes in (rows, columns))
    shape = leading + sides
    # Only the matrix axes merge, so the batch is left out.
    _, strides, _ = ordered = permuted(layout, order)
    matrix = reshaped(Layout(ordered.shape[len(batch) :], strides[len(batch) :], 0), sides)
    if matrix is None or not suits_blas(sides, matrix.strides):
        return Matrices(order, shape, row_major(shape).strides, True)
    batch_strides = (0,) * (rank - len(batch)) + strides[: len(batch)]
    return Matrices(order, shape, batch_strides + matrix.strides, False)


class ContractionCache:
    """One session's most recently used `Product`s. It holds no operand."""

    __slots__ = ("product",)

    def __init__(self) -> None:
        self.product = lru_cache(MAX_CACHED_PRODUCTS)(product_of)

    def counts(self) -> tuple[int, int]:
        """Hits and misses. Any thread may ask."""
        return self.product.cache_info()[:2]
