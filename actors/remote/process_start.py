"""Starts the interpreter of a worker process."""

import os
import signal
import subprocess
import sys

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
    # The worker inherits this thread's mask, so a SIGTERM waits until it has its handler.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        return subprocess.Popen(
            [sys.executable, *_interpreter_flags(), "-c", _START, str(link), *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[link],
            start_new_session=True,  # So that Ctrl-C reaches the app alone.
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _interpreter_flags() -> list[str]:
    """Those that multiprocessing passes on, and the -X options, of which it knows only some."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    for name, value in sys._xoptions.items():
        flags += ["-X", name if value is True else f"{name}={value}"]
    return flags
