"""Loops and branches in generated code.

No optimiser runs on that code, so what a loop updates is kept in registers here, by phi nodes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from tensact.backends.cpu.generator.lane_values import INT64, compare
from tensact.backends.cpu.generator.lanes import Lanes, Operand


class Carried(dict[str, Lanes]):
    """Named values that keep what a loop's body last gave them."""

    def __init__(self, builder: Any, **values: Lanes) -> None:
        super().__init__(values)
        self._builder = builder

    @contextmanager
    def repeat(self, goes_on: Callable[[], Lanes]) -> Iterator[None]:
        """A while loop around the caller's body. Names that the body adds end with it."""
        builder, before = self._builder, self._builder.block
        head, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        phis = {name: Lanes(builder, builder.phi(x.value.type)) for name, x in self.items()}
        for name, phi in phis.items():
            phi.value.add_incoming(self[name].value, before)
        self.update(phis)
        builder.cbranch(goes_on().value, body, after)
        builder.position_at_end(body)
        yield
        for name, phi in phis.items():
            phi.value.add_incoming(self[name].value, builder.block)
        builder.branch(head)
        builder.position_at_end(after)
        self.clear()
        self.update(phis)

    @contextmanager
    def count(self, start: Operand, stop: Lanes, stride: Operand = 1) -> Iterator[Lanes]:
        """A loop over range(start, stop, stride)."""
        name = f"index {len(self)}"
        self[name] = stop.like(start)
        with self.repeat(lambda: self[name] < stop):
            index = self[name]
            yield index
            self[name] = index + stride
        del self[name]


def any_lane(condition: Lanes) -> Lanes:
    if condition.count == 1:
        return condition
    return compare(condition.emit("bitcast", ir.IntType(condition.count)), "!=", 0, "u")


def chosen(
    cases: Sequence[tuple[Lanes, Callable[[], Lanes]]], otherwise: Callable[[], Lanes]
) -> Lanes:
    """Computes only the value of the first case whose scalar condition holds."""
    builder = cases[0][0].builder
    after, arrivals = builder.append_basic_block(), []

    def arrive(compute: Callable[[], Lanes]) -> None:
        arrivals.append((compute().value, builder.block))
        builder.branch(after)

    for condition, compute in cases:
        taken, passed = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(condition.value, taken, passed)
        builder.position_at_end(taken)
        arrive(compute)
        builder.position_at_end(passed)
    arrive(otherwise)
    builder.position_at_end(after)
    phi = builder.phi(arrivals[0][0].type)
    for value, block in arrivals:
        phi.add_incoming(value, block)
    return Lanes(builder, phi)


def each_lane(scalar: Callable[..., Any], *arguments: Lanes) -> Lanes:
    """`scalar`, from LLVM values to one of their type, in a loop over the lanes."""
    builder, first = arguments[0].builder, arguments[0]
    if first.count == 1:
        return Lanes(builder, scalar(*(x.value for x in arguments)))
    with builder.goto_block(builder.function.entry_basic_block):
        slots = [builder.alloca(x.value.type) for x in arguments]
    for slot, x in zip(slots, arguments, strict=True):
        builder.store(x.value, slot)
    rows = [builder.bitcast(slot, first.element.as_pointer()) for slot in slots]
    with Carried(builder).count(0, Lanes(builder, INT64(first.count))) as lane:
        places = [builder.gep(row, [lane.value]) for row in rows]
        builder.store(scalar(*map(builder.load, places)), places[0])
    return Lanes(builder, builder.load(slots[0]))
