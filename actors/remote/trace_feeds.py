"""Brings a trace's spans from a worker to the app as they are made, so a crash loses few."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

from tensact.actors.observing.tracks import Clock, Label, Ring, Track
from tensact.actors.remote import wire
from tensact.actors.remote.answers import SendPacket

_MAX_LABELS = 4096


class WorkerTrack(Track):
    """Its ring needs no limit: each packet of ops ends in a request, which flushes it."""

    def __init__(self, send: SendPacket, feed: int, asked_at: int) -> None:
        super().__init__(Ring(None), "", "")
        self._send = send
        self._feed = feed
        self._least_offset = asked_at - time.perf_counter_ns()
        self._told_running: object = None

    def flush(self) -> None:
        events, running = self.ring.events, self.running
        if events or running is not self._told_running:
            self._told_running = running
            taken = [events.popleft()[1:] for _ in range(len(events))]
            news = taken, running, self._least_offset, time.perf_counter_ns()
            self._send(wire.pack((wire.SPANS, self._feed, news, None, None)), ())


class Feeds:
    """The app's end, for one worker. A feed is one session's spans for one trace, by number."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._feeds: dict[int, int] = {}
        self._tracks: dict[int, Track] = {}
        self._labels: dict[Label, Label] = {}
        self._clock = Clock()

    def switch(self, tell_device: Callable[..., None], session: int, track: Track | None) -> None:
        self._tracks.pop(self._feeds.pop(session, -1), None)
        if not self._tracks:
            self._clock, self._labels = Clock(), {}  # Clocks drift, so old bounds do not hold.
        feed = None
        if track is not None:
            feed = self._feeds[session] = next(self._numbers)
            self._tracks[feed] = Track(track.ring, track.device, track.name, self._clock)
        tell_device(wire.TRACE, session, feed, time.perf_counter_ns())

    def receive(self, feed: int, news: Sequence[Any]) -> None:
        """Runs on the link's thread."""
        track, known = self._tracks.get(feed), self._labels
        if track is None:
            return
        events, running, least_offset, sent_at = news
        track.clock.narrow(least_offset, time.perf_counter_ns() - sent_at)
        if len(known) >= _MAX_LABELS:
            known.clear()
        for start, end, what, transfer in events:
            track.add(start, end, known.setdefault(what, what), transfer)
        track.running = running
