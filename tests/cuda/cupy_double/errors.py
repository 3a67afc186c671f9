"""CuPy's exceptions, with the status codes that the double raises."""

INVALID_VALUE, NO_MEMORY, NO_DEVICE, INVALID_DEVICE, INVALID_HANDLE = 1, 2, 100, 101, 400
ILLEGAL_ADDRESS, PEER_ALREADY_OPEN = 700, 704
ILLEGAL_STATE, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_WRONG_THREAD = 401, 900, 901, 908

_NAMES = {
    INVALID_VALUE: "cudaErrorInvalidValue: invalid argument",
    NO_MEMORY: "cudaErrorMemoryAllocation: out of memory",
    NO_DEVICE: "cudaErrorNoDevice: no CUDA-capable device is detected",
    INVALID_DEVICE: "cudaErrorInvalidDevice: invalid device ordinal",
    INVALID_HANDLE: "cudaErrorInvalidResourceHandle: invalid resource handle",
    ILLEGAL_ADDRESS: "cudaErrorIllegalAddress: an illegal memory access was encountered",
}


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_NAMES.get(status, f"CUDA runtime error {status}"))
        self.status = status


class CUDADriverError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA driver error {status}")
        self.status = status


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(
            f"Out of memory allocating {size:,} bytes (allocated so far: {total:,} bytes)."
        )
