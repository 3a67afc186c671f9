"""The actor that runs an app's `on_restart`."""

import logging
import weakref
from collections.abc import Callable

from tensact.actors.core.actor import Actor
from tensact.actors.core.address import Address
from tensact.actors.core.replies import thread_role
from tensact.tensors.errors import RuntimeStateError, as_tensact_error
from tensact.tensors.failure import Failure

_log = logging.getLogger("tensact")


class HookAddress(Address):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        # The sessions that this call of the hook has opened.
        self.opened: weakref.WeakSet[Address] = weakref.WeakSet()


class RestartHook(Actor):
    """Runs the hook once, on a thread of its own, where it may wait for sessions.

    `fail_restart` takes the device down for a reason, and gives False if it was going anyway.
    """

    def __init__(
        self,
        address: Address,
        supervisor: Address,
        hook: Callable[[], object],
        fail_restart: Callable[[str], bool],
    ) -> None:
        super().__init__(address, supervisor)
        self._hook = hook
        self._fail_restart = fail_restart

    def run(self) -> None:
        thread_role.is_actor = False
        try:
            self._hook()
        except BaseException as error:
            thread_role.is_actor = True  # Taking the device down runs its futures' callbacks.
            name, is_state_error = self.address.name, isinstance(error, RuntimeStateError)
            was_up = self._fail_restart(f"on_restart raised {error!r}")
            if is_state_error and not was_up:  # Lost again, or closing: the app hears either way.
                _log.warning("%s was cut short: %s", name, error)
                return
            _log.exception("%s failed", name)
            if not is_state_error:
                self.address.unseen.add(Failure(as_tensact_error(name, error)))
