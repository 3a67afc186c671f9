"""A log accepts a line as it closes, and queues it behind the marker that stops its writer."""

import queue
import threading

from tensact.testing import Scene


class AuditLog:
    def __init__(self) -> None:
        self.lines: queue.Queue[str | None] = queue.Queue()
        self.written: list[str] = []
        self.is_closed = False

    def write_until_closed(self) -> None:
        while (line := self.lines.get()) is not None:
            self.written.append(line)

    def append(self, line: str) -> bool:
        """Whether the line was accepted, and so will be written."""
        if self.is_closed:
            return False
        self.lines.put(line)
        return True

    def close(self) -> None:
        self.is_closed = True
        self.lines.put(None)


class LockedAuditLog(AuditLog):
    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()

    def append(self, line: str) -> bool:
        with self.lock:
            return super().append(line)

    def close(self) -> None:
        with self.lock:
            super().close()


def scenario(scene: Scene, app: type[AuditLog]) -> None:
    log = app()
    writer = scene.start(log.write_until_closed)
    accepted = scene.start(log.append, "ada signed in")
    log.close()
    writer.result()
    expected = ["ada signed in"] if accepted.result() else []
    assert log.written == expected, f"accepted {expected}, and wrote {log.written}"


BUGGY, FIXED = AuditLog, LockedAuditLog
OPTIONS = {"devices": 0}
