"""Local workers, and ways to watch them from outside."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tensact.actors.remote.channel import Channel

PATIENCE = 20

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]  # They read /proc.


class Watch:
    """What the kernel says of a process."""

    @staticmethod
    def state(pid):
        """Its state letter, or "" once it has gone."""
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except (FileNotFoundError, ProcessLookupError):
            return ""

    @staticmethod
    def descriptors(pid="self"):
        targets = []
        for path in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                targets.append(os.readlink(path))
        return sorted(targets)

    @staticmethod
    def segments(pid="self"):
        """The size of each mapped segment, by inode."""
        sizes = {}
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if "memfd:tensact" in line:
                span, _, _, _, inode, *_ = line.split()
                start, end = (int(address, 16) for address in span.split("-"))
                sizes[inode] = end - start
        return sizes

    @staticmethod
    def status(pid):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return dict(line.split(":", 1) for line in lines)

    @classmethod
    def resident_bytes(cls, pid):
        return int(cls.status(pid)["VmRSS"].split()[0]) << 10

    @classmethod
    def switches(cls, pid):
        """How often each thread has left a core, which one that never wakes does not."""
        counts = {}
        for thread in os.listdir(f"/proc/{pid}/task"):
            status = cls.status(f"{pid}/task/{thread}")
            counts[int(thread)] = [value for key, value in status.items() if "ctxt" in key]
        return counts


@pytest.fixture
def watch():
    return Watch


@pytest.fixture
def slow():
    return os.environ.get("TENSACT_SLOW") == "1"


@pytest.fixture
def worker(rt):
    return rt.spawn("cpu", placement="process")


@pytest.fixture
def far(worker):
    return worker.session()


@pytest.fixture
def stop(eventually):
    """Freezes a process, and returns once all its threads have stopped."""

    def freeze(pid):
        os.kill(pid, signal.SIGSTOP)
        threads = [f"{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task")]
        eventually(lambda: all(Watch.state(thread) in ("T", "") for thread in threads))

    return freeze


@pytest.fixture
def traffic(monkeypatch):
    """The bodies of the packets that the app writes, and the payload bytes on its sockets."""

    class Traffic:
        def __init__(self):
            self.bodies, self.inline_bytes = [], 0

    seen, write, read_inline = Traffic(), Channel.write, Channel.read_inline

    def counted_write(self, body, table=(), inline=(), file=None, after=0):
        seen.bodies.append(body)
        seen.inline_bytes += sum(piece.nbytes for piece in inline)
        write(self, body, table, inline, file, after)

    def counted_read(self, nbytes):
        seen.inline_bytes += nbytes
        return read_inline(self, nbytes)

    monkeypatch.setattr(Channel, "write", counted_write)
    monkeypatch.setattr(Channel, "read_inline", counted_read)
    return seen


@pytest.fixture
def python(tmp_path):
    """Runs source with -c, or as a script; requires a clean exit; and gives the lines printed."""

    def run(source, *, as_script=False):
        source = "import os, numpy as np, tensact as ta\n" + textwrap.dedent(source)
        (tmp_path / "app.py").write_text(source)
        done = subprocess.run(
            [
                sys.executable,
                "-Werror::ResourceWarning",
                *(["app.py"] if as_script else ["-c", source]),
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=3 * PATIENCE,
            start_new_session=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run
