"""Writes the function of normals.py as LLVM instructions.

A bit generator is NumPy's `bitgen_t`: its state, and then its functions for 64 bits, for 32 bits
and for a double. Each of those takes the state.
"""

from typing import Any

from llvmlite import ir

from tensact.backends.cpu.generator.lane_flow import Carried, chosen
from tensact.backends.cpu.generator.lane_values import INT32, INT64
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.backends.cpu.generator.machine_code import called, loaded, new_function

_DOUBLE = ir.DoubleType()
_NEXT_BITS, _NEXT_DOUBLE = 8, 24
# A stand-in for a bit generator is its own state. After the fields of `bitgen_t` come these.
_REAL, _FIRST_BITS, _IS_UNREAD = 40, 48, 56


def _store(address: Lanes, value: Lanes) -> None:
    place = address.emit("inttoptr", value.value.type.as_pointer())
    address.builder.store(value.value, place.value)


def _next(generator: Lanes, field: int, kind: Any) -> Lanes:
    return Lanes(
        generator.builder, called(loaded(generator + field), kind, loaded(generator).value)
    )


def _write_method(module: Any, field: int, kind: Any) -> Any:
    """A stand-in's function. It gives the bits that were drawn already, and then the real ones."""
    function = ir.Function(module, ir.FunctionType(kind, [INT64]), f"next_{field}")
    builder = ir.IRBuilder(function.append_basic_block())
    own = Lanes(builder, function.args[0])
    if field == _NEXT_BITS:
        with builder.if_then((loaded(own + _IS_UNREAD) > 0).value):
            _store(own + _IS_UNREAD, own.like(0))
            builder.ret(loaded(own + _FIRST_BITS).value)
    builder.ret(_next(loaded(own + _REAL), field, kind).value)
    return function.ptrtoint(INT64)


def write_normals() -> Any:
    """Its words are the layers' widths and limits, the result, its size, and the bit generator.

    The last word is the address of NumPy's function for one value.
    """
    builder, word = new_function()
    stand_in = Lanes(builder, builder.ptrtoint(builder.alloca(INT64, 8), INT64))
    widths, limits, result, size, generator, by_numpy = (word() for _ in range(6))
    _store(stand_in, stand_in)
    _store(stand_in + _REAL, generator)
    for field, kind in ((_NEXT_BITS, INT64), (_NEXT_DOUBLE, _DOUBLE)):
        _store(stand_in + field, Lanes(builder, _write_method(builder.module, field, kind)))
    with Carried(builder).count(0, size) as at:
        bits = _next(generator, _NEXT_BITS, INT64)
        layer, steps = (bits & 0xFF) * 8, (bits >> 9) & ((1 << 52) - 1)

        def within_layer() -> Lanes:
            distance = steps.cast("sitofp", _DOUBLE) * loaded(widths + layer, _DOUBLE)
            return (distance.bits() ^ ((bits >> 8) << 63)).from_bits()

        def at_its_edge() -> Lanes:
            _store(stand_in + _FIRST_BITS, bits)
            _store(stand_in + _IS_UNREAD, bits.like(1))
            return Lanes(builder, called(by_numpy, _DOUBLE, stand_in.value))

        is_within = steps < loaded(limits + layer)
        _store(result + at * 8, chosen([(is_within, within_layer)], at_its_edge))
    builder.ret(INT32(0))
    return builder.function
