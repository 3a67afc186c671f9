"""How an app finds a named device on Ray, or starts it, and its link to that device."""

import contextlib
import os
import queue
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from tensact.actors.core.scheduling import Deadline
from tensact.actors.remote.link import Connect, OnLost, OnPacket
from tensact.actors.remote.ray_access import Kept, RayAccess, initialised_ray, summary
from tensact.actors.remote.ray_link import RayLink, blaming_the_options, search_path
from tensact.actors.remote.ray_options import named_actor_options
from tensact.actors.remote.ray_shared_worker import Request, TensactDevice
from tensact.tensors.errors import DeviceLost, RuntimeStateError, TensactError
from tensact.version import __version__

# Ray reports a dead app at once. The lease is for one that stays frozen or out of reach.
LEASE_SECONDS = 120.0
# An actor that is stopping may die before it answers. When so many have, they cannot start.
_MAX_DEAD_ACTORS = 4
_NOT_STARTED = ("DEPENDENCIES_UNREADY", "PENDING_CREATION")
_POLL_SECONDS = 0.05
_LEAVE_SECONDS = 0.8


class NamedRayDevice:
    """One app's way to a named device, through all its restarts."""

    def __init__(self, kind: str, given: Mapping[str, Any] | None, name: str) -> None:
        # What an actor that this app starts gets: at first its own options, then the last actor's.
        self._start = named_actor_options(kind, given, name)
        self._name, self._asked = name, dict(given or {})
        self._class = initialised_ray().remote(TensactDevice)
        with blaming_the_options():
            self._class.options(**self._start)

    def find(self, is_wanted: Callable[[], bool]) -> Connect:
        access, dead = RayAccess.current, set[str]()
        while is_wanted():
            if (actor := self._get_or_start(access)) is not None:
                membership = Membership(access, actor)
                joined = membership.join(self._name, self._asked, is_wanted)
                if joined is None:
                    membership.withdraw()
                elif (error := joined.exception()) is not None:
                    dead.add(membership.actor_id)
                    if len(dead) >= _MAX_DEAD_ACTORS:
                        raise DeviceLost(f"spawn: its Ray actor failed: {summary(error)}")
                elif isinstance(answer := joined.result(), TensactError):
                    raise answer
                elif answer is not None:
                    self._start = answer
                    return partial(NamedRayLink, membership)
            time.sleep(_POLL_SECONDS)
        raise RuntimeStateError(f"spawn: the device {self._name!r} is no longer wanted")

    def _get_or_start(self, access: RayAccess) -> Kept | None:
        with access.calling(), blaming_the_options():
            try:
                return Kept(access, self._class.options(**self._start).remote(self._start))
            except ValueError as error:
                if "Failed to look up actor" not in str(error):
                    raise
        return None  # Another app's actor took the name first, and has died since.


class Membership:
    """One app's place at one actor."""

    def __init__(self, access: RayAccess, actor: Kept) -> None:
        self.access, self.actor, self.key = access, actor, uuid.uuid4().hex
        self.actor_id: str = actor.ref._actor_id.hex()

    def join(
        self, name: str, options: Mapping[str, Any], is_wanted: Callable[[], bool]
    ) -> Future[Any] | None:
        request = Request(self.key, options, search_path(), os.getpid(), LEASE_SECONDS)
        return self._call("join", (__version__, name, tuple(request)), is_wanted)

    def leave(self) -> None:
        """It waits briefly, so that the app's next `spawn` finds the device stopping."""
        deadline = Deadline(_LEAVE_SECONDS)
        self._call("leave", (self.key,), lambda: bool(deadline.left()))

    def withdraw(self) -> None:
        """An actor that no node can take would hold the name for ever. Others ask for it anew."""
        with self.access.calling() as ray:
            from ray._private import state  # Its public twin needs the dashboard.

            if state.actors(self.actor_id).get("State") in _NOT_STARTED:
                ray.kill(self.actor.ref)
                return
        self.leave()

    def _call(
        self, method: str, arguments: tuple[Any, ...], is_wanted: Callable[[], bool]
    ) -> Future[Any] | None:
        """Gives the call once it is done, or None once it is not wanted."""
        wakes = queue.SimpleQueue[object]()
        with self.access.calling():
            call = Kept(self.access, getattr(self.actor.ref, method).remote(*arguments))
            outcome = call.fetch(wakes)
        while not outcome.done() and is_wanted():
            self.access.require_open()
            with contextlib.suppress(queue.Empty):
                wakes.get(timeout=_POLL_SECONDS)
        return outcome if outcome.done() else None


class NamedRayLink(RayLink):
    def __init__(self, membership: Membership, on_packet: OnPacket, on_lost: OnLost) -> None:
        self._membership = membership
        super().__init__(membership.actor, (membership.key,), on_packet, on_lost)

    def _begin(self) -> Future[str]:
        with self._access.calling():
            stay = Kept(self._access, self._actor.ref.stay.remote(*self._key))
            self._actor.ref.watch.remote(*self._key, [stay.ref])
            return self._watch("stay", stay)

    def _end(self) -> None:
        self._membership.leave()
