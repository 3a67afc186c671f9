"""Starts the interpreter of a worker process."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence

# Not multiprocessing, which imports the app's __main__ again; and not a fork, which CUDA forbids.
# The collector is held off during imports, which leave little garbage, and skips what they made.
_START = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[2:]; "
    "from tensact.actors.remote.process_worker import main; "
    "gc.freeze(); gc.enable(); main(int(sys.argv[1]))"
)


def start_worker(link: int) -> subprocess.Popen[bytes]:
    """`link` is the descriptor of its socket. The app's 0, 1 and 2 must be open."""
    # One that the worker would not inherit is no standard stream, and must not be left closed.
    stdout, stderr = (None if os.get_inheritable(each) else subprocess.DEVNULL for each in (1, 2))
    return start_python(_START, [str(link)], [link], stdout, stderr)


def start_python(
    code: str,
    arguments: Sequence[str],
    descriptors: Sequence[int],
    stdout: int | None,
    stderr: int | None,
) -> subprocess.Popen[bytes]:
    """`code` finds `arguments` in `sys.argv`, and this process's `sys.path` after them."""
    # The worker inherits this thread's mask, so a SIGTERM waits until it has its handler.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        return subprocess.Popen(
            [sys.executable, *_interpreter_flags(), "-c", code, *arguments, *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=descriptors,
            start_new_session=True,  # So that Ctrl-C reaches the app alone.
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def describe_fate(code: int | None) -> str:
    """`code` is as Popen's `returncode`."""
    if code is None:
        return "closed its link"
    if code >= 0:
        return f"exited with code {code}"
    names = {int(known): known.name for known in signal.Signals}
    return f"was killed by {names.get(-code, 'a signal')} (signal {-code})"


def _interpreter_flags() -> list[str]:
    """Those that multiprocessing passes on, and the -X options, of which it knows only some."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    for name, value in sys._xoptions.items():
        flags += ["-X", name if value is True else f"{name}={value}"]
    return flags
