"""Finds the storages that only some queued ops still refer to.

Storage is freed by reference counting, so the counts already say who holds it. An error can go one
way only: a passing reference from a frame or a debugger makes a storage look held, and it is then
stored as usual. One that looks unheld can never be reached again.
"""

import sys
from collections.abc import Iterable

from tensact.backends.fusion.groups import Queued
from tensact.tensors.storage import Storage, View


def unheld_ids(ops: Iterable[Queued]) -> set[int]:
    """The ids of the storages that would be freed with these ops: no handle, view or op is left."""
    own = _own_references(ops)
    # One call, so no other thread runs in between. The control shows what counting itself adds.
    control, *counts = map(sys.getrefcount, own)
    others = {id(ref): n - control - own[ref] for ref, n in zip([*own][1:], counts, strict=True)}
    for ref in own:
        if type(ref) is View and not others[id(ref)]:
            others[id(ref.storage)] -= 1
    return {id(ref) for ref in own if type(ref) is Storage and not others[id(ref)]}


def _own_references(ops: Iterable[Queued]) -> dict[object, int]:
    own: dict[object, int] = {object(): 0}
    for op in ops:
        for ref in (*op.operands, op.target):
            if type(ref) is View:
                own.setdefault(ref.storage, 0)
            elif type(ref) is not Storage:
                continue
            own[ref] = own.get(ref, 0) + 1
    return own
