"""Loads and stores in generated code.

An address is a byte pointer, and need not be aligned.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from tensact.backends.cpu.generator.lane_values import INT32, Value, compare, stored_type
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.tensors.dtypes import KINDS, DType


def pointer(address: Lanes) -> Lanes:
    return address.emit("inttoptr", ir.IntType(8).as_pointer())


def advanced(address: Lanes, offset: Lanes) -> Lanes:
    return address.emit("gep", [offset.value])


def lanes_of(x: Lanes) -> list[Lanes]:
    return [x] if x.count == 1 else [x.emit("extract_element", INT32(n)) for n in range(x.count)]


def as_bytes(address: Lanes) -> Lanes:
    return address.emit("bitcast", ir.IntType(8).as_pointer())


def prefetch(address: Lanes) -> None:
    """Ask early for memory. Any address will do, since it never faults."""
    hint = [address.value, INT32(0), INT32(3), INT32(1)]
    signature = ir.FunctionType(ir.VoidType(), [x.type for x in hint])
    intrinsic = address.builder.module.declare_intrinsic("llvm.prefetch.p0", (), signature)
    address.builder.call(intrinsic, hint)


def load(address: Lanes, dtype: DType, count: int, looks_ahead: bool = True) -> Value:
    """`count` consecutive elements."""
    width = count * (2 if KINDS[dtype] == "c" else 1)
    kind = stored_type(dtype) if width == 1 else ir.VectorType(stored_type(dtype), width)
    if count > 1 and looks_ahead:  # It saves a long loop up to a tenth of its time.
        prefetch(address.emit("gep", [INT32(512)]))
    x = address.emit("bitcast", kind.as_pointer()).emit("load", align=1)
    if KINDS[dtype] == "b":
        return (compare(x, "!=", 0, "u"),)
    return x.alternate() if KINDS[dtype] == "c" else (x,)


def store(address: Lanes, dtype: DType, value: Value) -> None:
    x = value[0].cast("zext", stored_type(dtype))
    if len(value) == 2 and x.count == 1:
        x = vector_of(value)
    elif len(value) == 2:
        order = [lane // 2 + lane % 2 * x.count for lane in range(2 * x.count)]
        x = x.emit("shuffle_vector", value[1].value, ir.VectorType(INT32, len(order))(order))
    x.builder.store(x.value, address.emit("bitcast", x.value.type.as_pointer()).value, align=1)


def gather(addresses: Sequence[Lanes], dtype: DType) -> Value:
    elements = [load(address, dtype, 1) for address in addresses]
    return tuple(vector_of(part) for part in zip(*elements, strict=True))


def scatter(addresses: Sequence[Lanes], dtype: DType, value: Value) -> None:
    for address, element in zip(addresses, zip(*map(lanes_of, value), strict=True), strict=True):
        store(address, dtype, element)


def vector_of(scalars: Sequence[Lanes]) -> Lanes:
    if len(scalars) == 1:
        return scalars[0]
    undefined: Any = ir.VectorType(scalars[0].element, len(scalars))(ir.Undefined)
    vector = Lanes(scalars[0].builder, undefined)
    for lane, scalar in enumerate(scalars):
        vector = vector.emit("insert_element", scalar.value, INT32(lane))
    return vector
