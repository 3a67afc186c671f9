"""ActorHandle: the handle to a hosted object, which stays good across restarts."""

import math
from functools import partial
from typing import Any, NoReturn, Self

from tensact.actors.core.address import Address
from tensact.actors.core.replies import seconds
from tensact.actors.hosting import values, waits
from tensact.actors.hosting.calls import CallFuture, Feed, Pending, ProxyAddress
from tensact.actors.hosting.members import (
    ANY_NAME,
    ATTRIBUTE,
    BATCHED,
    METHOD,
    SETTER,
    STREAM,
    UNKNOWN,
)
from tensact.closable import Closable
from tensact.hosting.stream import Stream
from tensact.tensors.errors import InvalidArgument


class ActorHandle(Closable):
    """Made by `Device.host`. Every public attribute but `close` and `aclose` is the object's.

    Calling a method gives a future, or for a generator a stream. Reading any other attribute gives
    the future of its value. Any thread may use it, and no call waits.
    """

    def __init__(self, device: object, address: ProxyAddress) -> None:
        self._device = device  # A runtime stays open while the app holds one of its actors.
        self._address = address
        address.drain_when_dropped(self)

    def __repr__(self) -> str:
        return f"ActorHandle({self._address.name!r})"

    def __dir__(self) -> list[str]:
        return sorted({"aclose", "close", *self._address.members})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"ActorHandle has no attribute {name!r}; it offers public ones")
        address = self._address
        # An unanswered call may add it. Read first, since the list grows before that answer.
        is_busy = bool(address.unanswered)
        if (kind := address.members.get(name)) is None:
            if address.is_closing or not (is_busy or ANY_NAME in address.members):
                raise AttributeError(f"the object of {address.name} has no attribute {name!r}")
            kind = UNKNOWN
        if kind in (ATTRIBUTE, UNKNOWN):
            return self._send(name, kind)
        return partial(self._send, name, kind)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:  # In order with the calls. If it fails, the error is logged.
            self._send(name, SETTER, value)
            members = self._address.members
            if members.get(name, ATTRIBUTE) == ATTRIBUTE:
                self._address.members = members | {name: UNKNOWN if callable(value) else ATTRIBUTE}

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(f"{self!r} is a handle, and cannot be copied to another process")

    def _send(self, name: str, kind: int, /, *args: Any, **keywords: Any) -> Any:
        address, timeout = self._address, None
        if kind == BATCHED:
            timeout = seconds(name, keywords.pop("timeout", None)) if keywords else None
            if len(args) != 1 or keywords:
                raise InvalidArgument(f"{name} is batched, so it takes one request and `timeout=`")
        address.require_room()  # Also before the copy, so that a refusal is cheap.
        given = (*args, keywords) if keywords else args
        arguments = values.pack(f"{name}: an argument", given, address.stage, as_tensors=True)
        number = next(address.numbers)
        if kind == UNKNOWN:
            future: CallFuture = _Lookup(self, name, address, number)
        else:
            future = CallFuture(address, number)
        pending = Pending(number, name, kind, bool(keywords), arguments, future)
        pending.timeout = math.inf if timeout is None else timeout
        if kind != STREAM:
            address.admit(pending)
            return future
        pending.feed = feed = Feed()
        future.call_when_done(feed, partial(Feed.wake, feed))
        stream = Stream(self, address, number, feed, future)
        address.admit(pending)
        return stream

    def _refuse_own_threads(self, what: str) -> None:
        super()._refuse_own_threads(what)
        waits.refuse_endless_wait(f"{what}: {self._address.name}", self._address.needed)

    def _begin_close(self) -> Address:
        self._address.stop_accepting()
        return self._address


class _Lookup(CallFuture):
    """The future of a member's value, which may instead be called if that member is a method."""

    def __init__(self, handle: ActorHandle, name: str, address: ProxyAddress, number: int) -> None:
        super().__init__(address, number)
        self._handle, self._name = handle, name

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self._handle._send(self._name, METHOD, *args, **keywords)


class _CallableHandle(ActorHandle):
    """Only this kind is callable, because Pykka's proxies take any callable for a method."""

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self._send("__call__", self._address.members["__call__"], *args, **keywords)


def address_of(handle: ActorHandle) -> ProxyAddress:
    return handle._address


def completed(handle: ActorHandle) -> ActorHandle:
    """The same handle, once its object has been built."""
    if "__call__" in handle._address.members:
        handle.__class__ = _CallableHandle
    return handle
