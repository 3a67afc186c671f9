"""What the definition of an op holds, and the table of all definitions.

An op is defined by putting `@Op(rule, ...)` on its method, which gives its name, signature and
docstring. docs/architecture.md works through an example.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from tensact.tensors.dtypes import HostArray, Number
from tensact.tensors.layout import Layout
from tensact.tensors.ops.checks import Outcome, Specs
from tensact.tensors.rank_zero import RankZero
from tensact.tensors.spec import Spec

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])
Scalar: TypeAlias = Number | np.generic
Value: TypeAlias = Scalar | HostArray
ShapeLike: TypeAlias = int | Sequence[int]
# The arguments that are not operands. They key the plan cache, so they are hashable.
Attributes: TypeAlias = tuple[Any, ...]
# By NumPy's name: a function of the session, and then of the arguments that NumPy's takes.
NumpyForms: TypeAlias = Mapping[str, Callable[..., Any]]


class OperationType(enum.Enum):
    """How an op walks its operands, which decides the representation that suits it."""

    SEQUENTIAL = "sequential"
    RANDOM_ACCESS = "random_access"
    MATRIX_OP = "matrix_op"


class Kind(enum.Enum):
    ELEMENTWISE = "computes each element from the operands' elements at the same index"
    REDUCTION = "combines the elements along some axes"
    CONTRACTION = "sums products over shared axes"
    MOVEMENT = "only moves elements, and so takes every dtype"
    OTHER = "does something else"


@dataclass(frozen=True, eq=False)
class Op:
    # Takes the op's name, its operands' specs and its attributes. It refuses them, or gives the
    # shape and dtype of the result; or a list of those, if there are several results.
    rule: Callable[..., Outcome | list[Outcome]]
    kind: Kind = Kind.OTHER
    name: str = ""
    # The keywords of the attributes.
    attributes: tuple[str, ...] = ()

    # A back end with no kernel of its own computes it by the first of these that is given.
    # A function of `xp` (NumPy or CuPy), the operands and the attributes by keyword; or the name
    # of one in `xp`. 16-bit floats arrive as float32, unless the op only moves them.
    library: str | Callable[..., Any] | None = None
    # The name of the ufunc that means this op, in `xp` and when NumPy is given a Tensor.
    ufunc: str | None = None
    # A function of a back-end session, the operands and the attributes, which calls other ops.
    # The operands arrive in the dtype that a library call's would, and each result must be new.
    composite: Callable[..., Any] | None = None
    # Whether it is a routine instead: see tensors/routines.
    is_routine: bool = False

    # NumPy's other functions that mean this op.
    numpy: NumpyForms = field(default_factory=dict)
    # Whether a result of rank 0 is a scalar, as that of NumPy's own function is.
    rank_zero: RankZero = RankZero.SCALAR
    # Whether the loop generators of the CPU and of CUDA both know it.
    fusible: bool = False
    # Whether a program's loop can read its operands in place of its result, on the CPU.
    only_copies: bool = False
    # Whether it takes several times as long as reading its operands does.
    is_costly: bool = False
    # Whether every processor gives its correctly rounded result, in 16-bit floats too.
    is_exact: bool = False

    # For the selector, if the op has a list kernel: its class, the row of the cost table that
    # prices it, and its typical operands and attributes for a given tensor.
    category: OperationType = OperationType.SEQUENTIAL
    priced_as: str | None = None
    example: Callable[[Spec], tuple[Specs, Attributes]] | None = None

    # The operand that an in-place op writes, and whether its old values matter.
    destination: int | None = None
    reads_destination: bool = False
    # The operand that must not overlap the destination, which must then be compact.
    disjoint: int | None = None
    # The operand that is a row-major position, and those that are indices. They keep their dtype.
    position: int | None = None
    indices: range = range(0)
    # Whether an index out of range fails the op.
    checks_indices: bool = False
    # Operands from here on reach the op's method as one list.
    listed_from: int | None = None
    # The keyword under which the last operand, or that list, reaches the op's method.
    last_keyword: str | None = None
    # How many arguments its method takes by position alone.
    arity: int = 1

    @property
    def has_only_composite(self) -> bool:
        return self.composite is not None and not (self.library or self.ufunc)

    def __call__(self, method: Method) -> Method:
        arity = method.__code__.co_posonlyargcount - 1
        replace(self, name=method.__name__, arity=arity).register()
        return method

    def register(self) -> None:
        """For an op that has no public method."""
        OPS[self.name] = self
        NUMPY_FUNCTIONS.update(self.numpy)
        if self.ufunc is not None:
            UFUNCS[self.ufunc] = self


@dataclass(frozen=True, eq=False)
class ViewOp:
    """An op that moves no data. Its rule gives None where a copy must come first."""

    rule: Callable[..., Layout | None]
    rank_zero: RankZero
    name: str = ""
    numpy: NumpyForms = field(default_factory=dict)
    # Whether its argument is an index as the user gave it, which cannot key a cache.
    takes_index: bool = False

    def __call__(self, method: Method) -> Method:
        VIEW_OPS[method.__name__] = replace(self, name=method.__name__)
        NUMPY_FUNCTIONS.update(self.numpy)
        return method


OPS: dict[str, Op] = {}
VIEW_OPS: dict[str, ViewOp] = {}
UFUNCS: dict[str, Op] = {}
NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {}


class Dispatch(Generic[T]):
    """What the ops' methods call. A session queues the op, and a back-end session computes it."""

    def _apply(
        self, op: Op, operands: Sequence[Any], attributes: Attributes = (), out: T | None = None
    ) -> T:
        raise NotImplementedError

    def _apply_several(
        self, op: Op, operands: Sequence[Any], attributes: Attributes = ()
    ) -> Sequence[T]:
        """`_apply`, for an op with several results."""
        results: Any = self._apply(op, operands, attributes)
        return tuple(results)

    def _binary(self, op: Op, x: Any, y: Any, out: T | None = None) -> T:
        return self._apply(op, (x, y), (), out)

    def _view(self, op: ViewOp, x: T, argument: Any) -> T:
        raise NotImplementedError

    def _require_valid(self, op: Op, operands: Sequence[Any]) -> None:
        """Raise what `_apply` would, where a request takes several ops and ops are queued."""
