"""Starts a hosted actor on its device, and opens the actor's session wherever that runs."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from tensact.actors.core import pickles
from tensact.actors.core.actor import Adopt
from tensact.actors.core.address import WAKE, Address, lose_device
from tensact.actors.hosting.calls import ProxyAddress
from tensact.actors.hosting.messages import Workplace
from tensact.actors.hosting.proxy import ActorProxy, Attachment
from tensact.actors.hosting.routes import LocalRoute, Route
from tensact.actors.hosting.values import no_stage
from tensact.actors.session.device_actor import DeviceActor
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.supervision.placement import Placed, SessionDefaults
from tensact.actors.supervision.supervisor import DeviceSlot, ToDevice
from tensact.hosting.handle import ActorHandle, address_of
from tensact.sender import sender_of
from tensact.session_names import check_name
from tensact.tensors.arguments import at_least
from tensact.tensors.errors import InvalidArgument, RuntimeStateError
from tensact.tensors.failure import Failure

if TYPE_CHECKING:
    from tensact.actors.remote.remote_client import Site

Factory = Callable[[Any], Any]


class _Home:
    def __init__(
        self, supervisor: Address, slot: DeviceSlot, new_route: Callable[[Attachment], Route]
    ) -> None:
        self._supervisor, self._slot, self._new_route = supervisor, slot, new_route

    def open(self, client: Attachment) -> Route:
        route = self._new_route(client)
        self._supervisor.post(ToDevice(self._slot, route.opening))
        return route

    def why_it_stays_down(self) -> Failure | None:
        return self._slot.retired

    def fail_restart(self, reason: str) -> None:
        self._slot.up_since = None
        lose_device(self._slot.address, reason)

    def on_change(self, address: ProxyAddress) -> None:
        if address.dead is not None:
            self._slot.hosted.pop(address, None)
        for each in list(self._slot.hosted):
            each.post(WAKE)


def _elders(slot: DeviceSlot, address: weakref.ref[ProxyAddress]) -> list[ProxyAddress]:
    earlier = itertools.takewhile(lambda each: each is not address(), list(slot.hosted))
    return [each for each in earlier if each.dead is None and each.built.done()]


class Hosting:
    """A device's hosted actors, in the app."""

    def __init__(self, supervisor: Address, slot: DeviceSlot, defaults: SessionDefaults) -> None:
        self._supervisor, self._slot, self._defaults = supervisor, slot, defaults
        self._numbers = itertools.count()
        self._named: dict[str, weakref.ref[ActorHandle]] = {}

    @contextmanager
    def starting(
        self, device: object, factory: Factory, name: str | None, limits: tuple[int, int]
    ) -> Iterator[ActorHandle]:
        """Start an actor, and end it again if its caller's wait fails or is abandoned."""
        if not callable(factory):
            raise InvalidArgument(
                f"host: expected a function of the session that builds the object, not a "
                f"{type(factory).__name__}; try host(lambda s: ...)"
            )
        if name is not None:
            check_name("host", name)
        slot, own_name = self._slot, name or f"actor-{next(self._numbers)}"
        stage = getattr(getattr(self._supervisor, "pool", None), "lease", no_stage)
        address = ProxyAddress(
            f"{slot.name}/{own_name}",
            at_least("host", "max_pending", limits[0], 1),
            at_least("host", "max_pending_bytes", limits[1], 1),
            stage if slot.placed.shares_memory else no_stage,
        )
        if (failure := slot.retired or self._supervisor.dead) is not None:
            raise failure.report()
        handle = ActorHandle(device, address)
        if name is not None and (known := self._claim(name, handle)) is not handle:
            yield known
            return
        try:
            home = _Home(self._supervisor, slot, self._routes(device, factory, own_name, name))
            address.elders = partial(_elders, slot, weakref.ref(address))
            slot.hosted[address] = None
            self._supervisor.post(Adopt(address, ActorProxy, (home,)))
            yield handle
        except BaseException:
            address.kill(Failure(RuntimeStateError(f"{address.name} was abandoned as it started")))
            slot.hosted.pop(address, None)
            raise

    def _claim(self, name: str, handle: ActorHandle) -> ActorHandle:
        """The open handle of that name, or else this one."""
        named, ours = self._named, weakref.ref(handle)
        while True:
            held = named.setdefault(name, ours)
            if (known := held()) is not None:
                address = address_of(known)
                if address.dead is None and not address.is_closing:
                    return known
            # One line without a call, so no other thread can claim the name in between.
            if name in named and named[name] is held: del named[name]  # noqa: E701  # fmt: skip

    def _routes(
        self, device: object, factory: Factory, own_name: str, name: str | None
    ) -> Callable[[Attachment], Route]:
        full_name = f"{self._slot.name}/{own_name}"
        if self._slot.placed.actor is DeviceActor:
            return partial(LocalRoute, full_name, partial(_open, device, own_name, factory))
        from tensact.actors.remote.remote_route import RemoteRoute

        opener = partial(_open_in_worker, self._defaults, own_name, factory)
        return partial(RemoteRoute, full_name, name, pickles.dumps("host: the factory", opener))


def _open(device: Any, name: str, factory: Factory) -> Workplace:
    session = device.session(name=f"{name[:90]}/session")
    return Workplace(session, sender_of(session).mailbox, factory)


class _NoSupervisor(Address):
    """Takes a supervisor's messages in a worker, where the device is never restarted."""

    def __init__(self, device: Address) -> None:
        super().__init__(device.name)
        self._device = device

    def post(self, message: Any) -> None:
        if isinstance(message, ToDevice | Adopt):
            self._device.post(getattr(message, "message", message))


def _open_in_worker(
    defaults: SessionDefaults, name: str, factory: Factory, site: "Site"
) -> Workplace:
    from tensact.device import Device

    placed = Placed("", DeviceActor, None, partial(Mailbox, fusion=defaults.fusion))
    slot = DeviceSlot(site.device.name, placed, site.device, site.memory, max_restarts=0)
    device = Device(None, _NoSupervisor(site.device), slot, defaults, lambda: None, set())
    return _open(device, name, factory)
