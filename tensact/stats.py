"""Frozen snapshots of what the runtime is doing, and their table. Taking one never waits."""

import html
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields

from tensact.actors.observing.latency import Latency, percentiles
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.supervision.supervisor import DeviceSlot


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
    for is_device, (name, *cells) in _rows(devices):
        shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)
        rows.append((shown if is_device else f"  {shown}", *cells))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    )


def _as_html(devices: Iterable[DeviceStats]) -> str:
    lines = ["<table>", f"<thead><tr>{_tagged('th', _HEADINGS)}</tr></thead>", "<tbody>"]
    for is_device, (name, *cells) in _rows(devices):
        style = "font-weight: bold" if is_device else "padding-left: 2em"
        first = f'<td style="text-align: left; {style}">{html.escape(name)}</td>'
        lines.append(f"<tr>{first}{_tagged('td', cells)}</tr>")
    return "\n".join([*lines, "</tbody>", "</table>"])


def _tagged(tag: str, cells: Iterable[str]) -> str:
    return "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)


def _rows(devices: Iterable[DeviceStats]) -> Iterator[tuple[bool, tuple[str, ...]]]:
    for device in devices:
        name = device.name if device.alive else f"{device.name} (down)"
        yield True, (name, *_cells(device), str(device.restarts))
        for session in device.sessions:
            yield False, (session.name.removeprefix(f"{device.name}/"), *_cells(session), "")


def _cells(stats: _Work) -> tuple[str, ...]:
    latency = stats.latency
    times = map(_duration, (latency.p50, latency.p90, latency.p99)) if latency else "---"
    return (
        f"{stats.pending_ops:,} ({_size(stats.pending_bytes)})" if stats.pending_ops else "0",
        f"{stats.completed_ops:,}",
        _size(stats.live_bytes),
        *times,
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
