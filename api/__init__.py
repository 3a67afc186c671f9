"""Tensact: an actor runtime for tensors. Only the names in `__all__` are public."""

from tensact import collectives
from tensact.actors.batcher import Batcher
from tensact.actors.copying import copy, copy_from_blob, copy_from_blob_with_conversion, to_host
from tensact.actors.device import Device
from tensact.actors.quantization import dequantize, quantize
from tensact.actors.runtime import Runtime
from tensact.actors.saving import asave, save
from tensact.actors.selector import ensure_optimal, for_indexing, for_matmul, for_reduction
from tensact.actors.session import Session
from tensact.actors.tensor import Tensor
from tensact.backends.backend import Backend
from tensact.backends.cpu.backend import CpuBackend, with_cpu_session
from tensact.backends.cuda.session import with_cuda_session
from tensact.backends.lists.backend import ListBackend
from tensact.backends.session import BackendSession
from tensact.tensors.blob import Blob
from tensact.tensors.errors import (
    BackendError,
    Cancelled,
    DeviceLost,
    DTypeMismatch,
    FrameError,
    InvalidArgument,
    OutOfMemory,
    Overloaded,
    RuntimeStateError,
    SessionEntryError,
    ShapeMismatch,
    TensactError,
    Unsupported,
    ValidationError,
)
from tensact.tensors.frames import decode_frame, encode_frame
from tensact.tensors.ops import OperationType
from tensact.tensors.selection import (
    TensorConfig,
    default_config,
    gpu_config,
    memory_config,
    performance_config,
    should_use_strided,
)
from tensact.version import __version__

__all__ = [
    "Backend",
    "BackendError",
    "BackendSession",
    "Batcher",
    "Blob",
    "Cancelled",
    "CpuBackend",
    "DTypeMismatch",
    "Device",
    "DeviceLost",
    "FrameError",
    "InvalidArgument",
    "ListBackend",
    "OperationType",
    "OutOfMemory",
    "Overloaded",
    "Runtime",
    "RuntimeStateError",
    "Session",
    "SessionEntryError",
    "ShapeMismatch",
    "TensactError",
    "Tensor",
    "TensorConfig",
    "Unsupported",
    "ValidationError",
    "__version__",
    "asave",
    "collectives",
    "copy",
    "copy_from_blob",
    "copy_from_blob_with_conversion",
    "decode_frame",
    "default_config",
    "dequantize",
    "encode_frame",
    "ensure_optimal",
    "for_indexing",
    "for_matmul",
    "for_reduction",
    "gpu_config",
    "memory_config",
    "performance_config",
    "quantize",
    "save",
    "should_use_strided",
    "to_host",
    "with_cpu_session",
    "with_cuda_session",
]
