"""Statistics as a table, in text and in HTML."""

import html
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensact.stats import DeviceStats, SessionStats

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


def as_text(devices: Iterable["DeviceStats"]) -> str:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for is_device, (name, *cells) in _rows(devices):
        shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)
        rows.append((shown if is_device else f"  {shown}", *cells))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    )


def as_html(devices: Iterable["DeviceStats"]) -> str:
    lines = ["<table>", f"<thead><tr>{_tagged('th', _HEADINGS)}</tr></thead>", "<tbody>"]
    for is_device, (name, *cells) in _rows(devices):
        style = "font-weight: bold" if is_device else "padding-left: 2em"
        first = f'<td style="text-align: left; {style}">{html.escape(name)}</td>'
        lines.append(f"<tr>{first}{_tagged('td', cells)}</tr>")
    return "\n".join([*lines, "</tbody>", "</table>"])


def _tagged(tag: str, cells: Iterable[str]) -> str:
    return "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)


def _rows(devices: Iterable["DeviceStats"]) -> Iterator[tuple[bool, tuple[str, ...]]]:
    for device in devices:
        name = device.name if device.alive else f"{device.name} (down)"
        yield True, (name, *_cells(device), str(device.restarts))
        for session in device.sessions:
            yield False, (session.name.removeprefix(f"{device.name}/"), *_cells(session), "")


def _cells(stats: "DeviceStats | SessionStats") -> tuple[str, ...]:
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
