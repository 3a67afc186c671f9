"""Asks Linux whether a file is open for writing. Its timestamps say only when a write began."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

# These file systems refuse a lease that their server has not granted, even with no writer.
_NETWORK_SYSTEMS = {"nfs", "nfs4", "cifs", "smb3"}


def has_writer(descriptor: int) -> bool | None:
    """None where the system does not say: off Linux, on a network, or for another user's file."""
    if sys.platform != "linux":
        return None
    import fcntl

    try:
        # A writer that arrives during the lease sends us a signal, and the default one is fatal.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True if _is_local(descriptor) else None
    except OSError:
        return None
    return False


def _is_local(descriptor: int) -> bool:
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    device = os.fstat(descriptor).st_dev
    return not any(
        fields[2] == f"{os.major(device)}:{os.minor(device)}"
        and fields[fields.index("-") + 1] in _NETWORK_SYSTEMS
        for fields in (mount.split(" ") for mount in mounts)
    )


def is_held_idle(file: os.stat_result) -> bool:
    """Whether this process has the file open for writing, positioned only at its start or end.

    That is how a NamedTemporaryFile or a memmap is held once it has been filled.
    """
    positions = []
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # It has been closed since.
            if os.path.samestat(os.fstat(int(name)), file):
                _, position, _, flags, *_ = Path("/proc/self/fdinfo", name).read_text().split()
                if int(flags, 8) & (os.O_WRONLY | os.O_RDWR):
                    positions.append(int(position))
    return bool(positions) and not any(0 < position < file.st_size for position in positions)
