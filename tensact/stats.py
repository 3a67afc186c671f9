"""Frozen snapshots of what the runtime is doing. Taking one never waits for a session."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

from tensact.actors.observing.latency import Latency, percentiles
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.supervision.supervisor import DeviceSlot
from tensact.stats_table import as_html, as_text


@dataclass(frozen=True)
class _Work:
    """What a session reports, and a device for its open sessions together."""

    name: str
    pending_ops: int
    pending_bytes: int
    completed_ops: int
    live_tensors: int
    live_bytes: int
    list_picks: int
    strided_picks: int
    conversions_to_list: int
    conversions_to_strided: int
    contraction_plan_hits: int
    contraction_plan_misses: int
    # Loops that each stood for several ops, and the ops that ran in them.
    fused_loops: int
    fused_ops: int
    # None until an op is complete.
    latency: Latency | None


_SUMMED = [field.name for field in fields(_Work) if field.type is int]


@dataclass(frozen=True)
class SessionStats(_Work):
    pass


@dataclass(frozen=True)
class DeviceStats(_Work):
    """Its `live_bytes` count once each the frozen buffers that its sessions share."""

    alive: bool
    restarts: int
    sessions: tuple[SessionStats, ...]


@dataclass(frozen=True, repr=False)
class RuntimeStats:
    """Prints as a table, also in a notebook."""

    devices: tuple[DeviceStats, ...]

    @property
    def sessions(self) -> tuple[SessionStats, ...]:
        """The open sessions of all devices."""
        return tuple(session for device in self.devices for session in device.sessions)

    def __repr__(self) -> str:
        return as_text(self.devices)

    def _repr_html_(self) -> str:
        return as_html(self.devices)


def collect(slots: Iterable[DeviceSlot]) -> RuntimeStats:
    return RuntimeStats(tuple(_of_device(slot) for slot in slots if not slot.is_closed))


def _of_device(slot: DeviceSlot) -> DeviceStats:
    address = slot.address
    mailboxes = [child for child in address.children if isinstance(child, Mailbox)]
    mailboxes = [mailbox for mailbox in mailboxes if mailbox.dead is None]
    sessions = tuple(map(_of_session, mailboxes))
    totals = {name: sum(getattr(session, name) for session in sessions) for name in _SUMMED}
    return DeviceStats(
        name=slot.name,
        **totals | {"live_bytes": slot.memory.nbytes},
        latency=percentiles(x for mailbox in mailboxes for x in mailbox.stopwatch.samples()),
        alive=address.dead is None,
        restarts=slot.restarts,
        sessions=sessions,
    )


def _of_session(mailbox: Mailbox) -> SessionStats:
    done_ops, done_bytes, tally = mailbox.done_ops, mailbox.done_bytes, mailbox.tally
    hits, misses = tally.contraction_counts()
    return SessionStats(
        name=mailbox.name,
        pending_ops=mailbox.sent_ops - done_ops,
        pending_bytes=mailbox.sent_bytes - done_bytes,
        completed_ops=done_ops,
        live_tensors=len(mailbox.memory.own),
        live_bytes=mailbox.memory.own.nbytes,
        list_picks=tally.picks[1],
        strided_picks=tally.picks[0],
        conversions_to_list=tally.to_list,
        conversions_to_strided=tally.to_strided,
        contraction_plan_hits=hits,
        contraction_plan_misses=misses,
        fused_loops=tally.fused_loops,
        fused_ops=tally.fused_ops,
        latency=percentiles(mailbox.stopwatch.samples()),
    )
