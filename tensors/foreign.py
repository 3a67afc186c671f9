"""Other libraries' tensors on the host: PyTorch's on the way in, and DLPack on the way out."""

import ctypes
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensact.tensors import dtypes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import InvalidArgument

# From dlpack.h: the codes of the dtypes that NumPy cannot export.
_DLPACK_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
# Where that code lies in what a capsule of each name points to. In a DLTensor it follows the data
# pointer, the device and the rank. A versioned one begins with a version, two pointers and flags.
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_CODE_OFFSETS = {b"dltensor": _POINTER + 12, b"dltensor_versioned": 3 * _POINTER + 28}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def type_name(value: object) -> str:
    """With its package, since `Tensor` alone would read as ours."""
    package, name = type(value).__module__.partition(".")[0], type(value).__name__
    return name if package in ("builtins", "tensact", "numpy") else f"{package}.{name}"


def unreadable(what: str, data: object, why: object) -> InvalidArgument:
    return InvalidArgument(f"{what}: cannot read the {type_name(data)}: {why}")


def torch_types() -> tuple[type, ...]:
    """PyTorch's tensor class. With the module not loaded, no such tensor can exist."""
    found = getattr(sys.modules.get("torch"), "Tensor", None)
    return () if found is None else (found,)


def is_torch_tensor(data: object) -> bool:
    return isinstance(data, torch_types())


def plain(what: str, data: Any) -> Any:
    """A PyTorch tensor with no gradient and no pending conjugate or sign. Others stay as given."""
    if not is_torch_tensor(data):
        return data
    if data.is_meta:
        raise unreadable(what, data, "it is on the meta device, which holds no values")
    if data.is_quantized:
        raise unreadable(what, data, "it is quantized; pass its .dequantize()")
    if data.is_nested:
        raise unreadable(what, data, "it is nested; pass its .to_padded_tensor(0)")
    if data.layout != sys.modules["torch"].strided:
        raise unreadable(what, data, f"its layout is {data.layout}; pass its .to_dense()")
    try:
        return data.detach().resolve_conj().resolve_neg()
    except (ValueError, RuntimeError) as error:  # Such as a lazy module's parameter.
        raise unreadable(what, data, error) from error


def torch_values(what: str, data: Any) -> HostArray:
    """A PyTorch tensor on the CPU as an array, which may alias it."""
    tensor, name = plain(what, data), str(data.dtype).removeprefix("torch.")
    if name not in dtypes.ALL_NAMES:
        raise unreadable(what, data, f"{data.dtype} is not supported; convert it with .to(dtype)")
    try:
        if name in dtypes.FROM_ML_DTYPES:  # NumPy gets their bits, as integers of that width.
            tensor = tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))
        array: HostArray = tensor.numpy()
    except (TypeError, RuntimeError) as error:
        raise unreadable(what, data, error) from error
    return array.view(dtypes.by_name(name))


def to_dlpack(array: HostArray, options: Mapping[str, Any]) -> Any:
    """A capsule over `array`. What NumPy cannot export goes as integers, and is then relabelled."""
    code = _DLPACK_CODES.get(dtypes.NAMES[array.dtype])
    if code is None:
        return array.__dlpack__(**options)
    capsule = array.view(np.dtype(f"u{array.itemsize}")).__dlpack__(**options)
    name = _capsule_name(capsule)
    ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name]).value = code
    return capsule
