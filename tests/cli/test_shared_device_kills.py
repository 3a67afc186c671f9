"""The stress tester's kills of a named device and its apps, and the faults that it finds."""

import os
import re
import sys
import tempfile
import threading

import pytest

import tensact as ta
from tensact.testing.stress import leaks, sharing
from tensact.testing.stress.report import Report
from tensact.testing.stress.runner import Options, stress

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="named devices need Linux")


@pytest.fixture(autouse=True)
def leaves_no_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert os.listdir(tmp_path) == []


def run(kills=0, hang_seconds=30.0, leak_seconds=10.0):
    report, stop = Report(seed=0), threading.Event()
    stop.set()
    sharing.Sharing(report, stop, "cpu", kills, hang_seconds, leak_seconds).run()
    return report.summary()


def findings_with(monkeypatch, in_worker, **limits):
    """`in_worker` is a line that each worker runs as it starts."""
    edit = f"launch._START.replace('gc.freeze()', {in_worker + '; gc.freeze()'!r})"
    plant = f"from tensact.actors.sharing import launch; launch._START = {edit}; from tensact"
    monkeypatch.setattr(sharing, "_START", sharing._START.replace("from tensact", plant))
    monkeypatch.setattr(sharing, "APPS", 1)
    faults = run(**limits)["faults"]
    return "\n".join(" ".join([f["kind"], f["message"], *f.get("waits", ())]) for f in faults)


def test_kills_under_load_leave_nothing_wrong():
    summary = run(kills=10)
    assert summary["faults"] == []
    assert summary["injected"]["kill_shared_device"] >= 3
    assert sum(summary["injected"].values()) >= 10
    assert summary["checks"] > 100


def test_what_a_worker_keeps_of_dead_apps_is_found(monkeypatch):
    in_worker = (
        "from tensact.actors.remote.worker import Worker; kept = []; "
        "Worker.close = lambda worker: kept.append(worker); "
        "from tensact.actors.sharing.folder import Folder; Folder.remove = lambda *_, **__: None"
    )
    found = findings_with(monkeypatch, in_worker, leak_seconds=0.5)
    for expected in (r"still holds \d+ tensor", "is still running", r"the file stress\.sock"):
        assert re.search(f"leaks .*{expected}", found)


def test_results_that_go_to_the_wrong_request_are_found(monkeypatch):
    in_worker = (
        "from tensact.actors.hosting.hosted_actor import HostedActor; "
        "compute = HostedActor.compute; "
        "HostedActor.compute = lambda actor, batch: compute(actor, batch)[::-1]"
    )
    assert re.search("wrong_results .*negate gave", findings_with(monkeypatch, in_worker))


def test_a_worker_that_dies_unasked_is_found(monkeypatch):
    in_worker = (
        "from tensact.testing.stress.journal import Journal; "
        "Journal.reverse = lambda *_: os._exit(3)"
    )
    assert "which nobody killed" in findings_with(monkeypatch, in_worker)


def test_a_process_is_found_by_its_folder(tmp_path, monkeypatch):
    assert leaks.processes_in(str(tmp_path)) == []
    monkeypatch.chdir(tmp_path)
    assert leaks.processes_in(str(tmp_path)) == [os.getpid()]


def test_kills_need_faults_and_processes():
    with pytest.raises(ta.InvalidArgument, match="--kills needs"):
        stress(Options(kills=1, faults=True))
