"""What a CUDA error means for the op, and for the device."""

from tensact.backends.cuda.provider import cupy
from tensact.tensors.errors import (
    BackendError,
    DeviceLost,
    OutOfMemory,
    TensactError,
    as_tensact_error,
)

# The runtime and the driver number these alike.
_OUT_OF_MEMORY = 2
# Errors that ruin the context: ECC, NVLink and contained faults, an illegal address, a timeout,
# a device-side assert, stack, instruction, alignment and address-space faults, a failed launch,
# a tensor memory leak, an MPS client that its server ended, and an external device's fault.
_STICKY = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})
# Each library's own status for a lack of memory. By name, since an import would load the library.
_ALLOC_FAILED = {"CUBLASError": 3, "CUSOLVERError": 2, "CuFFTError": 2}


def cuda_errors() -> tuple[type[Exception], ...]:
    cuda = cupy().cuda
    return cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError


def is_out_of_memory(error: BaseException | None) -> bool:
    status = getattr(error, "status", None)
    if type(error).__name__ in _ALLOC_FAILED:
        return getattr(error, "result", status) == _ALLOC_FAILED[type(error).__name__]
    if isinstance(error, cuda_errors()):
        return status == _OUT_OF_MEMORY
    return isinstance(error, cupy().cuda.memory.OutOfMemoryError)


def classify(what: str, error: BaseException) -> TensactError:
    """`as_tensact_error`, which also knows CUDA's status codes."""
    cause = error.__cause__ if isinstance(error, BackendError) else error
    status = getattr(cause, "status", None) if isinstance(cause, cuda_errors()) else None
    result: TensactError
    if status in _STICKY:
        result = DeviceLost(
            f"{what}: {cause}; CUDA keeps this error, and only a new process recovers"
        )
    elif is_out_of_memory(cause):
        result = OutOfMemory(f"{what}: {cause}")
    else:
        return as_tensact_error(what, error)
    result.__cause__ = cause
    return result
