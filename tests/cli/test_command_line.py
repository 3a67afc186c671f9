import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import tensact as ta
from tensact.cli import main

COMMAND = [sys.executable, "-m", "tensact"]


def test_info_lists_devices_and_versions(capsys):
    assert main(["info"]) == 0
    assert {"cpu", np.__version__, ta.__version__} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("flag", ["--seconds=nan", "--seconds=0", "--threads=1.5", "--seed=-1"])
def test_bad_flags_are_refused(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        main(["stress", flag])
    assert f"{flag.split('=')[0]}: expected" in capsys.readouterr().err


def test_a_short_run_is_clean_and_prints_only_json():
    command = [*COMMAND, "stress", "--seconds=1", "--json"]
    done = subprocess.run(command, capture_output=True, timeout=90)
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["faults"]) == (0, [])
    assert summary["checks"] > 0
    assert 0 < summary["latency_ms"]["p50"] <= summary["latency_ms"]["p99"]


def test_ctrl_c_ends_the_run_with_a_report():
    command = [*COMMAND, "stress", "--seconds=60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        out, _ = process.communicate(timeout=90)
    assert process.returncode == 130
    assert b"interrupted" in out


def test_a_hang_exits_non_zero():
    script = (
        "import threading; from tensact import cli; from tensact.testing import steps\n"
        "def stall(p, x): x.tensor.session.submit(lambda _: threading.Event().wait())\n"
        "steps.STEPS[stall] = 100\n"
        "cli.main(['stress', '--hang-seconds=0.5', '--json'])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=30)
    assert done.returncode == 1
    assert json.loads(done.stdout)["hangs"] > 0
