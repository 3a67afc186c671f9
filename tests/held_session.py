"""Holds a session in a submit, wherever it runs."""

import os
import select

PATIENCE = 20


class Held:
    """A session that is stuck in a submit until `open`. Pipes reach it in any process."""

    def __init__(self, session, folder):
        paths = [os.path.join(folder, name) for name in ("entered", "opened")]
        for path in paths:
            os.mkfifo(path)
        self._ends = entered, _ = [os.open(path, os.O_RDWR) for path in paths]
        patience = 3 * PATIENCE

        def stall(_):
            with open(paths[1], "r+b", 0) as opened, open(paths[0], "wb", 0) as entered:
                entered.write(b"!")
                select.select([opened], [], [], patience)

        self.future = session.submit(stall)
        assert select.select([entered], [], [], PATIENCE)[0]

    def open(self):
        os.write(self._ends[1], b"!")

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        """Whatever the block sent, it must not have waited for the session."""
        was_held = not self.future.done()
        self.close()
        assert was_held or kind

    def close(self):
        self.open()
        for end in self._ends:
            os.close(end)
