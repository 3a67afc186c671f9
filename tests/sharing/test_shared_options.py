"""Names, options and folders that cannot work are refused, and harm no running device."""

import os
import signal
import socket

import pytest
from sharing_rig import NAME, attach

import tensact as ta
from tensact.actors.sharing import greeting, peer


@pytest.mark.parametrize("name", ["", "a/b", "..", "-x", "a b", "é", "x" * 65, "a\n", "cpu#0", 3])
def test_a_bad_name_is_refused(rt, name):
    with pytest.raises(ta.InvalidArgument, match="name must be"):
        rt.spawn(placement="process", name=name)


def test_a_name_on_a_thread_only_names_the_device(rt, other, folder):
    device = rt.spawn(name="solver")
    other.spawn(name="solver")
    session = device.session()  # A dropped one would close.
    assert [each.name for each in rt.stats().sessions] == [session.name] == ["solver/session-0"]
    with pytest.raises(ta.InvalidArgument, match="already has a device named 'solver'"):
        rt.spawn(name="solver")
    device.close()
    assert rt.spawn(name="solver").name == "solver"
    assert not folder.exists()


def test_conflicts_name_both_values_and_harm_nobody(rt, other, monkeypatch):
    session = attach(rt, device="cpu", threads=1, memory_limit=1 << 20).session()
    for options, text in [
        ({"threads": 2}, "threads=1, but this app asked for threads=2"),
        ({"memory_limit": 5}, "memory_limit=1048576, but this app asked for memory_limit=5"),
        ({"device": "cuda:0"}, "device='cpu', but this app asked for device='cuda:0'"),
    ]:
        with pytest.raises(ta.InvalidArgument, match=text):
            attach(other, **options)
    ours = greeting.versions()
    for key in ours:
        with monkeypatch.context() as patch:
            patch.setattr(greeting, "versions", lambda key=key: ours | {key: "9.9"})
            with pytest.raises(ta.RuntimeStateError, match=rf"{ours[key]}.*but this app.*9\.9"):
                attach(other)
    attach(other, device="auto", threads=1)
    assert session.ones(3).sum().item() == 3


def test_an_app_with_defaults_restarts_the_device_as_it_found_it(rt, other, eventually):
    first = attach(rt, device=ta.ListBackend(), memory_limit=1000)
    with pytest.raises(ta.InvalidArgument, match="device='ListBackend'"):
        attach(other, device="cpu")
    second = attach(other)
    first.close()
    os.kill(worker := second.pid, signal.SIGKILL)
    eventually(lambda: second.pid not in (None, worker))
    with pytest.raises(ta.OutOfMemory):
        second.session().ones(1000).sum().item()
    assert attach(rt, device=ta.ListBackend(), memory_limit=1000).pid == second.pid


def test_a_folder_that_others_could_use_is_refused(rt, folder, tmp_path, monkeypatch):
    folder.mkdir()
    folder.chmod(0o750)
    with pytest.raises(ta.RuntimeStateError, match="has mode 750"):
        attach(rt)
    folder.chmod(0o700)
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(ta.RuntimeStateError, match="belongs to user"):
            attach(rt)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.setenv("TENSACT_RUNTIME_DIR", f"{tmp_path}/link/")
    with pytest.raises(ta.RuntimeStateError, match="is a symbolic link"):
        attach(rt)
    assert os.listdir(folder) == []


def test_another_users_process_is_refused(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert peer.pid_of_peer(ours) == os.getpid()
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(ta.RuntimeStateError, match="belongs to user"):
            peer.pid_of_peer(ours)


def test_code_on_a_device_cannot_keep_it_alive_by_attaching(rt):
    def attach_to_self(session):
        with ta.Runtime() as inner:
            inner.spawn(placement="process", name=NAME)

    with pytest.raises(ta.InvalidArgument, match="cannot attach"):
        attach(rt).host(attach_to_self)
