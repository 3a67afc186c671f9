"""Brings a worker's log records to the app's loggers, and the app's levels to the worker."""

import logging
import operator
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensact.actors.core import pickles
from tensact.actors.core.log_relay import LogRelay
from tensact.actors.remote import pickling, wire
from tensact.tensors.errors import InvalidArgument

SendLog: TypeAlias = Callable[[bytes], None]

# The bytes of records that the app has yet to handle. A small record counts as _LEAST_BYTES.
_WINDOW_BYTES = 1 << 20
_LEAST_BYTES = 1 << 10
_ACKNOWLEDGE_BYTES = 16 << 10
# How long a thread that logs waits for room, before records are dropped.
_ROOM_SECONDS = 1.0
_PLAIN = (str, int, float, bool, bytes, type(None))

# `logging` has no hook for a change of level, but empties this cache on each one.
_level_cache: dict[object, object] = vars(logging.root)["_cache"]
_UNCHANGED = object()


def _weight(body: bytes) -> int:
    return max(len(body), _LEAST_BYTES)


class LogReceiver:
    """The app's end, for one worker."""

    def __init__(self, name: str, tell_device: Callable[..., None]) -> None:
        self.relay = LogRelay(name)
        self._tell_device = tell_device
        self._levels_sent = object()
        self._levels_lock = threading.Lock()
        self._handled_bytes = 0

    def has_sent_levels(self) -> bool:
        return _level_cache.get(_UNCHANGED) is self._levels_sent

    def send_levels(self) -> None:
        """Send the app's log levels if any has changed. Only an actor's thread may call this."""
        if self.has_sent_levels():
            return
        with self._levels_lock:
            version = _level_cache.setdefault(_UNCHANGED, object())
            loggers = logging.root.manager.loggerDict.copy().items()
            levels = {name: level for name, each in loggers if (level := getattr(each, "level", 0))}
            levels[""] = logging.root.level
            self._tell_device(wire.LOG_LEVELS, levels, logging.root.manager.disable)
            self._levels_sent = version

    def receive(self, body: bytes, attributes: Sequence[Any]) -> None:
        """Runs on the link's thread."""
        self.relay.put(partial(self._handle, attributes, _weight(body)))

    def _handle(self, attributes: Sequence[Any], weight: int) -> None:
        self._handled_bytes += weight
        if self._handled_bytes >= _ACKNOWLEDGE_BYTES:
            self._tell_device(wire.LOGS_HANDLED, self._handled_bytes)
            self._handled_bytes = 0
        record = logging.makeLogRecord({name: _rebuild(*value) for name, *value in attributes})
        if record.levelname == f"Level {record.levelno}":  # Only the app may have named it.
            record.levelname = logging.getLevelName(record.levelno)
        logger = logging.getLogger(record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)


class LogRouter:
    """Gives each of a worker's records to one of its apps.

    A handler on the root would not do. Modules set levels, add console handlers and stop
    propagation as they are imported, which the worker does later than the app, and over again.
    """

    def __init__(self) -> None:
        # Oldest first, each with the test for whether this thread works for that app alone.
        self._senders: dict[LogSender, Callable[[], bool]] = {}

    def add(self, sender: "LogSender", owns_this_thread: Callable[[], bool]) -> None:
        self._senders[sender] = owns_this_thread

    def remove(self, sender: "LogSender") -> None:
        self._senders.pop(sender, None)

    def install(self) -> None:
        """Take over this process's loggers. A process that is forked from it gets them back."""
        own_level, own_call = logging.Logger.getEffectiveLevel, logging.Logger.callHandlers

        def level(logger: logging.Logger) -> int:
            senders = [] if _is_rays(logger) else list(self._senders)
            return min([own_level(logger), *(each.level_in_app(logger.name) for each in senders)])

        def call(logger: logging.Logger, record: logging.LogRecord) -> None:
            if _is_rays(logger) or not self._senders:
                own_call(logger, record)
                return
            self._route(logger.name, record)
            if record.levelno >= own_level(logger):
                _call_all_but_consoles(logger, record)

        _replace_logger_methods(level, call)
        os.register_at_fork(after_in_child=partial(_replace_logger_methods, own_level, own_call))

    def _route(self, name: str, record: logging.LogRecord) -> None:
        """To the app whose work logged it, or else to the oldest that wants it and keeps up."""
        senders = self._senders.copy()
        owners = [each for each, owns in senders.items() if len(senders) > 1 and owns()]
        willing = [each for each in owners or senders if record.levelno >= each.level_in_app(name)]
        if willing:
            next(filter(LogSender.has_room, willing), willing[0]).forward(record)


class LogSender:
    """The worker's end, for one app."""

    def __init__(self, send: SendLog) -> None:
        self._send = send
        self._levels = {"": logging.WARNING}
        self._disabled_to = logging.NOTSET
        self._room = threading.Condition()
        self._unhandled_bytes = self._dropped = 0

    def set_levels(self, levels: dict[str, int], disabled_to: int) -> None:
        # Every app's threads read these, so a bad one must raise here.
        checked = {name: operator.index(level) for name, level in levels.items()}
        self._levels = {"": logging.WARNING} | checked
        self._disabled_to = operator.index(disabled_to)
        logging.root.setLevel(logging.root.level)  # Which empties every logger's cache.

    def make_room(self, handled_bytes: int) -> None:
        with self._room:
            self._unhandled_bytes -= handled_bytes
            dropped, self._dropped = self._dropped, 0
            self._room.notify_all()
        if dropped:
            text = "process %d dropped %d log records, because the app's handlers did not keep up"
            counts = os.getpid(), dropped
            record = logging.LogRecord("tensact", logging.WARNING, __file__, 0, text, counts, None)
            self.forward(record, needs_room=False)

    def level_in_app(self, name: str) -> int:
        levels = self._levels
        while name not in levels:
            name = name.rpartition(".")[0]
        return max(levels[name], self._disabled_to + 1)

    def forward(self, record: logging.LogRecord, needs_room: bool = True) -> None:
        try:
            body = wire.pack_reentrantly((wire.LOGS, 0, _describe(record), None, None))
        except Exception:  # Such as arguments that do not fit the message.
            logging.Handler().handleError(record)
            return
        with self._room:
            patience = 0 if self._dropped else _ROOM_SECONDS
            if needs_room and not self._room.wait_for(self.has_room, patience):
                self._dropped += 1
                return
            self._unhandled_bytes += _weight(body)
        self._send(body)

    def has_room(self) -> bool:
        return self._unhandled_bytes < _WINDOW_BYTES


def _replace_logger_methods(level: Any, call: Any) -> None:
    logging.Logger.getEffectiveLevel = level  # type: ignore[method-assign]
    logging.Logger.callHandlers = call  # type: ignore[method-assign]
    logging.root.setLevel(logging.root.level)


def _is_rays(logger: logging.Logger) -> bool:
    """Ray keeps its own logs, and carrying one of its records could make it log another."""
    return logger.name.partition(".")[0] == "ray"


def _call_all_but_consoles(logger: logging.Logger | None, record: logging.LogRecord) -> None:
    """What appears on stdout and stderr is for the app's handlers to decide."""
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    while logger is not None:
        for handler in logger.handlers:
            stream = getattr(handler, "stream", None)
            if record.levelno >= handler.level and (stream is None or stream not in consoles):
                handler.handle(record)
        logger = logger.parent if logger.propagate else None


def _describe(record: logging.LogRecord) -> list[tuple[Any, ...]]:
    """Each attribute's name, its value or else its text, and any pickle of it."""
    attributes = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
    if record.exc_info and not record.exc_text:
        attributes["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return [(str(name), *_describe_value(value)) for name, value in attributes.items()]


def _describe_value(value: Any) -> tuple[Any, bytes | None]:
    if type(value) in _PLAIN:
        return value, None
    text, pickled = object.__repr__(value), None
    with suppress(Exception):
        text = str(value)
    with suppress(InvalidArgument):
        pickled = pickles.dumps("a log record", value)
    return text, pickled


def _rebuild(value: Any, pickled: bytes | None) -> Any:
    if pickled is not None:
        with suppress(InvalidArgument):
            return pickling.loads("a log record", np.frombuffer(pickled, np.uint8))
    return value
