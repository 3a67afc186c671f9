"""Finds, in a function's bytecode, the places whose value one call may leave for the next."""

import dis
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_NAMED_READS = {"LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"}
_NAMED_WRITES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"}
_LOOKUP = "BINARY_OP", "[]"  # From Python 3.14.


class Place(NamedTuple):
    """A variable or attribute `name`, any item of a container `name`, or any item `["name"]`."""

    kind: str
    name: object


class Places(NamedTuple):
    # Those that are read and then written.
    carried: frozenset[Place]
    # Those that are read for more than their own update. A count of calls is not among them.
    used: frozenset[Place]


@lru_cache(maxsize=4096)
def places_in(code: CodeType) -> Places:
    """Those of `code`, and of the functions that it defines."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    stores = Counter(_line_of(step) for step in steps if step.opname.startswith("STORE_"))
    reads, writes = defaultdict[Place, set[int]](set), defaultdict[Place, set[int]](set)
    read_first = set()
    for place, line, is_write in _accesses(steps):
        (writes if is_write else reads)[place].add(line)
        if place not in writes:
            read_first.add(place)
    used = {
        place
        for place, lines in reads.items()
        if any(line not in writes.get(place, ()) or stores[line] > 1 for line in lines)
    }
    inner = [places_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return Places(
        frozenset(read_first & writes.keys()).union(*(each.carried for each in inner)),
        frozenset(used).union(*(each.used for each in inner)),
    )


def _line_of(step: dis.Instruction) -> int:
    return (step.positions and step.positions.lineno) or 0


def _accesses(steps: list[dis.Instruction]) -> Iterator[tuple[Place, int, bool]]:
    """In order: each place, its line, and whether it is written there."""
    for at, step in enumerate(steps):
        line = _line_of(step)
        if step.opname in _NAMED_READS or step.opname in _NAMED_WRITES:
            yield Place("name", step.argval), line, step.opname in _NAMED_WRITES
        elif is_writes := _subscripts(steps[at : at + 2]):
            container, key = steps[at - 2], steps[at - 1]
            is_text = key.opname == "LOAD_CONST" and type(key.argval) is str
            if is_text or container.opname in _NAMED_READS:
                place = Place("key", key.argval) if is_text else Place("items", container.argval)
                yield from ((place, line, is_write) for is_write in is_writes)


def _subscripts(steps: list[dis.Instruction]) -> tuple[bool, ...]:
    """For each access to an item that starts with these steps, whether it is a write."""
    if [(step.opname, step.arg) for step in steps] == [("COPY", 2)] * 2:  # As in `a[i] += 1`.
        return False, True
    if steps[0].opname == "BINARY_SUBSCR" or (steps[0].opname, steps[0].argrepr) == _LOOKUP:
        return (False,)
    return (True,) if steps[0].opname == "STORE_SUBSCR" else ()
