"""Finds in a function's bytecode how it reads and writes variables, attributes and items.

Places go by name alone, since bytecode does not say whose attribute it means.
"""

import dis
from collections import Counter
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

_VARIABLES = {"LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}
_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"}
_UNRELATED = {"EXTENDED_ARG", "PUSH_NULL"}
_METHODS = dict.fromkeys(("add", "append", "appendleft", "clear", "extend", "fill", "insert"), "wm")
_METHODS |= dict.fromkeys(("reverse", "rotate", "sort"), "wm")
_METHODS |= dict.fromkeys(("pop", "popleft"), "wmu")


class Place(NamedTuple):
    """A variable or attribute with all its items, or else any item that has this key."""

    name: object
    is_key: bool = False


class _Access(NamedTuple):
    place: Place
    line: int
    # "r" reads, "w" writes, "m" does so by a method, and "u" uses what it has read.
    how: str


class Places(NamedTuple):
    written: frozenset[Place] = frozenset()
    # Read and written by one line.
    updated: frozenset[Place] = frozenset()
    # Read for more than their own update. A count of calls is not among them.
    used: frozenset[Place] = frozenset()
    # Written otherwise than by taking an item out.
    filled: frozenset[Place] = frozenset()


@lru_cache(maxsize=4096)
def places_in(code: CodeType) -> Places:
    """Those of `code`, and of the functions that it defines."""
    steps = _steps_of(code)
    stores = Counter(_line_of(step) for step in steps if step.opname.startswith("STORE_"))
    reads, writes = Counter[tuple[Place, int]](), Counter[tuple[Place, int]]()  # By line.
    used, filled, by_method = set(), set(), Counter[tuple[Place, int]]()
    for place, line, how in _accesses(steps):
        if "r" in how:
            reads[place, line] += 1
        if "w" in how:
            writes[place, line] += 1
            by_method[place, line] += "m" in how
        if "u" in how:
            used.add(place)
        elif "w" in how:
            filled.add(place)
    for (place, line), count in reads.items():
        if count > writes[place, line] - by_method[place, line] or stores[line] > 1:
            used.add(place)
    written, updated = ({place for place, _ in each} for each in (writes, writes & reads))
    own = Places(*map(frozenset, (written, updated, used, filled)))
    return joined([own, *map(places_in, _inner(code))])


def joined(several: list[Places]) -> Places:
    return Places(*(frozenset().union(*each) for each in zip(*several, strict=True)))


@lru_cache(maxsize=4096)
def dotted_names_in(code: CodeType) -> frozenset[tuple[str, ...]]:
    """As `np.random.rand`: a variable that is not local, and the attributes that follow it."""
    steps, found = _steps_of(code), set()
    for at, step in enumerate(steps):
        if step.opname in _VARIABLES:
            following = takewhile(lambda x: x.opname in _ATTRIBUTES, steps[at + 1 : at + 8])
            found.add((step.argval, *(each.argval for each in following)))
    return frozenset(found).union(*map(dotted_names_in, _inner(code)))


@lru_cache(maxsize=4096)
def imports_in(code: CodeType) -> tuple[str, ...]:
    return tuple(step.argval for step in _steps_of(code) if step.opname == "IMPORT_NAME")


def _steps_of(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _UNRELATED]


def _inner(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def _line_of(step: dis.Instruction) -> int:
    return (step.positions and step.positions.lineno) or 0


def _accesses(steps: list[dis.Instruction]) -> list[_Access]:
    found: list[_Access] = []
    # By where its expression starts, the last name read: that of `a.b[i][j]` starts at `a`.
    last_read: dict[object, int] = {}
    names = {step.argval for step in steps if step.opname in _VARIABLES}
    for at, step in enumerate(steps):
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        how = _METHODS.get(step.argval) if step.opname in _ATTRIBUTES else None
        if step.opname == "STORE_SUBSCR":
            how = "rw" if steps[at - 1].opname == "SWAP" else "w"  # The first, as in `a[i] += 1`.
        if how is not None and start in last_read:
            found[last_read[start]] = found[last_read[start]]._replace(how=how)
        elif step.opname in _STORES:
            found.append(_Access(Place(step.argval), _line_of(step), "w"))
        elif step.opname.startswith("LOAD_FAST"):  # It may be named after what it was given.
            last_read[start] = len(found)
            name = step.argval if type(step.argval) is str else step.argval[0]
            found.append(_Access(Place(name), _line_of(step), ""))
        elif step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr.split():
            continue  # A call of `optimizer.step` is no use of a count named `step`.
        elif step.opname in _VARIABLES or step.opname in _ATTRIBUTES:
            last_read[start] = len(found)
            found.append(_Access(Place(step.argval), _line_of(step), "r"))
        elif step.opname == "LOAD_CONST" and type(step.argval) is str:
            how = {"STORE_SUBSCR": "w", "COPY": "rw"}.get(steps[at + 1].opname, "r")
            found.append(_Access(Place(step.argval, is_key=True), _line_of(step), how))
            if "hasattr" in names or "getattr" in names:
                found.append(_Access(Place(step.argval), _line_of(step), "u"))
    return found
