"""Says which actor waits for what. It only reads, takes no lock and asks no actor anything."""

import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from tensact.actors.core.address import WAKE, Address
from tensact.actors.hosting.calls import ProxyAddress
from tensact.actors.hosting.hosted_actor import HostedAddress
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import Receive
from tensact.runtime import Runtime, supervisor_of
from tensact.tensors.plan import Plan
from tensact.testing.counts import counted

_STACK_DEPTH = 3
_CLIENT_STACK_DEPTH = 8
# Where an actor waits for its next message.
_IDLE = (
    "Actor.run",
    "Supervisor.run",
    "SessionActor._handle_messages",
    "SessionProxy.run",
    "ActorProxy.run",
    "HostedActor._take_messages",
)


def describe_waits(rt: Runtime) -> list[str]:
    """A line for each actor with something unfinished, or else one that says that there is none."""
    addresses = list(supervisor_of(rt).tree())
    lines = []
    for address in addresses:
        facts = list(_facts(address, addresses))
        if facts:
            lines.append(f"{address.name}: {'; '.join([*facts, *_whereabouts(address)])}")
    return lines or ["every actor is idle, with nothing queued"]


def _facts(address: Address, everyone: list[Address]) -> Iterator[str]:
    if address.dead is not None:
        yield f"stopped ({address.dead.error}), but has not ended"
        return
    if getattr(address, "pid", 0) is None:
        yield "waits for its worker to start"
    if isinstance(address, Mailbox):
        yield from _session_facts(address, everyone)
    elif isinstance(address, ProxyAddress):
        yield from call_facts(address)
    elif isinstance(address, HostedAddress):
        if _whereabouts(address):
            yield "running a method" if address.is_built else "running its factory"
        if calls := address.queued_calls():
            yield f"{counted(calls, 'call')} queued"
    if queued := address.inbox.qsize():
        yield f"{queued} unread in its inbox"


def call_facts(proxy: ProxyAddress) -> Iterator[str]:
    if proxy.ready is None:
        yield "waits for its object to be built"
    calls = list(proxy.unanswered.values())
    if sent := [call.name for call in calls if call.number in proxy.handed_over]:
        yield f"awaits answers to {_tally(sent)}"
    if kept := [call.name for call in calls if call.number not in proxy.handed_over]:
        yield f"holds back {_tally(kept)}"
    if proxy.lent_for is not None:
        yield "a caller is writing to its line"


def _session_facts(mailbox: Mailbox, everyone: list[Address]) -> Iterator[str]:
    if (running := _running(mailbox)) is not None:
        yield f"running {running}"
    backlog = list(mailbox.backlog)
    if backlog and isinstance(backlog[0], Receive):
        transfer = backlog[0].transfer
        state = f"from {transfer.source}" + ", which has arrived" * bool(transfer.arrived)
        yield f"parked on a transfer of {transfer.spec} {state}, with {len(backlog) - 1} behind it"
    elif backlog:
        yield f"holds back {_tally(backlog)}"
    if awaited := [each.message for each in list(getattr(mailbox, "awaited", {}).values())]:
        pid = next((getattr(a, "pid", None) for a in everyone if mailbox in a.children), None)
        yield f"awaits answers to {_tally(awaited)} from its worker, process {pid}"
    if getattr(getattr(mailbox, "line", None), "unfinished", None):
        yield "a caller's packet is not yet wholly on its line"
    if taken := list(getattr(mailbox, "taken", ())):
        yield f"a caller has taken {_tally(taken)} for its line"
    if mailbox.owed:
        yield f"{counted(len(mailbox.owed), 'answer')} waiting for its GPU stream"
    ops, nbytes = mailbox.sent_ops - mailbox.done_ops, mailbox.sent_bytes - mailbox.done_bytes
    if ops or nbytes:
        max_ops, max_bytes = counted(mailbox.max_ops, "op"), counted(mailbox.max_bytes, "byte")
        yield f"{ops:,} of {max_ops} and {nbytes:,} of {max_bytes} pending"
    if mailbox.blocked:
        yield f"{counted(len(mailbox.blocked), 'sender')} blocked for room"
    if mailbox.coroutines_waiting:
        yield f"{counted(mailbox.coroutines_waiting, 'coroutine')} waiting in ready()"


def _running(mailbox: Mailbox) -> str | None:
    """Ordinary ops are too quick to be noted as running, so ask the actor's stack."""
    if (message := mailbox.running) is not None:
        return _named(message)
    frame = _frame(mailbox)
    for each, _ in traceback.walk_stack(frame) if frame is not None else ():
        if "plan" in each.f_code.co_varnames and isinstance(
            plan := each.f_locals.get("plan"), Plan
        ):
            return repr(plan)
    return None


def _frame(address: Address) -> Any:
    return sys._current_frames().get(getattr(address.thread, "ident", None) or 0)


def _whereabouts(address: Address) -> list[str]:
    frame = _frame(address)
    if frame is None or frame.f_code.co_qualname in _IDLE:
        return []
    return [_innermost_calls(frame, _STACK_DEPTH)]


def describe_client(thread: threading.Thread) -> list[str]:
    """Where a thread of the tester's own is. It may be slow, and wait for no actor at all."""
    frame = sys._current_frames().get(thread.ident or 0)
    return [] if frame is None else [f"the client: {_innermost_calls(frame, _CLIENT_STACK_DEPTH)}"]


def _innermost_calls(frame: FrameType, depth: int) -> str:
    calls = traceback.extract_stack(frame, depth)[::-1]
    places = (f"{call.name} ({Path(call.filename).name}:{call.lineno})" for call in calls)
    return f"its thread is in {' < '.join(places)}"


def _named(message: Any) -> str:
    if isinstance(message, str):
        return message
    if message is None or message is WAKE:
        return "ops"
    if hasattr(message, "plan"):
        return repr(message.plan)
    name = type(message).__name__.lower()
    if hasattr(message, "fn"):
        return f"{name}({getattr(message.fn, '__name__', type(message.fn).__name__)})"
    return name


def _tally(messages: Iterable[Any]) -> str:
    counts = Counter(map(_named, messages)).most_common(5)
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in counts)
