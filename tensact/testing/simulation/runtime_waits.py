"""What a frame of the runtime shows of the wait that it is in."""

from types import FrameType

from tensact.actors.core.address import Address
from tensact.actors.core.futures import Future
from tensact.actors.core.replies import Waiter
from tensact.actors.hosting.calls import ProxyAddress
from tensact.actors.session.mailbox import Mailbox
from tensact.testing.counts import counted
from tensact.testing.simulation.scheduler import Task
from tensact.testing.stress.hangs import call_facts

IDLE = "is idle"


def runtime_wait(frame: FrameType) -> str | None:
    name, owner = frame.f_code.co_name, frame.f_locals.get("self")
    if isinstance(owner, Task) and name == "join":
        return f"waits for {owner.name.removeprefix('tensact-')} to end"
    if isinstance(owner, Waiter):
        return f"waits for the answer to {owner.what}"
    if isinstance(owner, Mailbox) and name == "wait_for_room":
        return f"waits for room in {owner.name}"
    if isinstance(owner, Future):
        return "waits for a future"
    if isinstance(address := getattr(owner, "address", None), Address):
        return _state(address)
    return None


def _state(address: Address) -> str:
    if isinstance(address, ProxyAddress):
        return "; ".join(call_facts(address)) or IDLE
    if not isinstance(address, Mailbox):
        return IDLE
    pending = address.sent_ops - address.done_ops
    if address.backlog:
        return (
            f"is parked on a transfer, with {pending} of {counted(address.max_ops, 'op')} pending"
        )
    return f"is idle, yet counts {counted(pending, 'op')} as pending" if pending else IDLE
