"""What happens to open runtimes when the process exits or forks."""

import atexit
import contextlib
import os
import sys
import threading
import weakref
from functools import partial

from tensact.actors.core.address import Address
from tensact.actors.core.futures import Future, wait_for_all
from tensact.actors.core.long_waits import wait_patiently
from tensact.actors.core.replies import thread_role
from tensact.actors.core.stopping import abort, describe_work, finish
from tensact.actors.core.unseen_errors import forget_all_unseen, log_all_unseen
from tensact.actors.session.mailbox import Mailbox
from tensact.tensors.errors import RuntimeStateError
from tensact.tensors.failure import Failure

supervisors: weakref.WeakSet[Address] = weakref.WeakSet()
# The threads that carried the program on when the main thread ended.
_outlive_main: list[threading.Thread] = []


def open_supervisors() -> list[Address]:
    return [supervisor for supervisor in list(supervisors) if supervisor.dead is None]


def _has_crashed() -> bool:
    """Whether an uncaught exception ends the program."""
    # Python keeps that exception there. So do consoles and the like, for one that they caught.
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or traceback.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return False
    return not _outlive_main or isinstance(sys.last_value, KeyboardInterrupt)


def _finish_accepted_work() -> None:
    """Runtimes stay open, because the app's own `atexit` hooks may still use them."""
    try:
        running = [] if _has_crashed() else open_supervisors()
        nodes = [node for supervisor in running for node in supervisor.tree()]
        for node in nodes:
            if isinstance(node, Mailbox):
                node.wind_down()  # A `while_loop` may never end.
        # Batchers send to sessions, so they come first.
        for feeders in (True, False):
            work = [f for node in nodes if node.feeds_parent is feeders for f in node.work_so_far()]
            wait = partial(wait_for_all, work)
            wait_patiently("exit", wait, None, partial(describe_work, nodes))
    except KeyboardInterrupt:
        _stop_runtimes()
        raise


def _stop_runtimes() -> None:
    for supervisor in open_supervisors():
        abort(supervisor, "was closed because the interpreter is exiting")


@atexit.register
def _close_runtimes() -> None:
    try:
        _finish_accepted_work()  # Hooks may have sent more, and one runtime may feed another.
        for supervisor in [] if _has_crashed() else open_supervisors():
            finish(supervisor, None, "exit")
    finally:
        _stop_runtimes()
        log_all_unseen()


def _other_foreground_threads() -> list[threading.Thread]:
    """Those that the process waits for before it exits."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    return [thread for thread in others if thread.is_alive() and not thread.daemon]


def _as_main_thread_ends() -> None:
    _outlive_main.extend(x for x in _other_foreground_threads() if x.name != "tensact-compiler")
    # Registered last, it runs first: before a hook deletes a folder or shuts Ray down.
    atexit.register(_finish_accepted_work)
    multiprocessing = sys.modules.get("multiprocessing.process")
    if multiprocessing is not None and multiprocessing.parent_process() and open_supervisors():
        # A child of multiprocessing may run no `atexit` hook, but does wait for its threads.
        threading.Thread(
            target=_finish_after_other_threads, name="tensact-exit", daemon=False
        ).start()


def _finish_after_other_threads() -> None:
    while others := _other_foreground_threads():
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
