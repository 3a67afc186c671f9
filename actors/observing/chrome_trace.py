"""Recorded events as JSON in Chrome's Trace Event format. A device is drawn as a process."""

import bisect
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import BinaryIO, NamedTuple

from tensact.actors.observing.tracks import PARKED, Event, Label, Track
from tensact.version import __version__

FORMAT_VERSION = 1
_LAUNCHES = " (launches, not time on the GPU)"
# Nanoseconds that keep an arrow inside its span, and neighbours apart, when a reader rounds.
_MARGIN = 2


class Recording(NamedTuple):
    """What a trace holds as it closes. Its own times are on the app's clock."""

    start: int
    end: int
    events: Sequence[Event]
    # Each track that has events or is open, with the span that it is in.
    running: dict[Track, tuple[int, Label] | None]
    dropped: int


class _Span(NamedTuple):
    start: int
    end: int
    label: Label
    transfer: int | None


@dataclass
class _Drawing:
    """All that is drawn on one track, in nanoseconds from the trace's start."""

    device: str
    name: str
    end: int
    is_on_gpu: bool = False
    pid: int = 0
    tid: int = 0
    spans: list[_Span] = field(default_factory=list)
    marks: list[_Span] = field(default_factory=list)
    parks: list[_Span] = field(default_factory=list)


def write(stream: BinaryIO, recording: Recording) -> None:
    about = {
        "tensact": __version__,
        "format_version": FORMAT_VERSION,
        "dropped_events": recording.dropped,
    }
    stream.write(f'{{"otherData":{json.dumps(about)},"traceEvents":[\n'.encode())
    for at, line in enumerate(_lines(recording)):
        stream.write(f"{',' if at else ' '}{line}\n".encode())
    stream.write(b"]}\n")


def _drawings(recording: Recording) -> list[_Drawing]:
    drawings: dict[str, _Drawing] = {}
    ends: dict[Track, int] = {}
    shifts = {track: track.clock.offset - recording.start for track in recording.running}
    for track in recording.running:
        whole = _Drawing(track.device, track.name, recording.end - recording.start)
        drawing = drawings.setdefault(track.name, whole)
        drawing.is_on_gpu |= track.is_on_gpu
        ended_at = None if track.name == track.device else track.ended_at
        # A later session may have the name of one that has ended, and then shares its drawing.
        drawing.end = ends[track] = (ended_at or recording.end) - recording.start
    running = dict(recording.running)
    for track, start, end, what, transfer in recording.events:
        drawing, shift = drawings[track.name], shifts[track]
        if end is None:
            points = drawing.parks if what == PARKED else drawing.marks
            points.append(_Span(start + shift, start + shift, what, transfer))
            continue
        drawing.spans.append(_Span(start + shift, end + shift, what, transfer))
        if (open_span := running[track]) is not None and open_span[0] == start:
            running[track] = None  # It ended just as the trace did.
    for track, open_span in running.items():
        if open_span is not None:
            drawing, start = drawings[track.name], open_span[0] + shifts[track]
            name, category, arguments = open_span[1]
            inside = (each.end for each in drawing.spans if each.start <= ends[track])
            end = max([ends[track], start, *inside])
            what = name, category, (*arguments, ("unfinished", "true"))
            drawing.spans.append(_Span(start, end + _MARGIN, what, None))
    return sorted(drawings.values(), key=_order)


def _order(drawing: _Drawing) -> tuple[float, str, int, str]:
    """By the number that ends a device's name, or else by that name; and then by its sessions'."""
    number = drawing.device.rpartition("#")[2]
    place = int(number) if number.isdecimal() else math.inf
    return place, drawing.device, len(drawing.name), drawing.name


def _parked(drawing: _Drawing) -> list[_Span]:
    """Spans from when a session had nothing else to do, until its receive or its own end."""
    spans = sorted(drawing.spans, key=lambda each: each.start)
    busy_until = list(itertools.accumulate((each.end for each in spans), max))
    starts = [each.start for each in spans]
    received = {each.transfer: each.start for each in spans if each.label[1] == "receive"}
    parked: list[_Span] = []
    for start, _, what, transfer in sorted(drawing.parks):
        end = received.get(transfer, drawing.end)
        if before := bisect.bisect_left(starts, end):
            start = max(start, busy_until[before - 1])
        if parked:
            start = max(start, parked[-1].end)
        if end - start > 3 * _MARGIN:
            parked.append(_Span(start + _MARGIN, end - _MARGIN, what, transfer))
    return parked


def _lines(recording: Recording) -> Iterator[str]:
    drawings, numbers = _drawings(recording), itertools.count(1)
    ends: dict[int, dict[str, tuple[_Drawing, int]]] = defaultdict(dict)
    for _, group in itertools.groupby(drawings, lambda drawing: drawing.device):
        pid = next(numbers)
        for at, drawing in enumerate(group):
            drawing.pid, drawing.tid = pid, next(numbers)
            yield from _names(drawing, is_first=not at)
            for each in drawing.spans:
                if each.transfer is not None:
                    ends[each.transfer][each.label[1]] = drawing, each.start
    for drawing in drawings:
        place = f'"pid":{drawing.pid},"tid":{drawing.tid}'
        spans = [*drawing.spans, *_parked(drawing)]
        for start, end, what, transfer in sorted(spans, key=lambda x: (x.start, -x.end)):
            if transfer is not None:
                what = _with_peer(what, ends.get(transfer, {}))
            yield f'{{"ph":"X",{place},"ts":{_us(start)},"dur":{_us(end - start)},{_json(what)}}}'
        for start, _, what, _ in drawing.marks:
            yield f'{{"ph":"i","s":"t",{place},"ts":{_us(start)},{_json(what)}}}'
    yield from _arrows(ends.values())
    if recording.dropped:
        name = (
            f"the {recording.dropped:,} oldest events were dropped; raise max_events to keep them"
        )
        yield json.dumps({"ph": "i", "s": "g", "pid": 0, "tid": 0, "ts": 0, "name": name})
    _json.cache_clear()


def _names(drawing: _Drawing, is_first: bool) -> Iterator[str]:
    def line(kind: str, name: str) -> str:
        place = {"pid": drawing.pid, "tid": drawing.tid}
        return json.dumps({"ph": "M", **place, "name": kind, "args": {"name": name}})

    if is_first:
        yield line("process_name", drawing.device)
    name = "device" if drawing.name == drawing.device else drawing.name
    yield line("thread_name", name + _LAUNCHES * drawing.is_on_gpu)


def _with_peer(what: Label, ends: dict[str, tuple[_Drawing, int]]) -> Label:
    name, category, arguments = what
    key, other = ("to", "receive") if category == "send" else ("from", "send")
    return (name, category, (*arguments, (key, ends[other][0].name))) if other in ends else what


def _arrows(transfers: Iterable[dict[str, tuple[_Drawing, int]]]) -> Iterator[str]:
    """One for each transfer with both ends recorded. A receive before its send was cancelled."""
    for number, ends in enumerate(transfers, 1):
        if len(ends) == 2 and ends["send"][1] < ends["receive"][1]:
            for phase, end in (('"s"', "send"), ('"f","bp":"e"', "receive")):
                drawing, start = ends[end]
                place = f'"pid":{drawing.pid},"tid":{drawing.tid},"ts":{_us(start + _MARGIN)}'
                yield f'{{"ph":{phase},{place},"name":"transfer","cat":"transfer","id":{number}}}'


def _us(nanoseconds: int) -> str:
    return f"{nanoseconds / 1000:.3f}"


@lru_cache(maxsize=4096)
def _json(what: Label) -> str:
    name, category, arguments = what
    fields = {"name": name, "cat": category, "args": dict(arguments)}
    return json.dumps(fields, separators=(",", ":"))[1:-1]
