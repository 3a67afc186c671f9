import json
import logging
import os
import shlex
import signal
import subprocess
import sys
import threading

import pytest

from tensact.actors.session.transfer import Transfer
from tensact.cli.command import main
from tensact.testing.simulation import partners
from tensact.testing.simulation.partners import Partner
from tensact.testing.simulation.search import Search, search
from tensact.testing.stress.faults import FAULTS

SIMULATE = ["stress", "--simulate"]


def test_schedules_with_faults_are_clean_and_the_same_in_another_process():
    summary = search(Search(300, seed=1000, faults=True))
    assert (summary["faults"], summary["schedules"]) == ([], 300)
    assert set(summary["injected"]) >= {*FAULTS, "cancelled_op", "failing_submit"}
    assert set(summary["injected"]) >= {"cancelled_call", "bad_request", "late_request"}
    assert set(summary["strategies"]) == {"random", "priority"}
    assert summary["fused_ops"] > 0

    flags = ["--faults", "--seed=1000", "--schedules=300", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "tensact", *SIMULATE, *flags],
        env={**os.environ, "PYTHONHASHSEED": "12345"},
        capture_output=True,
        check=True,
    )
    assert json.loads(done.stdout)["digest"] == summary["digest"]
    assert all(line.endswith(b" schedules") for line in done.stderr.splitlines())


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_search_shared_with_a_partner_gives_the_same_summary(monkeypatch, is_killed):
    monkeypatch.setattr("tensact.testing.simulation.search._HEAD_START", 6)
    monkeypatch.setattr("tensact.testing.simulation.search._SMALLEST_SHARE", 4)
    records, next_record = [], Partner.next_record

    def noting(partner):
        if is_killed:
            partner._process.kill()
        records.append(next_record(partner))
        return records[-1]

    monkeypatch.setattr(Partner, "next_record", noting)
    alone, shared = (search(Search(26, faults=True, processes=count)) for count in (1, 2))
    untimed = {"seconds": 0, "schedules_per_second": 0}
    assert shared | untimed == alone | untimed
    assert [each is None for each in records] == [is_killed] * 10


def test_a_partner_logs_no_error_that_was_left_unread_on_purpose(monkeypatch, caplog):
    def passing(*_):
        for message in ("an error was never seen: planted", "real news"):
            logging.getLogger("tensact").error(message)
        return []

    monkeypatch.setattr(partners, "_passing", passing)
    partners._serve(0, 1, 1, True)
    assert caplog.messages == ["real news"]
    caplog.clear()
    partners._serve(0, 1, 1, False)  # With no faults, nothing is planted.
    assert caplog.messages == ["an error was never seen: planted", "real news"]


def test_a_wait_between_schedules_is_not_taken_for_a_stuck_one(monkeypatch):
    """A partner waits for the searcher to read its reports, and the searcher for the next one."""
    monkeypatch.setattr("tensact.testing.simulation.watchdog.ASLEEP_SECONDS", 1.0)
    assert search(Search(33), lambda _: threading.Event().wait(1.6))["schedules"] == 33


def test_a_failure_is_shrunk_and_its_command_replays_it(capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Transfer, "deliver", lambda self, outcome: self.arrived.append(outcome))
        assert main(SIMULATE) == 1
        found = capsys.readouterr().out.split("\nseed ")[0]
        command = shlex.split(found.split("replay: tensact ")[1])
        assert found.startswith("hang: nothing can run")
        assert "is parked on a transfer" in found
        assert len(command[-1].split(",")) <= 2
        assert main(command) == 1
        assert capsys.readouterr().out.split("\nseed ")[0] == found
    assert main(command) == 0
    assert "clean" in capsys.readouterr().out


def test_bad_flags_are_refused(capsys):
    for flags, message in (
        (["--schedules=5"], "--schedules needs --simulate"),
        (["--simulate", "--placement=process"], "--placement does not go with --simulate"),
        (["--simulate", "--schedules=0"], "--schedules: expected"),
    ):
        with pytest.raises(SystemExit, match="2"):
            main(["stress", *flags])
        assert message in capsys.readouterr().err
    for flag, message in (
        ("--replay=x", "no part of the case"),
        ("--replay=0:999", "no part of the case"),
        ("--device=gpu", "'gpu' is not"),
        ("--device=cuda:0", "a simulation cannot"),
    ):
        assert main([*SIMULATE, flag]) == 2
        assert message in capsys.readouterr().err


def test_ctrl_c_is_no_failure():
    def interrupt(summary):
        if summary["schedules"] == 32:
            os.kill(os.getpid(), signal.SIGINT)

    summary = search(Search(10**6), interrupt)
    assert (summary["interrupted"], summary["faults"]) == (True, [])
    assert 0 < summary["schedules"] < 10**6
