"""Arguments that are a sequence of tensors."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

from tensact.backends.kernels import specs
from tensact.backends.kernels.slices import (
    DynamicTensor,
    InputTensor,
    ManagedTensorSlice,
    OutputTensor,
)
from tensact.backends.kernels.specs import IOSpec, StaticTensorSpecList


class VariadicTensors(Sequence[ManagedTensorSlice]):
    """A fixed number of slices with one dtype, rank and IOSpec."""

    io_spec: ClassVar[IOSpec] = specs.IOUnknown
    _member: ClassVar[type[ManagedTensorSlice]] = DynamicTensor

    def __init__(self, slices: Sequence[ManagedTensorSlice]) -> None:
        self._slices = tuple(slices)

    def __class_getitem__(cls, given: Any) -> Any:
        """Takes what a slice's annotation takes, or a `StaticTensorSpecList` to fix the length."""
        is_list = isinstance(given, StaticTensorSpecList)
        return Annotated[cls, given if is_list else specs.spec_in_annotation(given)]

    def __len__(self) -> int:
        return len(self._slices)

    def __iter__(self) -> Iterator[ManagedTensorSlice]:
        return iter(self._slices)

    def __getitem__(self, key: Any) -> Any:
        return self._slices[key]

    @property
    def static_specs(self) -> StaticTensorSpecList:
        return StaticTensorSpecList(each.static_spec for each in self._slices)


def slice_class_of(kind: type[ManagedTensorSlice | VariadicTensors]) -> type[ManagedTensorSlice]:
    """The class of the slices that a parameter with this annotation gets."""
    return kind._member if issubclass(kind, VariadicTensors) else kind


class InputVariadicTensors(VariadicTensors):
    """A list of inputs."""

    io_spec = specs.Input
    _member = InputTensor


class OutputVariadicTensors(VariadicTensors):
    """A list of outputs."""

    io_spec = specs.Output
    _member = OutputTensor
