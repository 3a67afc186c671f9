"""The two kinds of rank-0 tensor, which stand for NumPy's scalar and its 0-d array.

A scalar has no views, and `+=` on one makes a new tensor. The kind is part of a tensor's spec, so
the cached plan decides it, at no cost to each op.
"""

import enum
from functools import cache

from tensact.tensors.dtypes import DType
from tensact.tensors.spec import Role, Shape, Spec, spec_of


class ScalarSpec(Spec):
    """The spec of a tensor that NumPy would give as a scalar."""

    __slots__ = ()


@cache
def _scalar_spec(dtype: DType) -> Spec:
    return ScalarSpec((), dtype, Role.TENSOR)


class RankZero(enum.Enum):
    """What an op gives where its result has rank 0."""

    SCALAR = "scalar"
    ARRAY = "array"
    LIKE_OPERAND = "like its first operand"

    def gives_scalar(self, first: Spec | None) -> bool:
        if self is RankZero.LIKE_OPERAND:
            return first is not None and (type(first) is ScalarSpec or first.is_number)
        return self is RankZero.SCALAR

    def result(self, shape: Shape, dtype: DType, first: Spec | None = None) -> Spec:
        """The spec of a result of any rank. `first` is that of the op's first operand."""
        is_scalar = not shape and self.gives_scalar(first)
        return _scalar_spec(dtype) if is_scalar else spec_of(shape, dtype)
