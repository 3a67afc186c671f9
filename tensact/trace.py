"""Trace: follows a runtime's tree of actors, gives each session a track, and writes the file."""

import atexit
import logging
import os
import threading
import time
from pathlib import Path
from typing import Any

from tensact.actors.core.address import Address
from tensact.actors.core.futures import wait_for_all
from tensact.actors.core.replies import refuse_on_actor_thread, seconds
from tensact.actors.core.scheduling import scheduling
from tensact.actors.observing import chrome_trace
from tensact.actors.observing.tracks import Ring, Track
from tensact.actors.session.device_actor import DeviceAddress
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.supervision.supervisor import SupervisorAddress
from tensact.backends.system.atomic_write import replacing, require_replaceable
from tensact.backends.system.paths import naming_errors, path_argument
from tensact.closable import ClosedOnExit, in_background
from tensact.tensors.arguments import at_least
from tensact.tensors.errors import (
    BackendError,
    DeviceLost,
    InvalidArgument,
    RuntimeStateError,
    TensactError,
)
from tensact.tensors.failure import Failure

_MAX_EVENTS = 1 << 30
# How long queued work is waited for when an error or the interpreter's exit closes the trace.
_HURRIED_SECONDS = 1.0

_log = logging.getLogger("tensact")
# Makes one trace let go of all its addresses before the next trace takes any.
_switching = threading.Lock()


class Recorder:
    """The Watcher of every address under a supervisor, from `start` until `stop`."""

    def __init__(self, supervisor: SupervisorAddress, max_events: int) -> None:
        self._supervisor = supervisor
        self._ring = Ring(max_events)
        self._tracks: dict[Address, Track] = {}
        self._start = time.perf_counter_ns()
        self._is_on = True
        self._lock = scheduling.RLock()

    @property
    def is_watching(self) -> bool:
        return self._supervisor.watcher is self

    def start(self) -> None:
        self._follow(self._supervisor, self._supervisor)

    def _follow(self, parent: Address, address: Address) -> None:
        # Watched before its children are listed, so a new child is either listed or reported.
        self.adopted(parent, address, is_new=False)
        for child in address.children:
            self._follow(address, child)

    def adopted(self, parent: Address, child: Address, is_new: bool = True) -> None:
        with self._lock:
            if not self._is_on or child.watcher is self or child.dead is not None:
                return
            if isinstance(child, Mailbox):
                track = self._tracks[child] = Track(self._ring, parent.name, child.name)
                if is_new:
                    track.mark("opened")
                child.track_switch.set(track)
                if backlog := child.backlog:
                    child.parks_on(backlog[0])  # It may have parked before the trace began.
            elif isinstance(child, DeviceAddress):
                track = self._tracks[child] = Track(self._ring, child.name, child.name)
                slots = self._supervisor.slots
                restarts = max((s.restarts for s in slots if s.address is child), default=0)
                if is_new:
                    track.mark("restarted" if restarts else "started", restarts=restarts)
            child.watcher = self
            if child.dead is not None:
                self.ended(child, child.dead)

    def ended(self, address: Address, failure: Failure) -> None:
        """Takes no lock, because any thread may kill an actor at any moment."""
        track = self._release(address)
        if track is not None:
            track.ended_at = time.perf_counter_ns()
            is_lost = isinstance(failure.error, DeviceLost)
            track.mark("lost" if is_lost else "closed", reason=failure.error)

    def _release(self, address: Address) -> Track | None:
        address.watcher = None
        track = self._tracks.pop(address, None)
        if track is not None and isinstance(address, Mailbox):
            track.is_on_gpu = address.gpu is not None
        return track

    def wait(self, timeout: float | None) -> None:
        """Wait for the work sent so far. Unlike `sync`, this leaves sessions' errors unseen."""
        tracks = self._tracks.copy().items()
        replies = {
            reply: track
            for address, track in tracks
            if isinstance(address, Mailbox)
            for reply in address.work_so_far()
        }
        wait_for_all(replies, timeout)
        for reply, track in replies.items():
            if not reply.done():
                track.mark("not waited for", reason=f"it had not answered after {timeout} s")

    def stop(self) -> chrome_trace.Recording:
        with self._lock:
            self._is_on = False
            addresses = dict.fromkeys([*self._tracks.copy(), *self._supervisor.tree()])
            with _switching:
                tracks = [track for track in map(self._release, addresses) if track is not None]
                for address in addresses:
                    if isinstance(address, Mailbox):
                        address.track_switch.set(None)
        ring = self._ring
        tracks += {event[0] for event in ring.events.copy()}
        # Read before the events, so that a span which ends just now is in one or in both.
        running = {track: track.running for track in tracks}
        added, events = ring.added, [event for event in ring.events.copy() if event[0] in running]
        dropped = max(0, added - (ring.events.maxlen or added))
        ring.events = type(ring.events)(maxlen=0)  # A stuck op's Tap may outlive the trace.
        return chrome_trace.Recording(self._start, time.perf_counter_ns(), events, running, dropped)


class Trace(ClosedOnExit):
    """A recording, made by `Runtime.trace`. Closing it, or its runtime, writes the file."""

    def __init__(self, supervisor: SupervisorAddress, path: Any, max_events: int) -> None:
        max_events = at_least("trace", "max_events", max_events, 1)
        if max_events > _MAX_EVENTS:
            raise InvalidArgument(f"trace: max_events is at most 2**30, not {max_events}")
        self._path = path_argument("trace", path).absolute()
        with naming_errors("trace", self._path):
            require_replaceable("trace", self._path)
        self._pid = os.getpid()
        self._closing = scheduling.Lock()
        self._recording: chrome_trace.Recording | None = None
        self._recorder: Recorder | None = Recorder(supervisor, max_events)
        try:
            # Actors take the recorder's locks too, so Ctrl-C must not leave one held.
            scheduling.uninterrupted(self._start, supervisor, self._recorder)
        except KeyboardInterrupt:
            scheduling.uninterrupted(self._discard)  # Nobody gets the handle that would close it.
            raise

    def _start(self, supervisor: SupervisorAddress, recorder: Recorder) -> None:
        with self._closing, _switching:
            if supervisor.dead is not None:
                raise RuntimeStateError(f"trace: {supervisor.dead.error}")
            if supervisor.watcher is not None:
                raise RuntimeStateError("trace: the runtime is being traced; close that one first")
            if self._recorder is not None:
                recorder.start()
                atexit.register(self._close_quietly)

    def _discard(self) -> None:
        with self._closing:
            recorder, self._recorder = self._recorder, None
            if recorder is not None and recorder.is_watching:
                recorder.stop()
            atexit.unregister(self._close_quietly)

    @property
    def path(self) -> Path:
        return self._path

    def __repr__(self) -> str:
        return f"Trace({str(self._path)!r})"

    def close(self, timeout: float | None = 5) -> None:
        """Wait up to `timeout` seconds for the ops sent so far, then write the file.

        It may be called twice. If writing fails, the events are kept for another try.
        """
        refuse_on_actor_thread("close")
        timeout = seconds("close", timeout)
        if os.getpid() != self._pid:  # A forked child must not overwrite its parent's trace.
            return
        if (recorder := self._recorder) is not None:
            recorder.wait(timeout)
        scheduling.uninterrupted(self._stop_and_write)

    def _stop_and_write(self) -> None:
        with self._closing:
            try:
                if self._recorder is not None:
                    self._recording, self._recorder = self._recorder.stop(), None
                if self._recording is not None:
                    with naming_errors("trace", self._path), replacing("trace", self._path) as file:
                        chrome_trace.write(file, self._recording)
                    self._recording = None
            finally:
                atexit.unregister(self._close_quietly)

    async def aclose(self, timeout: float | None = 5) -> None:
        """`close`, without blocking the event loop."""
        refuse_on_actor_thread("aclose")
        await in_background(lambda: self.close(timeout))

    def _close_quietly(self) -> TensactError | None:
        """`close`, which logs its error, for where raising would mask another one."""
        try:
            self.close(_HURRIED_SECONDS)
        except TensactError as error:
            _log.error("the trace was not written: %s", error)
            return error
        return None

    def _abort(self) -> None:
        self._close_quietly()


def close_with_runtime(trace: Trace) -> Failure | None:
    """Gives any failure to write, unless an earlier `close` has already reported it."""
    cause = None if trace._recorder is None else trace._close_quietly()
    if cause is None:
        return None
    error = BackendError(str(cause))
    error.__cause__ = cause
    return Failure(error)
