import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "test_own_backend.py"


def test_pytest_runs_it_outside_this_project(tmp_path):
    (tmp_path / SCRIPT.name).write_text(SCRIPT.read_text())
    command = [sys.executable, "-m", "pytest", "-v", SCRIPT.name]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=100
    )
    assert run.returncode == 0, run.stdout
    assert "test_conformance[matmul] PASSED" in run.stdout
    assert "test_conformance[exp] SKIPPED" in run.stdout
