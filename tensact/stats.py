"""Frozen snapshots of what the runtime is doing, and their table. Taking one never waits."""

import html
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensact.actors.observing.latency import Latency, percentiles
from tensact.actors.session.counters import counts_of
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.supervision.supervisor import DeviceSlot


@dataclass(frozen=True)
class _Work:
    """What a session reports, and a device for its sessions together."""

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


_SUMMED = ("pending_ops", "pending_bytes", "live_tensors")


@dataclass(frozen=True)
class SessionStats(_Work):
    pass


@dataclass(frozen=True)
class ActorStats:
    """What a hosted actor reports."""

    name: str
    ready: bool
    pending_calls: int
    completed_calls: int
    failed_calls: int
    restarts: int
    # By the name of each method that has completed a call.
    latency: Mapping[str, Latency] = field(hash=False)


@dataclass(frozen=True)
class DeviceStats(_Work):
    """Its counters include sessions that have ended, and its other figures only the open ones.

    Its `live_bytes` count once each the frozen buffers that its sessions share.
    """

    alive: bool
    ready: bool
    restarts: int
    sessions: tuple[SessionStats, ...]
    actors: tuple[ActorStats, ...]


@dataclass(frozen=True, repr=False)
class RuntimeStats:
    """Prints as a table, also in a notebook."""

    devices: tuple[DeviceStats, ...]

    @property
    def sessions(self) -> tuple[SessionStats, ...]:
        """The open sessions of all devices."""
        return tuple(session for device in self.devices for session in device.sessions)

    def __repr__(self) -> str:
        return _as_text(self.devices)

    def _repr_html_(self) -> str:
        return _as_html(self.devices)


def collect(slots: Iterable[DeviceSlot]) -> RuntimeStats:
    return RuntimeStats(tuple(_of_device(slot) for slot in slots if not slot.is_closed))


def _of_device(slot: DeviceSlot) -> DeviceStats:
    address = slot.address
    mailboxes = [child for child in address.children if isinstance(child, Mailbox)]
    mailboxes = [mailbox for mailbox in mailboxes if mailbox.dead is None]
    sessions = tuple(map(_of_session, mailboxes))
    gauges = {name: sum(getattr(session, name) for session in sessions) for name in _SUMMED}
    return DeviceStats(
        name=slot.name,
        **gauges,
        **address.counters.total()._asdict(),
        live_bytes=slot.memory.nbytes,
        latency=percentiles(x for mailbox in mailboxes for x in mailbox.stopwatch.samples()),
        alive=address.dead is None,
        ready=slot.is_ready,
        restarts=slot.restarts,
        sessions=sessions,
        actors=tuple(map(_of_actor, list(slot.hosted))),
    )


def _of_session(mailbox: Mailbox) -> SessionStats:
    done_bytes, counts = mailbox.done_bytes, counts_of(mailbox)
    return SessionStats(
        name=mailbox.name,
        pending_ops=mailbox.sent_ops - counts.completed_ops,
        pending_bytes=mailbox.sent_bytes - done_bytes,
        live_tensors=len(mailbox.memory.own),
        live_bytes=mailbox.memory.own.nbytes,
        latency=percentiles(mailbox.stopwatch.samples()),
        **counts._asdict(),
    )


def _of_actor(actor: Any) -> ActorStats:
    timed = {method: percentiles(samples) for method, samples in actor.latencies().items()}
    return ActorStats(
        name=actor.name,
        ready=actor.is_ready,
        pending_calls=actor.pending_calls,
        completed_calls=actor.completed_calls,
        failed_calls=actor.failed_calls,
        restarts=actor.restarts,
        latency={method: latency for method, latency in timed.items() if latency is not None},
    )


_HEADINGS = (
    "name",
    "queued",
    "done",
    "live",
    "p50",
    "p90",
    "p99",
    "list/strided",
    "fused ops/loops",
    "restarts",
)


def _as_text(devices: Iterable[DeviceStats]) -> str:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for depth, (name, *cells) in _rows(devices):
        shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)
        rows.append(("  " * depth + shown, *cells))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    )


def _as_html(devices: Iterable[DeviceStats]) -> str:
    lines = ["<table>", f"<thead><tr>{_tagged('th', _HEADINGS)}</tr></thead>", "<tbody>"]
    for depth, (name, *cells) in _rows(devices):
        style = f"padding-left: {2 * depth}em" if depth else "font-weight: bold"
        first = f'<td style="text-align: left; {style}">{html.escape(name)}</td>'
        lines.append(f"<tr>{first}{_tagged('td', cells)}</tr>")
    return "\n".join([*lines, "</tbody>", "</table>"])


def _tagged(tag: str, cells: Iterable[str]) -> str:
    return "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)


def _rows(devices: Iterable[DeviceStats]) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each with its depth: a device, its sessions and actors, and an actor's methods."""
    for device in devices:
        state = " (down)" if not device.alive else "" if device.ready else " (not ready)"
        yield 0, (device.name + state, *_cells(device), str(device.restarts))
        for session in device.sessions:
            yield 1, (session.name.removeprefix(f"{device.name}/"), *_cells(session), "")
        for actor in device.actors:
            yield 1, _actor_row(actor, actor.name.removeprefix(f"{device.name}/"))
            for method, latency in actor.latency.items():
                yield 2, (f"{method}()", "", "", "", *_times(latency), "", "", "")


def _actor_row(actor: ActorStats, name: str) -> tuple[str, ...]:
    name += " (actor)" if actor.ready else " (actor, not ready)"
    failed = f" ({actor.failed_calls:,} failed)" if actor.failed_calls else ""
    calls = f"{actor.pending_calls:,}", f"{actor.completed_calls:,}{failed}"
    return name, *calls, *[""] * 6, str(actor.restarts)


def _times(latency: Latency | None) -> Iterable[str]:
    return map(_duration, (latency.p50, latency.p90, latency.p99)) if latency else "---"


def _cells(stats: _Work) -> tuple[str, ...]:
    return (
        f"{stats.pending_ops:,} ({_size(stats.pending_bytes)})" if stats.pending_ops else "0",
        f"{stats.completed_ops:,}",
        _size(stats.live_bytes),
        *_times(stats.latency),
        f"{stats.list_picks:,}/{stats.strided_picks:,}",
        f"{stats.fused_ops:,}/{stats.fused_loops:,}",
    )


def _size(nbytes: int) -> str:
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.1f} {unit}"
    return f"{nbytes} B"


def _duration(seconds: float) -> str:
    """In ASCII, which every terminal can print."""
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
