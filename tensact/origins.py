"""Debug mode: each op notes the line of the user's code that sent it, for its error to name."""

import sys
import sysconfig
import weakref
from functools import cache
from types import FrameType
from typing import Any

from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import Call, Compute, ComputeSeveral, RunProgram
from tensact.tensors.plan import sent_from


def note_origins(mailbox: Mailbox) -> None:
    """This replaces `send` on one mailbox, so no other session's ops pay for it."""
    owner = weakref.ref(mailbox)

    def send(message: Any, cost: int, in_turn: bool = False) -> int:
        if isinstance(message, Compute | ComputeSeveral):
            message.plan = sent_from(message.plan, _users_line(sys._getframe()))
        elif isinstance(message, Call | RunProgram):
            message.origin = _users_line(sys._getframe())
        target = owner()
        assert target is not None
        return type(target).send(target, message, cost, in_turn)

    mailbox.send = send  # type: ignore[method-assign]


@cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _users_line(frame: FrameType | None) -> str:
    """The innermost line outside installed libraries; or, for an installed app, outside ours."""
    lines = []
    while frame is not None:
        code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("tensact", "numpy"):
            lines.append(f'"{code.co_filename}", line {frame.f_lineno}, in {code.co_name}')
            if not code.co_filename.startswith((*_library_folders(), "<frozen")):
                return lines[-1]
        frame = frame.f_back
    return lines[0] if lines else "Tensact itself"
