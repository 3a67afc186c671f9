"""What happens to open runtimes when the process exits or forks."""

import atexit
import contextlib
import os
import sys
import threading
import weakref
from functools import partial

from tensact.actors.address import Address
from tensact.actors.closing import abort, describe_work
from tensact.actors.patience import wait_patiently
from tensact.actors.unseen import forget_all_unseen, log_all_unseen
from tensact.actors.waiting import Future, thread_role, wait_for_all
from tensact.tensors.errors import RuntimeStateError
from tensact.tensors.failure import Failure

supervisors: weakref.WeakSet[Address] = weakref.WeakSet()


def _open_supervisors() -> list[Address]:
    return [supervisor for supervisor in list(supervisors) if supervisor.dead is None]


def _finish_accepted_work() -> None:
    """Runtimes stay open, because the app's own `atexit` hooks may still use them."""
    # Python keeps an uncaught exception there. At a prompt, that one did not end the program.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        return
    try:
        nodes = [node for supervisor in _open_supervisors() for node in supervisor.tree()]
        # Batchers send to sessions, so they come first.
        for feeders in (True, False):
            work = [f for node in nodes if node.feeds_parent is feeders for f in node.work_so_far()]
            wait = partial(wait_for_all, work)
            wait_patiently("exit", wait, None, partial(describe_work, nodes))
    except KeyboardInterrupt:
        _stop_runtimes()
        raise


def _stop_runtimes() -> None:
    for supervisor in _open_supervisors():
        abort(supervisor, "was closed because the interpreter is exiting")


@atexit.register
def _close_runtimes() -> None:
    try:
        _finish_accepted_work()  # The hooks that ran before this one may have sent more.
        _stop_runtimes()
    finally:
        log_all_unseen()


def _as_main_thread_ends() -> None:
    # Registered last, it runs first: before a hook deletes a folder or shuts Ray down.
    atexit.register(_finish_accepted_work)
    multiprocessing = sys.modules.get("multiprocessing.process")
    if multiprocessing is not None and multiprocessing.parent_process() and _open_supervisors():
        # A child of multiprocessing may run no `atexit` hook, but does wait for its threads.
        threading.Thread(target=_finish_after_other_threads, name="tensact-exit").start()


def _finish_after_other_threads() -> None:
    this = threading.current_thread()
    while others := [
        thread
        for thread in threading.enumerate()
        if thread is not this and thread.is_alive() and not thread.daemon
    ]:
        others[0].join()
    _close_runtimes()


def _disown_runtimes() -> None:
    """A forked child has the handles, but none of the threads that would answer them."""
    Future.forks += 1
    thread_role.is_actor = False  # A `submit` function may be the one that forked.
    forget_all_unseen()  # They are the parent's to report.
    reason = "belongs to the process that this one was forked from; start a new Runtime here"
    for supervisor in list(supervisors):
        for address in supervisor.tree():
            address.disown(Failure(RuntimeStateError(f"{address.name} {reason}")))


# `concurrent.futures` uses this hook too. It is refused once the main thread has ended.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_as_main_thread_ends)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_runtimes)
