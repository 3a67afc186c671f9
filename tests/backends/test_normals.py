"""Generated code takes over normal draws in the middle of a run, so it must keep NumPy's stream."""

import numpy as np
import pytest

import tensact as ta
from tensact.backends.cpu import normals


@pytest.fixture(scope="module")
def xp():
    with ta.Runtime() as rt:
        yield rt.spawn("cpu", threads=1).session().xp


@pytest.fixture
def sizes(monkeypatch):
    """The size of each draw that generated code has made."""
    monkeypatch.setattr(normals, "NORMALS", normals._Normals())
    normals.NORMALS.prepare()
    drawn, draw = [], normals._Ziggurat.draw

    def noting(self, generator, size, *rest):
        drawn.append(size)
        return draw(self, generator, size, *rest)

    monkeypatch.setattr(normals._Ziggurat, "draw", noting)
    return drawn


@pytest.mark.parametrize("source", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_every_bit_generator_keeps_its_stream(xp, sizes, source):
    ours, numpys = (each.random.Generator(getattr(np.random, source)(7)) for each in (xp, np))
    for method, args in [
        ("random", (3, np.float32)),  # This leaves half of 64 bits unread.
        ("standard_normal", ((400, 1000),)),
        ("random", (3, np.float32)),
        ("normal", (-2, 0.1, 5000)),
        ("integers", (0, 100, 5)),
    ]:
        assert getattr(ours, method)(*args).tobytes() == getattr(numpys, method)(*args).tobytes()
    assert sizes[0] == (400, 1000)


@pytest.mark.parametrize(
    "draw",
    [
        lambda g: g.standard_normal(5000, np.float32),
        lambda g: g.normal(np.arange(5000.0), 2, 5000),
        lambda g: g.normal(1, 0, 5000),
        lambda g: g.normal(size=5000, scale=np.inf),
        lambda g: g.standard_normal(100),
    ],
)
def test_other_draws_are_left_to_numpy(xp, sizes, draw):
    assert draw(xp.random.default_rng(1)).tobytes() == draw(np.random.default_rng(1)).tobytes()
    assert not sizes


def test_keywords_in_any_order(xp, sizes):
    ours, numpys = (x.random.default_rng(2).normal(scale=3, size=2000, loc=1) for x in (xp, np))
    assert ours.tobytes() == numpys.tobytes()


def test_code_that_differs_from_numpy_is_not_used(monkeypatch):
    widths = normals._layer_widths()
    monkeypatch.setattr(normals, "_layer_widths", lambda: widths * (1 + 1e-15))
    checked = normals._Normals()
    checked.prepare()
    assert not checked.ziggurats


def test_numpy_accepts_the_furthest_value_that_each_layer_takes_unchecked():
    source = np.random.PCG64(0)
    state = source.state
    for layer, limit in enumerate(normals._Ziggurat()._limits.tolist()):
        if limit:
            state["state"]["state"] = (limit - 1) << 9 | layer
            source.state = state
            np.random.Generator(source.advance(-1)).standard_normal()
            assert source.state == state, f"layer {layer} drew again"
