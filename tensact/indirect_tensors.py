"""Tensors that stand for part of another, where NumPy has a view and a session cannot make one."""

import math
from collections.abc import Callable
from typing import Any

from tensact.numpy_api import subscripts
from tensact.recordings.recorder import recorder_of
from tensact.sender import is_scalar
from tensact.tensor import Tensor
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.ops.definition import Value
from tensact.tensors.spec import Shape
from tensact.tensors.storage import Ref


def _writing_back(in_place: Any) -> Any:
    def method(self: "PendingView", other: Any) -> Any:
        if self._view is not None or recorder_of(self._sender.mailbox) is None:
            return in_place(self, other)
        self._source[self._key] = in_place(self._readable(), other)  # A recording cannot wait.
        return self

    return method


class PendingView(Tensor):
    """`x[i]`, where `i` is an integer scalar that is still on the session.

    In NumPy that is a view. An op that reads this takes the elements from x at that moment, so it
    sees what a view would, and nothing waits. Any other use waits for `i`, to make the true view.
    """

    __slots__ = ("_key", "_shape", "_source", "_view")

    def __init__(self, source: Tensor, key: tuple[Any, ...], shape: Shape) -> None:
        self._session, self._sender = source._session, source._sender
        self._source, self._key, self._shape = source, key, shape
        self._view: Tensor | None = None

    shape = property(lambda self: self._shape)
    ndim = property(lambda self: len(self._shape))
    size = property(lambda self: math.prod(self._shape))
    dtype = property(lambda self: self._source.dtype)

    @property
    def _ref(self) -> Ref:  # type: ignore[override]
        if self._view is None:
            if recorder_of(self._sender.mailbox) is not None:
                raise InvalidArgument(
                    "a recording cannot make a view of x[i] where i is a tensor; use one key, as "
                    "in x[i, 1:], or x[i].copy()"
                )
            key = tuple(i.item() if isinstance(i, Tensor) else i for i in self._key)
            self._view = self._source[key]
        return self._view._ref

    def _readable(self) -> Tensor:
        if self._view is not None:
            return self._view
        return subscripts.picked(self._sender, self._source, self._key)

    def done(self) -> bool:
        return all(x.done() for x in (self._source, *self._key) if isinstance(x, Tensor))

    __iadd__ = _writing_back(Tensor.__iadd__)
    __isub__ = _writing_back(Tensor.__isub__)
    __imul__ = _writing_back(Tensor.__imul__)
    __itruediv__ = _writing_back(Tensor.__itruediv__)
    __ifloordiv__ = _writing_back(Tensor.__ifloordiv__)
    __imod__ = _writing_back(Tensor.__imod__)
    __ipow__ = _writing_back(Tensor.__ipow__)
    __imatmul__ = _writing_back(Tensor.__imatmul__)
    __iand__ = _writing_back(Tensor.__iand__)
    __ior__ = _writing_back(Tensor.__ior__)
    __ixor__ = _writing_back(Tensor.__ixor__)
    __ilshift__ = _writing_back(Tensor.__ilshift__)
    __irshift__ = _writing_back(Tensor.__irshift__)


def _reaching_the_whole(in_place: Any) -> Any:
    def both(self: "ComplexPart", other: Any) -> Any:
        if not is_scalar(self):
            _write_part(self._whole, self._part, lambda part: in_place(part, other))
        return in_place(self, other)

    return both


class ComplexPart(Tensor):
    """`z.real` or `z.imag`: a copy, whose indexed writes and `+=` also reach z, as in NumPy."""

    __slots__ = ("_part", "_whole")
    _part: str
    _whole: Tensor

    @classmethod
    def of(cls, whole: Tensor, part: str, values: Tensor | None = None) -> Tensor:
        tensor = object.__new__(cls)
        tensor._session, tensor._sender = whole._session, whole._sender
        tensor._ref = (getattr(whole._session, part)(whole) if values is None else values)._ref
        tensor._whole, tensor._part = whole, part
        return tensor

    def __getitem__(self, key: Any) -> Tensor:
        values = super().__getitem__(key)
        is_view = subscripts.is_basic(key) and not is_scalar(values)
        return self.of(self._whole[key], self._part, values) if is_view else values

    def __setitem__(self, key: Any, value: "Tensor | Value") -> None:
        whole, within = self._whole, key
        if subscripts.is_basic(key) and whole.ndim:  # Then only these elements are rewritten.
            whole, within = whole[(None, *key) if type(key) is tuple else (None, key)], 0
        _write_part(whole, self._part, lambda part: part.__setitem__(within, value))
        super().__setitem__(key, value)

    __iadd__ = _reaching_the_whole(Tensor.__iadd__)
    __isub__ = _reaching_the_whole(Tensor.__isub__)
    __imul__ = _reaching_the_whole(Tensor.__imul__)
    __itruediv__ = _reaching_the_whole(Tensor.__itruediv__)
    __ifloordiv__ = _reaching_the_whole(Tensor.__ifloordiv__)
    __imod__ = _reaching_the_whole(Tensor.__imod__)
    __ipow__ = _reaching_the_whole(Tensor.__ipow__)
    __imatmul__ = _reaching_the_whole(Tensor.__imatmul__)


def _write_part(whole: Tensor, part: str, write: Callable[[Tensor], object]) -> None:
    s = whole.session
    parts = {"real": s.real(whole)[...], "imag": s.imag(whole)[...]}
    write(parts[part])
    pairs = s.stack(list(parts.values()), -1)
    whole[...] = subscripts.reinterpreted(pairs, whole.dtype, s).reshape(whole.shape)
