"""A checkpoint takes a symbolic link's place. A trace or a report goes where the link leads."""

import json
import os
import stat

import numpy as np
import pytest
import safetensors.numpy

import tensact as ta
from tensact.cli.report_file import writable, write_report

ARRAYS = {"a": np.arange(3.0)}


@pytest.fixture
def blob(tmp_path):
    (tmp_path / "blob").write_bytes(b"shared")
    return tmp_path / "blob"


@pytest.fixture
def link(blob):
    blob.with_name("link").symlink_to(blob.name)
    return blob.with_name("link")


def assert_saved(path):
    assert not path.is_symlink()
    assert safetensors.numpy.load_file(path)["a"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("mode", "expected"), [(0o600, 0o600), (0o444, 0o644)])
def test_a_save_leaves_the_target_alone(link, blob, monkeypatch, mode, expected):
    blob.chmod(mode)
    # As for any user but root.
    monkeypatch.setattr(os, "access", lambda path, _: bool(os.stat(path).st_mode & stat.S_IWUSR))
    ta.save(link, ARRAYS)
    assert_saved(link)
    assert stat.S_IMODE(link.stat().st_mode) == expected
    assert (blob.read_bytes(), stat.S_IMODE(blob.stat().st_mode)) == (b"shared", mode)


@pytest.mark.parametrize("target", ["absent", "link"])
def test_a_link_that_leads_nowhere_is_replaced(tmp_path, target):
    (link := tmp_path / "link").symlink_to(target)
    ta.save(link, ARRAYS)
    assert_saved(link)
    assert list(tmp_path.iterdir()) == [link]


def test_a_link_to_a_folder_is_followed_and_never_replaced(tmp_path):
    (tmp_path / "run").mkdir()
    (latest := tmp_path / "latest").symlink_to("run")
    with pytest.raises(ta.InvalidArgument, match="not a regular file"):
        ta.save(latest, ARRAYS)
    ta.save(latest / "model", ARRAYS)
    assert_saved(tmp_path / "run/model")


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_the_name_of_an_open_file_is_followed(blob):
    with blob.open("rb") as file:
        ta.save(f"/proc/self/fd/{file.fileno()}", ARRAYS)
    assert_saved(blob)


def test_traces_and_reports_follow_links(rt, link, blob):
    rt.trace(link).close()
    assert "traceEvents" in json.loads(blob.read_text())
    assert write_report(writable(str(link)), "<html>")
    assert blob.read_text() == "<html>"
    assert link.is_symlink()
