"""Short programs that pass arguments in less usual forms. NumPy runs the same text."""

import numpy as np
import pytest
from held_session import Held

import tensact as ta

rng = np.random.default_rng(0)
ARRAYS = {
    "v": rng.normal(size=7),
    "w": rng.random(7, np.float32),
    "m": rng.normal(size=(5, 7)),
    "c": rng.normal(size=(2, 5, 7)),
    "z": rng.normal(size=7) + 1j * rng.normal(size=7),
    "i": np.array([3, 0, 1, 1, 4, 2, 0]),
    "u": np.arange(7, dtype=np.uint8) * 40,
    "b": np.arange(7) % 3 == 0,
}

# Each program leaves its results in `r`, or in the arrays above.
QUEUED = """
    r = v * ([v[0]] * 7), [v[1]] * 7 - v, v < [v[2]] * 7, v == [v[0]] * 7, w ** ([i[0]] * 7)
    v += [v[0]] * 7; m.put([0, 1], [v[0], 2])
    r = xp.dot([v[0], 1], [v[2], v[3]]), xp.where(b, [v, v], 0), xp.clip(v, [w[0]] * 7, 2)
    xp.clip(v, 0, 1, out=w, where=b)
    xp.clip(v * 9, 0, 5, out=i, casting="unsafe"); xp.concatenate([w], out=u, casting="unsafe")
    xp.einsum("i,i->i", u, u, out=i); xp.logical_or.reduce(m > 1, out=v)
    xp.subtract.accumulate(u, out=i)
    r = b.choose(v, w), xp.clip(z, 0, 1), xp.clip(v, 0, 1, dtype="f4"); m.put([i[0], 9], 2)
    xp.power(i, i - 1, out=i, where=i > 0)
    xp.add.at(v, i, range(7)); xp.put(m, b, [1.0])
    m.flat[[0, 1, 2]] = [1, 2]; c.T.flat[2:8] = v; v.flat[b] = [1, 2]; w.flat[2:] = []
    z.real.fill(0); z.imag[1:][0] = 3
    r = z.real; r *= 2; r[2:] += 1; z.imag /= 4
    r = xp.isclose(0.1, w * 0 + 0.1, 0, 0), xp.concatenate([w, 1.0], None), xp.append(w, 1.0)
    r = xp.tril(v), xp.triu(v, 1), xp.sum(v[0], 0), xp.add.reduce(v[0]), xp.tri(2, -1)
    r = xp.zeros_like(a=[1, 2]), xp.ravel(a=[1, 2]), xp.asarray(v, like=v)
    r = xp.apply_along_axis(xp.outer, 1, c, w[:2]), xp.apply_along_axis(lambda x: x @ v, 1, m)
    r = xp.apply_over_axes(xp.sum, c, [0, -1]), xp.piecewise(v, [v < 0], [-1, 1])
    r = m.flags.c_contiguous, m.T.flags["F_CONTIGUOUS"], v[::2].flags.f_contiguous
    r = m.flags.writeable, xp.broadcast_to(v, (2, 7)).flags.writeable
    r = xp.random.Generator(xp.random.PCG64(1)).random(3)
    xp.random.seed(1); r = xp.random.ranf(2), xp.random.sample(2)
    g = xp.random; r = [isinstance(g.RandomState(1), k) for k in (g.RandomState, g.Generator)]
    r = "as_strided" in dir(xp.lib.stride_tricks)
"""
WAITING = """
    r = xp.piecewise(v, [v < 0, v > 0.5], [xp.sin, lambda x, k=1: xp.exp(-x) * v[0], 7])
    r = xp.apply_along_axis(sorted, 0, m)
    r = c.var(i[5]), xp.median(c, (i[1], i[5])), xp.ptp(c, np.array(2)), xp.size(c, i[5])
    r = *xp.tril_indices_from(m, i[5]), *xp.triu_indices_from(m, k=i[5])
    r = xp.resize(v, i[0]), xp.fft.fftfreq(i[0]), m[xp.ix_([], [1])]
    r = xp.unique(["b", "a", "b"], return_inverse=True)[1], xp.argsort(["b", "a"])
    r = math.trunc(v[0] * 99), np.array(m.T.flat)
"""


def programs(text):
    return [line.strip() for line in text.strip().splitlines()]


def run(program, xp, arrays):
    names = {"xp": xp, "np": np, "r": (), **arrays}
    exec(f"import math; {program}", names)
    return [*(names["r"] if isinstance(names["r"], tuple) else [names["r"]]), *arrays.values()]


def uploaded(s):
    return {name: s.tensor(array) for name, array in ARRAYS.items()}


def check(program, results):
    due = run(program, np, {name: array.copy() for name, array in ARRAYS.items()})
    for result, expected in zip(results, due, strict=True):
        np.testing.assert_allclose(np.asarray(result), expected, 1e-6, err_msg=program, strict=True)


@pytest.mark.parametrize("program", programs(QUEUED))
def test_it_waits_for_nothing_and_does_what_numpy_does(local, tmp_path, program):
    tensors = uploaded(local)
    with Held(local, tmp_path):
        results = run(program, local.xp, tensors)
    check(program, results)


def test_every_placement_does_what_numpy_does(session):
    for program in programs(QUEUED) + programs(WAITING):
        check(program, run(program, session.xp, uploaded(session)))


@pytest.mark.parametrize(
    "program",
    [
        "xp.sum(m, 0, out=m)",
        "v.fill(w)",
        "xp.put_along_axis(m, 1, 0, 0)",
        "xp.piecewise(v, [v < 0], [1, 2, 3])",
        "xp.apply_along_axis(xp.sum, 0, m[:, :0])",
    ],
)
def test_what_numpy_refuses_writes_nothing(local, program):
    tensors = uploaded(local)
    with pytest.raises(ta.ValidationError):
        run(program, local.xp, tensors)
    check("pass", list(tensors.values()))


def test_a_labelled_array_beside_a_tensor_keeps_its_labels(local):
    xarray = pytest.importorskip("xarray")
    x = local.tensor([3.0, 5.0])
    labelled = xarray.DataArray(local.tensor([4.0, 12.0]), dims="k")
    results = x * labelled, x < labelled, np.hypot(x, labelled)
    assert {(result.dims, type(result.data)) for result in results} == {(("k",), ta.Tensor)}
    assert [result.data.tolist() for result in results] == [[12, 60], [True, True], [5, 13]]
