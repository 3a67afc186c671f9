"""What the op methods are written in terms of."""

from collections.abc import Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from tensact.tensors import ops
from tensact.tensors.dtypes import HostArray, Number
from tensact.tensors.plan import Attributes

T = TypeVar("T")
Scalar: TypeAlias = Number | np.generic
Value: TypeAlias = Scalar | HostArray
ShapeLike: TypeAlias = int | Sequence[int]


class Dispatch(Generic[T]):
    def _apply(
        self, op: ops.Op, operands: Sequence[Any], attributes: Attributes = (), out: T | None = None
    ) -> T:
        raise NotImplementedError

    def _binary(self, op: ops.Op, x: Any, y: Any, out: T | None = None) -> T:
        return self._apply(op, (x, y), (), out)

    def _view(self, op: ops.ViewOp, x: T, argument: Any) -> T:
        raise NotImplementedError

    def _require_valid(self, op: ops.Op, operands: Sequence[Any]) -> None:
        """Raise what `_apply` would, where a request takes several ops and ops are queued."""
