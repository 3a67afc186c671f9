"""Blobs, and loading them in pieces."""

import mmap
import os
import signal
import tracemalloc
import weakref

import numpy as np
import pytest

import tensact as ta
from tensact.tensors import blob as blob_module

LOADS = [ta.copy_from_blob, ta.copy_from_blob_with_conversion]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(blob_module, "PIECE_BYTES", 64)


def test_an_owned_blob_is_a_copy_and_a_borrowed_one_is_not():
    data = bytearray([1, 2])
    owned, borrowed = ta.Blob("uint8", 2, data), ta.Blob("uint8", (2,), data, borrowed=True)
    data[0] = 9
    assert (list(owned.data), list(borrowed.data)) == ([1, 2], [9, 2])
    assert (owned.dtype, owned.shape, owned.borrowed) == (np.uint8, (2,), False)
    assert borrowed.data.readonly


def test_a_blob_refuses_what_is_not_plain_bytes():
    for arguments, cause in [
        (("uint8", 2, [1, 2]), "cannot read the bytes"),
        (("uint8", 2, "ab"), "cannot read the bytes"),
        (("uint8", 2, np.zeros(4, np.uint8)[::2]), "contiguous"),
        (("uint8", 8, np.zeros(1, object)), "cannot read the bytes"),
        (("uint8", -1, b""), "negative"),
        (("uint8", (1 << 40, 1 << 40), b""), "limit"),
        ((">f4", 1, bytes(4)), "little-endian"),
        (("U1", 1, bytes(4)), "not supported"),
    ]:
        with pytest.raises(ta.ValidationError, match=cause):
            ta.Blob(*arguments)


@pytest.mark.usefixtures("small_pieces")
def test_pieces_fill_any_destination(s):
    for shape in (), (0, 2), (3,), (21,), (5, 3), (2, 2, 19):
        values = np.arange(1, np.prod(shape) + 1, dtype=np.int16).reshape(shape)
        unaligned = memoryview(b"?" + values.tobytes())[1:]
        blob = ta.Blob("int16", shape, unaligned, borrowed=True)
        for load, dtype in zip([*LOADS, LOADS[1]], ["int16", "float64", "int8"], strict=True):
            for zeros in s.zeros, np.zeros:
                whole, wider = zeros(shape, dtype), zeros((2, *shape[::-1]), dtype)
                load(blob, whole)
                load(blob, wider[1, ...].T)
                np.testing.assert_array_equal(np.asarray(whole), values)
                np.testing.assert_array_equal(np.asarray(wider), [0 * values.T, values.T])


def test_any_byte_but_zero_is_true(s):
    dst = s.zeros(3, "int8")
    ta.copy_from_blob_with_conversion(ta.Blob("bool", 3, bytes([0, 1, 200])), dst)
    assert dst.get().tolist() == [0, 1, 1]


@pytest.mark.usefixtures("small_pieces")
def test_a_blob_may_overlap_its_destination():
    array = np.arange(40.0)
    ta.copy_from_blob(ta.Blob("float64", 39, array[:-1], borrowed=True), array[1:])
    assert array.tolist() == [0, *range(39)]


@pytest.mark.usefixtures("small_pieces")
def test_a_whole_load_in_pieces_ends_a_failure(s, failed):
    dst, values = failed(s, 40), np.arange(40.0)
    ta.copy_from_blob(ta.Blob("float64", 30, values[:30]), dst[:30], s)
    with pytest.raises(ta.BackendError, match="ZeroDivision"):
        s.sync()
    ta.copy_from_blob(ta.Blob("float64", 40, values), dst)
    np.testing.assert_array_equal(dst.get(), values)


def test_a_refusal_leaves_the_destination_alone(open_session):
    for dst in open_session().zeros(2, "float32"), np.zeros(2, "float32"):
        for load in LOADS:
            for blob, error, cause in [
                (ta.Blob("float32", 2, b"\1" * 7), ta.InvalidArgument, "7 bytes.*takes 8"),
                (ta.Blob("float32", 2, b"\1" * 12), ta.InvalidArgument, "12 bytes"),
                (ta.Blob("float32", (1, 2), b"\1" * 8), ta.ShapeMismatch, "identical"),
                (ta.Blob("complex64", 2, b"\1" * 16), ta.DTypeMismatch, "complex64"),
                (b"\1" * 8, ta.InvalidArgument, "expected a Blob"),
            ]:
                with pytest.raises(error, match=cause):
                    load(blob, dst)
        with pytest.raises(ta.DTypeMismatch, match="use copy_from_blob_with_conversion"):
            ta.copy_from_blob(ta.Blob("int32", 2, b"\1" * 8), dst)
        assert np.asarray(dst).tolist() == [0, 0]


def test_a_mapped_file_is_on_loan_until_the_sync(open_session, stalled, tmp_path):
    s, values = open_session(), np.arange(1 << 20, dtype=np.float32)
    values.tofile(tmp_path / "values")
    dst = s.zeros(values.shape)
    with open(tmp_path / "values", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    blob = ta.Blob("float32", values.shape, mapped, borrowed=True)
    with stalled(s):
        ta.copy_from_blob_with_conversion(blob, dst, s)
        with pytest.raises(BufferError):
            mapped.close()
    s.sync()
    with pytest.raises(ta.InvalidArgument) as kept:
        ta.copy_from_blob(ta.Blob("float64", 1, mapped, borrowed=True), dst[:1])
    mapped.close()
    assert "takes 8" in str(kept.value)
    with pytest.raises(ta.InvalidArgument, match="closed"):
        ta.copy_from_blob_with_conversion(blob, dst)
    np.testing.assert_array_equal(dst.get(), values)


@pytest.mark.traces_memory
def test_loading_makes_no_full_size_temporary(open_session):
    """Traced where the conversion runs. Shared segments are counted by the next test."""
    s, count = open_session(), 8 << 20
    blob = ta.Blob("float32", count, np.full(count, 3, np.float32), borrowed=True)
    dst = s.zeros(count, "float64")
    s.submit(lambda _: tracemalloc.start()).result(30)
    try:
        ta.copy_from_blob_with_conversion(blob, dst)
        peak = s.submit(lambda _: tracemalloc.get_traced_memory()[1]).result(30)
    finally:
        s.submit(lambda _: tracemalloc.stop()).result(30)
    assert peak < blob.data.nbytes / 2
    assert s.sum(dst).item() == 3 * count


def test_few_pieces_are_in_transit_to_a_worker(rt):
    s, count = rt.spawn("cpu", placement="process").session(), 64 << 20
    dst = s.zeros(count, "uint8")
    ta.copy_from_blob(ta.Blob("uint8", count, np.ones(count, np.uint8), borrowed=True), dst)
    assert 0 < sum(map(len, s._mailbox.link._pool.segments)) <= count / 2
    assert s.sum(dst).item() == count


def test_few_pieces_are_staged_for_a_gpu(double, rt, small_pieces):
    double.eagerness = 0
    s, values = rt.spawn("cuda:0").session(), np.arange(2048, dtype=np.float32)
    dst = s.zeros(values.shape)
    ta.copy_from_blob_with_conversion(ta.Blob("float32", values.shape, values), dst)
    assert double.copies["h2d"] == 256
    assert double.pinned_allocations <= 4
    np.testing.assert_array_equal(dst.get(), values)


@pytest.mark.usefixtures("small_pieces")
def test_a_worker_that_dies_midway_fails_the_load_and_ends_the_loan(rt, eventually):
    device, context = rt.spawn("cpu", placement="process"), rt.spawn("cpu").session()
    s, data = device.session(), np.ones(1024, np.uint8)
    dst, lent = s.zeros(1024, "uint8"), weakref.ref(data)
    s.sync()
    os.kill(device.pid, signal.SIGSTOP)
    ta.copy_from_blob(ta.Blob("uint8", 1024, data, borrowed=True), dst, context)
    del data
    eventually(lambda: len(s._mailbox.awaited) > 1)
    os.kill(device.pid, signal.SIGKILL)
    with pytest.raises(ta.DeviceLost):
        context.sync(30)
    eventually(lambda: lent() is None)
