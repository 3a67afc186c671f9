"""What loads, into what, and what a load leaves behind."""

import asyncio
import inspect
import itertools
import os
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from checkpoint_samples import BFLOAT16, E4M3, assert_same, every_dtype, packed, write_shards

import tensact as ta
from tensact.backends.checkpoints import reader

PATIENCE = 20


@pytest.fixture
def layers(tmp_path):
    """Eight tensors of 256 KiB, as a path and as arrays."""
    arrays = {f"layer{n}": np.full((256, 256), n, np.float32) for n in range(8)}
    path = tmp_path / "layers.safetensors"
    path.write_bytes(packed(arrays))
    return path, arrays


def test_every_dtype_on_other_back_ends(rt, cuda, tmp_path):
    for device in (cuda, ta.ListBackend()):
        assert_loads_every_dtype(rt.spawn(device).session(), tmp_path)


def test_every_placement(session, layers, tmp_path):
    assert_loads_every_dtype(session, tmp_path)
    assert_writable_and_free_of_the_file(session, *layers)


def assert_loads_every_dtype(s, tmp_path):
    arrays, path = every_dtype(), tmp_path / "all.safetensors"
    path.write_bytes(packed(arrays))
    assert_same(s.load(path), arrays)
    floats = {"F16", "F32", "F64", "BF16", "F8_E4M3", "F8_E5M2", "rank 0", "empty é"}
    converted = {
        name: x.astype("f4").astype(BFLOAT16) if name in floats else x for name, x in arrays.items()
    }
    assert_same(s.load(str(path), "bfloat16"), converted)


def test_files_shards_and_folders(local, tmp_path):
    arrays = {"a": np.arange(6.0).reshape(2, 3), "b": np.arange(3, dtype="i4")}
    for name in ("single", "sharded", "linked"):
        (tmp_path / name).mkdir()
    safetensors.numpy.save_file(arrays, tmp_path / "single/adapter.safetensors", {"by": "them"})
    (tmp_path / "single/._adapter.safetensors").write_bytes(b"a resource fork")
    shards = {f"part-{name}.safetensors": {name: x} for name, x in arrays.items()}
    index = write_shards(tmp_path / "sharded", shards)
    for file in index.parent.iterdir():
        (tmp_path / "linked" / file.name).symlink_to(file)
    for path in ("single", "single/adapter.safetensors", "sharded", index, "linked"):
        assert_same(local.load(tmp_path / path), arrays)


@pytest.mark.parametrize("piece_bytes", [40, 1 << 20])
def test_numpy_files_in_every_form(local, tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr(reader, "COPIED_PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(reader, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(reader, "STRETCH_BYTES", 3 * piece_bytes)
    cube = np.arange(2 * 3 * 7.0).reshape(2, 3, 7)
    arrays = {
        "plain": cube,
        "fortran": np.asfortranarray(cube),
        "big": np.asfortranarray(cube, ">f4"),
        "complex": (cube - 1j).astype(">c16"),
        "integers": cube.astype(">i2"),
        "a/b.npy": cube > 5,
        "scalar": np.array(3, ">f2"),
        "empty": np.zeros((3, 0), order="F"),
    }
    native = {name: x.astype(x.dtype.newbyteorder("=")) for name, x in arrays.items()}
    halves = {name: x.astype("f2") if x.dtype.kind == "f" else x for name, x in native.items()}
    for write in (np.savez, np.savez_compressed):
        write(tmp_path / "all.npz", **arrays)
        assert_same(local.load(tmp_path / "all.npz"), native)
        assert_same(local.load(tmp_path / "all.npz", np.float16), halves)
    for number, (name, array) in enumerate(arrays.items()):
        with open(tmp_path / "one.npy", "wb") as file:
            np.lib.format.write_array(file, array, (1 + number % 3, 0))
        assert_same(local.load(tmp_path / "one.npy"), {"one": native[name]})


def test_any_byte_but_zero_is_true(local, tmp_path):
    (tmp_path / "mask").write_bytes(packed({"mask": np.array([0, 1, 255], "u1").view(bool)}))
    assert_same(local.load(tmp_path / "mask"), {"mask": np.array([False, True, True])})


def assert_writable_and_free_of_the_file(session, path, arrays):
    loaded = session.load(path)
    assert not holds(path)
    path.write_bytes(bytes(path.stat().st_size))
    loaded["layer1"] += 1
    assert_same(loaded, arrays | {"layer1": arrays["layer2"]})


def holds(path):
    """Whether this process has the file mapped or open."""
    if not os.path.exists("/proc/self/maps"):
        pytest.skip("needs /proc")
    opened = [os.path.realpath(entry) for entry in Path("/proc/self/fd").iterdir()]
    return str(path) in Path("/proc/self/maps").read_text() or str(path) in opened


@pytest.mark.parametrize("options", [{"dtype": E4M3}, {"quantize": "row"}, {"quantize": "tensor"}])
def test_conversion_needs_no_full_size_temporary(rt, tmp_path, options):
    session = rt.spawn("cpu").session(threads=2)
    # The peak of each row is 448, so every scale is 1.
    row = np.linspace(-448, 448, 2048).astype(BFLOAT16)
    weight = np.stack([np.roll(row, shift) for shift in range(4096)])
    path = tmp_path / "large.safetensors"
    path.write_bytes(packed({"odd": np.ones(1, "u1"), "weight": weight}))
    assert session.load(path, **options)["weight"].get().tobytes() == weight.astype(E4M3).tobytes()
    tracemalloc.start()
    session.load(path, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert weight.size <= peak < weight.size + (5 << 20)


def test_progress(local, layers, capsys):
    calls = []
    local.load(layers[0], "float16", progress=lambda *call: calls.append(call))
    assert calls == [(n << 18, 8 << 18) for n in range(9)]
    assert capsys.readouterr() == ("", "")
    local.load(layers[0], progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "layers.safetensors" in err
    assert "2.0/2.0 MiB" in err


def test_an_interrupted_load_leaves_nothing(rt, layers, eventually):
    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    session = rt.spawn("cpu").session(max_pending_bytes=1)
    with pytest.raises(KeyboardInterrupt) as caught:
        session.load(layers[0], progress=interrupt)
    session.sync()
    eventually(lambda: session._mailbox.memory.own.nbytes == 0)
    assert caught.value.__traceback__ is not None
    assert not holds(layers[0])


@pytest.mark.parametrize("fails", [False, True])
def test_ctrl_c_at_any_call_leaves_nothing(rt, tmp_path, eventually, fails):
    shards = {name: {name: np.ones((2, 2), np.float32)} for name in "ab"}
    index = write_shards(tmp_path, shards)
    session = rt.spawn("cpu").session(max_pending_bytes=1)

    def progress(done, total):
        if fails and done == total:
            raise ZeroDivisionError

    def interrupt(frame, event, _):
        """Python hears Ctrl-C as a function starts, and as a built-in one returns."""
        code = frame.f_code
        is_ours = code.co_filename.endswith(("loading.py", "file_set.py", "files.py", "reader.py"))
        is_generator = code.co_flags & inspect.CO_GENERATOR  # Closing one looks like a call.
        if is_ours and not is_generator and event in ("call", "c_return") and next(calls) == moment:
            raise KeyboardInterrupt

    for moment in itertools.count():
        calls, caught = itertools.count(), None
        try:
            sys.setprofile(interrupt)
            session.load(index, "float16", progress=progress)
        except (KeyboardInterrupt, ZeroDivisionError) as error:
            caught = error
        finally:
            sys.setprofile(None)
        session.sync()
        eventually(lambda: session._mailbox.memory.own.nbytes == 0)
        assert not any(holds(tmp_path / name) for name in (*shards, index.name)), moment
        if not isinstance(caught, KeyboardInterrupt):
            break
    assert moment > 100


def test_a_system_without_positioned_reads(rt, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "preadv")
    np.save(tmp_path / "w.npy", weight := np.arange(1 << 20))
    assert_same(rt.spawn("cpu").session(threads=2).load(tmp_path / "w.npy"), {"w": weight})


def test_limits(rt, placement, layers):
    path, arrays = layers
    device = rt.spawn("cpu", placement=placement, memory_limit=3 << 20)
    calls = []
    with device.session(memory_limit=1 << 20) as small:
        with pytest.raises(ta.OutOfMemory, match=r"layers.safetensors needs 2097152 .*session-0"):
            small.load(path, progress=lambda *call: calls.append(call))
        assert not calls
        assert len(small.load(path, "float16")) == 8
    session = device.session(max_pending_ops=1, max_pending_bytes=1, on_full="raise")
    first = session.load(path)
    assert_same(first, arrays)
    with pytest.raises(ta.OutOfMemory, match="memory_limit of 3145728"):
        session.load(path)
    del first
    assert_same(session.load(path), arrays)


def test_memory_that_runs_out_midway_is_reported_once(rt, layers, eventually):
    session, rivals = rt.spawn("cpu").session(memory_limit=5 << 19), []
    with pytest.raises(ta.OutOfMemory):
        session.load(layers[0], progress=lambda *_: rivals or rivals.append(session.ones(1 << 18)))
    session.sync()
    eventually(lambda: session._mailbox.memory.own.nbytes == 2 << 20)


def test_a_full_session_refuses_or_holds_back_the_load(rt, layers):
    device, release = rt.spawn("cpu"), threading.Event()
    refusing = device.session(max_pending_ops=1, on_full="raise")
    blocking = device.session(max_pending_bytes=1 << 19)
    for session in (refusing, blocking):
        session.submit(lambda _: release.wait(PATIENCE))

    def watch(done, total):
        assert done <= 1 << 19 or release.is_set()
        if done == 1 << 19:
            threading.Timer(0.05, release.set).start()

    with pytest.raises(ta.Overloaded):
        refusing.load(layers[0])
    assert_same(blocking.load(layers[0], progress=watch), layers[1])


def test_aload_leaves_the_loop_free_and_can_be_cancelled(local, layers):
    reached, resume, calls = threading.Event(), threading.Event(), []

    def stall(done, total):
        calls.append(done)
        reached.set()
        assert resume.wait(PATIENCE)

    async def main():
        assert_same(await local.aload(layers[0]), layers[1])
        task = asyncio.create_task(local.aload(layers[0], progress=stall))
        assert await asyncio.to_thread(reached.wait, PATIENCE)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        resume.set()

    asyncio.run(main())  # It waits for the loading thread.
    assert calls == [0]
    assert not holds(layers[0])


def test_wrong_calls(local, layers):
    path = layers[0]
    for error, match, arguments, options in [
        (ta.InvalidArgument, "expected a path", (3,), {}),
        (ta.InvalidArgument, "not a path", ("",), {}),
        (ta.DTypeMismatch, "floating", (path, "int8"), {}),
        (ta.InvalidArgument, "'tensor' or 'row'", (path,), {"quantize": True}),
        (ta.InvalidArgument, "progress", (path,), {"progress": "bar"}),
    ]:
        with pytest.raises(error, match=match):
            local.load(*arguments, **options)
    with pytest.raises(ta.SessionEntryError):
        local.submit(lambda _: local.load(path)).result(PATIENCE)
    local.close()
    with pytest.raises(ta.RuntimeStateError, match="closed"):
        local.load(path)
