"""What `save` writes opens elsewhere, and a failed save leaves the old file whole."""

import asyncio
import errno
import os
import stat
import threading
import tracemalloc

import numpy as np
import pytest
import safetensors
from checkpoint_samples import BFLOAT16, CODES, assert_same, every_dtype

import tensact as ta

PATIENCE = 20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def read_back(path, names):
    """By the safetensors package, which gives the tensors in no particular order."""
    found = dict(safetensors.deserialize(path.read_bytes()))
    assert found.keys() == set(names)
    return {
        name: np.frombuffer(found[name]["data"], CODES[found[name]["dtype"]]).reshape(
            found[name]["shape"]
        )
        for name in names
    }


def test_every_dtype_from_tensors_and_their_views(session, path):
    arrays = every_dtype()
    ta.save(path, {name: session.tensor(x).T for name, x in arrays.items()})
    transposed = {name: x.T for name, x in arrays.items()}
    assert_same(read_back(path, arrays), transposed)
    assert_same(session.load(path), transposed)


def test_arrays_of_any_strides_and_byte_order(path):
    x = np.arange(24.0).reshape(2, 3, 4)
    arrays = {
        "transposed": x.astype(BFLOAT16).T,
        "reversed": x[::-1, :, ::-2],
        "broadcast": np.broadcast_to(x[0, 0], (3, 4)),
        "big-endian": x.astype(">c8"),
        "scalar": np.float32(3),
    }
    ta.save(str(path), arrays)
    expected = arrays | {"big-endian": x.astype("c8"), "scalar": np.array(3, "f4")}
    assert_same(read_back(path, arrays), expected)
    ta.save(path, {})
    assert read_back(path, []) == {}


def test_pytorch_opens_it(path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    arrays = every_dtype()
    ta.save(path, arrays)
    loaded = load_file(path)
    for name, array in arrays.items():
        assert (str(loaded[name].dtype), loaded[name].shape) == (
            f"torch.{array.dtype}",
            array.shape,
        )
        assert bytes(loaded[name].reshape(-1).view(torch.uint8).tolist()) == array.tobytes()


def test_one_tensor_is_in_memory_at_a_time(local, path):
    tensor = local.ones(1 << 18)
    ta.save(path, {"warm": tensor})
    tracemalloc.start()
    ta.save(path, dict.fromkeys("abcdef", tensor))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * 8 * tensor.size


def test_a_failed_save_leaves_the_old_file(local, path, monkeypatch):
    def spoil(*_):
        raise ArithmeticError("spoilt")

    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(b"old")
    good, bad = local.ones(4), local.ones(4)
    local.submit(spoil, bad, writes=[bad])
    for tensors, error, match in [
        ({"good": good, "bad": bad}, ta.BackendError, "spoilt"),
        ({"wide": np.ones(2, "c16")}, ta.DTypeMismatch, "'wide' is complex128"),
        ({"text": np.array(["a"])}, ta.DTypeMismatch, "'text'.*string"),
        ({"nested": {"a": good}}, ta.DTypeMismatch, "'nested'"),
        ({1: good}, ta.InvalidArgument, "cannot name"),
        ({"__metadata__": good}, ta.InvalidArgument, "cannot name"),
        ({"\ud800": good}, ta.InvalidArgument, "Unicode"),
        ([good], ta.InvalidArgument, "mapping"),
    ]:
        with pytest.raises(error, match=match):
            ta.save(path, tensors)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"model.safetensors: No space") as caught:
        ta.save(path, {"good": good})
    assert isinstance(caught.value, ta.TensactError)
    assert caught.value.errno == errno.ENOSPC
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, b"old")]


def test_a_mode_survives(path, tmp_path):
    plain = tmp_path / "plain"
    plain.touch()
    ta.save(path, {})
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o660)
    ta.save(path, {})
    assert stat.S_IMODE(path.stat().st_mode) == 0o660


def test_a_read_only_file_is_not_replaced(path, monkeypatch):
    path.write_bytes(b"old")
    path.chmod(0o444)
    if os.access(path, os.W_OK):  # Root may write to anything.
        monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(OSError, match="read-only"):
        ta.save(path, {})
    assert path.read_bytes() == b"old"


def test_wrong_paths(tmp_path):
    with pytest.raises(ta.InvalidArgument, match="not a regular file"):
        ta.save(tmp_path, {})
    with pytest.raises(FileNotFoundError, match="absent"):
        ta.save(tmp_path / "absent/model.safetensors", {})
    with pytest.raises(ta.InvalidArgument, match="only safetensors"):
        ta.save(tmp_path / "model.npz", {})
    assert not list(tmp_path.iterdir())


def test_a_folders_path_never_becomes_a_file(tmp_path):
    with pytest.raises(ta.InvalidArgument, match="no such folder"):
        ta.save(f"{tmp_path}/model/", {"a": np.ones(1)})
    assert not list(tmp_path.iterdir())


def test_a_path_that_the_system_cannot_spell(local, tmp_path):
    for call in (local.load, lambda path: ta.save(path, {})):
        with pytest.raises(ta.InvalidArgument, match="not a path"):
            call(tmp_path / "\ud800")


def test_asave_and_its_cancellation(local, path):
    release, tensor = threading.Event(), local.ones(3)

    async def main():
        await ta.asave(path, {"old": tensor})
        local.submit(lambda _: release.wait(PATIENCE))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ta.asave(path, {"new": tensor}), 0.05)

    asyncio.run(main())  # It waits for the saving thread.
    release.set()
    assert list(path.parent.iterdir()) == [path]
    assert_same(read_back(path, ["old"]), {"old": np.ones(3)})
