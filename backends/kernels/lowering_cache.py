"""Caches the loops of traced expressions, so a repeated `foreach` is traced but not lowered."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tensact.backends.kernels.lowering import Lowered, Lowering, Write, reachable
from tensact.backends.loops.expression import LoopCall
from tensact.backends.loops.traced import Applied, Axis, Constant, Element, Place, Traced
from tensact.tensors.dtypes import KINDS
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.layout import Layout
from tensact.tensors.spec import Shape
from tensact.tensors.storage import Storage

_MAX_TEMPLATES = 256


class _Template(NamedTuple):
    """Loops with no tensor: an array is (a storage's number, a layout), a constant `_NumberOf`."""

    loops: list[Lowered]
    covered: list[Layout | None]


class _NumberOf(NamedTuple):
    node: int


# Shared by all sessions. Each access is one dict operation, so it needs no lock.
_templates: dict[Hashable, _Template] = {}


def lower(
    owner: object,
    shape: Shape,
    writes: Sequence[Write],
    own_writes: Sequence[Write],
    array_of: Callable[[Storage, Layout], Any],
) -> tuple[list[Lowered], list[Layout | None]]:
    """The loops that do `writes`, and the elements that each of `own_writes` covers.

    `owner` is the expression's token, and `array_of` gives the back end's array for a view.
    """
    roots = [x for write in (*writes, *own_writes) for x in (write.value, *write.indices)]
    nodes: list[Any] = reachable(roots, lambda node: node.operands)
    positions = {node.serial: at for at, node in enumerate(nodes)}
    numbers: dict[Storage, int] = {}

    def located(place: Place) -> Hashable:
        number = numbers.setdefault(place.storage, len(numbers))
        return place.argument, number, place.layout

    def form(node: Traced) -> Hashable:
        if isinstance(node, Applied):
            return node.plan, *[positions[x.serial] for x in node.operands]
        if isinstance(node, Constant):  # Only integers and bools can decide an index.
            return node.dtype, node.number if KINDS[node.dtype] in "biu" else None
        assert isinstance(node, Axis | Element)
        if node.owner is not owner:
            raise InvalidArgument("foreach: a traced value was kept from another foreach")
        if isinstance(node, Axis):
            return node.axis
        return located(node.place), node.dtype, *[positions[x.serial] for x in node.operands]

    def stores(listed: Sequence[Write]) -> Hashable:
        return tuple(
            (located(place), *[positions[x.serial] for x in (value, *indices)])
            for place, indices, value in listed
        )

    key = shape, tuple(map(form, nodes)), stores(writes), stores(own_writes)
    template = _templates.get(key)
    if template is None:
        lowering = Lowering(nodes, shape, writes, own_writes)
        loops = lowering.loops(
            lambda storage, layout: (numbers[storage], layout),
            lambda constant: _NumberOf(positions[constant.serial]),
        )
        if len(_templates) >= _MAX_TEMPLATES:
            _templates.clear()
        covered = [lowering.visited(place, indices) for place, indices, _ in own_writes]
        template = _templates[key] = _Template(loops, covered)
    storages = list(numbers)

    def filled(call: Any) -> LoopCall:
        arrays = [array_of(storages[number], layout) for number, layout in call.arrays]
        scalars = [nodes[x.node].number if type(x) is _NumberOf else x for x in call.scalars]
        return LoopCall(call.loop, call.shape, arrays, scalars)

    return [Lowered(filled(call), faults) for call, faults in template.loops], template.covered
