"""Payloads in shared segments: one end of a link lends them, and the other borrows them."""

import os
import threading
import weakref
from typing import Any

import numpy as np

from tensact.actors.remote.channel import (
    IN_SEGMENT,
    INLINE,
    MAP,
    RELEASE,
    RETIRE,
    TO_KEEP,
    UNMAP,
    Channel,
    Entry,
)
from tensact.actors.remote.descriptors import Descriptor, descriptors_are_scarce
from tensact.actors.remote.link import Attachment, Parcel, opened
from tensact.actors.remote.mappings import Mapping, kept_results
from tensact.actors.remote.segments import Segment, SegmentPool, segment_of
from tensact.tensors.dtypes import HostArray


class Borrowed(weakref.ref[Any]):
    """Queues itself on the channel once nothing refers to an attachment in a segment."""

    segment: int
    mapping: Mapping


class _Unmapped(Parcel):
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def open(self) -> HostArray:
        raise OSError(self._reason)


class Lending:
    """One end's side of both. `channel` is the link's own, and `who` names this end in errors.

    The app's end `has_users`, to whom it may give what it borrows.
    """

    def __init__(
        self, pool: SegmentPool, channel: Channel, who: str, *, has_users: bool = False
    ) -> None:
        self._has_users = has_users
        self._pool, self._channel, self._who = pool, channel, who
        # Our attachments that the other end may still be using, by segment.
        self._lent: dict[int, list[HostArray]] = {}
        self._lock = threading.Lock()
        self._has_ended = False
        self._mapped: dict[int, Mapping] = {}
        self._unmappable: dict[int, str] = {}
        self._borrowed: dict[int, Borrowed] = {}
        # The attachments that a tensor may stay in, by id.
        self._keepable: weakref.WeakValueDictionary[int, HostArray] = weakref.WeakValueDictionary()

    def place(self, attachment: Attachment, inline: list[HostArray]) -> Entry:
        """An attachment's table entry. One that has to follow the body is added to `inline`."""
        data = opened(attachment)
        segment = segment_of(data)
        if segment is None or not self._pool.owns(segment):
            # A worker gets here with a snapshot for which the app had no segment to spare.
            staged = self._pool.lease(data.nbytes) if self._has_users else None
            if staged is None:
                inline.append(data)
                return INLINE, 0, data.nbytes
            np.copyto(staged, data)
            return self.place(staged, inline)
        with self._lock:
            if not self._has_ended:
                self._lent.setdefault(segment.number, []).append(data)
                if self not in segment.unmap:
                    segment.unmap[self] = self._unmap
                    self._channel.write(b"", [(MAP, segment.number, len(segment))], (), segment)
        kind = TO_KEEP if self._pool.can_spare(data.nbytes) else IN_SEGMENT
        return kind, segment.number, data.nbytes

    def _unmap(self, segment: Segment) -> None:
        self._channel.write(b"", [(UNMAP, segment.number, 0)])

    def take(self, channel: Channel, entry: Entry, attachments: list[Any]) -> None:
        """Act on an entry that `channel` has read. If it is an attachment, add that."""
        kind, segment, nbytes = entry
        if kind == INLINE:
            attachments.append(channel.read_inline(nbytes))
        elif kind in (IN_SEGMENT, TO_KEEP) and segment in self._unmappable:
            attachments.append(_Unmapped(self._unmappable.pop(segment)))
            self._channel.write(b"", [(RETIRE, segment, 0)])
        elif kind in (IN_SEGMENT, TO_KEEP):
            attachments.append(data := np.frombuffer(self._mapped[segment], np.uint8, nbytes))
            borrowed = Borrowed(data, self._channel.jobs.put)
            borrowed.segment, borrowed.mapping = segment, self._mapped[segment]
            self._borrowed[id(borrowed)] = borrowed
            if kind == TO_KEEP:
                self._keepable[id(data)] = data
        elif kind == MAP:
            self._map(channel, segment, nbytes)
        elif kind == UNMAP:
            self._mapped.pop(segment, None)
        elif kind in (RELEASE, RETIRE):
            if kind == RETIRE:
                self._pool.retire(segment)
            with self._lock:
                self._lent[segment].pop()
                if not self._lent[segment]:
                    del self._lent[segment]
        else:
            raise ValueError(f"a packet has a table entry of the unknown kind {kind}")

    def _map(self, channel: Channel, segment: int, nbytes: int) -> None:
        try:
            file = Descriptor(channel.next_descriptor(self._who, "a shared segment"))
            os.set_inheritable(file.fileno(), False)
            self._mapped[segment] = mapping = Mapping(file.fileno(), nbytes)
            mapping.file = file if self._has_users else None
        except OSError as error:
            if not self._has_users:
                raise
            self._unmappable[segment] = str(error)  # That costs one call, and not the device.

    def release(self, borrowed: Borrowed) -> None:
        """Runs on the channel's writer thread."""
        if id(borrowed) in self._borrowed:
            kind = RETIRE if borrowed.mapping.is_private else RELEASE
            self._channel.write(b"", [(kind, borrowed.segment, 0)])
            self._borrowed.pop(id(borrowed), None)

    def keep(self, data: HostArray) -> HostArray:
        """An attachment in memory that may be held for long."""
        return data if data.flags.owndata or id(data) in self._keepable else data.copy()

    def give_to_user(self, data: HostArray) -> bool:
        """Whether an attachment in a segment can be the user's own, with no copy."""
        return (
            id(data) in self._keepable and not descriptors_are_scarce() and kept_results.add(data)
        )

    @property
    def is_borrowing(self) -> bool:
        """Whether the other end has yet to be given something back."""
        return bool(self._borrowed)

    def end(self, is_borrower_alive: bool = False) -> None:
        """A borrower that lives on may still use what it has not given back, so nobody else may."""
        with self._lock:
            self._has_ended = True
            lent, self._lent = self._lent, {}
        for segment in lent if is_borrower_alive else ():
            self._pool.retire(segment)
        self._mapped.clear()
        self._borrowed.clear()
        self._pool.forget(self)

    def disown(self) -> None:
        """In a forked child."""
        for held in (self._lent, self._mapped, self._borrowed):
            held.clear()
