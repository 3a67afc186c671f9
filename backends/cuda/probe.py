"""Which GPUs this process can use, or what it lacks."""

from tensact.backends.cuda.faults import classify
from tensact.backends.cuda.launch import OPTIONS
from tensact.backends.cuda.provider import cupy
from tensact.tensors.errors import DeviceLost, OutOfMemory, RuntimeStateError

_NO_DEVICE = 100  # cudaErrorNoDevice
_VISIBILITY = "check nvidia-smi and CUDA_VISIBLE_DEVICES"
_EXTRAS = "'tensact[cuda12]' or 'tensact[cuda13]', to match the CUDA version in nvidia-smi"
_TOOLKIT = "pip install 'cupy-cuda12x[ctk]' or 'cupy-cuda13x[ctk]', to match the installed CuPy"


def gpus() -> list[str]:
    """The names of the GPUs, by index. Empty unless one of them is usable."""
    try:
        count = _count("gpus")
    except RuntimeStateError:
        return []
    if not any(map(has_gpu, range(count))):
        return []
    properties = map(cupy().cuda.runtime.getDeviceProperties, range(count))
    return [each["name"].decode() for each in properties]


def has_gpu(index: int = 0) -> bool:
    try:
        require_usable_gpu("has_gpu", index)
    except RuntimeStateError:
        return False
    return True


def require_usable_gpu(what: str, index: int) -> None:
    """`require_gpu`, and the GPU must load a kernel. That makes a context on it.

    Only trying shows that the compiler, its headers, the driver and this GPU fit together.
    """
    require_gpu(what, index)
    try:
        with cupy().cuda.Device(index):
            cupy().RawKernel('extern "C" __global__ void probe() {}', "probe", OPTIONS).compile()
    except Exception as error:
        # A GPU that is full or lost is no fault of the install, and its sessions will say so.
        if not isinstance(classify(what, error), OutOfMemory | DeviceLost):
            raise RuntimeStateError(
                f"{what}: cuda:{index} cannot compile and load a kernel ({error}); if the CUDA "
                f"Toolkit or its headers are missing, {_TOOLKIT}"
            ) from error


def require_gpu(what: str, index: int) -> None:
    """Raise an error that says which of CuPy, the driver and that GPU is missing."""
    what = f"{what}: cuda:{index}"
    count = _count(what)
    if index >= count:
        found = ", ".join(f"cuda:{each}" for each in range(count)) or "no GPU"
        raise RuntimeStateError(f"{what} does not exist: the driver finds {found}; {_VISIBILITY}")


def _count(what: str) -> int:
    try:
        runtime = cupy().cuda.runtime
    except Exception as error:  # A broken install can raise anything.
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        state = "is not installed" if absent else f"does not load ({error})"
        raise RuntimeStateError(
            f"{what} needs CuPy, which {state}; pip install {_EXTRAS}"
        ) from error
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DEVICE:
            return 0
        if not runtime.driverGetVersion():
            raise RuntimeStateError(
                f"{what} needs the NVIDIA driver, and none is loaded; install it, or give the "
                "container access to the GPU"
            ) from error
        raise RuntimeStateError(
            f"{what} cannot use the NVIDIA driver ({error}); update the driver, or pip install "
            f"{_EXTRAS}"
        ) from error
