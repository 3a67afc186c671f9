"""Tensact: an actor runtime for tensors. Only the names in `__all__` are public.

In the docstrings' examples, `rt` is a Runtime, `device` a Device, and `s` and `other` are Sessions.
"""

import importlib
from typing import TYPE_CHECKING

from tensact import collectives
from tensact.actors.supervision.watches import DeviceEvent
from tensact.backends.cpu.backend import CpuBackend, with_cpu_session
from tensact.backends.cuda.session import with_cuda_session
from tensact.backends.interface.backend import Backend
from tensact.backends.interface.session import BackendSession
from tensact.backends.lists.backend import ListBackend
from tensact.batcher import Batcher
from tensact.checkpoint_save import asave, save
from tensact.copies import copy, copy_from_blob, copy_from_blob_with_conversion, to_host
from tensact.device import Device
from tensact.quantization import dequantize, quantize
from tensact.recordings.recording import Recording
from tensact.runtime import Runtime
from tensact.selector import ensure_optimal, for_indexing, for_matmul, for_reduction
from tensact.session import Session
from tensact.sparse import SparseMatrix
from tensact.tensor import Tensor
from tensact.tensors.blob import Blob
from tensact.tensors.errors import (
    BackendError,
    Cancelled,
    DeviceLost,
    DTypeMismatch,
    FrameError,
    InvalidArgument,
    LinAlgError,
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

if TYPE_CHECKING:
    from tensact.backends.kernels.foreach import foreach
    from tensact.backends.kernels.hooks import (
        ComputeOutputFusion,
        ElementwiseFusion,
        InputFusion,
        OutputFusion,
    )
    from tensact.backends.kernels.registry import register, view_kernel
    from tensact.backends.kernels.slices import (
        DynamicTensor,
        FusedInputTensor,
        FusedOutputTensor,
        InputTensor,
        ManagedTensorSlice,
        MutableInputTensor,
        OutputTensor,
    )
    from tensact.backends.kernels.specs import (
        IO,
        FusedInput,
        FusedOutput,
        Input,
        IOSpec,
        IOUnknown,
        MutableInput,
        Output,
        RuntimeTensorSpec,
        StaticTensorSpec,
        StaticTensorSpecList,
        get_row_major_tensor_spec_static,
        trace_slice_arg,
    )
    from tensact.backends.kernels.variadics import (
        InputVariadicTensors,
        OutputVariadicTensors,
        VariadicTensors,
    )
    from tensact.hosting.handle import ActorHandle
    from tensact.hosting.marks import batched
    from tensact.hosting.stream import Stream
else:

    def __getattr__(name: str) -> object:
        """The names of kernels and of hosted actors are imported on first need."""
        if name in __all__:
            kernels = ("specs", "hooks", "slices", "variadics", "foreach", "registry")
            hosting = {"ActorHandle": "handle", "Stream": "stream", "batched": "marks"}.get(name)
            for part in (
                [f"hosting.{hosting}"] if hosting else (f"backends.kernels.{x}" for x in kernels)
            ):
                module = importlib.import_module(f"tensact.{part}")
                if name in vars(module):
                    return globals().setdefault(name, vars(module)[name])
        raise AttributeError(f"module 'tensact' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "IO",
    "ActorHandle",
    "Backend",
    "BackendError",
    "BackendSession",
    "Batcher",
    "Blob",
    "Cancelled",
    "ComputeOutputFusion",
    "CpuBackend",
    "DTypeMismatch",
    "Device",
    "DeviceEvent",
    "DeviceLost",
    "DynamicTensor",
    "ElementwiseFusion",
    "FrameError",
    "FusedInput",
    "FusedInputTensor",
    "FusedOutput",
    "FusedOutputTensor",
    "IOSpec",
    "IOUnknown",
    "Input",
    "InputFusion",
    "InputTensor",
    "InputVariadicTensors",
    "InvalidArgument",
    "LinAlgError",
    "ListBackend",
    "ManagedTensorSlice",
    "MutableInput",
    "MutableInputTensor",
    "OperationType",
    "OutOfMemory",
    "Output",
    "OutputFusion",
    "OutputTensor",
    "OutputVariadicTensors",
    "Overloaded",
    "Recording",
    "Runtime",
    "RuntimeStateError",
    "RuntimeTensorSpec",
    "Session",
    "SessionEntryError",
    "ShapeMismatch",
    "SparseMatrix",
    "StaticTensorSpec",
    "StaticTensorSpecList",
    "Stream",
    "TensactError",
    "Tensor",
    "TensorConfig",
    "Unsupported",
    "ValidationError",
    "VariadicTensors",
    "__version__",
    "asave",
    "batched",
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
    "foreach",
    "get_row_major_tensor_spec_static",
    "gpu_config",
    "memory_config",
    "performance_config",
    "quantize",
    "register",
    "save",
    "should_use_strided",
    "to_host",
    "trace_slice_arg",
    "view_kernel",
    "with_cpu_session",
    "with_cuda_session",
]
