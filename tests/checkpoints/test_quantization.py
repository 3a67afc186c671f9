"""Scaled float8, at load and on resident tensors, against the formula in NumPy."""

import numpy as np
import pytest
from checkpoint_samples import BFLOAT16, E4M3, assert_same, packed

import tensact as ta
from tensact.backends.checkpoints import reader


@pytest.fixture
def local(rt):
    return rt.spawn("cpu").session(threads=2)


def by_formula(x, per):
    x = x.astype(np.float32)
    finite = np.abs(np.nan_to_num(x, posinf=0, neginf=0))
    peak = finite.max(-1, keepdims=True, initial=0) if per == "row" else finite.max(initial=0)
    scale = np.where(peak == 0, np.float32(1), peak / np.float32(448))
    return np.clip(x / scale, -448, 448).astype(E4M3), scale


def weights(shape, dtype):
    """Rows of very different sizes, one of them all zeros and one with every special value."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape) * 10.0 ** rng.uniform(-4, 2, (*shape[:-1], 1))
    x[0], x[1, ..., :3] = 0, (np.nan, np.inf, -np.inf)
    return x.astype(dtype)


@pytest.mark.parametrize("piece_bytes", [1000, 100_000, 2 << 20])
@pytest.mark.parametrize("per", ["tensor", "row"])
def test_load_follows_the_formula_and_round_trips(local, tmp_path, monkeypatch, per, piece_bytes):
    monkeypatch.setattr(reader, "PIECE_BYTES", piece_bytes)
    matrices = {
        "small": weights((5, 3, 7), np.float64),
        "zeros": np.zeros((2, 2), np.float32),
        "empty": np.zeros((3, 0), np.float32),
        "large": weights((1031, 517), BFLOAT16),
        "halves": weights((300, 517), np.float16),
    }
    others = {"ids": np.eye(3, dtype="u1"), "bias": np.ones(3, np.float32)}
    (tmp_path / "full").write_bytes(packed(others | matrices))
    expected = others | {"bias": others["bias"].astype(np.float16)}
    for name, matrix in matrices.items():
        expected[name], expected[f"{name}_scale"] = by_formula(matrix, per)
    loaded = local.load(tmp_path / "full", "float16", quantize=per)
    assert_same(loaded, expected)

    ta.save(tmp_path / "small", loaded)
    assert_same(local.load(tmp_path / "small", "float16"), expected)
    assert_same(local.load(tmp_path / "small", quantize="row"), expected)


def test_rows_are_rows_in_any_numpy_file(local, tmp_path):
    matrix = weights((6, 5), np.float32)
    expected = dict(zip(("w", "w_scale"), by_formula(matrix, "row"), strict=True))
    for write in (np.savez, np.savez_compressed):
        for form in (matrix, np.asfortranarray(matrix), matrix.astype(">f4")):
            write(tmp_path / "w.npz", w=form)
            assert_same(local.load(tmp_path / "w.npz", quantize="row"), expected)


def test_a_scale_never_replaces_a_tensor(local, tmp_path):
    np.savez(tmp_path / "w.npz", w=np.eye(2), w_scale=np.ones(2))
    with pytest.raises(ta.InvalidArgument, match="'w_scale', is taken"):
        local.load(tmp_path / "w.npz", quantize="tensor")


def test_resident_tensors(rt, local):
    assert_quantizes(local)
    assert_quantizes(rt.spawn(ta.ListBackend()).session())


def test_resident_tensors_on_cuda(rt, cuda):
    assert_quantizes(rt.spawn(cuda).session())


def assert_quantizes(s):
    for per in ("tensor", "row"):
        for x in (weights((4, 9), BFLOAT16), np.zeros((2, 3), "f4"), np.zeros((3, 0))):
            values, scale = ta.quantize(s.tensor(x), per=per)
            wanted, wanted_scale = by_formula(x, per)
            assert_same({"scale": scale}, {"scale": wanted_scale})
            assert values.dtype == E4M3
            np.testing.assert_array_equal(values.get().astype("f4"), wanted.astype("f4"))
            restored = ta.dequantize(values, scale, "float64").get()
            assert restored.dtype == np.float64
            np.testing.assert_array_equal(restored, wanted.astype("f4") * wanted_scale)


def test_wrong_calls(local):
    x = local.ones((2, 3))
    with pytest.raises(ta.DTypeMismatch, match="floating"):
        ta.quantize(local.arange(3))
    with pytest.raises(ta.InvalidArgument, match="'tensor' or 'row'"):
        ta.quantize(x, per="column")
    with pytest.raises(ta.ShapeMismatch, match=r"\(2,\).*\(2, 3\)"):
        ta.dequantize(x, local.ones(2))
    with pytest.raises(ta.InvalidArgument, match="expected a Tensor"):
        ta.dequantize(x, None)
