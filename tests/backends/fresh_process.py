"""Runs a program in an interpreter that has imported and compiled nothing yet."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap


def run_program(source, *arguments, cwd=None, **environment):
    """The lines that it printed. If it hangs, it is killed with the children that it forked."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(source)]
    with subprocess.Popen(
        [*command, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            printed, errors = process.communicate(timeout=90)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert (process.returncode, errors) == (0, ""), errors
    return printed.splitlines()
