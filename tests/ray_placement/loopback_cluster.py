"""A real Ray cluster that stays on loopback.

Its nodes belong to a process of their own, this file run as a script, so that the tests' process
gains none of their children or descriptors. They end when that process's input does.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

# Without the second, Ray binds a routable address even when it is given 127.0.0.1.
STAY_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
LOOPBACK = "127.0.0.1"

_JOIN = """\
import warnings
with warnings.catch_warnings(action="ignore"):
    import ray
    ray.init({address!r}, log_to_driver=False, logging_level="ERROR", _node_ip_address={host!r})
"""


def on(node):
    """The `ray_options` that pin a device to a node."""
    return {"resources": {node: 0.001}, "num_cpus": 0}


class LoopbackCluster(contextlib.ExitStack):
    """The driver is on the node "near". "far" has the CPUs, and one GPU that is only a number."""

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _start(self):
        # Not pytest's folder: Ray's socket paths must fit in 107 bytes.
        home = self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        # A head that finds no such file asks cloud metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        patch = self.enter_context(pytest.MonkeyPatch.context())
        shared = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        for name, value in {**STAY_LOCAL, **shared, "RAY_TMPDIR": home}.items():
            patch.setenv(name, value)
        self._host = self.enter_context(
            subprocess.Popen(
                [sys.executable, __file__],
                env={**os.environ, "HOME": home},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        # A dead node is noticed in about 3 s rather than 15 s or more.
        checks = {"initial_delay_ms": 0, "period_ms": 500, "failure_threshold": 5}
        config = {f"health_check_{name}": value for name, value in checks.items()}
        address = self.add_node("near", num_cpus=0, include_dashboard=False, _system_config=config)
        self.add_node("far", num_cpus=2, num_gpus=1)
        self.join_source = _JOIN.format(address=address, host=LOOPBACK)
        joined = {}
        with pytest.MonkeyPatch.context() as joining:
            joining.setenv("HOME", home)
            exec(self.join_source, joined)
        self.callback(_leave, joined["ray"])

    def add_node(self, name, **settings):
        """Start a node that has `name` as a resource, and give the cluster's address."""
        return self._ask(name, settings)

    def kill_node(self, name):
        self._ask(name, None)

    def _ask(self, *request):
        print(json.dumps(request), file=self._host.stdin, flush=True)
        answer = self._host.stdout.readline()
        assert answer, "the cluster's process ended; see its stderr"
        return answer.strip()


def _leave(ray):
    with warnings.catch_warnings(action="ignore"):
        ray.shutdown()


def _host_nodes():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever Ray prints is not an answer.
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(), {}
    try:
        for line in sys.stdin:
            name, settings = json.loads(line)
            if settings is None:
                cluster.remove_node(nodes.pop(name), allow_graceful=False)
            else:
                nodes[name] = cluster.add_node(
                    resources={name: 1},
                    node_ip_address=LOOPBACK,
                    object_store_memory=300 << 20,
                    include_log_monitor=False,  # It polls the log of every worker that ever ran.
                    **settings,
                )
            print(cluster.address, file=answers, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _host_nodes()
