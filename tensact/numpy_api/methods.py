"""The methods and attributes that a Tensor shares with `numpy.ndarray`.

Most are NumPy's function of the same name, which sends the work to the tensor's session.
"""

# mypy: warn-return-any=False

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tensact.numpy_api import creation, subscripts, views, writes
from tensact.sender import BaseTensor, check_writable, ref_of, sender_of
from tensact.tensors import dtypes, ops
from tensact.tensors.arguments import integers
from tensact.tensors.errors import InvalidArgument, ShapeMismatch, WrongType
from tensact.tensors.ops.definition import ShapeLike
from tensact.tensors.storage import layout_of

_np: Any = np  # Its annotations know nothing of a Tensor.
_RESHAPE = ops.VIEW_OPS["reshape"]
_PERMUTE = ops.VIEW_OPS["permute_dims"]


class Flat:
    """`tensor.flat`: its elements in row-major order, to read and write by position."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __len__(self) -> int:
        return int(self._tensor.size)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        x = self._tensor
        if type(key) is int and -x.size <= key < x.size:
            return sender_of(x).apply(ops.GET_ELEMENT, (x, key % x.size))
        picked = x.ravel()[key]
        return picked.copy() if isinstance(key, slice) else picked

    def __setitem__(self, key: Any, value: Any) -> None:
        writes.write_repeating(self._tensor.session, self._tensor, key, value)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        return np.asarray(self._tensor, dtype, copy=copy).ravel()


@dataclass(frozen=True)
class Flags:
    """`tensor.flags`, to read as attributes or as in `flags["C_CONTIGUOUS"]`."""

    c_contiguous: bool
    f_contiguous: bool
    writeable: bool

    def __getitem__(self, name: str) -> bool:
        return {key.upper(): flag for key, flag in vars(self).items()}[name]


class ArrayMethods(BaseTensor):
    __slots__ = ()

    @property
    def T(self) -> Self:  # noqa: N802
        """A view with the axes reversed."""
        return self._sender.view(_PERMUTE, self, None)

    @property
    def mT(self) -> Self:  # noqa: N802
        """A view with the last two axes swapped."""
        return _np.matrix_transpose(self)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return tuple(stride * self.dtype.itemsize for stride in layout_of(ref_of(self)).strides)

    @property
    def flat(self) -> Flat:
        """The elements in row-major order, to read and write by position."""
        return Flat(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[...] = value

    @property
    def flags(self) -> Flags:
        """Whether it is compact by rows, whether by columns, and whether it can be written."""
        try:
            writeable = bool(check_writable("flags", ref_of(self)))
        except InvalidArgument:
            writeable = False
        by_rows, by_columns = (layout_of(ref_of(x)).is_compact for x in (self, self.T))
        return Flags(by_rows, by_columns, writeable)

    def astype(
        self,
        dtype: DTypeLike,
        order: str = "K",
        casting: str = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Self:
        """A compact copy in `dtype`. With `copy=False`, the tensor itself if it has that dtype."""
        if casting != "unsafe" and not _np.can_cast(self.dtype, dtype, casting):
            raise WrongType(f"astype: {self.dtype} does not cast to {dtype} under {casting!r}")
        return creation.astype(self._session, self, dtype, copy=copy)

    def copy(self, order: str = "C") -> Self:
        """A compact copy, which is row-major whatever `order` says."""
        return self._session.copy(self)

    def view(self, dtype: DTypeLike | None = None) -> Self:
        """A view of all of it. With another dtype, a frozen copy of its bytes as that dtype."""
        wanted = self.dtype if dtype is None else dtypes.resolve_dtype("view", dtype)
        if wanted == self.dtype:
            return self._sender.view(ops.SLICE, self, ...)
        # Frozen, because a write to NumPy's view would reach this tensor.
        result: Any = subscripts.reinterpreted(self, wanted, self._session)
        return result.freeze()

    def reshape(
        self, shape: ShapeLike, *more: int, order: str = "C", copy: bool | None = None
    ) -> Self:
        """The same elements under a new shape: a view where NumPy's is."""
        lengths = (shape,) + more if more else shape  # noqa: RUF005 (unpacking is slower)
        if order == "C" and copy is None:
            return self._sender.view(_RESHAPE, self, integers("reshape", "each dimension", lengths))
        return views.reshape(self._session, self, lengths, order, copy=copy)

    def transpose(self, *axes: Any) -> Self:
        """A view with the axes in this order, or else reversed."""
        order = axes[0] if len(axes) == 1 else axes or None
        return self.T if order is None else self._session.permute_dims(self, order)

    def ravel(self, order: str = "C") -> Self:
        """The elements as a vector: a view if they are compact."""
        return views.ravel(self._session, self, order)

    def flatten(self, order: str = "C") -> Self:
        """A copy of the elements as a vector."""
        return views.ravel(self._session, self, order, copy=True)

    def sum(
        self,
        axis: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        keepdims: bool = False,
        **options: Any,
    ) -> Self:
        """The sum over `axis`, or over all axes."""
        if out is None and not options:
            if axis is dtype is None and keepdims is False:
                return self._sender.apply(ops.SUM, (self,), (None, None, False))
            return self._session.sum(self, axis, dtype=dtype, keepdims=keepdims)
        return _np.sum(self, axis, dtype, out, keepdims, **options)

    def mean(
        self,
        axis: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        keepdims: bool = False,
        **options: Any,
    ) -> Self:
        """The mean over `axis`, or over all axes."""
        if out is None and dtype is None and not options:
            return self._session.mean(self, axis, keepdims=keepdims)
        return _np.mean(self, axis, dtype, out, keepdims, **options)

    def _extreme(self, name: str, axis: Any, out: Any, keepdims: bool, **options: Any) -> Self:
        if out is None and not options and dtypes.KINDS[self.dtype] != "c":
            return getattr(self._session, name)(self, axis, keepdims=keepdims)
        return getattr(np, name)(self, axis, out, keepdims=keepdims, **options)

    def max(
        self, axis: ShapeLike | None = None, out: Any = None, keepdims: bool = False, **options: Any
    ) -> Self:
        """The greatest value over `axis`, or over all axes."""
        return self._extreme("max", axis, out, keepdims, **options)

    def min(
        self, axis: ShapeLike | None = None, out: Any = None, keepdims: bool = False, **options: Any
    ) -> Self:
        """The least value over `axis`, or over all axes."""
        return self._extreme("min", axis, out, keepdims, **options)

    def argmax(
        self, axis: ShapeLike | None = None, out: Any = None, *, keepdims: bool = False
    ) -> Self:
        """The position of the greatest value over `axis`, or over all axes."""
        return self._extreme("argmax", axis, out, keepdims)

    def argmin(
        self, axis: ShapeLike | None = None, out: Any = None, *, keepdims: bool = False
    ) -> Self:
        """The position of the least value over `axis`, or over all axes."""
        return self._extreme("argmin", axis, out, keepdims)

    def prod(
        self,
        axis: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        keepdims: bool = False,
        **options: Any,
    ) -> Self:
        """The product over `axis`, or over all axes."""
        return _np.prod(self, axis, dtype, out, keepdims, **options)

    def std(
        self,
        axis: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        **options: Any,
    ) -> Self:
        """The standard deviation over `axis`, or over all axes."""
        return _np.std(self, axis, dtype, out, ddof, keepdims, **options)

    def var(
        self,
        axis: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        **options: Any,
    ) -> Self:
        """The variance over `axis`, or over all axes."""
        return _np.var(self, axis, dtype, out, ddof, keepdims, **options)

    def all(
        self, axis: ShapeLike | None = None, out: Any = None, keepdims: bool = False, **options: Any
    ) -> Self:
        """Whether no element is zero, over `axis` or over all axes."""
        return _np.all(self, axis, out, keepdims, **options)

    def any(
        self, axis: ShapeLike | None = None, out: Any = None, keepdims: bool = False, **options: Any
    ) -> Self:
        """Whether some element is not zero, over `axis` or over all axes."""
        return _np.any(self, axis, out, keepdims, **options)

    def cumsum(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: Any = None
    ) -> Self:
        """The running sums along `axis`, or along all elements."""
        return _np.cumsum(self, axis, dtype, out)

    def cumprod(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: Any = None
    ) -> Self:
        """The running products along `axis`, or along all elements."""
        return _np.cumprod(self, axis, dtype, out)

    def trace(
        self,
        offset: int = 0,
        axis1: int = 0,
        axis2: int = 1,
        dtype: DTypeLike | None = None,
        out: Any = None,
    ) -> Self:
        """The sum of a diagonal."""
        return _np.trace(self, offset, axis1, axis2, dtype, out)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Self:
        """A copy of a diagonal."""
        return _np.diagonal(self, offset, axis1, axis2)

    def dot(self, b: Any, out: Any = None) -> Self:
        """The dot product with `b`."""
        return _np.dot(self, b, out=out)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Self:
        """The values, held between the bounds."""
        return _np.clip(self, min, max, out)

    def round(self, decimals: int = 0, out: Any = None) -> Self:
        """The values, rounded to the nearest, with ties to even."""
        return _np.round(self, decimals, out)

    def conj(self) -> Self:
        """The complex conjugate."""
        return self._session.conj(self)

    conjugate = conj

    def squeeze(self, axis: ShapeLike | None = None) -> Self:
        """A view without these axes of length 1, or without any."""
        return _np.squeeze(self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """A view with two axes swapped."""
        return _np.swapaxes(self, axis1, axis2)

    def repeat(self, repeats: Any, axis: int | None = None) -> Self:
        """Each element, repeated."""
        return _np.repeat(self, repeats, axis)

    def take(
        self, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise"
    ) -> Self:
        """The elements at `indices` along `axis`, or among all elements."""
        return _np.take(self, indices, axis, out, mode)

    def choose(self, *choices: Any, out: Any = None, mode: str = "raise") -> Self:
        """For each element, the value from the choice that it numbers."""
        return _np.choose(self, choices[0] if len(choices) == 1 else choices, out, mode)

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Self:
        """The slices for which `condition` holds. It waits for their number."""
        return _np.compress(condition, self, axis, out)

    def nonzero(self) -> tuple[Self, ...]:
        """The indices of the elements that are not zero. It waits for their number."""
        return tuple(_np.nonzero(self))

    def searchsorted(self, v: Any, side: str = "left", sorter: Any = None) -> Self:
        """Where `v` would go in this sorted vector."""
        return _np.searchsorted(self, v, side, sorter)

    def argsort(self, axis: int | None = -1, kind: str | None = None, **options: Any) -> Self:
        """The indices that would sort it."""
        return _np.argsort(self, axis, kind, **options)

    def argpartition(self, kth: Any, axis: int | None = -1, **options: Any) -> Self:
        """The indices that would partition it."""
        return _np.argpartition(self, kth, axis, **options)

    def sort(self, axis: int = -1, kind: str | None = None, **options: Any) -> None:
        """Sort it in place."""
        writes.into_out("sort", _np.sort(self, axis, kind, **options), self)

    def partition(self, kth: Any, axis: int = -1, **options: Any) -> None:
        """Put the `kth` least value in its place, with the lesser ones before it."""
        writes.into_out("partition", _np.partition(self, kth, axis, **options), self)

    def fill(self, value: Any) -> None:
        """Write one value everywhere."""
        if shape := np.shape(value):
            raise ShapeMismatch(f"fill: takes one value, not shape {shape}")
        self[...] = value  # type: ignore[index]

    def put(self, indices: Any, values: Any, mode: str = "raise") -> None:
        """Write values at row-major positions."""
        _np.put(self, indices, values, mode)
