"""The products that sum over axes, and the vector ops."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from tensact.tensors import arguments, dtypes
from tensact.tensors.arguments import normalize_axes
from tensact.tensors.dtypes import KINDS, DType, HostArray, Number
from tensact.tensors.errors import (
    DTypeMismatch,
    InvalidArgument,
    ShapeMismatch,
    Unsupported,
    ValidationError,
)
from tensact.tensors.host import shaped
from tensact.tensors.ops.checks import (
    Outcome,
    Specs,
    broadcast_shapes,
    promoted,
    require_arithmetic,
    require_fitting_scalar,
    require_tensors,
)
from tensact.tensors.ops.definition import (
    OPS,
    Attributes,
    Dispatch,
    Kind,
    Op,
    OperationType,
    Scalar,
    ShapeLike,
    T,
)
from tensact.tensors.spec import WEAK_SPECS, Shape, Spec, spec_of

# ((contracting axes of x1, of x2), (batch axes of x1, of x2))
DimensionNumbers: TypeAlias = tuple[tuple[Shape, Shape], tuple[Shape, Shape]]


class Sides(NamedTuple):
    """One operand's axes in a dot_general, by the part that they play."""

    batch: Shape
    free: Shape
    contracting: Shape


def _shapes(x: Spec, y: Spec) -> str:
    return f"shapes {x.shape} and {y.shape}"


def _matmul(op: str, specs: Specs) -> Outcome:
    x, y = specs
    if not x.shape or not y.shape:
        raise ShapeMismatch(f"{op}: {_shapes(x, y)} must both have an axis")
    inner, columns = (y.shape[0], ()) if len(y.shape) == 1 else (y.shape[-2], y.shape[-1:])
    if x.shape[-1] != inner:
        raise ShapeMismatch(f"{op}: {_shapes(x, y)} differ in the contracted axis")
    try:
        batch = broadcast_shapes(op, x.shape[:-2], y.shape[:-2])
    except ShapeMismatch:
        raise ShapeMismatch(f"{op}: the batch axes of {_shapes(x, y)} do not broadcast") from None
    return Outcome(batch + x.shape[-2:-1] + columns, promoted(op, specs))


def sides_of(
    op: str, shapes: tuple[Shape, Shape], numbers: DimensionNumbers
) -> tuple[Sides, Sides]:
    sides = []
    for shape, contracting, batch in zip(shapes, *numbers, strict=True):
        named = normalize_axes(op, batch + contracting, shape)
        free = tuple(axis for axis in range(len(shape)) if axis not in named)
        sides.append(Sides(named[: len(batch)], free, named[len(batch) :]))
    return sides[0], sides[1]


def terms_of(shape: Shape, numbers: DimensionNumbers | None) -> int:
    """The products that each result sums, by x1's shape. `numbers` is None for a matmul."""
    return shape[-1] if numbers is None else math.prod(shape[axis] for axis in numbers[0][0])


def _dot_general(
    op: str,
    specs: Specs,
    numbers: DimensionNumbers,
    conj_lhs: bool,
    conj_rhs: bool,
    alpha: Number,
    beta: Number,
) -> Outcome:
    require_tensors(op, *specs)
    x, y = specs
    left, right = sides_of(op, (x.shape, y.shape), numbers)
    for part in ("batch", "contracting"):
        own, other = getattr(left, part), getattr(right, part)
        if [x.shape[axis] for axis in own] != [y.shape[axis] for axis in other]:
            raise ShapeMismatch(
                f"{op}: {part} axes {own} of shape {x.shape} and {other} of {y.shape} differ"
            )
    dtype = promoted(op, specs)
    for name, factor in (("alpha", alpha), ("beta", beta)):
        if not _holds(dtype, factor):
            raise DTypeMismatch(f"{op}: {name} is {factor}, but the result is {dtype}")
    shape = [x.shape[axis] for axis in left.batch + left.free]
    return Outcome((*shape, *(y.shape[axis] for axis in right.free)), dtype, None, beta != 0)


def _holds(dtype: DType, factor: Number) -> bool:
    """By value alone, because 2, 2.0 and 2+0j find the same cached plan."""
    if KINDS[dtype] == "c" or factor.imag:
        return KINDS[dtype] == "c"
    if KINDS[dtype] == "f":
        return True
    low, high = (0, 1) if dtype == dtypes.BOOL else dtypes.integer_range(dtype)
    return low <= factor.real <= high and factor.real % 1 == 0


def _vectors(op: str, *specs: Spec) -> Spec:
    require_tensors(op, *specs)
    x, y = specs[0], specs[-1]
    if x.shape != y.shape:
        raise ShapeMismatch(f"{op}: shapes {x.shape} and {y.shape} must be equal")
    if x.dtype != y.dtype:
        raise DTypeMismatch(f"{op}: dtypes {x.dtype} and {y.dtype} must be equal")
    require_arithmetic(op, x.dtype)
    if KINDS[x.dtype] not in "fc":
        raise Unsupported(f"{op}: takes float and complex dtypes, not {x.dtype}")
    return x


def _vdot(op: str, specs: Specs) -> Outcome:
    return Outcome((), _vectors(op, *specs).dtype)


def _norm_squared(op: str, specs: Specs) -> Outcome:
    dtype = _vectors(op, *specs).dtype
    return Outcome((), dtypes.real_dtype(dtype), dtype)


def _axpby(op: str, specs: Specs) -> Outcome:
    alpha, x, beta, y = specs
    _vectors(op, x, y)
    for name, scalar in (("alpha", alpha), ("beta", beta)):
        require_fitting_scalar(op, name, scalar, y.dtype)
    return Outcome(y.shape, y.dtype)


def _numpy_dot(s: Any, a: Any, b: Any) -> Any:
    a, b = shaped("dot", a), shaped("dot", b)
    left, right = a.ndim, b.ndim
    if not left or not right:
        return s.multiply(a, b)
    if left <= 2 and right <= 2:
        return s.matmul(a, b)
    return s.dot_general(a, b, (((left - 1,), (max(right - 2, 0),)), ((), ())))


def _matmul_example(x: Spec) -> tuple[Specs, Attributes]:
    shape = x.shape or (1,)
    return (spec_of(shape, x.dtype), spec_of(shape[:-2] + shape[:-3:-1], x.dtype)), ()


_contraction = partial(Op, kind=Kind.CONTRACTION, category=OperationType.MATRIX_OP)


AxisPair: TypeAlias = tuple[ShapeLike, ShapeLike]


class Contraction(Dispatch[T]):
    @_contraction(_matmul, ufunc="matmul", priced_as="matmul", example=_matmul_example)
    def matmul(self, x1: T | HostArray, x2: T | HostArray, /) -> T:
        """The matrix product, with NumPy's rules for vectors and batches."""
        return self._binary(OPS["matmul"], x1, x2)

    @_contraction(
        _dot_general,
        attributes=("dimension_numbers", "conj_lhs", "conj_rhs", "alpha", "beta"),
        numpy={"dot": _numpy_dot},
    )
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
        return self._apply(OPS["dot_general"], (x1, x2), attributes, out)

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
                self._require_valid(OPS["matmul"], pair)
            except ValidationError as error:
                raise type(error)(f"{what}: pair {number}: {error}") from None
        return list(map(self.matmul, x1, x2))

    @Op(_vdot, priced_as="vdot")
    def vdot(self, x: T, y: T, /) -> T:
        """sum(conj(x) * y) over all axes, as rank 0. Shapes and dtypes must be equal."""
        return self._binary(OPS["vdot"], x, y)

    @Op(_norm_squared, Kind.REDUCTION, fusible=True, priced_as="vdot")
    def norm_squared(self, x: T, /) -> T:
        """The sum of squared magnitudes, as rank 0 in the real dtype that matches x's."""
        return self._apply(OPS["norm_squared"], (x,))

    @Op(
        _axpby,
        priced_as="axpby",
        example=lambda x: ((WEAK_SPECS[int], x) * 2, ()),
        destination=3,
        reads_destination=True,
        disjoint=1,
    )
    def axpby(self, alpha: T | Scalar, x: T, beta: T | Scalar, y: T, /) -> T:
        """y ← alpha * x + beta * y, in one pass. y must be compact, and apart from x."""
        return self._apply(OPS["axpby"], (alpha, x, beta, y))


def _factor(name: str, value: Any) -> Number:
    """As the simplest type that holds it, because equal numbers find the same cached plan."""
    number = arguments.require_scalar("dot_general", name, value)[1]
    if number.imag:
        return number
    real = number.real
    if isinstance(real, float):
        return int(real) if real.is_integer() and abs(real) < 2**64 else real
    return int(real) if abs(real) < 2**64 else arguments.real("dot_general", name, real)
