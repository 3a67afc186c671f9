"""Recorded events as JSON in Chrome's Trace Event format. A device is drawn as a process."""

import bisect
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

from tensact.actors.observing.lanes import PARKED, Event, Label, Lane
from tensact.version import __version__

FORMAT_VERSION = 1
_LAUNCHES = " (launches, not time on the GPU)"
# Nanoseconds that keep an arrow inside its slice, and neighbours apart, when a reader rounds.
_MARGIN = 2


class Recording(NamedTuple):
    """What a trace holds as it closes. Its own times are on the app's clock."""

    start: int
    end: int
    events: Sequence[Any]
    # Each lane that has events or is open, with the slice that it is in.
    running: dict[Lane, tuple[int, Label] | None]
    dropped: int


class _Slice(NamedTuple):
    start: int
    end: int
    label: Label
    transfer: int | None


@dataclass
class _Track:
    """All that is drawn on one lane, in nanoseconds from the trace's start."""

    device: str
    name: str
    end: int
    is_on_gpu: bool = False
    pid: int = 0
    tid: int = 0
    slices: list[_Slice] = field(default_factory=list)
    marks: list[_Slice] = field(default_factory=list)
    parks: list[_Slice] = field(default_factory=list)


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


def _tracks(recording: Recording) -> list[_Track]:
    tracks: dict[str, _Track] = {}
    shifts = {lane: lane.clock.offset - recording.start for lane in recording.running}
    for lane in recording.running:
        whole = _Track(lane.device, lane.name, recording.end - recording.start)
        track = tracks.setdefault(lane.name, whole)
        track.is_on_gpu |= lane.is_on_gpu
        if lane.ended_at is not None and lane.name != lane.device:
            track.end = lane.ended_at - recording.start
    running = dict(recording.running)
    for lane, start, end, what, transfer in map(Event._make, recording.events):
        track, shift = tracks[lane.name], shifts[lane]
        if end is None:
            points = track.parks if what == PARKED else track.marks
            points.append(_Slice(start + shift, start + shift, what, transfer))
            continue
        track.slices.append(_Slice(start + shift, end + shift, what, transfer))
        if (open_slice := running[lane]) is not None and open_slice[0] == start:
            running[lane] = None  # It ended just as the trace did.
    for lane, open_slice in running.items():
        if open_slice is not None:
            track, start = tracks[lane.name], open_slice[0] + shifts[lane]
            name, category, arguments = open_slice[1]
            end = max([track.end, start, *(each.end for each in track.slices)])
            what = name, category, (*arguments, ("unfinished", "true"))
            track.slices.append(_Slice(start, end + _MARGIN, what, None))
    return sorted(tracks.values(), key=_order)


def _order(track: _Track) -> tuple[int, int, str]:
    """By the number that ends a device's name, and then by that of its sessions."""
    return int(track.device.rpartition("#")[2]), len(track.name), track.name


def _parked(track: _Track) -> list[_Slice]:
    """From when a session had nothing else to do, until its receive or its end."""
    slices = sorted(track.slices, key=lambda each: each.start)
    busy_until = list(itertools.accumulate((each.end for each in slices), max))
    starts = [each.start for each in slices]
    received = {each.transfer: each.start for each in slices if each.label[1] == "receive"}
    parked: list[_Slice] = []
    for start, _, what, transfer in sorted(track.parks):
        end = received.get(transfer, track.end)
        if before := bisect.bisect_left(starts, end):
            start = max(start, busy_until[before - 1])
        if parked:
            start = max(start, parked[-1].end)
        if end - start > 3 * _MARGIN:
            parked.append(_Slice(start + _MARGIN, end - _MARGIN, what, transfer))
    return parked


def _lines(recording: Recording) -> Iterator[str]:
    tracks, numbers = _tracks(recording), itertools.count(1)
    ends: dict[int, dict[str, tuple[_Track, int]]] = defaultdict(dict)
    for _, group in itertools.groupby(tracks, lambda track: track.device):
        pid = next(numbers)
        for at, track in enumerate(group):
            track.pid, track.tid = pid, next(numbers)
            yield from _names(track, is_first=not at)
            for each in track.slices:
                if each.transfer is not None:
                    ends[each.transfer][each.label[1]] = track, each.start
    for track in tracks:
        place = f'"pid":{track.pid},"tid":{track.tid}'
        slices = [*track.slices, *_parked(track)]
        for start, end, what, transfer in sorted(slices, key=lambda x: (x.start, -x.end)):
            if transfer is not None:
                what = _with_peer(what, ends.get(transfer, {}))
            yield f'{{"ph":"X",{place},"ts":{_us(start)},"dur":{_us(end - start)},{_json(what)}}}'
        for start, _, what, _ in track.marks:
            yield f'{{"ph":"i","s":"t",{place},"ts":{_us(start)},{_json(what)}}}'
    yield from _arrows(ends.values())
    if recording.dropped:
        name = (
            f"the {recording.dropped:,} oldest events were dropped; raise max_events to keep them"
        )
        yield json.dumps({"ph": "i", "s": "g", "pid": 0, "tid": 0, "ts": 0, "name": name})
    _json.cache_clear()


def _names(track: _Track, is_first: bool) -> Iterator[str]:
    def line(kind: str, name: str) -> str:
        event = {
            "ph": "M",
            "pid": track.pid,
            "tid": track.tid,
            "name": kind,
            "args": {"name": name},
        }
        return json.dumps(event)

    if is_first:
        yield line("process_name", track.device)
    name = "device" if track.name == track.device else track.name
    yield line("thread_name", name + _LAUNCHES * track.is_on_gpu)


def _with_peer(what: Label, ends: dict[str, tuple[_Track, int]]) -> Label:
    name, category, arguments = what
    key, other = ("to", "receive") if category == "send" else ("from", "send")
    return (name, category, (*arguments, (key, ends[other][0].name))) if other in ends else what


def _arrows(transfers: Iterable[dict[str, tuple[_Track, int]]]) -> Iterator[str]:
    """Only where both ends were recorded. A receive that comes first was cancelled."""
    for number, ends in enumerate(transfers, 1):
        if len(ends) == 2 and ends["send"][1] < ends["receive"][1]:
            for phase, end in (('"s"', "send"), ('"f","bp":"e"', "receive")):
                track, start = ends[end]
                place = f'"pid":{track.pid},"tid":{track.tid},"ts":{_us(start + _MARGIN)}'
                yield f'{{"ph":{phase},{place},"name":"transfer","cat":"transfer","id":{number}}}'


def _us(nanoseconds: int) -> str:
    return f"{nanoseconds / 1000:.3f}"


@lru_cache(maxsize=4096)
def _json(what: Label) -> str:
    name, category, arguments = what
    fields = {"name": name, "cat": category, "args": dict(arguments)}
    return json.dumps(fields, separators=(",", ":"))[1:-1]
