"""The threshold rule that picks list or strided, and its presets."""

from dataclasses import dataclass
from typing import Protocol

from tensact.tensors.arguments import at_least
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.ops import OperationType


class HasSize(Protocol):
    @property
    def size(self) -> int: ...


@dataclass(frozen=True)
class TensorConfig:
    """Thresholds, in elements, from which an op's operands are held strided."""

    strided_threshold_random: int = 500
    strided_threshold_matmul: int = 64
    force_strided: bool = False
    force_list: bool = False

    def __post_init__(self) -> None:
        for name in ("strided_threshold_random", "strided_threshold_matmul"):
            at_least("TensorConfig", name, getattr(self, name), 0)
        for name in ("force_strided", "force_list"):
            if not isinstance(flag := getattr(self, name), bool):
                raise InvalidArgument(f"TensorConfig: {name} must be a bool, not {flag!r}")


def default_config() -> TensorConfig:
    """Strided from 500 elements for random access, and from 64 for matrix ops."""
    return TensorConfig()


def performance_config() -> TensorConfig:
    """Strided from 100 elements for random access, and from 32 for matrix ops."""
    return TensorConfig(100, 32)


def memory_config() -> TensorConfig:
    """Strided from 5,000 and 256 elements. In CPython its lists take more memory, not less."""
    return TensorConfig(5000, 256)


def gpu_config() -> TensorConfig:
    """Strided from 64 elements for random access, and from 16 for matrix ops."""
    return TensorConfig(64, 16)


def should_use_strided(t: HasSize, op: OperationType, config: TensorConfig) -> bool:
    """Whether `config` holds `t` strided for an op of this class."""
    if not isinstance(op, OperationType):
        raise InvalidArgument(f"selector: op must be an OperationType, not {op!r}")
    if not isinstance(config, TensorConfig):
        raise InvalidArgument(f"selector: config must be a TensorConfig, not {config!r}")
    if not isinstance(getattr(t, "size", None), int):
        raise InvalidArgument(f"selector: expected a tensor, not {type(t).__name__}")
    return apply_config(t.size, op, config)[0]


def apply_config(elements: int, op: OperationType, config: TensorConfig) -> tuple[bool, str]:
    """Whether to use strided, and the row of the rule that says so."""
    if config.force_strided:
        return True, "force_strided is set"
    if config.force_list:
        return False, "force_list is set"
    if op is OperationType.SEQUENTIAL:
        return False, "a config runs sequential ops on lists"
    name = f"strided_threshold_{'random' if op is OperationType.RANDOM_ACCESS else 'matmul'}"
    threshold = getattr(config, name)
    strided = elements >= threshold
    return strided, f"{elements} elements {'reach' if strided else 'are under'} {name}={threshold}"
