"""Convolution and pooling against PyTorch, JAX and the plain-Python oracle."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest
from op_samples import assert_same, refused

import tensact as ta
from tensact.tensors.ops import convolution, pooling
from tensact.testing.conformance import window_oracle
from tensact.testing.conformance.samples import BFLOAT16, sample


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=[40, 1 << 19], ids=["many blocks", "one block"])
def _block_size(request, monkeypatch):
    for module in (convolution, pooling):
        monkeypatch.setattr(module, "block_size", lambda _: request.param)


def assert_close(tensor, due, note=""):
    np.testing.assert_allclose(
        tensor.get(timeout=30), due, 1e-9, 1e-9, err_msg=str(note), strict=True
    )


def test_every_back_end_and_placement(s):
    axes, options = [(2, 1, 1, 0, 1), (2, 2, 1, 1, 1)], {"stride": (1, 2), "padding": [(0, 1), 1]}
    for dtype in ["int32", BFLOAT16, "float32"]:
        a, w, b = sample((2, 4, 3, 5), dtype), sample((6, 2, 2, 2), dtype), sample(6, dtype)
        x = s.tensor(a)
        for result, due in [
            (s.conv(x, w, b, groups=2, **options), window_oracle.conv(a, w, b, axes)),
            (s.max_pool(x, 2, **options), window_oracle.max_pool(a, axes)),
            (s.avg_pool(x, 2, **options), window_oracle.avg_pool(a, axes, True)),
        ]:
            assert due.mismatch(result.get(timeout=30)) is None


@pytest.mark.usefixtures("_block_size")
def test_random_convolutions_agree_with_pytorch(local, torch):
    for seed in range(150):
        rng = random.Random(seed)
        rank, groups = rng.randint(1, 3), rng.randint(1, 3)
        window, stride, dilation, padding = (
            [rng.randint(*bounds) for _ in range(rank)]
            for bounds in [(1, 3), (1, 3), (1, 2), (0, 4)]
        )
        batch, channels = rng.choice([(), (1,), (5,)]), rng.randint(1, 2)
        a = sample((*batch, groups * channels, *(rng.randint(5, 7) for _ in window)), float)
        w = sample((groups * rng.choice([1, 2, 9]), channels, *window), float, 1)
        operands = [a, w, sample(len(w), float, 2)][: rng.randint(2, 3)]
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        if seed % 3 == 0:
            options |= {"stride": 1, "padding": "valid" if seed % 2 else 0}
        due = getattr(torch, f"conv{rank}d")(*map(torch.from_numpy, operands), **options)
        assert_close(local.conv(*map(local.tensor, operands), **options), due.numpy(), seed)


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_same_and_uneven_padding_agree_with_jax(local, stride):
    lax = pytest.importorskip("jax.lax")
    a, w = (sample(shape, "int8").astype("float32") for shape in [(2, 3, 7, 8), (2, 3, 2, 4)])
    for ours, theirs in [("same", "SAME"), ([(0, 3), (5, 1)],) * 2]:
        due = lax.conv_general_dilated(a, w, (stride, stride), theirs, rhs_dilation=(1, 2))
        assert_same(local.conv(a, w, stride=stride, padding=ours, dilation=(1, 2)), due)


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize("window", [(5,), (70,), (3, 7)])
@pytest.mark.parametrize("odd_one", [1.0, np.nan, np.inf])
def test_a_wide_depthwise_window_keeps_nan_and_infinity_local(local, window, odd_one):
    a = sample((2, 2, *[4] * (len(window) - 1), 300 // len(window) ** 2), float)
    a.flat[-40] = odd_one
    w, b = sample((2, 1, *window), float, 1), sample(2, float)
    due = window_oracle.conv(a, w, b, [(size, 1, 1, 2, 2) for size in window])
    assert due.mismatch(local.conv(a, w, b, padding=2, groups=2).get()) is None


@pytest.mark.usefixtures("_block_size")
def test_random_pools_agree_with_pytorch(local, torch):
    for seed, name in itertools.product(range(150), ["max_pool", "avg_pool"]):
        rng = random.Random(seed)
        rank = rng.randint(1, 3)
        window = [rng.choice([1, 2, 3, 5, 9, 13, 33][: 9 - 2 * rank]) for _ in range(rank)]
        options = {
            "stride": [rng.choice([1, 2, 3, size]) for size in window],
            "padding": [rng.randint(0, size // 2) for size in window],
            "ceil_mode": rng.random() < 0.5,
        }
        gap = rng.randint(1, 2) if name == "max_pool" else 1
        options |= {"dilation": gap} if name == "max_pool" else {"count_include_pad": seed % 2 == 0}
        lengths = [size * gap + rng.choice([0, 1, 4, size]) for size in window]
        a = sample((*rng.choice([(), (2,)]), 3, *lengths), float)
        a.flat[seed % a.size] = np.nan
        due = getattr(torch.nn.functional, f"{name}{rank}d")(torch.from_numpy(a), window, **options)
        assert_close(getattr(local, name)(a, window, **options), due.numpy(), (name, seed))


def test_operands_promote_and_may_have_no_channels(local):
    image = np.full((1, 1, 3), 200, "uint8")
    assert_same(
        local.conv(image, np.ones((1, 1, 2), "float32")), np.full((1, 1, 2), 400, "float32")
    )
    assert_same(local.conv(np.ones((2, 0, 3)), np.ones((1, 0, 2)), np.ones(1)), np.ones((2, 1, 2)))
    assert_same(local.conv(image, image[..., :1] // 200, stride=2**70), image[..., :1])


@pytest.mark.traces_memory
@pytest.mark.parametrize("weight", [(4, 4, 5, 5), (4, 1, 3, 3), (4, 1, 7, 7), (4, 4, 1, 1)])
def test_temporaries_do_not_grow_with_the_input(local, weight):
    x, w = local.ones((1, 4, 1024, 1024), "float32"), local.ones(weight, "float32")
    local.sync()
    tracemalloc.start()
    try:
        result = local.conv(x, w, padding="same", groups=4 // weight[1])
        assert result[0, 3, 500, 500].item() == np.prod(weight[1:])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (16 + 8) << 20


X, W = np.ones((1, 4, 5, 5)), np.ones((2, 4, 3, 3))


@pytest.mark.parametrize(
    ("name", "given", "keywords", "error", "named"),
    [
        ("conv", (X[0, 0], W), {}, ta.ShapeMismatch, "(batch, channels"),
        ("conv", (X, W[:, :, :0]), {}, ta.ShapeMismatch, "empty window"),
        ("conv", (X, W), {"groups": 2}, ta.ShapeMismatch, "4 channels"),
        ("conv", (X, W[:1, :2]), {"groups": 2}, ta.ShapeMismatch, "multiple of groups"),
        ("conv", (X, W), {"groups": 0}, ta.InvalidArgument, "groups"),
        ("conv", (X, W, np.ones(4)), {}, ta.ShapeMismatch, "bias"),
        ("conv", (X, W, 1.0), {}, ta.InvalidArgument, "scalar"),
        ("conv", (X > 0, W > 0), {}, ta.Unsupported, "bool"),
        ("conv", (X, W), {"dilation": 3}, ta.ShapeMismatch, "spans 7"),
        ("conv", (X, W), {"stride": 0}, ta.InvalidArgument, "stride"),
        ("conv", (X, W), {"stride": (1, 1, 1)}, ta.InvalidArgument, "each spatial axis"),
        ("conv", (X, W), {"padding": -1}, ta.InvalidArgument, "at least 0"),
        ("conv", (X, W), {"padding": "full"}, ta.InvalidArgument, "'full'"),
        ("conv", (X, W), {"padding": [(1, 1, 1), 1]}, ta.InvalidArgument, "(low, high)"),
        ("conv", (X, W), {"padding": 2**70}, ta.InvalidArgument, "limit"),
        ("max_pool", (X[0, 0], 2), {}, ta.ShapeMismatch, "(batch, channels"),
        ("max_pool", (X, 6), {}, ta.ShapeMismatch, "spans 6"),
        ("max_pool", (X, 2.0), {}, ta.InvalidArgument, "window"),
        ("max_pool", (X * 1j, 2), {}, ta.Unsupported, "complex128"),
        ("avg_pool", (X, 2), {"padding": 2}, ta.InvalidArgument, "less than the window"),
        ("avg_pool", (X, 2), {"ceil_mode": "no"}, ta.InvalidArgument, "ceil_mode"),
    ],
)
def test_bad_input_is_refused_at_the_call(local, name, given, keywords, error, named):
    with refused(error, name, named):
        getattr(local, name)(*given, **keywords)
