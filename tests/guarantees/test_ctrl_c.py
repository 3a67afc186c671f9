"""Ctrl-C at any point of any call leaves the session usable, and `close` working.

Each test raises KeyboardInterrupt at the call's first point, then at its second, and so on to its
end. The points are those where Python delivers signals: calls and returns from C, and under a
debugger also every line.
"""

import concurrent.futures
import contextlib
import itertools
import sys
import threading

import numpy as np
import pytest

import tensact as ta

PATIENCE = 20

# An interrupt may land in a finalizer, or between the opening of a file and its `with` block.
pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning"
)


def interrupted_at(point, kind, call):
    """Run `call`, and give whether it had that many points."""
    countdown = itertools.count(point, -1)

    def on_call(frame, event, _):
        if event in ("call", "c_return") and next(countdown) == 0:
            raise KeyboardInterrupt

    def on_line(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("tensact."):
            return None
        if event == "line" and next(countdown) == 0:
            raise KeyboardInterrupt
        return on_line

    install, hook = (sys.setprofile, on_call) if kind == "calls" else (sys.settrace, on_line)
    try:
        install(hook)
        call()
    except KeyboardInterrupt:
        pass
    finally:
        install(None)
    return next(countdown) < 0


def at_every_point(kind, prepare):
    """Yields after each interrupted call. `prepare()` gives the call."""
    prepare()()  # So that imports and caches add no points.
    for point in itertools.count():
        if not interrupted_at(point, kind, prepare()):
            assert point > 2
            return
        yield point


class App:
    def __init__(self, rt, placement, folder):
        self.rt, self.folder = rt, folder
        self.device = rt.spawn("cpu", placement=placement, memory_limit=1 << 30)
        self.s, self.t = self.device.session(), self.device.session()
        self.narrow = self.device.session(max_pending_ops=1)
        self.x, self.large = self.s.ones(4), np.ones(1 << 15)
        self.batcher = ta.Batcher(self.t, lambda batch: self.t.tensor(batch), max_delay=0)
        self.actor = self.device.host(lambda _: lambda x: x)
        self.counter = self.device.host(lambda _: lambda n: (yield from range(n)))
        self.results = []
        self.step = self.s.record(lambda x: x + 1, self.x)

    def require_working(self):
        for added, result in enumerate(self.results):
            assert result.get(PATIENCE).tolist() == [2 + added] * 4
        for session in (self.s, self.t, self.narrow):
            y = session.tensor(self.large).sum() + 1
            assert y.get(PATIENCE) == self.large.size + 1
            assert y.done()
        assert self.batcher.submit(2).result(PATIENCE) == 2
        assert self.actor(3).result(PATIENCE) == 3

    def late_future(self):
        """One that is pending for a moment, so that its caller does wait."""
        return self.s.submit(lambda _: threading.Event().wait(0.002))


def failing_sync(app):
    app.s.submit(lambda _: 1 / 0)
    with contextlib.suppress(ta.BackendError):
        app.s.sync()


def in_quick_succession(app):
    """After the first wait, the caller writes and reads a worker's line itself."""
    app.x.get()
    app.results = [app.s.tensor([1.0]) + app.x]
    app.results.append(app.step(app.results[0]))
    app.x.get()


CALLS = {
    "quick succession": in_quick_succession,
    "hosted": lambda app: [app.actor(1).result() for _ in range(2)],
    "stream": lambda app: next(app.counter(2)),
    "op": lambda app: app.x + app.x,
    "in place": lambda app: app.s.add(app.x, 0, out=app.x),
    "upload": lambda app: app.s.tensor(app.large),
    "get": lambda app: app.x.get(),
    "full": lambda app: [app.narrow.ones(1) for _ in range(2)],
    "transfer": lambda app: app.x.to(app.t),
    "copy": lambda app: ta.copy(app.x, app.t.ones(4), context=app.s),
    "cancel": lambda app: (app.late_future().cancel(), (app.x + 1).cancel()),
    "result": lambda app: app.late_future().result(),
    "callback": lambda app: app.late_future().add_done_callback(repr),
    "wait": lambda app: concurrent.futures.wait([app.late_future(), app.x.fetch()]),
    "as_completed": lambda app: list(concurrent.futures.as_completed([app.late_future()])),
    "sync": failing_sync,
    "session": lambda app: app.device.session(),
    "batch": lambda app: app.batcher.submit(1, timeout=PATIENCE).result(),
    "batcher": lambda app: ta.Batcher(app.s, app.s.tensor),
    "save": lambda app: ta.save(app.folder / "x.safetensors", {"x": app.x}),
    "trace": lambda app: app.rt.trace(app.folder / "trace.json").close(),
}


@pytest.mark.parametrize("kind", ["calls", "lines"])
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("where", ["thread", "process"])
def test_the_sessions_go_on_working(tmp_path, background, where, name, kind):
    rt = ta.Runtime()
    app = App(rt, where, tmp_path)
    for _ in at_every_point(kind, lambda: lambda: CALLS[name](app)):
        # From another thread, which a lock that this one was left holding would stop.
        background(app.require_working).result(PATIENCE)
        if rt._trace is not None:
            rt._trace.close()
    error = background(rt.close).exception(PATIENCE)
    assert error is None or isinstance(error.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("kind", ["calls", "lines"])
def test_a_close_that_was_interrupted_can_be_repeated(background, kind):
    started = []

    def prepare():
        rt = ta.Runtime()
        started[:] = rt, rt.spawn("cpu").session().ones(1).fetch()
        return rt.close

    for _ in at_every_point(kind, prepare):
        rt, future = started
        background(rt.close).result(PATIENCE)
        assert future.done()


@pytest.mark.parametrize("kind", ["calls", "lines"])
def test_an_interrupted_start_leaves_the_next_runtime_working(background, kind):
    def use_another():
        with ta.Runtime() as rt:
            return rt.spawn("cpu").session().ones(1).item()

    for _ in at_every_point(kind, lambda: lambda: ta.Runtime().spawn("cpu")):
        assert background(use_another).result(PATIENCE) == 1


@pytest.mark.parametrize("send", [lambda x, t: t.ones(1), lambda x, t: x.to(t)], ids=["op", "to"])
def test_done_is_true_to_its_word_when_a_debugger_lets_another_sender_in(rt, background, send):
    device = rt.spawn("cpu")
    x, session = device.session().ones(1), device.session()

    def on_line(frame, event, _):
        if event == "line" and next(countdown) == 0:
            other = background(session.ones, 1).result(PATIENCE)
            other.get(PATIENCE)
            verdicts.append(other.done())
        return on_line

    for point in itertools.count():
        countdown, verdicts = itertools.count(point, -1), []
        sys.settrace(on_line)
        try:
            own = send(x, session)
        finally:
            sys.settrace(None)
        own.get(PATIENCE)
        if not verdicts:
            break
        assert (verdicts, own.done()) == ([True], True)
    assert point > 10
