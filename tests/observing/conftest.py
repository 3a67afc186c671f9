"""A reader that holds a file to the Trace Event format's rules, and a way to stall a session."""

import collections
import contextlib
import json
import tempfile
from decimal import Decimal

import pytest
from held_session import PATIENCE, Held


class TraceFile:
    """`tracks` maps a session's or a device's name to its events, in order of time."""

    def __init__(self, path):
        content = json.loads(path.read_text("ascii"), parse_float=Decimal)
        self.about, events = content["otherData"], content["traceEvents"]
        self.notes = [e["name"] for e in events if e.get("s") == "g"]
        devices = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        names = {}
        for e in events:
            if e["name"] == "thread_name":
                name, device = e["args"]["name"], devices[e["pid"]]
                assert name == "device" or name.startswith(f"{device}/")
                names[e["pid"], e["tid"]] = device if name == "device" else name
        assert len({tid for _, tid in names}) == len(set(names.values())) == len(names)
        self.tracks = {name: [] for name in names.values()}
        flows = collections.defaultdict(list)
        for e in sorted(events, key=lambda e: e.get("ts", 0)):
            assert e["ph"] in ("M", "X", "i", "s", "f")
            if e["ph"] != "M" and e.get("s") != "g":
                assert e["ts"] >= 0
                e["track"] = names[e["pid"], e["tid"]]
                (flows[e["id"]] if e["ph"] in "sf" else self.tracks[e["track"]]).append(e)
        for name in self.tracks:
            _require_nesting(self.spans(name))
        self.arrows = [self._arrow(*ends) for ends in flows.values()]

    def spans(self, track):
        return [e for e in self.tracks[track] if e["ph"] == "X"]

    def names(self, track):
        return [e["name"] for e in self.spans(track) if e["name"] != "parked"]

    def marks(self, track):
        return {e["name"]: e["args"] for e in self.tracks[track] if e["ph"] == "i"}

    def _arrow(self, start, finish):
        assert (start["ph"], finish["ph"], finish["bp"]) == ("s", "f", "e")
        assert (start["name"], start["cat"]) == (finish["name"], finish["cat"])
        for end, name in ((start, "send"), (finish, "receive")):
            around = [e for e in self.spans(end["track"]) if e["ts"] < end["ts"] < _end(e)]
            assert [e["name"] for e in around] == [name]
        return start["track"], finish["track"]


def _end(event):
    return event["ts"] + event["dur"]


def _require_nesting(spans):
    enclosing = []
    for each in spans:
        assert each["dur"] >= 0
        while enclosing and _end(enclosing[-1]) <= each["ts"]:
            enclosing.pop()
        assert not enclosing or _end(each) <= _end(enclosing[-1])
        enclosing.append(each)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "traces").mkdir()
    return tmp_path / "traces" / "trace.json"


@pytest.fixture
def read(path):
    return lambda: TraceFile(path)


@pytest.fixture
def stalled(tmp_path):
    """In `with stalled(session):` the session is stuck in a submit, in whatever process."""

    @contextlib.contextmanager
    def hold(session):
        with contextlib.closing(Held(session, tempfile.mkdtemp(dir=tmp_path))) as held:
            try:
                yield
            finally:
                held.open()
                held.future.exception(PATIENCE)

    return hold
