"""Draws many normal values from one of NumPy's generators, with NumPy's own stream.

NumPy's ziggurat takes 64 random bits for a layer, a sign and a distance. It branches on the sign,
which a processor guesses wrong half the time. Generated code does that step with no branch, and
hands NumPy the one draw in 70 that lands at a layer's edge. The code is used only once it has
matched this NumPy on a sample.
"""

import ctypes
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from tensact.backends.cpu.generator.background import compile_later
from tensact.backends.cpu.generator.code_cache import NormalForm, address_of, code_for
from tensact.backends.library.own_routines import RandomSource
from tensact.tensors.dtypes import HostArray

# A shorter draw is over before a call of generated code would pay.
COMPILED_FROM = 1 << 10
# The compiler starts once NumPy has drawn so many values, which takes about half a millisecond.
_PRICE = 1 << 15
_SAMPLE = 1 << 16
_LAYERS = 256

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_pack = struct.Struct("=6q").pack


def _layer_widths() -> HostArray:
    """Each is NumPy's value for one step into that layer, from a generator set to give that."""
    source, widths = np.random.PCG64(0), np.empty(_LAYERS)
    generator, state = np.random.Generator(source), source.state
    for layer in range(_LAYERS):
        state["state"]["state"] = 1 << 9 | layer  # PCG64 gives a state of so few bits as it is.
        source.state = state
        source.advance(-1)
        widths[layer] = generator.standard_normal()
    return widths


class _Ziggurat:
    def __init__(self) -> None:
        self._code, self._widths = code_for(NormalForm("standard")), _layer_widths()
        # A value is inside if the layer above is as wide. The margin leaves any doubt to NumPy.
        shares = np.roll(self._widths, 1) / self._widths
        shares[1] = 0  # That layer is the top one.
        self._limits = (shares * (2.0**52 - 2.0**20)).astype(np.int64)
        function = ctypes.CDLL(np.random._generator.__file__).random_standard_normal
        self._by_numpy = ctypes.cast(function, ctypes.c_void_p).value

    def draw(self, generator: Any, size: tuple[int, ...], *loc_and_scale: float) -> HostArray:
        result, source = np.empty(size), generator.bit_generator
        arrays = map(address_of, (self._widths, self._limits, result))
        bits = _capsule_pointer(source.capsule, b"BitGenerator")
        self._code.function(_pack(*arrays, result.size, bits, self._by_numpy))
        if loc_and_scale:
            result *= loc_and_scale[1]
            result += loc_and_scale[0]
        return result


class _Normals:
    def __init__(self) -> None:
        # The methods that have been seen to match NumPy's.
        self.ziggurats: dict[str, _Ziggurat] = {}
        self._drawn_by_numpy = 0

    def count(self, values: int) -> None:
        was_under, self._drawn_by_numpy = (
            self._drawn_by_numpy < _PRICE,
            self._drawn_by_numpy + values,
        )
        if was_under and self._drawn_by_numpy >= _PRICE:
            compile_later(self.prepare)

    def prepare(self) -> None:
        try:
            ziggurat = _Ziggurat()
        except (AttributeError, OSError):  # This build of NumPy does not export its function.
            return
        # A compiler may have fused the two roundings of `normal` into one.
        for method, parameters in (("standard_normal", ()), ("normal", (0.3, 1.7))):
            ours, numpys = np.random.default_rng(0), np.random.default_rng(0)
            due = getattr(numpys, method)(*parameters, _SAMPLE)
            if np.array_equal(ziggurat.draw(ours, (_SAMPLE,), *parameters), due):
                self.ziggurats[method] = ziggurat


NORMALS = _Normals()


def _parameters(method: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """What `_Ziggurat.draw` takes after the size, or None if this is no plain normal draw."""
    if method == "standard_normal":
        return None if args or options else ()
    if method != "normal":
        return None
    given = {"loc": 0.0, "scale": 1.0, **dict(zip(("loc", "scale"), args, strict=False)), **options}
    if len(given) != 2 or not {int, float}.issuperset(map(type, given.values())):
        return None
    loc, scale = map(float, given.values())
    return (loc, scale) if 0 < scale < math.inf and math.isfinite(loc) else None


def draw(
    by_numpy: Callable[..., Any], source: RandomSource, method: str, /, *args: Any, **options: Any
) -> Any:
    """The routine `tensact.random.draw`."""
    others = options.copy()
    size, generator = others.pop("size", None), source.generator
    is_plain = type(size) is tuple and type(generator) is np.random.Generator
    if is_plain and (parameters := _parameters(method, args, others)) is not None:
        if (ziggurat := NORMALS.ziggurats.get(method)) is not None:
            return ziggurat.draw(generator, size, *parameters)
        NORMALS.count(math.prod(size))
    return by_numpy(source, method, *args, **options)
