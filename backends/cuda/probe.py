"""Which GPUs this process can use, or what it lacks."""

from tensact.backends.cuda.provider import cupy
from tensact.tensors.errors import RuntimeStateError

_NO_DEVICE = 100  # cudaErrorNoDevice
_VISIBILITY = "check nvidia-smi and CUDA_VISIBLE_DEVICES"
_EXTRAS = "'tensact[cuda12]' or 'tensact[cuda13]', to match the CUDA version in nvidia-smi"


def gpus() -> list[str]:
    """The names of the usable GPUs, by index. Empty without CuPy, a driver or a GPU."""
    try:
        count = _count("gpus")
    except RuntimeStateError:
        return []
    properties = map(cupy().cuda.runtime.getDeviceProperties, range(count))
    return [each["name"].decode() for each in properties]


def has_gpu() -> bool:
    try:
        return _count("has_gpu") > 0
    except RuntimeStateError:
        return False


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
        count = int(runtime.getDeviceCount())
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
    try:
        cupy().cuda.nvrtc.getVersion()  # CuPy's wheels lack it, and every op needs it.
    except Exception as error:
        raise RuntimeStateError(
            f"{what} needs the CUDA Toolkit, whose compiler does not load ({error}); pip install "
            "'cupy-cuda12x[ctk]' or 'cupy-cuda13x[ctk]', to match the installed CuPy"
        ) from error
    return count
