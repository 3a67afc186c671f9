"""Gives each task its own `threading.local` values and running event loop, on one real thread."""

import asyncio
import gc
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from tensact.testing.heap import instances_of
from tensact.testing.simulation.scheduler import Task
from tensact.testing.simulation.user_code import UserCode

# From 3.14 the running task belongs to the thread, and not to its loop.
_swap_task = vars(asyncio.tasks)["_swap_current_task"] if sys.version_info >= (3, 14) else None
_NO_HOOKS = None, None


def _kinds(kind: type = threading.local) -> list[type]:
    subclasses: list[type] = kind.__subclasses__()
    return [kind, *(x for subclass in subclasses for x in _kinds(subclass))]


def _has_initializer(kind: Any) -> bool:
    return kind.__init__ is not threading.local.__init__


class KnownLocals:
    """The process's `threading.local` objects. Looking for them takes too long to do it often."""

    def __init__(self, user_code: UserCode) -> None:
        self._user_code = user_code
        self.found = weakref.WeakValueDictionary[int, threading.local]()
        gc.unfreeze()  # The search does not see what an app has frozen.
        self.among(gc.get_referrers(*_kinds()))

    def among(self, objects: Iterable[object]) -> list[threading.local]:
        kinds = self.kinds()
        found: list[Any] = [x for x in objects if type(x) in kinds]
        self.found.update({id(x): x for x in found})  # One may outlive its schedule.
        return found

    def kinds(self) -> set[type]:
        """A library's that need initializing are left alone, since every task would pay for it."""
        return {
            kind
            for kind in _kinds()
            if not kind.__module__.startswith("tensact.")
            and (self._is_users(kind) or not _has_initializer(kind))
        }

    def _is_users(self, kind: type) -> bool:
        return self._user_code.has_module(getattr(sys.modules.get(kind.__module__), "__dict__", {}))


class ThreadState:
    def __init__(self, known: KnownLocals) -> None:
        self._known = known
        # By id: each object, and the dict that it has on this thread.
        self._locals: dict[int, tuple[threading.local, dict[str, Any]]] = {}
        self._values: dict[Task, dict[int, dict[str, Any]]] = {}
        self._loops: dict[Task, tuple[Any, Any, Any]] = {}
        self._initialized: list[int] = []
        self._adopt(list(known.found.values()))
        self._kinds = known.kinds()
        self._references = self._count_references()

    def leave(self, task: Task) -> None:
        self._adopt_new()
        values = self._values.setdefault(task, {})
        for key, (_, own) in self._locals.items():
            if own:
                values[key] = own.copy()
                own.clear()
        if (loop := asyncio._get_running_loop()) is not None:
            self._loops[task] = (
                loop,
                _swap_task and _swap_task(loop, None),
                sys.get_asyncgen_hooks(),
            )
            asyncio._set_running_loop(None)
            sys.set_asyncgen_hooks(*_NO_HOOKS)

    def enter(self, task: Task) -> None:
        values = self._values.pop(task, {})
        for key in self._initialized:
            if key not in values:
                _initialize(self._locals[key][0])
        for key, saved in values.items():
            self._locals[key][1].update(saved)
        if (running := self._loops.pop(task, None)) is not None:
            loop, current, hooks = running
            asyncio._set_running_loop(loop)
            sys.set_asyncgen_hooks(*hooks)
            if _swap_task and current is not None:
                _swap_task(loop, current)

    def forget(self) -> None:
        """What a thread kept goes when it ends."""
        self._adopt_new()
        for _, own in self._locals.values():
            own.clear()

    def release(self) -> None:
        """Otherwise each schedule would keep the last one's objects alive, and pay for them."""
        self._locals, self._values, self._initialized = {}, {}, []

    def _count_references(self) -> list[int]:
        """Each object and each subclass refers to its class, so a new one shows here."""
        return list(map(sys.getrefcount, self._kinds))

    def _adopt_new(self) -> None:
        if self._count_references() != self._references:
            # The collector is paused, so what is new is in its first generation.
            self._adopt(self._known.among(instances_of(self._known.kinds(), generation=0)))
            self._kinds = self._known.kinds()
            self._references = self._count_references()

    def _adopt(self, found: list[threading.local]) -> None:
        for each in found:
            if id(each) not in self._locals:
                self._locals[id(each)] = each, vars(each)
                self._initialized += [id(each)] * _has_initializer(type(each))


def _initialize(local: threading.local) -> None:
    """As on a new thread. Only the collector shows the arguments that it was made with."""
    parts = gc.get_referents(local)
    arguments = next((part for part in parts if type(part) is tuple), ())
    *keywords, _ = (part for part in parts if type(part) is dict)  # The last has threads' values.
    type(local).__init__(local, *arguments, **(keywords[0] if keywords else {}))
