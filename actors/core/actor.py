"""The one place that overrides Pykka's implementor hooks."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any

import pykka
from pykka._envelope import Envelope
from pykka.messages import _ActorStop

from tensact.actors.core.address import Address, Drain, HandleDropped, Message, refuse
from tensact.actors.core.log_relay import log_error
from tensact.actors.core.replies import thread_role
from tensact.actors.core.scheduling import scheduling
from tensact.actors.core.stopping import finish
from tensact.actors.core.unseen_errors import abandon
from tensact.tensors.errors import RuntimeStateError, TensactError
from tensact.tensors.failure import Failure
from tensact.tensors.tracebacks import release_frames

# Thousands of threads that wake together spend their time fighting for the GIL.
_DRAINED_AT_ONCE = 16
_ENDINGS = (Drain, HandleDropped)
_STOP_ALL = vars(pykka.ActorRegistry)["stop_all"].__func__.__code__


@dataclass
class ChildEnded(Message):
    child: Address


@dataclass
class Adopt(Message):
    """Have a Parent start a child. Whoever waits for the child learns the outcome from it."""

    child: Address
    kind: type["Actor"]
    arguments: tuple[Any, ...] = ()

    def refuse(self, failure: Failure) -> None:
        self.child.kill(failure)


class _Inbox:
    """What Pykka's own references put to, so that a late `ask` is refused and not lost."""

    def __init__(self, address: Address, is_root: bool) -> None:
        self._address = address
        self._is_root = is_root
        self.get = address.inbox.get
        self.empty = address.inbox.empty

    def put(self, envelope: Any) -> None:
        address = self._address
        if isinstance(envelope.message, _ActorStop) and address.dead is None:
            if not self._is_root and _is_in_stop_all():
                # Its root is stopped by the same call, and then ends every actor in a safe order.
                _confirm(envelope)
                return
            if self._is_root and _runs_under(address):  # The caller would wait for itself.
                _confirm(envelope)
                envelope = Envelope(envelope.message)
        address.post(envelope)


def _is_in_stop_all() -> bool:
    """`stop_all` sends each actor what `ActorRef.stop` does, so only the stack tells them apart."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _STOP_ALL:
        frame = frame.f_back
    return frame is not None


def _runs_under(address: Address) -> bool:
    return any(node.thread is scheduling.current_thread() for node in address.tree())


def _confirm(stop: Envelope[Any]) -> None:
    if stop.reply_to is not None:
        stop.reply_to.set(None)


class Actor(pykka.Actor):
    """A Pykka actor with its own message loop, because Pykka's can lose or pin a message.

    However it ends, every message left is refused and its parent is told. Its crash stops no
    other actor. It keeps no message while idle. Our own messages travel without an envelope;
    Pykka's `tell`, `ask` and `stop` work as usual.
    """

    # Whether Pykka's `stop` closes it and all under it, as `close` would. Only such an actor acts
    # on `ActorRegistry.stop_all`.
    is_root = False

    def __init__(self, address: Address, parent: Address | None) -> None:
        self.address = address
        self.parent = parent
        super().__init__()

    def _create_actor_inbox(self) -> Any:  # type: ignore[override]
        return _Inbox(self.address, self.is_root)

    @staticmethod
    def _create_future() -> pykka.Future[Any]:
        return pykka.ThreadingFuture()

    def _start_actor_loop(self) -> None:
        # A daemon, because the interpreter joins other threads before atexit could stop them.
        thread = scheduling.Thread(
            target=self._live, name=f"tensact-{self.address.name}", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:
            pykka.ActorRegistry.unregister(self.actor_ref)
            raise
        self.address.thread = thread

    def _live(self) -> None:
        thread_role.is_actor = True
        self.address.thread = scheduling.current_thread()
        try:
            self.run()
        except BaseException as error:
            if self.address.dead is None:
                self.on_crash(error)
            release_frames(error)  # Whoever killed the actor may have kept it as the cause.
        finally:
            self.address.kill(Failure(self.stop_error()))
            pykka.ActorRegistry.unregister(self.actor_ref)
            self.actor_stopped.set()
            self.address.sweep()
            try:
                self.on_exit()
            finally:
                if self.parent is not None:
                    self.parent.post(ChildEnded(self.address))
                elif self.address.is_dropped:  # Nobody is left to close it and hear of these.
                    abandon(self.address.unseen.take())

    def run(self) -> None:
        """Handle messages until stopped. Subclasses wrap this in what their messages need."""
        address, deliver, get = self.address, self.deliver, self.address.inbox.get
        while address.dead is None:
            deliver(get())

    def deliver(self, message: Any) -> None:
        if isinstance(message, Envelope):
            self._open(message)
        elif isinstance(message, _ENDINGS):
            self.on_drain()
        elif self.address.dead is not None:
            refuse(message, self.address.dead)
        else:
            try:
                self.on_receive(message)
            except BaseException as error:
                self.on_crash(error)
                message.refuse(self.address.dead)
                raise

    def _open(self, envelope: Envelope[Any]) -> None:
        try:
            if self.is_root and isinstance(envelope.message, _ActorStop):
                name = f"tensact-{self.address.name}/stop"
                scheduling.Thread(
                    target=partial(self._close, envelope), name=name, daemon=True
                ).start()
                return
            response = self._handle_receive(envelope.message)
        except Exception:
            if envelope.reply_to is None:
                raise
            envelope.reply_to.set_exception()
            return
        if envelope.reply_to is not None:
            envelope.reply_to.set(response)

    def _close(self, stop: Envelope[Any]) -> None:
        """Runs on a thread of its own, because an actor must not wait for others."""
        try:
            finish(self.address, None, "stop")
        finally:
            _confirm(stop)

    def on_receive(self, message: Any) -> None:
        """Ignores what it does not know, such as an app's broadcast to every Pykka actor."""

    def on_stop(self) -> None:
        self.address.kill(Failure(self.stop_error()))

    def on_drain(self) -> None:
        self.address.kill(Failure(RuntimeStateError(f"{self.address.name} is closed")))

    def stop_error(self) -> TensactError:
        """What callers are told when Pykka, and not a Drain, stopped the actor."""
        return RuntimeStateError(f"{self.address.name} was stopped")

    def on_crash(self, error: BaseException) -> None:
        log_error(f"{self.address.name} crashed", error)
        crash = type(self.stop_error())(f"{self.address.name} crashed: {error!r}")
        crash.__cause__ = error
        self.address.kill(Failure(crash))

    def on_exit(self) -> None:
        """Runs last on the actor's thread, however it ended."""


class Parent(Actor):
    """An actor whose children end before it does, and whose callers hear of their failures."""

    draining = False
    _undrained: Iterator[Address] = iter(())

    def adopt(self, child: Address, kind: type[Actor], *arguments: Any) -> None:
        """Start a child. If no thread can be had, the child's address says so."""
        self.address.add_child(child)
        if (watcher := self.address.watcher) is not None:
            watcher.adopted(self.address, child)
        try:
            kind.start(child, self.address, *arguments)
        except RuntimeError as error:
            child.kill(Failure(RuntimeStateError(f"{child.name} could not start: {error}")))
            self.address.post(ChildEnded(child))

    def on_receive(self, message: Any) -> None:
        if isinstance(message, Adopt) and self.draining:
            message.refuse(Failure(RuntimeStateError(f"{self.address.name} is closed")))
        elif isinstance(message, Adopt):
            self.adopt(message.child, message.kind, *message.arguments)
        elif isinstance(message, ChildEnded):
            child = message.child
            if child.thread is not None:
                child.thread.join()  # Telling us was its last act.
            # Left with the child too, because whoever is closing it may not have looked yet.
            self.address.unseen.add(*child.unseen.peek())
            self.address.remove_child(child)
            self.on_child_ended(child)
            self._drain_more(1)
            self._stop_if_drained()

    def on_child_ended(self, child: Address) -> None:
        """Runs once the child's thread has gone."""

    def on_drain(self) -> None:
        if not self.draining:
            self.draining, children = True, self.address.children
            for child in children:
                child.stop_accepting()
            self._undrained = (child for child in children if child.dead is None)
            self._drain_more(_DRAINED_AT_ONCE)
        self._stop_if_drained()

    def _drain_more(self, count: int) -> None:
        for child in islice(self._undrained, count):
            child.drain()

    def _stop_if_drained(self) -> None:
        if self.draining and not self.address.has_children:
            super().on_drain()
