"""The products that sum over axes, and the vector ops."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from tensact.tensors import arguments, ops
from tensact.tensors.dtypes import HostArray, Number
from tensact.tensors.errors import InvalidArgument, ValidationError
from tensact.tensors.operations.base import Dispatch, Scalar, ShapeLike, T

AxisPair: TypeAlias = tuple[ShapeLike, ShapeLike]


class Contraction(Dispatch[T]):
    def matmul(self, x1: T | HostArray, x2: T | HostArray, /) -> T:
        """The matrix product, with NumPy's rules for vectors and batches."""
        return self._binary(ops.MATMUL, x1, x2)

    def dot_general(
        self,
        x1: T | HostArray,
        x2: T | HostArray,
        /,
        dimension_numbers: tuple[AxisPair, AxisPair],
        *,
        conj_lhs: bool = False,
        conj_rhs: bool = False,
        alpha: Scalar = 1,
        beta: Scalar = 0,
        out: T | None = None,
    ) -> T:
        """alpha * product + beta * out. With beta = 0, what `out` holds is ignored.

        `dimension_numbers` is ((contracting axes of x1, of x2), (batch axes of x1, of x2)). The
        result has the batch axes, then the other axes of x1, then those of x2.
        """
        what = "dot_general"
        try:
            (left, right), (left_batch, right_batch) = dimension_numbers
        except (TypeError, ValueError):
            raise InvalidArgument(
                f"{what}: dimension_numbers is ((contracting axes of x1, of x2), "
                f"(batch axes of x1, of x2)), not {dimension_numbers!r}"
            ) from None
        axes = [
            arguments.integers(what, "an axis", x) for x in (left, right, left_batch, right_batch)
        ]
        factors = _factor("alpha", alpha), _factor("beta", beta)
        if out is None and factors[1] != 0:
            raise InvalidArgument(f"{what}: beta is {beta}, but there is no out to accumulate into")
        numbers = tuple(axes[:2]), tuple(axes[2:])
        if conj_lhs is not False or conj_rhs is not False:
            conj_lhs = arguments.flag(what, "conj_lhs", conj_lhs)
            conj_rhs = arguments.flag(what, "conj_rhs", conj_rhs)
        attributes = (numbers, conj_lhs, conj_rhs, *factors)
        return self._apply(ops.DOT_GENERAL, (x1, x2), attributes, out)

    def grouped_gemm(
        self, lefts: Sequence[T | HostArray], rights: Sequence[T | HostArray], /
    ) -> list[T]:
        """The `matmul` of each pair, whose sizes may differ. If one is refused, none runs."""
        what = "grouped_gemm"
        x1, x2 = (
            arguments.sequence(what, "lefts", lefts),
            arguments.sequence(what, "rights", rights),
        )
        if len(x1) != len(x2):
            raise InvalidArgument(f"{what}: {len(x1)} left operands, but {len(x2)} right ones")
        for number, pair in enumerate(zip(x1, x2, strict=True)):
            try:
                self._require_valid(ops.MATMUL, pair)
            except ValidationError as error:
                raise type(error)(f"{what}: pair {number}: {error}") from None
        return list(map(self.matmul, x1, x2))

    def vdot(self, x: T, y: T, /) -> T:
        """sum(conj(x) * y) over all axes, as rank 0. Shapes and dtypes must be equal."""
        return self._binary(ops.VDOT, x, y)

    def norm_squared(self, x: T, /) -> T:
        """The sum of squared magnitudes, as rank 0 in the real dtype that matches x's."""
        return self._apply(ops.NORM_SQUARED, (x,))

    def axpby(self, alpha: T | Scalar, x: T, beta: T | Scalar, y: T, /) -> T:
        """y ← alpha * x + beta * y, in one pass. y must be compact, and apart from x."""
        return self._apply(ops.AXPBY, (alpha, x, beta, y))


def _factor(name: str, value: Any) -> Number:
    """As the simplest type that holds it, because equal numbers find the same cached plan."""
    number = arguments.require_scalar("dot_general", name, value)[1]
    if number.imag:
        return number
    real = number.real
    if isinstance(real, float):
        return int(real) if real.is_integer() and abs(real) < 2**64 else real
    return int(real) if abs(real) < 2**64 else arguments.real("dot_general", name, real)
