"""What a worker logs reaches the app's handlers, as it would from a thread."""

import logging
import os
import re
import threading
from fractions import Fraction

import pytest

import tensact as ta
from tensact.actors.core import log_relay

log = logging.getLogger("app.model")


class Keep(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records, self.before_each = [], lambda: None

    def emit(self, record):
        self.before_each()
        self.records.append(record)

    @property
    def messages(self):
        return [record.getMessage() for record in self.records]


@pytest.fixture
def kept(monkeypatch):
    monkeypatch.setattr(log_relay, "_CATCH_UP_SECONDS", 20)  # The machine may stall.
    handler, app = Keep(), logging.getLogger("app")
    monkeypatch.setattr(app, "handlers", [handler])
    monkeypatch.setattr(app, "propagate", False)
    app.setLevel(logging.INFO)
    yield handler
    app.setLevel(logging.NOTSET)
    logging.disable(logging.NOTSET)


def test_records_follow_the_apps_levels_and_come_before_the_answer(kept, session):
    def log_each(_):
        for name in ("debug", "info", "error"):
            getattr(log, name)(name)
        return log.isEnabledFor(logging.DEBUG)

    def logged():
        kept.records.clear()
        return session.submit(log_each).result(20), kept.messages

    assert logged() == (False, ["info", "error"])
    logging.getLogger("app").setLevel(logging.DEBUG)
    assert logged() == (True, ["debug", "info", "error"])
    logging.disable(logging.INFO)
    assert logged() == (False, ["error"])


def test_a_record_keeps_its_exception_its_extras_and_its_origin(kept, session):
    def fail(_):
        lock = threading.Lock()  # No pickle can carry it.
        try:
            raise KeyError("weights")
        except KeyError:
            log.exception("%d%% of %s", 50, lock, extra={"share": Fraction(1, 2), "lock": lock})

    session.submit(fail).result(20)
    (record,) = kept.records
    text = logging.Formatter().format(record)
    assert re.match(r"50% of <unlocked .*\nTraceback.*KeyError: 'weights'$", text, re.DOTALL)
    assert (record.share, "unlocked" in str(record.lock)) == (Fraction(1, 2), True)
    origin = record.name, record.funcName, record.process
    assert origin == ("app.model", "fail", session.device.pid)


def test_a_burst_arrives_whole_and_in_order(kept, session):
    session.submit(lambda _: [log.info("%d", number) for number in range(5000)]).result(60)
    assert kept.messages == [str(number) for number in range(5000)]


def test_a_module_that_sets_up_logging_as_it_is_imported_prints_once(python, tmp_path):
    (tmp_path / "library.py").write_text(
        "import logging, sys\n"
        "log = logging.getLogger('library')\n"
        "log.addHandler(logging.StreamHandler(sys.stdout))\n"
        "log.setLevel('ERROR')\n"
        "log.propagate = False\n"
        "def work(_):\n"
        "    log.info('from the library')\n"
        "    logging.warning('from the root')\n"
    )
    printed = python("""
        import library, logging, sys

        logging.basicConfig(stream=sys.stdout, format="app: %(message)s")
        library.log.setLevel("INFO")
        with ta.Runtime() as rt:
            rt.spawn("cpu", placement="process").session().submit(library.work).result(20)
    """)
    assert printed == ["from the library", "app: from the root"]


def test_a_file_handler_in_the_worker_still_works(kept, far, tmp_path):
    def log_to_file(_):
        log.addHandler(logging.FileHandler(tmp_path / "log"))
        log.warning("both")

    far.submit(log_to_file).result(20)
    assert (kept.messages, (tmp_path / "log").read_text()) == (["both"], "both\n")


def test_what_is_logged_as_a_worker_starts_and_ends_comes_before_close_returns(kept, rt):
    class Talkative:
        def __reduce__(self):
            return (lambda: log.info("unpickled") or Talkative()), ()

        def with_backend_session(self, fn):
            ta.CpuBackend().with_backend_session(fn)
            log.info("left")

    with rt.spawn(Talkative(), placement="process") as device:
        session = device.session()
        session.ones(1)
    assert kept.messages == ["unpickled", "left"]


def test_a_workers_last_words_arrive(kept, rt, far):
    with pytest.raises(ta.DeviceLost):
        far.submit(lambda _: log.error("giving up") or os._exit(1)).result(20)
    rt.close()
    assert kept.messages == ["giving up"]


def test_a_bad_record_or_handler_costs_only_that_record(kept, far, capfd):
    def fail_once():
        kept.before_each = lambda: None
        raise SystemExit("the handler broke")

    def log_three(_):
        log.info("first")
        log.info("%d", "no number")
        log.info("last")

    kept.before_each = fail_once
    far.submit(log_three).result(20)
    assert kept.messages == ["last"]
    assert "the handler broke" in capfd.readouterr().err


def test_a_flood_behind_a_stuck_handler_is_bounded_and_counted(
    kept, far, monkeypatch, caplog, eventually
):
    monkeypatch.setattr(log_relay, "_CATCH_UP_SECONDS", 0.01)
    release = threading.Event()
    kept.before_each = lambda: release.wait(60)
    try:
        far.submit(lambda _: [log.info("flood") for _ in range(5000)]).result(30)
        assert far.ones(2).sum().get(20) == 2
    finally:
        release.set()
    eventually(lambda: "dropped" in caplog.text)
    dropped = int(re.search(r"dropped (\d+) log records", caplog.text)[1])
    assert (len(kept.records), dropped) == (1024, 5000 - 1024)
