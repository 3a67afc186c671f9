"""The app's end of a link to a worker in a Ray actor."""

import contextlib
import itertools
import queue
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from tensact.actors.core.replies import thread_role
from tensact.actors.remote.link import Attachment, Connect, Link, OnLost, OnPacket, Parcel
from tensact.actors.remote.ray_access import Ending, Kept, RayAccess, initialised_ray, summary
from tensact.actors.remote.ray_options import actor_options
from tensact.actors.remote.ray_parcel import RayParcel
from tensact.actors.remote.ray_worker import Packet, TensactWorker
from tensact.tensors.errors import InvalidArgument, RuntimeStateError, TensactError

# A batch is one object in Ray's store, so it takes no further packet once it is this large.
_BATCH_BYTES = 16 << 20

_link_numbers = itertools.count()
_disowned: list["RayLink"] = []


def ray_connector(kind: str, options: Mapping[str, Any] | None) -> Connect:
    checked = actor_options(kind, options)
    ray = initialised_ray()
    with blaming_the_options():  # This only describes the actor, so a shutdown cannot harm it.
        return partial(_start, ray.remote(TensactWorker).options(**checked))


def _start(actor_class: Any, on_packet: OnPacket, on_lost: OnLost) -> "RayLink":
    access = RayAccess.current
    with access.calling(), blaming_the_options():
        actor = Kept(access, actor_class.remote(search_path()))
    return RayLink(actor, (), on_packet, on_lost)


def search_path() -> list[str]:
    return [str(folder) for folder in sys.path]


@contextlib.contextmanager
def blaming_the_options() -> Iterator[None]:
    try:
        yield
    except TensactError:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"spawn: Ray refuses ray_options: {error}") from error


class RayLink(Link):
    """One thread makes every Ray call. Packets sent during a call go together in the next.

    `key` comes before the other arguments of each call.
    """

    carries_parcels = True

    def __init__(
        self, actor: Kept, key: tuple[str, ...], on_packet: OnPacket, on_lost: OnLost
    ) -> None:
        self._access, self._actor, self._key = actor.access, actor, key
        self._outgoing: deque[tuple[bytes, Sequence[Attachment]]] = deque()
        self._wakes: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._newest_calls: dict[str, Kept] = {}
        self._closing = False
        self._ended = Ending()
        self._thread = threading.Thread(
            target=self._run,
            args=(on_packet, on_lost),
            name=f"tensact-ray-link-{next(_link_numbers)}",
            daemon=True,
        )
        self._thread.start()

    def send(self, body: bytes, attachments: Sequence[Attachment] = ()) -> None:
        if not self._ended.has_come:
            self._outgoing.append((body, attachments))
            self._wakes.put(None)

    def post(self, body: bytes) -> None:
        self.send(body)

    def close(self) -> None:
        self._closing = True
        self._wakes.put(None)
        self._thread.join()

    def disown(self) -> None:
        _disowned.append(self)  # Freeing a handle would call Ray, whose threads are not here.

    def _run(self, on_packet: OnPacket, on_lost: OnLost) -> None:
        thread_role.is_actor = True
        try:
            with self._access.ending.waking(self._wakes):
                reason = self._exchange(on_packet)
        except RuntimeStateError as error:
            reason = str(error)
        except BaseException as error:
            reason = f"its Ray actor failed: {summary(error)}"
        on_lost(reason)
        self._ended.announce()
        self._outgoing.clear()
        # If Ray is out of reach, the actor does without this app once that has ended.
        with contextlib.suppress(Exception):
            self._end()
            with self._access.calling():
                self._actor.ref = None
                self._newest_calls.clear()

    def _begin(self) -> Future[str]:
        """Gives the reason for which the actor drops this app. A private one never does."""
        return Future()

    def _end(self) -> None:
        with self._access.calling() as ray:
            ray.kill(self._actor.ref)

    def _exchange(self, on_packet: OnPacket) -> str:
        """Gives the reason for which it has ended."""
        delivered: Future[Any] | None = None
        dropped = self._begin()
        collected, payload = self._collect()
        while not self._closing:
            self._access.require_open()
            if dropped.done():
                return dropped.result()
            if collected.done():
                self._hand_over(collected.result(), payload, on_packet)
                collected, payload = self._collect()
            if delivered is not None and delivered.done():
                delivered.result()
                delivered = None
            if delivered is None and self._outgoing:
                delivered = self._deliver()
            self._wakes.get()
        return "its link was closed"

    def _collect(self) -> tuple[Future[Any], Kept]:
        with self._access.calling():
            collect = self._actor.ref.collect.options(num_returns=2)
            packets, payload = [Kept(self._access, ref) for ref in collect.remote(*self._key)]
            return self._watch("collect", packets), payload

    def _hand_over(self, packets: Sequence[Packet], payload: Kept, on_packet: OnPacket) -> None:
        parcel = RayParcel(payload, self._ended)
        for body, attachments in packets:
            on_packet(body, [parcel if data is None else data.copy() for data in attachments])

    def _deliver(self) -> Future[Any]:
        with self._access.calling():
            call = self._actor.ref.deliver.remote(*self._key, self._next_batch())
            return self._watch("deliver", Kept(self._access, call))

    def _next_batch(self) -> list[Packet]:
        packets: list[Packet] = []
        nbytes = 0
        while self._outgoing and nbytes < _BATCH_BYTES:
            body, attachments = self._outgoing.popleft()
            sent = [a.stored.ref if isinstance(a, RayParcel) else a for a in attachments]
            packets.append((body, sent))
            nbytes += len(body) + sum(a.nbytes for a in attachments if not isinstance(a, Parcel))
        return packets

    def _watch(self, method: str, call: Kept) -> Future[Any]:
        self._newest_calls[method] = call
        return call.fetch(self._wakes)
