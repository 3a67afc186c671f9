"""What only pickle can carry: users' functions, their results and their exceptions.

Pickles are attachments of their own, and pass only between an app and the workers it started.
"""

import contextlib
import os
import pickle
import sys
import threading
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from tensact.actors.core import pickles
from tensact.actors.remote import wire
from tensact.actors.remote.link import Attachment, opened
from tensact.tensors import errors
from tensact.tensors.error_copies import bare_exception, private_copy, set_cause
from tensact.tensors.errors import InvalidArgument, TensactError
from tensact.tensors.failure import Failure

_MAX_REMEMBERED = 4096


class RemoteTraceback(Exception):
    """Where an error was raised in a worker. It is that error's `__cause__`."""


def loads(what: str, attachment: Attachment) -> Any:
    return pickles.loads(what, opened(attachment).data)


def search_path() -> list[str]:
    """`sys.path`, which unpickling needs. A shared worker may have another working folder."""
    return [os.path.abspath(folder) for folder in sys.path]


def extend_search_path(path: Sequence[str]) -> None:
    sys.path += [folder for folder in path if folder not in sys.path]


def describe_failure(failure: Failure, attachments: list[Any]) -> tuple[Any, ...]:
    error, cause = failure.error, failure.error.__cause__
    # Drawn first: it lets other threads run, and two sessions may be describing one failure.
    fresh = os.urandom(8)
    failure.key = failure.key or fresh
    kind = next(k for k in type(error).__mro__ if k.__module__ == errors.__name__)
    carried = None if cause is None else describe_exception(cause, attachments)
    return failure.key, failure.seen, kind.__name__, str(error), carried


def describe_exception(error: BaseException, attachments: list[Any]) -> tuple[Any, ...]:
    place = None
    with contextlib.suppress(InvalidArgument):
        place = wire.attach(attachments, _pickled_exception(error))
    try:
        return "".join(traceback.format_exception(error)), place
    except Exception:  # Reading a frame's source can fail in any way.
        return f"{type(error).__name__}, whose traceback cannot be printed", place


def _pickled_exception(error: BaseException) -> bytes:
    """Pickle calls `__init__` with `args`, which fails or garbles many a user's exception."""
    data = pickles.dumps("an exception", error)
    with contextlib.suppress(Exception):
        copy = pickle.loads(data)
        if type(copy) is type(error) and str(copy) == str(error):
            return data
    return pickles.dumps("an exception", _WithoutInit(error))


class _WithoutInit:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return bare_exception, (type(self._error), self._error.args), vars(self._error)


def rebuild_exception(described: Sequence[Any], attachments: Sequence[Attachment]) -> BaseException:
    """The exception with its traceback as its cause, or only that if it cannot be rebuilt."""
    text, place = described
    remote = RemoteTraceback(f"\n{text.rstrip()}")
    with contextlib.suppress(InvalidArgument):
        error = None if place is None else loads("an exception", attachments[place])
        if isinstance(error, BaseException):
            set_cause(error, remote)
            return error
    return remote


def rebuild_failure(described: Sequence[Any], attachments: Sequence[Attachment]) -> Failure:
    key, seen, kind, message, cause = described
    failure = Failure(getattr(errors, kind)(message), seen=seen)
    failure.key = key
    if cause is not None:
        failure.error.__cause__ = rebuild_exception(cause, attachments)
    return failure


class KnownFailures:
    """Gives the app one Failure for one fault, however often it crosses, so it is seen once.

    A failure may hold the frames of whoever has raised its cause, so only a copy is kept here.
    Its session keeps it until it is seen, so one that has gone comes back as seen.
    """

    def __init__(self) -> None:
        self._recent: OrderedDict[bytes | None, tuple[weakref.ref[Failure], TensactError]]
        self._recent = OrderedDict()
        self._lock = threading.Lock()

    def remember(self, failure: Failure) -> Failure:
        key = failure.key
        with self._lock:
            if (known := self._recall(key)) is not None:
                return known
        spare = private_copy(failure.error)  # It may run a user's code, so not under the lock.
        with self._lock:
            known = self._recall(key) or failure
            self._recent.setdefault(key, (weakref.ref(failure), spare))
            if len(self._recent) > _MAX_REMEMBERED:
                self._recent.popitem(last=False)
        return known

    def rebuild(self, described: Sequence[Any], attachments: Sequence[Attachment]) -> Failure:
        with self._lock:
            known = self._recall(described[0])
        return known or self.remember(rebuild_failure(described, attachments))

    def _recall(self, key: bytes | None) -> Failure | None:
        if key not in self._recent:
            return None
        self._recent.move_to_end(key)
        reference, spare = self._recent[key]
        if (failure := reference()) is None:
            failure = Failure(private_copy(spare), seen=True)
            failure.key = key
            self._recent[key] = weakref.ref(failure), spare
        return failure
