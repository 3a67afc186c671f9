"""Ways to hold a hosted method, and to see what it did, in any process."""

import os
import select

import pytest

PATIENCE = 20


@pytest.fixture
def gate(tmp_path):
    """`gate.pass_through` blocks until `gate.open()`. `gate.reached()` waits for it to block."""
    paths = [str(tmp_path / name) for name in ("reached", "opened")]
    for path in paths:
        os.mkfifo(path)
    ends = [os.open(path, os.O_RDWR) for path in paths]

    def pass_through():
        with open(paths[1], "r+b", 0) as opened, open(paths[0], "wb", 0) as reached:
            reached.write(b"!")
            if select.select([opened], [], [], 60)[0]:
                opened.read(1)

    class Gate:
        def reached(self):
            assert select.select([ends[0]], [], [], PATIENCE)[0]
            os.read(ends[0], 1)

        def open(self):
            os.write(ends[1], b"!")

    made = Gate()
    made.pass_through = pass_through
    yield made
    made.open()
    for end in ends:
        os.close(end)


@pytest.fixture
def notebook():
    """The class of an object that notes its calls. It is local, so that it is pickled by value."""

    class Notebook:
        def __init__(self, session):
            self.session, self.notes = session, []

        def note(self, value):
            self.notes.append(value)
            return len(self.notes)

        def run(self, function, *args, **keywords):
            return function(*args, **keywords)

        def echo(self, value):
            return value

        def count(self, limit=None):
            try:
                number = 0
                while number != limit:
                    self.notes.append(number)
                    yield number
                    number += 1
            finally:
                self.notes.append("stopped")

    return Notebook
