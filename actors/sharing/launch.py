"""Starts a process that becomes a named device's worker, unless another gets there first."""

import io
import os
import socket
import threading
from contextlib import suppress

from tensact.actors.remote.process_start import describe_fate, start_python
from tensact.actors.sharing.folder import Folder
from tensact.actors.sharing.greeting import TRY_AGAIN

# No app ever holds the lock, so one that is frozen or forks cannot keep others from starting.
# It is taken before the imports, so that those who lose the race have cost little.
_START = f"""\
import gc, sys; gc.disable(); sys.path[:] = sys.argv[5:]
import fcntl, os
link, lock, folder = map(int, sys.argv[1:4])
try:
    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    is_first = os.fstat(lock).st_nlink
except (BlockingIOError, PermissionError):
    is_first = False
if not is_first:
    try:
        os.write(link, {TRY_AGAIN!r})
    finally:
        os._exit(0)
from tensact.actors.sharing.shared_worker import main
gc.freeze(); gc.enable(); main(link, lock, folder, sys.argv[4])
"""
_TAIL_BYTES = 4096


class Child:
    """It may outlive its starter's runtime, so a thread of its own reaps it."""

    def __init__(self, folder: Folder, name: str, lock: io.FileIO, link: socket.socket) -> None:
        # The lock file is opened anew, or the worker would keep the app's share of it for good.
        with io.FileIO(f"/proc/self/fd/{lock.fileno()}", "r+") as own, folder.open_log(name) as log:
            descriptors = [link.fileno(), own.fileno(), folder.descriptor]
            self._output_from = os.fstat(log.fileno()).st_size
            arguments = [*map(str, descriptors), name]
            process = start_python(_START, arguments, descriptors, log.fileno(), log.fileno())
        process.returncode = 0  # Or Popen would reap it too, or warn that it is still running.
        self.pid = process.pid
        self._code: int | None = None
        self._reaper = threading.Thread(
            target=self._reap, name=f"tensact-{name}-reaper", daemon=True
        )
        self._reaper.start()

    def _reap(self) -> None:
        with suppress(ChildProcessError):  # The app reaps all its children, as gunicorn does.
            self._code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def fate(self, timeout: float) -> str:
        self._reaper.join(timeout)
        return "ended" if self._code is None else describe_fate(self._code)

    def last_output(self, log: io.FileIO) -> str:
        start = max(self._output_from, os.fstat(log.fileno()).st_size - _TAIL_BYTES)
        return os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace").strip()
