import os

import pytest
from sharing_rig import App

import tensact as ta


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, eventually):
    """Longer than a socket's address may be. Each test must leave no device in it."""
    path = tmp_path / ("devices-" + "x" * 110)
    monkeypatch.setenv("TENSACT_RUNTIME_DIR", str(path))
    yield path
    if path.exists():
        eventually(lambda: all(file.endswith(".log") for file in os.listdir(path)))


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"


@pytest.fixture
def new_app(folder):
    apps = []

    def start():
        apps.append(App())
        return apps[-1]

    yield start
    for app in apps:
        app.kill()


@pytest.fixture
def rt(folder):
    with ta.Runtime() as runtime:
        yield runtime


@pytest.fixture
def other(folder):
    """A second runtime is another app to the worker, and is quicker to start than a process."""
    with ta.Runtime() as runtime:
        yield runtime
