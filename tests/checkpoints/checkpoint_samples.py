"""Checkpoint files made without Tensact, and comparisons bit for bit."""

import json

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2 = np.dtype(ml_dtypes.float8_e5m2)
CODES = {
    "BOOL": np.dtype(bool),
    **{f"I{8 * n}": np.dtype(f"i{n}") for n in (1, 2, 4, 8)},
    **{f"U{8 * n}": np.dtype(f"u{n}") for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    "BF16": BFLOAT16,
    "F8_E4M3": E4M3,
    "F8_E5M2": E5M2,
    "C64": np.dtype("c8"),
}


def raw_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def packed(arrays):
    """Unpadded and in the order given, so most tensors are unaligned."""
    header, data = {}, b""
    for name, array in arrays.items():
        code = next(code for code, dtype in CODES.items() if dtype == array.dtype)
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    return raw_file(header, data)


def write_shards(folder, shards, weight_map=None):
    for name, arrays in shards.items():
        (folder / name).write_bytes(packed(arrays))
    if weight_map is None:
        weight_map = {tensor: name for name, arrays in shards.items() for tensor in arrays}
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}))
    return index


def every_dtype():
    values = np.random.default_rng(0).uniform(0, 100, (3, 5))
    arrays = {code: values.astype(dtype) for code, dtype in CODES.items()}
    return arrays | {"rank 0": np.array(2.5), "empty é": np.zeros((0, 3), np.float32)}


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        got = np.asarray(actual[name])
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        assert got.tobytes() == wanted.tobytes(), name
