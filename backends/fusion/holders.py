"""Finds the storages that only some queued ops still refer to.

Storage is freed by reference counting, so the counts already say who holds it. A mistake is always
on the safe side: a passing reference from a local variable or a debugger makes a storage look held,
and its values are then stored as usual. A storage that looks unheld can never be reached again.
"""

import sys
from collections.abc import Iterable, Sequence

from tensact.backends.fusion.groups import Queued
from tensact.tensors.storage import Ref, Storage, View


def unheld_ids(ops: Iterable[Queued], arguments: Sequence[Ref] = ()) -> set[int]:
    """The ids of the storages that would be freed with these ops: no handle, view or op is left.

    `arguments` are those of a kernel that goes with the ops.
    """
    own = _own_references(ops, arguments)
    # This is one C call, so no other thread runs between two counts. The first key is an object
    # that nobody else holds, whose count shows how many references the counting itself adds.
    control, *counts = map(sys.getrefcount, own)
    others = {id(ref): n - control - own[ref] for ref, n in zip([*own][1:], counts, strict=True)}
    for ref in own:
        if type(ref) is View and not others[id(ref)]:
            others[id(ref.storage)] -= 1
    return {id(ref) for ref in own if type(ref) is Storage and not others[id(ref)]}


def may_free_an_operand(op: Queued) -> bool:
    """A quick test that lets most single ops skip `unheld_ids`. A wrong answer only costs time."""
    for x in op.operands:
        # The op's reference, `x` and the argument; and one more if it is used twice.
        if type(x) is Storage and sys.getrefcount(x) <= 3 + (op.operands[0] is op.operands[-1]):
            return True
    return False


def _own_references(ops: Iterable[Queued], arguments: Sequence[Ref]) -> dict[object, int]:
    own: dict[object, int] = {object(): 0}
    for refs in (arguments, *[(*op.operands, op.target) for op in ops]):
        for ref in refs:
            if type(ref) is View:
                own.setdefault(ref.storage, 0)
            elif type(ref) is not Storage:
                continue
            own[ref] = own.get(ref, 0) + 1
    return own
