"""The real service, started by its command, under real clients and signals."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import small_bert
from small_bert import POSITIONS, WORDS, expected, text_of

httpx2, psutil = pytest.importorskip("httpx2"), pytest.importorskip("psutil")
pytest.importorskip("fastapi")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads processes as Linux has them")

SERVICE = Path(__file__).parents[2] / "examples" / "embedding_service.py"
SEARCH = Path(__file__).parents[2] / "examples" / "embedding_search.py"
SENTENCES = [np.random.default_rng(n).integers(WORDS, size=1 + n % POSITIONS) for n in range(48)]
VECTORS = [expected(ids) for ids in SENTENCES]
JSON = {"Content-Type": "application/json"}


class Service:
    def __init__(self, folder, sockets, flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url, self.sockets, self.log = f"http://127.0.0.1:{self.port}", sockets, folder / "log"
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, SERVICE, "--model", folder, "--port", str(self.port), *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"TENSACT_RUNTIME_DIR": str(sockets)},
                start_new_session=True,
            )
        # A connection for each request, so that requests reach both workers.
        limits = httpx2.Limits(max_keepalive_connections=0)
        self.http = httpx2.Client(base_url=self.url, limits=limits, timeout=20, trust_env=False)

    def readiness(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(httpx2.TransportError):
            response = self.http.get("/ready")
            assert response.status_code == (200 if response.json()["ready"] else 503)
            return response.json()
        return {"ready": False}

    def embed(self, number, **options):
        return self.http.post("/embed", json={"text": text_of(SENTENCES[number]), **options})

    def processes(self):
        """All that it has started, orphans too, since they inherit its environment."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if str(self.sockets) in process.environ().values():
                    found.append(process)
        return found


@pytest.fixture
def start(tmp_path, eventually):
    """Starts the service, and waits until all its workers are ready."""
    services = []

    def start(workers, *flags):
        service = Service(
            small_bert.save(tmp_path), Path(sockets), [f"--workers={workers}", *flags]
        )
        services.append(service)
        wait_for_workers(service, workers, eventually)
        assert any(each.is_socket() for each in service.sockets.rglob("*"))
        return service

    with tempfile.TemporaryDirectory() as sockets:  # tmp_path may be too long for a socket.
        yield start
        for service in services:
            service.http.close()
            for process in service.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            service.process.wait()
            print(service.log.read_text())


def wait_for_workers(service, count, eventually):
    """The pids of the workers, and of the one device that they share."""
    devices = {}

    def all_are_ready():
        if (report := service.readiness())["ready"]:
            devices[report["app_pid"]] = report["device_pid"]
        return len(devices) == count

    eventually(all_are_ready)
    (device,) = set(devices.values())
    return set(devices), device


def check(response, number):
    assert response.status_code == 200, response.text
    np.testing.assert_allclose(response.json()["vector"], VECTORS[number], atol=1e-5)


def check_nothing_is_left(service, eventually):
    assert service.process.wait(20) in (0, -signal.SIGTERM)
    eventually(lambda: not service.processes())
    assert [each for each in service.sockets.rglob("*") if each.is_socket()] == []
    assert "Traceback" not in service.log.read_text()


class Load:
    """Eight clients, which check every answer."""

    def __init__(self, service):
        self.batches, self.cut_off = [], 0
        self._service, self._stop, self._pool = service, threading.Event(), ThreadPoolExecutor(8)
        self._clients = [self._pool.submit(self._client, first) for first in range(8)]

    def _client(self, number):
        while not self._stop.is_set():
            number = (number + 8) % len(SENTENCES)
            try:
                response = self._service.embed(number)
            except (httpx2.NetworkError, httpx2.RemoteProtocolError):  # But not a timeout.
                self.cut_off += 1
                continue
            check(response, number)
            self.batches.append((response.json()["batch"], response.json()["app_pid"]))

    def has_a_batch_across(self, workers):
        assert not [client.result() for client in self._clients if client.done()]
        senders = defaultdict(set)
        for batch, worker in list(self.batches):
            senders[batch].add(worker)
        return workers in senders.values()

    def close(self):
        self._stop.set()
        self._pool.shutdown()
        for client in self._clients:
            client.result()


def test_it_survives_kills_under_load_and_then_drains(start, eventually):
    service = start(2)
    workers, device = wait_for_workers(service, 2, eventually)
    assert f"curl {service.url}/embed" in service.log.read_text()
    with contextlib.closing(Load(service)) as load:
        eventually(lambda: load.has_a_batch_across(workers))

        os.kill(device, signal.SIGKILL)
        eventually(lambda: not service.readiness()["ready"])
        same_workers, new_device = wait_for_workers(service, 2, eventually)
        assert (same_workers, load.cut_off) == (workers, 0)
        assert new_device != device
        load.batches.clear()
        eventually(lambda: load.has_a_batch_across(workers))

        os.kill(killed := workers.pop(), signal.SIGKILL)
        new_workers, same_device = wait_for_workers(service, 2, eventually)
        assert (new_workers > workers, killed in new_workers) == (True, False)
        assert same_device == new_device
        eventually(lambda: load.has_a_batch_across(new_workers))
        assert load.cut_off <= 8

    drain(service, new_device, eventually, service.process.terminate, workers=2)


def drain(service, device, eventually, ask_to_stop, workers):
    """The device is frozen, so the requests are still unanswered when the workers begin to stop."""
    pending = {}

    def all_are_accepted():
        report = service.readiness()
        pending[report["app_pid"]] = report["pending"]
        return sum(pending.values()) == 4

    os.kill(device, signal.SIGSTOP)
    with ThreadPoolExecutor(4) as pool:
        responses = pool.map(service.embed, range(4))
        eventually(all_are_accepted)
        ask_to_stop()
        eventually(lambda: service.log.read_text().count("Shutting down") == workers)
        os.kill(device, signal.SIGCONT)
        for number, response in enumerate(responses):
            check(response, number)
    check_nothing_is_left(service, eventually)


def test_each_refusal_has_its_status_and_ctrl_c_drains(start, eventually, tmp_path):
    service = start(1, "--max-pending=4")
    for body, status in [
        ("{", 422),
        ("{}", 422),
        ('{"text": 7}', 422),
        ('{"text": ""}', 422),
        ('{"text": " "}', 422),  # Only the model can tell that this has no token.
        (r'{"text": "\ud800"}', 422),
        ('{"text": "7", "timeout": NaN}', 422),
        (json.dumps({"text": "7" * 10_001}), 422),
        (json.dumps({"text": "7" * 200_000}), 413),
    ]:
        assert service.http.post("/embed", content=body, headers=JSON).status_code == status, body
    check(service.embed(0), 0)

    (documents := tmp_path / "documents.txt").write_text("1 2 3\n\n40 41\n9 9 9 9\n")
    flags = ["--url", service.url, "--documents", documents, "--clients=4"]
    printed = subprocess.check_output([sys.executable, SEARCH, "40 41", *flags], text=True)
    assert printed.startswith("40 41\n   1.00  40 41\n")
    assert "4 at a time: " in printed

    device = service.readiness()["device_pid"]
    os.kill(device, signal.SIGSTOP)
    assert service.embed(1, timeout=0.05).status_code == 504
    assert service.readiness()["pending"] == 0
    with contextlib.ExitStack() as clients:
        head = "POST /embed HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        for _ in range(4):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", service.port)))
            client.sendall(f'{head}Content-Length: 12\r\n\r\n{{"text":"7"}}'.encode())
        eventually(lambda: service.readiness()["pending"] == 4)
        refused = service.embed(2)
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    eventually(lambda: service.readiness()["pending"] == 0)  # Those that left have cancelled.

    drain(service, device, eventually, lambda: os.killpg(service.process.pid, signal.SIGINT), 1)


@pytest.mark.parametrize(
    ("model", "text"), [("absent", "absent is not a folder"), (".", "has no config.json")]
)
def test_a_bad_model_is_explained_in_one_line(tmp_path, model, text):
    with tempfile.TemporaryDirectory() as sockets:
        run = subprocess.run(
            [sys.executable, SERVICE, "--model", tmp_path / model],
            env=os.environ | {"TENSACT_RUNTIME_DIR": sockets},
            capture_output=True,
            text=True,
        )
    assert (run.returncode, run.stderr.count("\n")) == (1, 1), run.stderr
    assert text in run.stderr
