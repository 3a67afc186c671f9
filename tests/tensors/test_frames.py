import struct
import tracemalloc
import zlib

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensact as ta
from tensact.tensors.dtypes import ALL_NAMES, by_name
from tensact.tensors.frames import unpack_header

VERSION_1 = (
    b"TNSF\x01\x00\x01\x00\x1e\x00\x00\x00\xbf\x58\x4e\x89"
    b"\x83\xa5dtype\xa5int16\xa5shape\x92\x02\x02\xa6nbytes\x08"
    + bytes(18)
    + b"\x01\x00\xfe\xff\x00\x01\xff\x7f"
)


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from([by_name(name) for name in ALL_NAMES]))
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    count = int(np.prod(shape)) * dtype.itemsize
    return rng.integers(0, 2 if dtype.kind == "b" else 256, count, "u1").view(dtype).reshape(shape)


def frame_of(header, payload=b"", *, version=1, checksummed=True):
    """A frame built by hand from the documented format."""
    packed = header if isinstance(header, bytes) else msgpack.packb(header)
    body = packed + bytes(-(16 + len(packed)) % 64) + payload
    checksum = zlib.crc32(body) if checksummed else 0
    return b"TNSF" + struct.pack("<HHII", version, checksummed, len(packed), checksum) + body


def header_of(dtype="uint8", shape=(2,), nbytes=2):
    return {"dtype": dtype, "shape": shape, "nbytes": nbytes}


def identity(array):
    return array.dtype, array.shape, array.tobytes()


def assert_refused(frame, match=None):
    with pytest.raises(ta.FrameError, match=match):
        ta.decode_frame(frame)


def test_version_1_never_changes():
    array = np.array([[1, -2], [256, 32767]], np.int16)
    assert identity(ta.decode_frame(VERSION_1)) == identity(array)
    for arranged in (array, np.asfortranarray(array), array.astype(">i2")):
        assert ta.encode_frame(arranged) == VERSION_1


@given(arrays())
def test_round_trip(array):
    for source in (array, array.T):
        frame = ta.encode_frame(source)
        header = header_of(source.dtype.name, source.shape, source.nbytes)
        assert frame == frame_of(header, source.tobytes())
        assert identity(ta.decode_frame(frame)) == identity(source)


def test_the_decoded_array_is_private_and_writable():
    frame = bytearray(VERSION_1)
    ta.decode_frame(frame)[...] = 0
    assert frame == VERSION_1


def test_the_checksum_is_optional():
    assert ta.decode_frame(frame_of(header_of(), b"\x05\x06", checksummed=False)).tolist() == [5, 6]


@settings(max_examples=30)
@given(arrays())
def test_every_truncation_is_refused(array):
    frame = ta.encode_frame(array)
    for length in range(1, len(frame)):
        assert_refused(frame[:length], "truncated")


@settings(max_examples=30)
@given(arrays(), st.integers(1, 255))
def test_a_change_to_any_byte_is_refused(array, change):
    frame = ta.encode_frame(array)
    for at in range(len(frame)):
        assert_refused(frame[:at] + bytes([frame[at] ^ change]) + frame[at + 1 :])


JUNK = st.recursive(
    st.none() | st.floats() | st.integers(-(2**63), -1) | st.binary(max_size=4) | st.just("x"),
    lambda inner: st.lists(inner, min_size=1, max_size=3) | st.dictionaries(st.just("a"), inner),
    max_leaves=4,
)


@given(st.sampled_from(["dtype", "shape", "nbytes", "extra"]), JUNK)
def test_a_wrong_field_under_a_right_checksum_is_refused(field, junk):
    assert_refused(frame_of({**header_of(), field: junk}, b"ab"))


@settings(max_examples=200)
@given(st.binary(max_size=24))
def test_arbitrary_header_bytes_are_refused(header):
    assert_refused(frame_of(header))


@given(st.lists(st.integers(2**21, 2**64 - 1), min_size=2, max_size=32), st.integers(0, 2**64 - 1))
def test_an_oversized_frame_is_refused_from_its_header(shape, nbytes):
    assert_refused(frame_of(header_of("float32", shape, nbytes)), "over the limit")


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        (b"PK", "magic number"),
        (frame_of(header_of(), b"ab", version=2), "version 2"),
        (b"TNSF" + struct.pack("<HHII", 1, 0, 2**32 - 1, 0), "over the limit"),
        (frame_of(header_of("object"), b"ab"), "unknown dtype"),
        (frame_of(header_of(nbytes=3), b"abc"), "takes 2 bytes, not 3"),
        (frame_of(header_of(shape=[True, 2]), b"ab"), "not a shape"),
        (frame_of(header_of(shape=[1] * 33, nbytes=1), b"a"), "within limits"),
        (frame_of(header_of(shape=[0, 2**63], nbytes=0)), "over the limit"),
        (frame_of(b"\x91" * 4000), "within limits"),
        (frame_of(header_of("bool"), b"\x01\x02"), "other than 0 or 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_fault_is_named(frame, reason):
    assert_refused(frame, reason)


def test_decode_frame_takes_exactly_one_frame_of_bytes():
    for data, reason in [(b"", "truncated"), (VERSION_1 + b"T", "other data"), ("TNSF", "str")]:
        with pytest.raises(ta.FrameError, match=reason):
            ta.decode_frame(data)


def test_a_buffer_that_cannot_be_read_is_refused():
    released = memoryview(ta.encode_frame(1))
    released.release()
    for data in (released, np.ones(2, by_name("bfloat16"))):
        with pytest.raises(ta.FrameError, match="contiguous bytes"):
            ta.decode_frame(data)


def test_a_refused_buffer_can_be_completed_while_the_error_is_held():
    buffer = bytearray(VERSION_1[:-1])
    with pytest.raises(ta.FrameError) as caught:
        ta.decode_frame(buffer)
    buffer += VERSION_1[-1:]
    assert "truncated" in str(caught.value)
    assert ta.decode_frame(buffer).shape == (2, 2)


def test_a_header_alone_allocates_nothing():
    frame = frame_of(header_of(shape=[2**30], nbytes=2**30))
    tracemalloc.start()
    try:
        assert_refused(frame, "truncated")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_header_is_held_to_the_limit_that_its_reader_gives():
    with pytest.raises(ta.FrameError, match="2 bytes is over the limit of 1"):
        unpack_header(msgpack.packb(header_of()), max_payload_bytes=1)


def test_encode_frame_refuses_what_a_frame_cannot_hold():
    huge = np.broadcast_to(np.zeros(1), 2**40)
    others = [(np.array([None]), "object"), (np.ma.masked_array([1]), "masked"), (huge, "limit")]
    for array, name in others:
        with pytest.raises(ta.ValidationError, match=name):
            ta.encode_frame(array)
