"""Locks and simple queues stay the real objects, and only a wait for one goes to the scheduler.

Events, conditions, semaphores, barriers, queues and futures are built on these.
"""

import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from tensact.testing.simulation.stand_ins.patches import Patch, functions
from tensact.testing.simulation.world import World, here

_LOCK: Any = type(threading.Lock())
_RLOCK: Any = type(threading.RLock())
_REAL = {kind: dict(vars(kind)) for kind in (_LOCK, _RLOCK, queue.SimpleQueue)}
# A lock that no task holds is a real thread's, which soon lets go, or was left locked earlier.
_REAL_HOLDER_SECONDS = 1.0


def _real(name: str, lock: Any, *arguments: Any) -> Any:
    return _REAL[_RLOCK if isinstance(lock, _RLOCK) else _LOCK][name](lock, *arguments)


def _acquire(world: World, lock: Any, blocking: bool = True, timeout: float = -1) -> bool:
    scheduler = world.scheduler
    if timeout != -1:
        _real("acquire", threading.Lock(), blocking, timeout)  # It checks the arguments.
    # A library's turns could depend on its caches, so only the user's own call gives one.
    if world.user_code.has_frame(sys._getframe(2)) and not world.is_ending:
        scheduler.offer_turn_if_wanted()
    holding, deadline = world.held.get(id(lock)), scheduler.deadline(timeout)
    if isinstance(lock, _RLOCK) and holding is not None and holding.holder is scheduler.current:
        holding.depth += 1
        return bool(_real("acquire", lock))
    patience = _REAL_HOLDER_SECONDS if blocking else 0
    while not _take(world, lock, patience):
        if not blocking or not scheduler.block_until(_is_free(world, lock), deadline):
            return False
    return True


def _take(world: World, lock: Any, patience: float) -> bool:
    is_held = id(lock) in world.held
    if is_held and isinstance(lock, _RLOCK):  # All tasks are one thread, which it would let in.
        return False
    if not _real("acquire", lock, True, 0 if is_held else patience):
        return False
    world.hold(lock, world.scheduler.current)
    return True


def _is_free(world: World, lock: Any) -> Callable[[], bool]:
    if isinstance(lock, _RLOCK):
        return lambda: id(lock) not in world.held
    return lambda: not lock.locked()


def _release(world: World, lock: Any, *_: object) -> None:
    holding = world.held.get(id(lock))
    is_own = holding is not None and holding.holder is world.scheduler.current
    if not is_own and world.is_ending:  # It was ended while it waited to get the lock back.
        return
    if not is_own and holding is not None and isinstance(lock, _RLOCK):
        raise RuntimeError("cannot release un-acquired lock")
    _real("release", lock)
    if holding is not None:
        holding.depth -= 1
        if not holding.depth:
            del world.held[id(lock)]


def _is_owned(world: World, lock: Any) -> bool:
    holding = world.held.get(id(lock))
    return holding is not None and holding.holder is world.scheduler.current


def _release_wholly(world: World, lock: Any) -> Any:
    world.held.pop(id(lock), None)
    return _real("_release_save", lock)


def _acquire_again(world: World, lock: Any, state: tuple[int, int]) -> None:
    while not _take(world, lock, _REAL_HOLDER_SECONDS):
        world.scheduler.block_until(_is_free(world, lock), None)
    _real("release", lock)
    _real("_acquire_restore", lock, state)
    world.held[id(lock)].depth = state[0]


def _get(world: World, items: Any, block: bool = True, timeout: float | None = None) -> Any:
    if block and timeout is not None and timeout < 0:
        raise ValueError("'timeout' must be a non-negative number")
    scheduler = world.scheduler
    deadline = scheduler.deadline(timeout)
    while block and items.empty() and scheduler.block_until(items.qsize, deadline):
        pass
    return items.get_nowait()


class _LocksMethod:
    """A Condition keeps its lock's methods as they were when it was made. This looks afresh."""

    def __init__(self, name: str) -> None:
        self._name, self._default = name, vars(threading.Condition).get(name)

    def __get__(self, condition: Any, kind: type) -> Any:
        if condition is None:
            return self._default
        own = vars(condition)
        if self._name not in own and self._default is not None:
            return self._default.__get__(condition, kind)
        return own[self._name] if here.world is None else getattr(own["_lock"], self._name)

    def __set__(self, condition: Any, method: Any) -> None:
        vars(condition)[self._name] = method


def release_all(world: World) -> None:
    """A lock that outlives the schedule must not stay with a task that has gone."""
    while world.held:
        lock = world.held.popitem()[1].lock
        if isinstance(lock, _RLOCK) and _real("_is_owned", lock):
            _real("_release_save", lock)
        elif isinstance(lock, _LOCK) and lock.locked():
            _real("release", lock)


def patches() -> list[Patch]:
    both: dict[str, Any] = {"acquire": _acquire, "__enter__": _acquire}
    both |= {"release": _release, "__exit__": _release}
    own: dict[str, Any] = {"_is_owned": _is_owned, "_release_save": _release_wholly}
    own["_acquire_restore"] = _acquire_again
    return [
        *functions(_LOCK, **both),
        *functions(_RLOCK, **both, **own),
        *functions(queue.SimpleQueue, get=_get),
        *(Patch(threading.Condition, x, _LocksMethod(x)) for x in ("acquire", "release", *own)),
    ]
