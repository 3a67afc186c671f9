"""A checkpoint that changes during a load gives one whole version, or an error that says so."""

import io
import os
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoint_samples import assert_same, packed, write_shards

import tensact as ta
from tensact.backends.checkpoints import file_set, files, reader, writers

FORMS = ["safetensors", "npy", "fortran", "npz", "compressed"]
CHANGED = "changed while it was being loaded"


def version(value):
    return {"w": np.full((64, 64), value, np.float32)}


def content(form, value):
    arrays, stream = version(value), io.BytesIO()
    if form == "safetensors":
        return packed(arrays)
    if form in ("npy", "fortran"):
        np.save(stream, np.asarray(arrays["w"], order="F" if form == "fortran" else "C"))
    else:
        (np.savez if form == "npz" else np.savez_compressed)(stream, **arrays)
    return stream.getvalue()


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    for name in ("PIECE_BYTES", "STRETCH_BYTES", "COPIED_PIECE_BYTES"):
        monkeypatch.setattr(reader, name, 4096)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "w").write_bytes(content("safetensors", 1))
    return tmp_path / "w"


@pytest.fixture
def trusted_timestamps(monkeypatch):
    """As for a large file, which is not read twice for being new."""
    monkeypatch.setattr(files, "_CHECKED_BYTES_A_SECOND", 1)


@pytest.fixture
def frozen_timestamps(monkeypatch):
    """A file system whose clock does not tick during the test."""
    fstat, now = os.fstat, time.time_ns() // 10**9 * 10**9
    monkeypatch.setattr(files, "_age", lambda _: 0)
    monkeypatch.setattr(
        files.SourceFile,
        "_status",
        lambda file: SimpleNamespace(
            st_size=fstat(file.stream.fileno()).st_size, st_mtime_ns=now, st_ctime_ns=now
        ),
    )


@pytest.fixture
def leases(path):
    with path.open("rb") as file:
        if writers.has_writer(file.fileno()) is None:
            pytest.skip("this system does not say whether a file has a writer")


def midway(action):
    """A progress function that acts once, after the first piece."""
    pending = [action]
    return lambda done, total: done and pending and pending.pop()()


def replace(path, data):
    path.with_name("draft").write_bytes(data)
    path.with_name("draft").replace(path)


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_is_truncated_or_rewritten(session, path, form):
    for options in ({}, {"dtype": "bfloat16"}, {"quantize": "row"}, {"quantize": "tensor"}):
        for new in (b"", content(form, 2)):
            path.write_bytes(content(form, 1))
            progress = midway(lambda new=new: path.write_bytes(new))
            with pytest.raises(ta.InvalidArgument, match=CHANGED):
                session.load(path, progress=progress, **options)
    session.sync()


def test_a_truncation_just_before_a_read(local, path, monkeypatch):
    preadv = os.preadv

    def truncate_then_read(descriptor, buffers, offset):
        if offset > 4096:
            os.truncate(path, offset + 1)
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", truncate_then_read)
    with pytest.raises(ta.InvalidArgument, match=CHANGED):
        local.load(path)


@pytest.mark.usefixtures("trusted_timestamps", "leases")
def test_a_rewrite_that_restores_the_modification_time(local, path, monkeypatch):
    old, fill = path.stat(), files.SourceFile._fill

    def rewrite():
        path.write_bytes(content("safetensors", 2))
        os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))

    assert_same(local.load(path, progress=midway(rewrite)), version(2))
    monkeypatch.setattr(files.SourceFile, "_fill", lambda *call: (rewrite(), fill(*call)))
    with pytest.raises(ta.InvalidArgument, match=CHANGED):
        local.load(path)


@pytest.mark.usefixtures("frozen_timestamps")
def test_a_rewrite_within_one_tick_of_the_clock(local, path):
    assert_same(local.load(path), version(1))
    with pytest.raises(ta.InvalidArgument, match=CHANGED):
        local.load(path, progress=midway(lambda: path.write_bytes(content("safetensors", 2))))


@pytest.mark.parametrize("form", FORMS)
def test_what_leaves_the_content_alone_does_not_fail_a_load(rt, path, form):
    session = rt.spawn("cpu").session(memory_limit=20_000)  # Room for one version.
    for action in (
        lambda: replace(path, content(form, 2)),
        lambda: path.chmod(0o600),
        lambda: path.rename(path.with_name("moved")),
        path.unlink,
    ):
        path.write_bytes(content(form, 1))
        calls, act = [], midway(action)

        def progress(done, total, calls=calls, act=act):
            calls.append(done)
            act(done, total)

        assert_same(session.load(path, progress=progress), version(1))
        assert calls == sorted(calls)


@pytest.mark.usefixtures("leases")
def test_a_writer_that_began_before_the_load(local, path, monkeypatch):
    monkeypatch.setattr(files, "_WRITER_PATIENCE_SECONDS", 0.01)
    new = content("safetensors", 2)
    with path.open("r+b", buffering=0) as file:
        file.write(new[:8000])
        with pytest.raises(ta.InvalidArgument, match="still being written"):
            local.load(path)
        other = subprocess.Popen(
            [sys.executable, "-c", f"import os; os.write(1, os.read(0, {len(new)}))"],
            stdin=subprocess.PIPE,
            stdout=file,
        )
    with other:
        with pytest.raises(ta.InvalidArgument, match="still being written"):
            local.load(path)
        other.communicate(new[8000:], timeout=20)
    assert_same(local.load(path), version(2))


@pytest.mark.usefixtures("trusted_timestamps", "leases")
def test_a_memmap_may_stay_open_but_not_be_written(local, tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "w.npy", "w+", np.float32, (64, 64))
    mapped.fill(1)  # Its pages are now dirty, so further writes change no timestamp.
    assert_same(local.load(tmp_path / "w.npy"), version(1))
    with pytest.raises(ta.InvalidArgument, match=CHANGED):
        local.load(tmp_path / "w.npy", progress=midway(lambda: mapped.fill(2)))


def test_a_temporary_file_may_stay_open(local, tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
        file.write(content("npz", 1))
        file.flush()
        assert_same(local.load(file.name), version(1))


def shards(value):
    return {name: {name: version(value)["w"]} for name in "abc"}


def save_shards(folder, names):
    for name in names:
        replace(folder / name, packed(shards(2)[name]))


@pytest.mark.parametrize("names", ["a", "ab", "abc"])
def test_shards_that_are_replaced_once_all_are_open(local, tmp_path, names):
    write_shards(tmp_path, shards(1))
    loaded = local.load(tmp_path, progress=midway(lambda: save_shards(tmp_path, names)))
    assert_same(loaded, dict.fromkeys("abc", version(1)["w"]))


def test_shards_that_are_replaced_as_they_are_opened(local, tmp_path, monkeypatch):
    write_shards(tmp_path, shards(1))
    open_file = file_set.FileSet.open

    def save_then_open(self, path):
        if path.name == "b":
            save_shards(tmp_path, "abc")
        return open_file(self, path)

    monkeypatch.setattr(file_set.FileSet, "open", save_then_open)
    with pytest.raises(ta.InvalidArgument, match="two versions"):
        local.load(tmp_path)


def test_a_save_of_shards_that_began_before_the_load(local, tmp_path, monkeypatch):
    # A test cannot set the time of a change back, so that of a modification stands for it.
    monkeypatch.setattr(file_set, "touched_ns", lambda status: status.st_mtime_ns)
    write_shards(tmp_path, shards(1))
    for name in "abc":
        os.utime(tmp_path / name, (time.time() - 3600,) * 2)
    save_shards(tmp_path, "a")
    with pytest.raises(ta.InvalidArgument, match="two versions"):
        local.load(tmp_path, progress=midway(lambda: save_shards(tmp_path, "b")))


def test_a_shard_that_is_rewritten_after_it_was_read(local, tmp_path):
    def progress(done, total):
        if done == total:
            (tmp_path / "a").write_bytes(packed(shards(2)["a"]))

    write_shards(tmp_path, shards(1))
    with pytest.raises(ta.InvalidArgument, match=CHANGED):
        local.load(tmp_path, progress=progress)
