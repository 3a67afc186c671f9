"""Numbers in generated code. Arithmetic on `Lanes` writes LLVM instructions."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

Operand: TypeAlias = "Lanes | float"

_LANE_INDEX = ir.IntType(32)
_FLOATS = {4: ir.FloatType(), 8: ir.DoubleType()}


def _arithmetic(on_floats: str, on_integers: str) -> Callable[["Lanes", Operand], "Lanes"]:
    def operate(x: "Lanes", y: Operand) -> "Lanes":
        instruction = on_integers if isinstance(x.element, ir.IntType) else on_floats
        return x.emit(instruction, x.like(y).value)

    return operate


class Lanes:
    """One float or integer in the code being built, or a vector of them."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value
        self.count: int = getattr(value.type, "count", 1)
        self.element = getattr(value.type, "element", value.type)

    __add__ = _arithmetic("fadd", "add")
    __sub__ = _arithmetic("fsub", "sub")
    __mul__ = _arithmetic("fmul", "mul")
    __truediv__ = _arithmetic("fdiv", "udiv")

    def __and__(self, other: Operand) -> "Lanes":
        return self.emit("and_", self.like(other).value)

    def __or__(self, other: Operand) -> "Lanes":
        return self.emit("or_", self.like(other).value)

    def __xor__(self, other: Operand) -> "Lanes":
        return self.emit("xor", self.like(other).value)

    def __lshift__(self, places: int) -> "Lanes":
        return self.emit("shl", self.like(places).value)

    def __rshift__(self, places: int) -> "Lanes":
        return self.emit("lshr", self.like(places).value)

    def __lt__(self, other: Operand) -> "Lanes":
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> "Lanes":
        return self._compare(">", other)

    def __neg__(self) -> "Lanes":
        return self.emit("fneg")

    def __abs__(self) -> "Lanes":
        return self.call("fabs")

    @property
    def itemsize(self) -> int:
        if isinstance(self.element, ir.IntType):
            return int(self.element.width) // 8
        return 4 if self.element == _FLOATS[4] else 8

    def emit(self, instruction: str, *others: Any, **options: Any) -> "Lanes":
        build = getattr(self.builder, instruction)
        return Lanes(self.builder, build(self.value, *others, **options))

    def like(self, other: Operand) -> "Lanes":
        """A constant in this type, or a scalar repeated in each lane."""
        if not isinstance(other, Lanes):
            other = Lanes(self.builder, self.element(other))
        return other.repeated(self.count)

    def repeated(self, count: int) -> "Lanes":
        if self.count == count:
            return self
        empty = Lanes(self.builder, ir.VectorType(self.element, count)(None))
        return empty.emit("insert_element", self.value, _LANE_INDEX(0)).shuffled([0] * count)

    def call(self, name: str, *others: Operand) -> "Lanes":
        """One of LLVM's float intrinsics."""
        values = [self.value, *(self.like(other).value for other in others)]
        suffix = f"v{self.count}" * (self.count > 1) + f"f{8 * self.itemsize}"
        function = declared(self.builder, f"llvm.{name}.{suffix}", self.value.type, len(values))
        return Lanes(self.builder, self.builder.call(function, values))

    def multiply_add(self, factor: Operand, term: Operand) -> "Lanes":
        """Fused where the processor can."""
        return self.call("fmuladd", factor, term)

    def unless(self, condition: "Lanes", other: Operand) -> "Lanes":
        return condition.emit("select", self.like(other).value, self.value)

    def at_least(self, bound: Operand) -> "Lanes":
        """As in `at_most`, a NaN in `self` is kept and a NaN in `bound` is ignored."""
        return self.unless(self < bound, bound)

    def at_most(self, bound: Operand) -> "Lanes":
        return self.unless(self > bound, bound)

    def bits(self) -> "Lanes":
        return self.cast("bitcast", ir.IntType(8 * self.itemsize))

    def from_bits(self) -> "Lanes":
        return self.cast("bitcast", _FLOATS[self.itemsize])

    def resized(self, itemsize: int) -> "Lanes":
        return self.cast("fpext" if itemsize > self.itemsize else "fptrunc", _FLOATS[itemsize])

    def folded(self, combine: Callable[["Lanes", "Lanes"], "Lanes"]) -> "Lanes":
        """The lanes combined into a scalar, by halves."""
        return self if self.count == 1 else combine(*self.alternate()).folded(combine)

    def alternate(self) -> tuple["Lanes", ...]:
        """The even lanes, and the odd ones."""
        if self.count == 2:
            return tuple(self.emit("extract_element", _LANE_INDEX(lane)) for lane in (0, 1))
        return tuple(self.shuffled(range(first, self.count, 2)) for first in (0, 1))

    def shuffled(self, lanes: Sequence[int]) -> "Lanes":
        mask = ir.VectorType(_LANE_INDEX, len(lanes))(list(lanes))
        return self.emit("shuffle_vector", self.value, mask)

    def cast(self, instruction: str, element: Any) -> "Lanes":
        """Each lane as the LLVM type `element`."""
        if self.element == element:
            return self
        kind = element if self.count == 1 else ir.VectorType(element, self.count)
        return self.emit(instruction, kind)

    def _compare(self, relation: str, other: Operand) -> "Lanes":
        is_integer = isinstance(self.element, ir.IntType)
        compare = self.builder.icmp_signed if is_integer else self.builder.fcmp_ordered
        return Lanes(self.builder, compare(relation, self.value, self.like(other).value))


def polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Highest power first. A long one runs as two chains, so that neither waits for the other."""
    if len(coefficients) > 7 and len(coefficients) % 2:
        return _horner(x * x, coefficients[1::2]).multiply_add(x, _horner(x * x, coefficients[::2]))
    if len(coefficients) > 7:
        return _horner(x * x, coefficients[::2]).multiply_add(x, _horner(x * x, coefficients[1::2]))
    return _horner(x, coefficients)


def _horner(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total.multiply_add(x, coefficient)
    return total


def declared(builder: Any, name: str, kind: Any, count: int) -> Any:
    """An external function from `count` values of one type to that type."""
    module = builder.module
    return module.globals.get(name) or ir.Function(
        module, ir.FunctionType(kind, [kind] * count), name
    )
