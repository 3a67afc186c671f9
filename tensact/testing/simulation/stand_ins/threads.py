"""A thread that the user's code starts becomes a task, as do those of executors and Pykka."""

import concurrent.futures
import concurrent.futures.thread
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import pykka

from tensact.actors.core.futures import Future
from tensact.testing.simulation.scheduler import Task, Unwinding
from tensact.testing.simulation.stand_ins.patches import Patch, functions
from tensact.testing.simulation.world import World, here

_THREAD = dict(vars(threading.Thread))
_POOL = dict(vars(ThreadPoolExecutor))
_FUTURE = dict(vars(concurrent.futures.Future))
_ACTOR = dict(vars(pykka.Actor))
_FIRST_IDENT = 1000


@cache
def _numbered_kind(kind: type) -> type:
    members = {"__hash__": lambda self: self.serial_, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), {**members, "__slots__": ()})


def _number(world: World, made: Any) -> None:
    """Gives sets of these the same order in every process."""
    kind: Any = type(made)
    if kind.__hash__ is object.__hash__:
        made.serial_, made.__class__ = next(world.serials), _numbered_kind(kind)


def _name_of(world: World, thread: threading.Thread) -> str:
    target = vars(thread).get("_target")
    if isinstance(actor := getattr(target, "__self__", None), pykka.Actor):
        return world.label(type(actor).__name__)
    if re.fullmatch(r"ThreadPoolExecutor-\d+_\d+", thread.name):
        return world.label("pool")
    if re.fullmatch(r"Thread-\d+( \(.*\))?", thread.name):
        return world.label(getattr(target, "__name__", type(thread).__name__))
    return thread.name


def _make(world: World, thread: threading.Thread, *arguments: Any, **keywords: Any) -> None:
    if type(thread) is threading.Thread:
        _number(world, thread)
    else:  # A subclass keeps its type, and `_NumberedHash` finds this.
        vars(thread).setdefault("serial_", next(world.serials))
    _THREAD["__init__"](thread, *arguments, **keywords)


def _start(world: World, thread: threading.Thread) -> None:
    own, scheduler = vars(thread), world.scheduler
    if "_started" not in own or own["_started"].is_set():
        _THREAD["start"](thread)  # It raises the usual error.
    task = Task(scheduler, partial(_run, world, thread), _name_of(world, thread))
    scheduler.enlist(task)
    world.threads[task], world.tasks[id(thread)] = thread, task
    own["_ident"] = _FIRST_IDENT + task.number
    own["_started"].set()
    if world.user_code.has_frame(sys._getframe(2)):
        scheduler.offer_turn()


def _run(world: World, thread: threading.Thread) -> None:
    try:
        thread.run()
    except (SystemExit, Unwinding):
        pass
    except BaseException as error:
        world.fail(error)


def _join(world: World, thread: threading.Thread, timeout: float | None = None) -> None:
    task = world.tasks.get(id(thread))
    if task is None and thread.is_alive():
        world.refuse(f"joining the real thread {thread.name!r}", "Start it inside the scenario")
    if task is None:
        with world.really():
            _THREAD["join"](thread, timeout)
    elif task is world.scheduler.current:
        raise RuntimeError("cannot join current thread")
    else:
        task.join(None if timeout is None else max(timeout, 0))


def _is_alive(world: World, thread: threading.Thread) -> bool:
    if (task := world.tasks.get(id(thread))) is not None:
        return task.is_alive()
    with world.really():
        return bool(_THREAD["is_alive"](thread))


def _current(world: World) -> threading.Thread:
    task = world.scheduler.current
    if task not in world.threads and task not in world.stubs:
        world.stubs[task] = stub = threading.Thread(name=task.name, daemon=False)
        world.tasks[id(stub)], vars(stub)["_ident"] = task, _FIRST_IDENT + task.number
    return world.threads.get(task) or world.stubs[task]


def _enumerate(world: World) -> list[threading.Thread]:
    _current(world)
    return [thread for task, thread in (world.stubs | world.threads).items() if task.is_alive()]


def _add_pool_thread(world: World, pool: Any) -> None:
    if not any(pool is each for each in world.pools):
        world.pools.append(pool)
    _POOL["_adjust_thread_count"](pool)


def _submit(world: World, pool: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if any(id(thread) not in world.tasks for thread in vars(pool)["_threads"]):
        world.refuse("an executor that has real threads", "Make it inside the scenario")
    future = _POOL["submit"](pool, *arguments, **keywords)
    world.submitted.append(weakref.ref(future))
    return future


def _settle(name: str, world: World, future: Any, outcome: Any) -> None:
    """Another job may overtake this one after its last line."""
    if not world.is_ending:
        world.scheduler.offer_turn_if_wanted()
    _FUTURE[name](future, outcome)


class _NumberedInit:
    """For every future made on a simulation's thread, Tensact's own included."""

    def __init__(self, kind: type) -> None:
        self._real = vars(kind)["__init__"]

    def __get__(self, future: Any, kind: type) -> Any:
        if future is not None and (world := here.world) is not None:
            _number(world, future)
        return self._real.__get__(future, kind)


class _NumberedHash:
    def __get__(self, thread: Any, kind: type) -> Any:
        if thread is None:
            return object.__hash__
        serial = vars(thread).get("serial_")
        return partial(object.__hash__, thread) if serial is None else lambda: serial


def _crash(world: World, actor: pykka.Actor, *info: Any) -> None:
    """Pykka would only log it. An actor with an `on_failure` of its own expects to crash."""
    kind = type(actor)
    if kind.on_failure is pykka.Actor.on_failure and not kind.__module__.startswith("tensact."):
        world.fail(info[1])
    _ACTOR["_handle_failure"](actor, *info)


def is_waited_for(world: World, task: Task) -> bool:
    """Whether Python would wait for it at exit. It would first dismiss an executor's threads."""
    thread = world.threads[task]
    return not thread.daemon and not any(thread in vars(x)["_threads"] for x in world.pools)


def finish_work(world: World, pool: Any) -> None:
    """Waits until an executor's threads have done what was submitted. It stays open."""
    own = vars(pool)
    own["_work_queue"].put(_Dismissal(own["_work_queue"]))
    for thread in list(own["_threads"]):
        world.tasks[id(thread)].join()


class _Dismissal:
    """A work item that ends each thread that takes it."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def run(self, *_: object) -> None:
        self._items.put(self)
        assert here.world is not None
        here.world.scheduler.current.is_doomed = True
        raise Unwinding


def forget_all(world: World) -> None:
    """Leaves each thread as one that has ended, and each executor as one that has started none."""
    for thread in world.threads.values():
        vars(concurrent.futures.thread)["_threads_queues"].pop(thread, None)
        vars(thread).update(_is_stopped=True, join=lambda timeout=None: None, is_alive=bool)
    for pool in world.pools:
        own = vars(pool)
        own["_threads"].clear()
        own["_idle_semaphore"] = threading.Semaphore(0)
        while not own["_work_queue"].empty():
            own["_work_queue"].get_nowait()


def patches() -> list[Patch]:
    return [
        *functions(threading.Thread, __init__=_make, start=_start, join=_join, is_alive=_is_alive),
        *functions(
            threading,
            current_thread=_current,
            get_ident=lambda world: _FIRST_IDENT + world.scheduler.current.number,
            enumerate=_enumerate,
            active_count=lambda world: len(_enumerate(world)),
        ),
        *functions(ThreadPoolExecutor, submit=_submit, _adjust_thread_count=_add_pool_thread),
        *functions(
            concurrent.futures.Future,
            **{name: partial(_settle, name) for name in ("set_result", "set_exception")},
        ),
        Patch(threading.Thread, "__hash__", _NumberedHash()),
        *functions(pykka.Actor, _handle_failure=_crash),
        *(Patch(x, "__init__", _NumberedInit(x)) for x in (concurrent.futures.Future, Future)),
    ]
