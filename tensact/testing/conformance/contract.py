"""What a back end must do beside its ops: enter its scope, copy in and out, and give views."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tensact.backends.interface.backend import ProvidesSessions
from tensact.backends.interface.session import BackendSession
from tensact.tensors.errors import SessionEntryError
from tensact.testing.conformance.expected import exactly
from tensact.testing.conformance.layouts import Placed
from tensact.testing.conformance.trial import Departure, Staging, different, download

_PATIENCE = 20.0


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Departure(otherwise)


def _require_values(actual: object, values: Any, when: str) -> None:
    if mismatch := exactly(values).mismatch(actual):
        raise Departure(f"{when}, {mismatch}")


def check_upload(session: BackendSession, x: Placed) -> None:
    source = x.within(x.whole.copy())
    uploaded = session.upload(source)
    _require_values(source, x.values, "in the source")
    _require_values(download(session, uploaded), x.values, "in its download")
    if source.flags.writeable:
        source[...] = different(source)
        _require_values(download(session, uploaded), x.values, "after the source is overwritten")


def check_download(session: BackendSession, x: Placed) -> None:
    value = Staging(session, [x]).value(x)
    array = session.download(value)
    _require_values(array, x.values, "in the download")
    _require(array.flags.writeable, "the download is read-only")
    array[...] = different(array)
    _require_values(session.download(value), x.values, "after an earlier download is overwritten")


def check_view(session: BackendSession, x: Placed) -> None:
    whole = session.upload(x.whole.copy())
    view = session.view(whole, *x.window())
    _require_values(download(session, view), x.values, "in the view")
    other = different(x.whole)
    if isinstance(whole, np.ndarray):
        whole[...] = other
    else:
        session.assign(whole, session.upload(other))
    _require_values(download(session, view), x.within(other), "after its storage is overwritten")


def _on_a_thread(work: Callable[[], object], stuck: str) -> None:
    """A back end that guards its scope with a lock would hang where it should raise."""
    errors: list[BaseException] = []

    def run() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    _require(not thread.is_alive(), f"{stuck} did not return within {_PATIENCE} s")
    if errors:
        raise errors[0]


def passes_results_through(backend: ProvidesSessions) -> None:
    calls, token = [], object()

    def fn(session: BackendSession) -> object:
        calls.append((session, threading.current_thread()))
        return token

    result = backend.with_backend_session(fn)
    _require(len(calls) == 1, f"fn ran {len(calls)} times")
    _require(result is token, f"gave {result!r}, not what fn returned")
    session, thread = calls[0]
    _require(isinstance(session, BackendSession), f"fn got a {type(session).__name__}")
    _require(thread is threading.current_thread(), "fn ran on another thread")


def passes_errors_through(backend: ProvidesSessions) -> None:
    error, caught = LookupError("raised by fn"), None

    def fn(session: BackendSession) -> None:
        raise error

    try:
        backend.with_backend_session(fn)
    except Exception as raised:
        caught = raised
    _require(caught is error, f"fn raised {error!r}, but the caller got {caught!r}")
    backend.with_backend_session(lambda _: None)


def refuses_nesting(backend: ProvidesSessions) -> None:
    def nest(session: BackendSession) -> None:
        try:
            backend.with_backend_session(lambda _: None)
        except SessionEntryError:
            return
        raise Departure("a nested entry on one thread must raise SessionEntryError")

    _on_a_thread(lambda: backend.with_backend_session(nest), "a nested entry")


def admits_two_threads(backend: ProvidesSessions) -> None:
    """Each session of a device stays inside the scope for as long as it lives."""
    enter = backend.with_backend_session
    enter(lambda _: _on_a_thread(lambda: enter(lambda _: None), "an entry from a second thread"))


SCOPE_CHECKS = [passes_results_through, passes_errors_through, admits_two_threads, refuses_nesting]
STORAGE_CHECKS = {"upload": check_upload, "download": check_download, "view": check_view}
