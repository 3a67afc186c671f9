import subprocess
import sys
import textwrap

import pytest
from loopback_cluster import on


@pytest.fixture
def ray(ray_cluster):
    import ray

    return ray


@pytest.fixture
def spawn_on(ray_cluster, rt):
    return lambda node, **options: rt.spawn("cpu", placement="ray", ray_options=on(node), **options)


@pytest.fixture
def run_script():
    """Runs a script in which starting a cluster is an error, and gives the lines it printed."""

    def run(source, prelude=""):
        header = "import sys, numpy as np, tensact as ta\n"
        if prelude:
            header += "ray.init = lambda *_, **__: print('a cluster was started')\n"
        done = subprocess.run(
            [sys.executable, "-c", prelude + header + textwrap.dedent(source)],
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run
