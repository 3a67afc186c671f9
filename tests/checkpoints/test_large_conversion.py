"""The compiled conversions give the bits that the NumPy reference does."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from checkpoint_samples import BFLOAT16, E4M3, E5M2

from tensact.backends.cpu import conversion
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import conversion as reference
from tensact.tensors import dtypes

NARROW = [dtypes.by_name(name) for name in (*dtypes.HALVES, *dtypes.FLOAT8S)]
SIZE = 1 << 19  # Enough for two threads.


@pytest.fixture(scope="module")
def threads():
    policy = ThreadPolicy(2)
    yield policy
    policy._close()


def assert_converts(source, dtype, threads=None):
    dtype = np.dtype(dtype)
    actual = conversion.convert(source, dtype, threads)
    assert actual.tobytes() == reference.convert(source, dtype).tobytes(), (source.dtype, dtype)


def float32_edges():
    """Every leading half, with the trailing halves on which some rounding turns."""
    low = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")
    return (np.arange(1 << 16, dtype="u4")[:, None] << 16 | low).view(np.float32).ravel()


def test_every_16_and_8_bit_value(threads):
    for source in NARROW:
        patterns = np.arange(SIZE).astype(f"u{source.itemsize}").view(source)
        for target in [*NARROW, np.float32, np.int8]:
            assert_converts(patterns, target, threads)


def test_wide_sources_at_every_rounding_boundary(threads):
    edges = float32_edges()
    for target in [*NARROW, np.int32]:
        assert_converts(edges, target, threads)
    with np.errstate(invalid="ignore"):
        doubles = np.nextafter(edges.astype(np.float64), np.inf)
    for target in (np.uint64, np.float32):
        assert_converts(doubles, target, threads)
    assert_converts(np.random.default_rng(0).integers(-(2**40), 2**40, SIZE), BFLOAT16)


def test_any_layout_on_either_side(threads):
    memory = np.random.default_rng(0).bytes(2 * 2 * SIZE + 1)
    unaligned = np.frombuffer(memory, BFLOAT16, offset=1).reshape(4, 512, 512)
    for source in (unaligned, unaligned.T, unaligned[::-1, 1::2], unaligned[0, :, :1]):
        shape = source.shape if source.ndim == 3 else unaligned.shape
        for dtype in (E5M2, BFLOAT16):
            actual, expected = np.zeros((2, *shape[:-1], 2 * shape[-1]), dtype)
            conversion.convert_into(source, actual[..., ::-2], threads)
            reference.convert_into(source, expected[..., ::-2])
            assert actual.tobytes() == expected.tobytes()


def test_overlap_is_as_through_a_temporary():
    halves = np.arange(2 * SIZE).astype(np.uint16).view(BFLOAT16)
    expected = halves[:SIZE].astype(np.float32)
    conversion.convert_into(halves[:SIZE], halves.view(np.float32))
    assert halves.tobytes() == expected.tobytes()


def test_a_destination_that_does_not_fit_is_refused():
    source = np.ones(SIZE, BFLOAT16)
    with pytest.raises(ValueError, match="read-only"):
        conversion.convert_into(source, np.frombuffer(bytes(SIZE), E4M3))
    with pytest.raises(ValueError, match="broadcast"):
        conversion.convert_into(source, np.empty(SIZE + 1, E4M3))


def test_there_is_no_temporary():
    source, destination = np.ones(4 * SIZE, np.float32), np.empty(4 * SIZE, E4M3)
    conversion.convert_into(source, destination)
    tracemalloc.start()
    conversion.convert_into(source, destination)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < destination.nbytes // 10


def test_a_small_checkpoint_does_not_import_llvmlite(tmp_path):
    program = """
import sys, numpy as np, tensact as ta
ta.save("small.safetensors", {"w": np.ones((256, 256), "f4")})
with ta.Runtime() as rt:
    s = rt.spawn("cpu").session()
    s.load("small.safetensors", "bfloat16"), s.load("small.safetensors", quantize="row")
print(sorted({"llvmlite", "rich", "asyncio"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"[]\n"
