"""Damaged checkpoints are refused with the file's name and the cause, before any allocation."""

import io
import pickle
import random
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from checkpoint_samples import BFLOAT16, packed, raw_file, write_shards

import tensact as ta

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 269060552\n"
ONES = np.ones(4, np.float32)


@pytest.fixture
def refused(local):
    def check(path, cause, name=None):
        calls = []
        tracemalloc.start()
        try:
            with pytest.raises(ta.InvalidArgument, match=cause) as caught:
                local.load(path, progress=lambda *call: calls.append(call))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert (name or path.name) in str(caught.value)
        assert not calls
        assert peak < 8 << 20
        return caught.value

    return check


def entry(shape=(4,), offsets=(0, 16), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def npy_claiming(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue()


def archive(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as file:
        for name, data in members.items():
            file.writestr(name, data)
    return stream.getvalue()


def test_bad_safetensors(refused, tmp_path):
    good, data, path = packed({"a": ONES}), bytes(16), tmp_path / "model.safetensors"
    for content, cause in [
        (b"", "empty"),
        (good[:5], "truncated"),
        (good[:20], "truncated"),
        (good[:-1], "truncated"),
        (good + b"\n", "1 stray bytes"),
        (LFS, "Git LFS pointer"),
        (b"<!DOCTYPE html><title>404</title>", "web page"),
        (pickle.dumps({"a": 1}), "pickle"),
        (b"Entry not found", "not a safetensors"),
        (raw_file(b'{"a": '), "not valid JSON"),
        (raw_file(b'{"\xff": 1}'), "not valid JSON"),
        (raw_file(b'{"a":' + b"[" * 100_000), "not valid JSON"),
        (raw_file(b'{"a": 1, "a": 2}'), "'a' appears twice"),
        (raw_file({"a": []}), "needs a dtype"),
        (raw_file({"a": entry(dtype="F4")}, data), "dtype 'F4'"),
        (raw_file({"a": entry(shape=[-4])}, data), "not a list of sizes"),
        (raw_file({"a": entry(shape=[4.0])}, data), "not a list of sizes"),
        (raw_file({"a": entry(shape=[1] * 33)}, data), "rank 33"),
        (raw_file({"a": entry(shape=[0, 1 << 70], offsets=[0, 0])}), "over the limit"),
        (raw_file({"a": entry(shape=[5])}, data), "takes 20 bytes"),
        (raw_file({"a": entry(offsets=[0])}, data), "not two integers"),
        (raw_file({"a": entry(offsets=[-16, 0])}, data), "data_offsets"),
        (raw_file({"a": entry([1 << 28], [0, 1 << 30])}, data), "truncated"),
        (raw_file({"a": entry(), "b": entry()}, data), "overlaps"),
        (raw_file({"a": entry(offsets=[4, 20])}, bytes(20)), "gap"),
    ]:
        path.write_bytes(content)
        refused(path, cause)
    with open(path, "wb") as file:
        file.write((65 << 20).to_bytes(8, "little") + b"{")
        file.truncate(66 << 20)
    refused(path, "over the limit of 64 MiB")


def test_bad_numpy_files(refused, tmp_path):
    good, path = npy(ONES), tmp_path / "arrays.np"
    for content, cause in [
        (good[:30], "header is truncated"),
        (good[:-1], "truncated"),
        (good + good, "stray bytes"),
        (npy_claiming((1 << 28,)), "truncated"),
        (npy_claiming((-1,)), "not a list of sizes"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{", "header is truncated"),
        (npy(np.array([{}, 1], object)), "pickled"),
        (npy(np.array(["text"])), "string"),
        (npy(np.zeros(2, [("x", "f4")])), "structured"),
        (npy(np.zeros(2, BFLOAT16)), "bfloat16"),
    ]:
        for wrapped in (content, archive({"good.npy": good, "bad.npy": content})):
            path.write_bytes(wrapped)
            refused(path, cause)
    stored = archive({"a.npy": npy(np.ones(1 << 13, "f4"))}, zipfile.ZIP_STORED)
    for content, cause in [
        (stored[:-30], "truncated or damaged"),
        (stored[:30_000] + b"!" + stored[30_001:], "CRC"),
        (archive({"a.npy": good, "a": good}), "'a' appears twice"),
        (archive({"notes.txt": b"text"}), "not an .npy array"),
        (archive({"model/data.pkl": b""}), "pickled PyTorch"),
        (archive({"a.npy": good}, zipfile.ZIP_BZIP2), "not by deflate"),
    ]:
        path.write_bytes(content)
        refused(path, cause)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_member_that_lies_about_its_size(refused, tmp_path, method):
    header = npy_claiming((1 << 24,))
    content = bytearray(archive({"a.npy": header + random.Random(0).randbytes(1 << 17)}, method))
    for size_field in (22, content.rindex(b"PK\x01\x02") + 24):
        struct.pack_into("<I", content, size_field, len(header) + (1 << 26))
    (tmp_path / "liar.npz").write_bytes(content)
    refused(tmp_path / "liar.npz", "truncated")


def test_bad_shards(refused, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "outside").write_bytes(packed({"b": ONES}))
    shards = {"one.safetensors": {"a": ONES}, "two.safetensors": {"b": ONES}}
    one, two = shards
    index = "model.safetensors.index.json"
    for weight_map, cause, name in [
        ({"a": one, "b": "three.safetensors"}, "missing", "three.safetensors"),
        ({"a": one, "b": "../outside"}, "leaves the folder", index),
        ({"a": one, "b": "..\\outside"}, "leaves the folder", index),
        ({"a": one, "b": str(tmp_path / "outside")}, "leaves the folder", index),
        ({"a": one, "b": "two\0"}, "not a file name", index),
        ({"a": one, "b": 2}, "weight_map", index),
        ({"a": one, "b": one}, "lacks 'b'", one),
        ({"a": two, "b": one}, "puts it in", two),
        ({"a": one, "c": two}, "does not list it", two),
    ]:
        write_shards(folder, shards, weight_map)
        refused(folder, cause, name)
    write_shards(folder, shards)
    for content, cause in [(LFS, "Git LFS"), (packed({"b": ONES})[:-1], "truncated")]:
        (folder / two).write_bytes(content)
        refused(folder, cause, two)


def test_paths_that_hold_no_checkpoint(refused, tmp_path):
    assert isinstance(refused(tmp_path / "absent.npy", "No such file"), FileNotFoundError)
    (tmp_path / "pytorch_model.bin").touch()
    refused(tmp_path, "no .safetensors file.*pickle")
    for name in ("a.safetensors", "b.safetensors"):
        (tmp_path / name).write_bytes(packed({}))
    refused(tmp_path, "several checkpoints")
    (tmp_path / "model-00001-of-00002.safetensors").write_bytes(packed({}))
    refused(tmp_path, "index.json is missing")
    (tmp_path / "config.json").write_text('{"hidden_size": 8}')
    refused(tmp_path / "config.json", "no weight_map")


def test_random_damage_raises_only_our_error(local, tmp_path):
    path, rng, refusals = tmp_path / "damaged", random.Random(0), []
    members = {"a.npy": npy(ONES), "b.npy": npy(np.eye(3))}
    for good in (
        packed({"a": ONES, "b": np.eye(3)}),
        npy(ONES),
        archive(members),
        archive(members, 0),
    ):
        for _ in range(150):
            content = bytearray(good)
            content[rng.randrange(len(good))] = rng.randrange(256)
            path.write_bytes(content)
            try:
                local.load(path)
            except ta.InvalidArgument as error:
                refusals.append(str(error))
    assert len(refusals) > 300
    assert all(str(path) in message for message in refusals)
