import json
import os
import signal
import socket
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

import tensact as ta
from tensact.cli.command import main

COMMAND = [sys.executable, "-m", "tensact"]


def test_info_lists_devices_and_versions(capsys):
    assert main(["info"]) == 0
    assert {"cpu", np.__version__, ta.__version__} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("flag", ["--seconds=nan", "--seconds=0", "--threads=1.5", "--seed=-1"])
def test_bad_flags_are_refused(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        main(["stress", flag])
    assert f"{flag.split('=')[0]}: expected" in capsys.readouterr().err


def test_a_short_run_is_clean_and_prints_only_json(placement, tmp_path):
    env = dict(os.environ)
    if placement == "ray":
        import ray

        env.update(RAY_ADDRESS=ray.get_runtime_context().gcs_address, HOME=str(tmp_path))
    command = [*COMMAND, "stress", "--seconds=1", "--json", f"--placement={placement}"]
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, timeout=90)
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["faults"]) == (0, [])
    assert summary["checks"] > 0
    assert 0 < summary["latency_ms"]["p50"] <= summary["latency_ms"]["p99"]


@pytest.fixture
def ray_without_a_cluster(monkeypatch):
    ray = Mock(**{"is_initialized.return_value": False, "init.side_effect": ConnectionError})
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    return ray


def test_ray_is_asked_only_to_join(capsys, ray_without_a_cluster):
    assert main(["stress", "--placement=ray"]) == 2
    assert "no running Ray cluster at 'auto'" in capsys.readouterr().err
    assert [call.kwargs["address"] for call in ray_without_a_cluster.init.mock_calls] == ["auto"]


@pytest.mark.parametrize("address", ["local", "127.0.0.1:{}", "ray://127.0.0.1:{}", "127.0.0.1:x"])
def test_a_dead_ray_address_is_refused(capsys, monkeypatch, ray_without_a_cluster, address):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address.format(reserved.getsockname()[1]))
        assert main(["stress", "--placement=ray"]) == 2
    assert "no running Ray cluster" in capsys.readouterr().err
    ray_without_a_cluster.init.assert_not_called()


def test_a_missing_ray_is_explained(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main(["stress", "--placement=ray"]) == 2
    assert "tensact[ray]" in capsys.readouterr().err


@pytest.mark.parametrize("where", ["thread", "process"])
def test_ctrl_c_ends_the_run_with_a_report(where, tmp_path):
    page = tmp_path / "report.html"
    flags = ["--faults", "--seconds=60", f"--placement={where}", f"--report={page}"]
    command = [*COMMAND, "stress", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        out, _ = process.communicate(timeout=90)
    assert process.returncode == 130
    assert b"interrupted" in out
    assert "tensact stress: interrupted" in page.read_text()
    assert "tensact stress --faults --seconds 60 --seed 0" in page.read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux judges memory")
def test_a_long_run_allocates_only_memory_that_can_be_trimmed(tmp_path):
    script = tmp_path / "app.py"
    script.write_text(
        "import sys\n"
        "from tensact.cli import command\n"
        "command._stress = lambda args: print(sys.getallocatedblocks() > 0, args.seconds)\n"
        "command.main()\n"
    )
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONMALLOC"}
    for seconds, uses_pymalloc in (10.0, True), (1200.0, False):
        words = [sys.executable, script, "stress", f"--seconds={seconds}"]
        printed = subprocess.check_output(words, env=environment, text=True, timeout=60)
        assert printed == f"{uses_pymalloc} {seconds}\n"


def test_a_hang_exits_non_zero_and_says_who_waits(tmp_path):
    page = tmp_path / "report.html"
    script = f"""if True:
        import threading
        from tensact.cli import command
        from tensact.testing.stress import actions, runner

        stuck, found_hang = threading.Event(), runner.Run._found_hang
        def stall(p, x):
            x.tensor.session.submit(lambda _: stuck.set() or threading.Event().wait())
        actions.ACTIONS[stall] = 100
        # With so short a limit, a slow start would be a hang too.
        runner.Run._found_hang = lambda run: stuck.is_set() and found_hang(run)
        command.main(["stress", "--hang-seconds=1", "--json", {f"--report={page}"!r}])
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=30)
    assert done.returncode == 1
    (hang,) = json.loads(done.stdout)["faults"]
    assert "running submit(<lambda>)" in "\n".join(hang["waits"])
    assert hang["waits"][0].startswith("the client: its thread is in ")
    assert "running submit(&lt;lambda&gt;)" in page.read_text()


@pytest.mark.parametrize(
    "words", ["info", "stress --simulate --schedules=1", "stress --seconds=0.3 --report=a.html"]
)
def test_a_reader_that_has_left_costs_neither_the_status_nor_the_report(words, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [*COMMAND, *words.split()]
        done = subprocess.run(command, stdout=pipe, stderr=pipe, cwd=tmp_path, timeout=90)
    assert done.returncode == 0
    assert (tmp_path / "a.html").exists() == ("--report" in words)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_stdout_is_an_error_and_the_report_is_still_written(tmp_path):
    command = [*COMMAND, "stress", "--seconds=0.1", "--report=a.html"]
    with open("/dev/full", "wb") as full:
        done = subprocess.run(
            command, stdout=full, stderr=subprocess.PIPE, cwd=tmp_path, timeout=90
        )
    assert done.returncode == 2
    assert done.stderr.endswith(b"error: cannot write to stdout: No space left on device\n")
    assert "tensact stress: clean" in (tmp_path / "a.html").read_text()
