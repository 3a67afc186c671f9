"""Lowered traces, kept without their tensors, so that a repeated call is only traced again."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tensact.backends.kernels.lowering import Lowered, Lowering, Write, reachable
from tensact.backends.kernels.traced import Applied, Axis, Constant, Element, Place, Traced
from tensact.backends.loops.expression import LoopCall
from tensact.tensors.dtypes import KINDS
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.layout import Layout
from tensact.tensors.spec import Shape
from tensact.tensors.storage import Storage

_MAX_RECIPES = 256


class _Recipe(NamedTuple):
    """Its arrays are (a storage's number, a layout), and its scalars may be `_NumberOf`."""

    loops: list[Lowered]
    covered: list[Layout | None]


class _NumberOf(NamedTuple):
    node: int


# Shared by all sessions. Each use of it is one atomic step.
_recipes: dict[Hashable, _Recipe] = {}


def lower(
    owner: object,
    shape: Shape,
    writes: Sequence[Write],
    covers: Sequence[Write],
    window: Callable[[Storage, Layout], Any],
) -> tuple[list[Lowered], list[Layout | None]]:
    """The loops that do `writes`, and the elements that each of `covers` stands for.

    `owner` is that of the trace's values, and `window` gives the back end's array for a view.
    """
    roots = [x for write in (*writes, *covers) for x in (write.value, *write.indices)]
    nodes = reachable(roots, lambda node: node.operands)
    places = {node.serial: at for at, node in enumerate(nodes)}
    numbers: dict[Storage, int] = {}

    def located(place: Place) -> Hashable:
        number = numbers.setdefault(place.storage, len(numbers))
        return place.argument, number, place.layout

    def form(node: Traced) -> Hashable:
        if isinstance(node, Applied):
            return node.plan, *[places[x.serial] for x in node.operands]
        if isinstance(node, Constant):  # Only integers and bools can decide an index.
            return node.dtype, node.number if KINDS[node.dtype] in "biu" else None
        assert isinstance(node, Axis | Element)
        if node.owner is not owner:
            raise InvalidArgument("foreach: a traced value was kept from another foreach")
        if isinstance(node, Axis):
            return node.axis
        return located(node.place), node.dtype, *[places[x.serial] for x in node.operands]

    def stores(listed: Sequence[Write]) -> Hashable:
        return tuple(
            (located(place), *[places[x.serial] for x in (value, *indices)])
            for place, indices, value in listed
        )

    key = shape, tuple(map(form, nodes)), stores(writes), stores(covers)
    recipe = _recipes.get(key)
    if recipe is None:
        lowering = Lowering(nodes, shape, writes, covers)
        loops = lowering.loops(
            lambda storage, layout: (numbers[storage], layout),
            lambda constant: _NumberOf(places[constant.serial]),
        )
        if len(_recipes) >= _MAX_RECIPES:
            _recipes.clear()
        covered = [lowering.visited(place, indices) for place, indices, _ in covers]
        recipe = _recipes[key] = _Recipe(loops, covered)
    storages = list(numbers)
    return [_filled(each, nodes, storages, window) for each in recipe.loops], recipe.covered


def _filled(
    lowered: Lowered,
    nodes: Sequence[Any],
    storages: Sequence[Storage],
    window: Callable[[Storage, Layout], Any],
) -> Lowered:
    (loop, shape, views, numbers), faults = lowered
    scalars: Sequence[Any] = numbers
    call = LoopCall(
        loop,
        shape,
        [window(storages[number], layout) for number, layout in views],
        [nodes[x.node].number if type(x) is _NumberOf else x for x in scalars],
    )
    return Lowered(call, faults)
