"""What people do with an array without thinking, and the namespace as an object."""

import copy
import gc
import io
import linecache
import operator
import re
import subprocess
import sys
import weakref

import numpy as np
import pytest
from held_session import Held

import tensact as ta


def test_a_scalar_serves_as_a_number(session):
    x = session.tensor([0.25, 3.14159, -1.0])
    at = x.argmax()
    assert ("abc"[at], list(range(at + 1)), operator.index(at)) == ("b", [0, 1], 1)
    assert f"{x[1]:.2f} {at:03d} {x[0]} {x}" == "3.14 001 0.25 [ 0.25     3.14159 -1.     ]"
    assert (round(x[1]), round(x[1], 2).item(), x.item(2), 0.25 in x, 7 in x) == (3, 3.14, -1, 1, 0)
    for no_index in x[0], x.astype(int), x[0] > 0:
        with pytest.raises(TypeError):
            operator.index(no_index)


@pytest.mark.parametrize("shape", [(), (5,), (2000,), (3, 500), (40, 7, 9), (9, 120)])
def test_printing_shows_what_numpy_does(local, shape):
    array = np.random.default_rng(0).integers(0, 999, shape)
    assert str(local.tensor(array).T) == str(array.T)


def test_copies_are_apart(session):
    x = session.arange(3)
    shallow, deep = copy.copy(x), copy.deepcopy({"a": x, "b": x})
    x += 1
    assert shallow.tolist() == deep["a"].tolist() == [0, 1, 2]
    assert deep["a"] is deep["b"]
    assert deep["a"].session is session


def test_numpy_saves_it(session):
    x, files = session.arange(4, dtype="int8"), [io.BytesIO() for _ in range(3)]
    np.save(files[0], x)
    np.savez(files[1], x=x)
    np.savetxt(files[2], x, "%d")
    saved, zipped, text = (io.BytesIO(file.getvalue()) for file in files)
    assert np.load(saved).tolist() == np.load(zipped)["x"].tolist() == [0, 1, 2, 3]
    assert (text.read(), x.tobytes()) == (b"0\n1\n2\n3\n", b"\0\1\2\3")


def shown(tensor):
    class Printer:
        text = (texts := []).append

    tensor._repr_pretty_(Printer, False)
    return "".join(Printer.texts)


def test_a_notebook_shows_values_or_the_error_and_does_not_hang(session, tmp_path):
    with Held(session, tmp_path):
        x, failed = session.arange(3), np.linalg.inv(session.zeros((2, 2)))
        assert shown(x).endswith("Not ready yet.")
    x.get()
    assert shown(x) == f"{x!r}\n[0 1 2]"
    assert "Singular matrix" in shown(failed)


def test_debug_mode_names_the_line_that_sent_a_failed_op(placement):
    def broken(out: ta.OutputTensor, x: ta.InputTensor):
        raise ValueError("broken")

    with ta.Runtime(debug=True) as rt:
        s = rt.spawn("cpu", placement=placement).session()
        x = s.zeros((2, 2))
        sent = {
            "inv": np.linalg.inv(x) + 1,
            "cholesky": s.xp.linalg.cholesky(x).sum(),
            "x[s.arange(3)]": x[s.arange(3)],
            "s.call": s.call(broken, x),
        }
        for source, failed in sent.items():
            with pytest.raises(ta.TensactError) as caught:
                failed.get()
            path, line = re.search(r'sent from "(.*)", line (\d+)', str(caught.value)).groups()
            assert source in linecache.getline(path, int(line))


def test_a_device_is_a_session(device):
    s, other = device.session(), device.session()
    xp = s.xp
    x = xp.ones(2, device=other)
    assert x.device is other is xp.sin(x).device is xp.eye(2, device=other).device
    assert x.__array_namespace__(api_version="2025.12") is other.xp
    assert xp.asarray(x, device=s).device is x.to_device(s).device is xp.sum([1, 2]).device is s
    assert xp.__array_namespace_info__().default_device() is s
    assert isinstance(x, xp.ndarray)
    with pytest.raises(ValueError, match="belongs to"):
        xp.hypot(x, xp.ones(2))


def test_the_standards_sorts_keep_equal_values_in_order(local):
    x = local.tensor([1, 3, 1, 3, 2])
    assert local.xp.argsort(x, descending=True).tolist() == [1, 3, 4, 0, 2]
    assert local.xp.sort(x, descending=True).tolist() == [3, 3, 2, 1, 1]


def test_a_namespace_keeps_its_session_open_and_no_longer(rt):
    gc.disable()
    try:
        xp = rt.spawn("cpu").session().xp
        session = weakref.ref(xp.random.rand(2).session)
        assert xp.linalg.norm(xp.add(xp.ones(4), 0)).item() == 2
        del xp
        assert session() is None
    finally:
        gc.enable()


EINOPS = """
import tensact as ta
{before}
with ta.Runtime() as rt:
    x = rt.spawn("cpu").session().arange(6.0).reshape(2, 3)
    import einops
    results = [
        einops.rearrange(x, "a b -> (b a)"),
        einops.reduce(x, "a b -> b", "mean"),
        einops.repeat(x[0], "b -> (b 2)"),
        einops.einsum(x, x, "a b, a b -> a"),
        einops.pack([x[0], x[1, :1]], "*")[0],
    ]
    assert all(isinstance(y, ta.Tensor) for y in results)
    print([y.tolist() for y in results])
"""


@pytest.mark.parametrize("before", ["", "import einops"])
def test_einops_whenever_it_is_imported(before):
    pytest.importorskip("einops")
    printed = subprocess.check_output(
        [sys.executable, "-c", EINOPS.format(before=before)], timeout=60
    )
    due = [[0, 3, 1, 4, 2, 5], [1.5, 2.5, 3.5], [0, 0, 1, 1, 2, 2], [5, 50], [0, 1, 2, 3]]
    assert eval(printed) == due


def test_xarray_keeps_it_on_the_session(local):
    xarray = pytest.importorskip("xarray")

    def analysis(data):
        field = xarray.DataArray(data, dims=("t", "x"), coords={"t": [10, 20, 30]})
        anomaly = field - field.mean("t")
        return [
            anomaly.sel(t=30),
            np.sqrt(field).std("x"),
            field.where(field > 2).sum("t"),
            xarray.concat([field, field.T], "t").isel(t=[0, 5]),
            field.rolling(t=2).mean(),
            field.cumsum("x").max("t"),
        ]

    array = np.arange(6.0).reshape(3, 2)
    for ours, due in zip(analysis(local.tensor(array)), analysis(array), strict=True):
        assert isinstance(ours.data, ta.Tensor)
        np.testing.assert_allclose(ours.values, due.values)


def test_matplotlib_draws_it(local):
    figure = pytest.importorskip("matplotlib.figure")

    def picture(xp):
        drawing = figure.Figure((3, 2), 40)
        x = xp.linspace(0, 3, 12)
        first, second, third = drawing.subplots(1, 3)
        first.plot(x)
        first.plot(x, xp.stack([xp.sin(x), x], 1))
        first.scatter(x, -x, c=x)
        first.fill_between(x, x, x + 1)
        first.errorbar(x, x, x / 9)
        second.imshow(xp.outer(x, x))
        second.contour(xp.outer(x, x))
        third.hist(x * x)
        third.bar(x, x)
        third.axhline(x.mean())
        drawing.savefig(file := io.BytesIO(), format="raw")
        return file.getvalue()

    assert picture(local.xp) == picture(np)
