"""What a kernel declares about its arguments, and what it is told about them."""

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import DTypeLike

from tensact.backends.kernels.hooks import FOR_INPUTS, FOR_OUTPUTS, Fusion, protocol_of
from tensact.tensors import arguments, dtypes
from tensact.tensors.dtypes import DType
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch
from tensact.tensors.layout import Layout
from tensact.tensors.spec import MAX_RANK, Shape, check_limits

# None stands for a number that is dynamic.
Dimensions: TypeAlias = tuple[int | None, ...]


class IO(enum.Enum):
    """Which way an argument's data goes."""

    Unknown = "unknown"
    Input = "input"
    Output = "output"
    FusedInput = "fused_input"
    FusedOutput = "fused_output"


class IOSpec(NamedTuple):
    """Whether a kernel may write an argument, and its `IO` tag."""

    mut: bool
    io: IO

    @property
    def readable(self) -> bool:
        return self.io not in (IO.Output, IO.FusedOutput)

    @property
    def fused(self) -> bool:
        return self.io in (IO.FusedInput, IO.FusedOutput)


Input = IOSpec(False, IO.Input)
Output = IOSpec(True, IO.Output)
MutableInput = IOSpec(True, IO.Input)
FusedInput = IOSpec(False, IO.FusedInput)
FusedOutput = IOSpec(True, IO.FusedOutput)
IOUnknown = IOSpec(True, IO.Unknown)


@dataclass(frozen=True, init=False)
class RuntimeTensorSpec:
    """A dtype and an actual shape."""

    dtype: DType
    shape: Shape

    def __init__(self, dtype: DTypeLike, shape: int | Iterable[int]) -> None:
        what = "RuntimeTensorSpec"
        vars(self).update(
            dtype=dtypes.resolve_dtype(what, dtype), shape=arguments.shape_argument(what, shape)
        )
        check_limits(what, self.shape, self.dtype.itemsize)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def bytecount(self) -> int:
        """The elements times the item size."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, init=False)
class StaticTensorSpec:
    """What a kernel is written for. None, also for one dimension or stride, means dynamic.

    Strides count elements. `alignment` is in bytes, from the start of the tensor's storage.
    """

    dtype: DType | None
    rank: int | None
    shape: Dimensions | None
    strides: Dimensions | None
    alignment: int
    fusion: Fusion | None

    def __init__(
        self,
        dtype: DTypeLike | None = None,
        rank: int | None = None,
        shape: Iterable[int | None] | None = None,
        strides: Iterable[int | None] | None = None,
        alignment: int = 1,
        fusion: Fusion | None = None,
    ) -> None:
        what = "StaticTensorSpec"
        shape, strides = _dimensions("shape", shape), _dimensions("strides", strides)
        ranks = {len(each) for each in (shape, strides) if each is not None}
        if rank is not None:
            ranks.add(arguments.at_least(what, "rank", rank, 0))
        if len(ranks) > 1 or max(ranks, default=0) > MAX_RANK:
            raise InvalidArgument(
                f"{what}: rank {rank}, shape {shape} and strides {strides} must agree on a rank "
                f"of at most {MAX_RANK}"
            )
        if any(length is not None and length < 0 for length in shape or ()):
            raise InvalidArgument(f"{what}: shape {shape} is negative; None means dynamic")
        if arguments.at_least(what, "alignment", alignment, 1).bit_count() != 1:
            raise InvalidArgument(f"{what}: alignment must be a power of two, not {alignment}")
        if fusion is not None:
            protocol_of(fusion)
        rank = ranks.pop() if ranks else None
        dynamic = None if rank is None else (None,) * rank
        vars(self).update(
            dtype=None if dtype is None else dtypes.resolve_dtype(what, dtype),
            rank=rank,
            shape=shape or dynamic,
            strides=strides or dynamic,
            alignment=alignment,
            fusion=fusion,
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StaticTensorSpec):
            return NotImplemented
        # NumPy takes None for float64.
        return (self.dtype is None) == (other.dtype is None) and vars(self) == vars(other)


def require_fit(what: str, spec: StaticTensorSpec, dtype: DType, layout: Layout) -> None:
    shape, strides, offset = layout
    if spec.dtype is not None and dtype != spec.dtype:
        raise DTypeMismatch(f"{what} must be {spec.dtype}, but is {dtype}")
    if spec.rank is None and spec.alignment == 1:
        return
    if spec.rank not in (None, len(shape)):
        raise ShapeMismatch(f"{what} must have rank {spec.rank}, but has shape {shape}")
    if any(want not in (None, n) for want, n in zip(spec.shape or (), shape, strict=False)):
        raise ShapeMismatch(f"{what} must have shape {spec.shape}, but has {shape}")
    if not layout.size:
        return
    axes = zip(spec.strides or (), strides, shape, strict=False)
    if any(want not in (None, stride) and length > 1 for want, stride, length in axes):
        raise InvalidArgument(f"{what} must have strides {spec.strides}, but has {strides}")
    if offset * dtype.itemsize % spec.alignment:
        raise InvalidArgument(
            f"{what} must be aligned to {spec.alignment} bytes, but starts at byte "
            f"{offset * dtype.itemsize} of its storage"
        )


def _dimensions(name: str, given: Any) -> Dimensions | None:
    if given is None:
        return None
    what = "StaticTensorSpec"
    return tuple(
        None if n is None else arguments.integer(what, f"each of {name}", n)
        for n in arguments.sequence(what, name, given)
    )


class StaticTensorSpecList(tuple[StaticTensorSpec, ...]):
    """The specs of a variadic argument's tensors, which share one dtype and rank."""

    __slots__ = ()

    def __new__(cls, specs: Iterable[StaticTensorSpec] = ()) -> "StaticTensorSpecList":
        listed = super().__new__(cls, specs) if isinstance(specs, Iterable) else None
        if listed is None or not all(isinstance(spec, StaticTensorSpec) for spec in listed):
            raise InvalidArgument("StaticTensorSpecList: takes only StaticTensorSpecs")
        if len({(spec.dtype, spec.rank) for spec in listed}) > 1:
            raise InvalidArgument("StaticTensorSpecList: the specs must share a dtype and a rank")
        return listed


def get_row_major_tensor_spec_static(
    dtype: DTypeLike, shape: Iterable[int | None]
) -> StaticTensorSpec:
    """The spec of a compact tensor. A stride is dynamic if any later dimension is."""
    lengths = _dimensions("shape", shape)
    if lengths is None:
        raise InvalidArgument("get_row_major_tensor_spec_static: needs a shape, as in (None, 4)")
    inner: list[Any] = [lengths[axis + 1 :] for axis in range(len(lengths))]
    strides = [None if None in rest else math.prod(rest) for rest in inner]
    return StaticTensorSpec(dtype, len(lengths), lengths, strides)


def trace_slice_arg(name: str, tensor: Any) -> str:
    """Anything with a shape and a dtype, in the form that traces use: `a=2x3xfloat32`."""
    if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")):
        raise InvalidArgument(f"trace_slice_arg: a {type(tensor).__name__} has no shape and dtype")
    return f"{name}={'x'.join(map(str, (*tensor.shape, tensor.dtype)))}"


def spec_in_annotation(given: Any) -> StaticTensorSpec:
    """The spec that stands between an annotation's brackets."""
    if isinstance(given, StaticTensorSpec):
        return given
    dtype, *rest = given if isinstance(given, tuple) and given else (given,)
    if len(rest) > 1:
        raise InvalidArgument(f"an annotation takes a dtype and a rank or a shape, not {given}")
    if rest and isinstance(rest[0], tuple | list):
        return StaticTensorSpec(dtype, shape=rest[0])
    return StaticTensorSpec(dtype, *rest)


def require_fusible(what: str, io_spec: IOSpec, hook: Any) -> None:
    if not io_spec.fused:
        raise InvalidArgument(f"{what} takes no fusion; declare it a Fused input or output")
    protocol = protocol_of(hook)
    if protocol not in (FOR_OUTPUTS if io_spec.mut else FOR_INPUTS):
        raise InvalidArgument(f"{what} is a {io_spec.io.name}, which takes no {protocol.__name__}")
