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
# a device-side assert, stack, instruction, alignment and address-space faults, a failed launch.
_STICKY = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721})


def cuda_errors() -> tuple[type[Exception], ...]:
    cuda = cupy().cuda
    return cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError


def classify(what: str, error: BaseException) -> TensactError:
    """`as_tensact_error`, which also knows CUDA's status codes."""
    cause = error.__cause__ if isinstance(error, BackendError) else error
    status = getattr(cause, "status", None) if isinstance(cause, cuda_errors()) else None
    result: TensactError
    if status in _STICKY:
        result = DeviceLost(
            f"{what}: {cause}; CUDA keeps this error, and only a new process recovers"
        )
    elif status == _OUT_OF_MEMORY:
        result = OutOfMemory(f"{what}: {cause}")
    else:
        return as_tensact_error(what, error)
    result.__cause__ = cause
    return result
