"""A back end hands out sessions, each inside its execution scope."""

import itertools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, Self, TypeVar

from tensact.backends.interface.session import BackendSession
from tensact.tensors.errors import SessionEntryError

R = TypeVar("R")


class ProvidesSessions(Protocol):
    """All that `Runtime.spawn` asks of a back end."""

    def with_backend_session(self, fn: Callable[[BackendSession], R]) -> R: ...


_caller_numbers = itertools.count(-1, -1)  # A simulation numbers its own from zero up.


class _Caller(threading.local):
    """Identifies the calling thread. A simulation runs all callers on one, so sets it itself."""

    def __init__(self) -> None:
        # Not the thread's own ident: in a forked child, new threads get those of missing ones.
        self.ident = next(_caller_numbers)


caller = _Caller()


class _Gate:
    """Who may enter a back end. The copies that `with_threads` makes share its gate."""

    def __init__(self) -> None:
        self.inside: set[int] = set()
        self.refusal: str | None = None


class Backend:
    """The entry rules that every back end shares. Subclass it and override `scope`."""

    _gate: _Gate

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # Set here, so that a subclass's __init__ need not call this class's.
        backend = super().__new__(cls)
        backend._gate = _Gate()
        return backend

    def scope(self) -> AbstractContextManager[BackendSession]:
        """Enter the execution scope on this thread, and give the session that works in it."""
        return nullcontext(BackendSession())

    def with_backend_session(self, fn: Callable[[BackendSession], R]) -> R:
        """Enter the scope once and run `fn` in it. What `fn` returns or raises passes through."""
        gate, thread = self._gate, caller.ident
        refusal = "already entered on this thread" if thread in gate.inside else gate.refusal
        if refusal is not None:
            raise SessionEntryError(f"with_backend_session: {type(self).__name__} is {refusal}")
        try:
            gate.inside.add(thread)
            with self.scope() as session:
                return fn(session)
        finally:
            gate.inside.discard(thread)

    def close(self) -> None:
        """Refuse every later entry."""
        self._gate.refusal = self._gate.refusal or "closed"

    def poison(self, cause: BaseException) -> None:
        """Refuse every later entry, because `cause` left the provider unusable."""
        self._gate.refusal = f"poisoned by {type(cause).__name__}: {cause}"

    def _with_threads(self, threads: int) -> "Backend":
        """This back end, with its native kernels bounded to `threads`."""
        return self


def with_threads(backend: ProvidesSessions, threads: int) -> ProvidesSessions:
    """That back end, with its native kernels bounded to `threads` if it has any."""
    return backend._with_threads(threads) if isinstance(backend, Backend) else backend
