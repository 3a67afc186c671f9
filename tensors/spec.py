"""What an op's rule knows of an operand: its shape, its dtype and how it is held."""

import enum
import math
from functools import cache, lru_cache
from typing import TypeAlias

from tensact.tensors import dtypes
from tensact.tensors.dtypes import DType
from tensact.tensors.errors import InvalidArgument

Shape: TypeAlias = tuple[int, ...]

MAX_RANK = 32
MAX_BYTES = 1 << 62
_MAX_SPECS = 16_384


def check_limits(what: str, shape: Shape, itemsize: int = 1) -> None:
    if len(shape) > MAX_RANK:
        raise InvalidArgument(f"{what}: rank {len(shape)} is over the limit of {MAX_RANK}")
    if math.prod(filter(None, shape)) * itemsize > MAX_BYTES:
        raise InvalidArgument(f"{what}: shape {shape} is over the limit of 2**62 bytes")


class Role(enum.IntEnum):
    TENSOR = 0  # held by the back end
    HOST = 1  # a NumPy array that travels with the op
    SCALAR = 2  # a NumPy scalar, which keeps its dtype
    WEAK = 3  # a Python scalar, which takes the other operand's


# Naming an enum's member is slow, so a spec holds these: is_host, is_number and is_weak.
_ROLE_FLAGS = [(role is Role.HOST, role >= Role.SCALAR, role is Role.WEAK) for role in Role]


class _SpecsByShape(dict[Shape, "Spec"]):
    """The specs of one dtype's views. A look-up here takes a third of the time of `spec_of`."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype

    def __missing__(self, shape: Shape) -> "Spec":
        if len(self) >= _MAX_SPECS:
            self.clear()
        spec = self[shape] = spec_of(shape, self._dtype)
        return spec


_specs_by_shape = cache(_SpecsByShape)


class Spec:
    """Made by `spec_of`. Hashes by identity, so that caches keyed on specs are quick."""

    __slots__ = (
        "dtype",
        "is_host",
        "is_number",
        "is_weak",
        "nbytes",
        "of_shape",
        "role",
        "shape",
        "size",
        "strides",
    )

    def __init__(self, shape: Shape, dtype: DType, role: Role) -> None:
        if len(shape) > MAX_RANK:
            check_limits("tensor", shape)
        size = 1
        self.strides: tuple[int, ...] = ()  # Row-major, in elements.
        for length in shape[::-1]:
            self.strides, size = (size, *self.strides), size * length
        self.size = size
        self.nbytes = nbytes = size * dtype.itemsize
        if not 0 < nbytes <= MAX_BYTES:
            check_limits("tensor", shape, dtype.itemsize)
        self.shape = shape
        self.dtype = dtype
        self.role = role
        self.is_host, self.is_number, self.is_weak = _ROLE_FLAGS[role]
        self.of_shape = _specs_by_shape(dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@lru_cache(_MAX_SPECS)
def spec_of(shape: Shape, dtype: DType, role: Role = Role.TENSOR) -> Spec:
    return Spec(shape, dtype, role)


WEAK_SPECS: dict[type, Spec] = {
    kind: Spec((), dtype, Role.WEAK) for kind, dtype in dtypes.PYTHON_DTYPES.items()
}
