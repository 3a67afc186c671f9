"""PyTorch's tensors in and out, and DLPack export. The other library is the oracle."""

import subprocess
import sys
import warnings

import numpy as np
import pytest

import tensact as ta

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
# Each of those holds these exactly.
VALUES = np.array([[0.5, -1.5, 2.0], [3.0, -0.25, 96.0]], "float32")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def routes_in(s, folder):
    def saved(x):
        ta.save(folder / "x.safetensors", {"x": x})
        return s.load(folder / "x.safetensors")["x"]

    def assigned(x):
        target = s.zeros(x.shape, str(x.dtype).removeprefix("torch."))
        target[...] = x
        return target

    return {
        "tensor": s.tensor,
        "list": lambda x: s.tensor([x, x])[1],
        "save": saved,
        "assign": assigned,
        "operand": lambda x: s.stack([x, x])[1],
        "frame": lambda x: s.tensor(ta.decode_frame(ta.encode_frame(x))),
    }


@pytest.mark.parametrize("dtype", [*NARROW, "float16", "complex64"])
def test_tensors_go_in_by_every_route(torch, local, tmp_path, dtype):
    x = torch.from_numpy(VALUES).to(getattr(torch, dtype))
    given = [x, x.T, x[:, 1::2], x[1, 2], x[:0], x[0].expand(2, 3), torch.nn.Parameter(x)]
    if dtype == "complex64":
        given += [(x * 1j).conj(), (x * 1j).conj().imag, torch.nn.Parameter(x) * 2]
    for name, route in routes_in(local, tmp_path).items():
        for each in given:
            got = route(each)
            assert (f"torch.{got.dtype}", got.shape) == (str(each.dtype), each.shape), name
            assert got.get().astype(complex).tolist() == each.to(torch.complex128).tolist(), name


def test_a_tensor_is_copied_at_the_call(torch, session):
    x = torch.ones(3, dtype=torch.bfloat16)
    results = [session.tensor(x), session.tensor(x, "float64"), session.zeros(3) + x]
    x.zero_()
    assert [each.get().tolist() for each in results] == [[1, 1, 1]] * 3


def test_what_cannot_be_read_is_named(torch, local, tmp_path):
    x = torch.ones(2, 2)
    with warnings.catch_warnings(action="ignore"):  # Some of these are in beta, or on the way out.
        refused = {
            "sparse_coo": x.to_sparse(),
            "sparse_csr": x.to_sparse_csr(),
            "meta": x.to("meta"),
            "quantized": torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
            "nested": torch.nested.nested_tensor([x[0], x[1, :1]]),
            "float8_e5m2fnuz": x.to(torch.float8_e5m2fnuz),
            "uninitialized": torch.nn.LazyLinear(2).weight,
        }
    routes = routes_in(local, tmp_path) | {"assign": lambda x: local.ones(2).__setitem__(..., x)}
    for why, tensor in refused.items():
        for route in routes.values():
            with pytest.raises(ta.InvalidArgument, match=rf"cannot read the torch\.\w+: .*{why}"):
                route(tensor)
    with pytest.raises(ta.InvalidArgument, match=r"expected a Tensor, not torch\.Tensor"):
        local.reshape(x, -1)


@pytest.mark.parametrize("dtype", NARROW)
def test_tensors_come_out_as_snapshots(torch, session, dtype):
    x = session.tensor(VALUES, dtype)
    for read in (torch.from_dlpack, lambda x: torch.from_dlpack(x.__dlpack__())):
        for part, expected in [(x.T, VALUES.T), (x[1, 2], VALUES[1, 2]), (x[:0], VALUES[:0])]:
            got = read(part)
            assert (got.dtype, got.float().tolist()) == (getattr(torch, dtype), expected.tolist())
        read(x).zero_()
    assert torch.as_tensor(x).float().tolist() == VALUES.tolist()


@pytest.mark.parametrize("dtype", NARROW)
def test_jax_reads_the_narrow_floats(local, dtype):
    jnp = pytest.importorskip("jax.numpy")
    got = jnp.from_dlpack(local.tensor(VALUES, dtype).T)
    assert (got.dtype.name, got.astype("float32").tolist()) == (dtype, VALUES.T.tolist())
    assert local.tensor(got).dtype == got.dtype


def test_a_producer_that_numpy_cannot_read_is_named(local):
    class Producer:
        def __dlpack__(self, **_):
            raise BufferError("no such dtype")

    with pytest.raises(ta.InvalidArgument, match=r"cannot read the \w+\.Producer"):
        local.tensor(Producer())


def test_pytorch_is_never_imported():
    script = """
import sys, tensact as ta
with ta.Runtime() as rt:
    x = rt.spawn("cpu").session().tensor([1.0], "bfloat16")
    x[...] = x + [1]
    x.__dlpack__()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
