"""What Python would let pass in silence in a kernel, and NumPy's other ways to spell a call."""

import functools
import operator

import numpy as np
import pytest

import tensact as ta
from tensact.backends.kernels import lowering

X = np.array([[0.0, 1], [2, 3]])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda i, x: np.where(x == 0, 5, x[i]), "'x' is a slice"),
        (lambda i, x: np.where(x[0] != 0, 5, x[i]), "'x' is a slice"),
        (lambda i, x: np.where(x == x.T, 5, x[i]), "'x' is a slice"),
        (lambda i, x: x[i] if x else 5, "'x' is a slice"),
        (lambda i, x: np.where(i == 0, 5, x[i]), "index has 2 axes"),
        (lambda i, x: np.where(i != 0, 5, x[i]), "index has 2 axes"),
        (lambda i, x: x[[0, 1]], "'x' takes no list"),
        (lambda i, x: np.clip(x[i], 0, 1, out=X), "clip is traced only without out"),
    ],
)
def test_what_would_give_a_wrong_answer_is_refused(local, evaluate, body, message):
    with pytest.raises(ta.TensactError, match=message):
        evaluate(local, body, X.shape, X.dtype, X)


def test_numpys_keywords_and_a_traced_list_are_taken(local, evaluate):
    def body(i, x):
        return np.clip(a=np.round(a=x[list(i)[::-1]] * 0.7), a_min=0.5, a_max=None, out=None)

    got = evaluate(local, body, X.shape, X.dtype, X)
    np.testing.assert_array_equal(got, np.clip(np.round(X.T * 0.7), 0.5, None))


def test_a_run_goes_on_past_the_range_of_its_indexs_dtype(local):
    def runs(out: ta.OutputTensor, x: ta.InputTensor, ids: ta.InputTensor):
        ta.foreach(lambda i: x.load(ids[i], 2)[1], out[:1])
        ta.foreach(lambda i: x.load(np.int8(127), 2)[1], out[1:2])
        out.store(ids[0], x.load([ids[0]], 2))

    got = local.call(runs, local.arange(257.0), local.tensor([255], np.uint8)).get()
    np.testing.assert_array_equal(got, [256, 128, *[0] * 253, 255, 256])


def test_an_element_takes_a_slice_and_a_traced_run_an_array(local):
    def fill(out: ta.OutputTensor[np.float64, (5,)], x: ta.InputTensor):
        out[4] = x
        ta.foreach(lambda i: out.store(2 * i, np.array([1, 2])), out[:2])

    np.testing.assert_array_equal(local.call(fill, local.full((), 7.0)).get(), [1, 2, 1, 2, 7])


def test_races_in_a_wide_run_take_few_searches(local, monkeypatch):
    def rows(out: ta.OutputTensor, x: ta.InputTensor, *, step: int):
        flat = out.reshape(-1)
        ta.foreach(lambda r: flat.store(r * step, x.load((r, 0), 50)), out[:, 0])

    searches, search = [], lowering.overlap
    monkeypatch.setattr(lowering, "overlap", lambda *both: searches.append(1) or search(*both))
    x = np.arange(150.0).reshape(3, 50)
    np.testing.assert_array_equal(local.call(rows, local.tensor(x), step=50).get(), x)
    assert len(searches) < 100
    with pytest.raises(ta.InvalidArgument, match="would race"):
        local.call(rows, local.tensor(x), step=49).get()


def fill(out: ta.OutputTensor, x: ta.InputTensor, *, n: int = 2):
    out[...] = n


@functools.wraps(fill)
def decorated(*slices, **scalars):
    return fill(*slices, **scalars)


@pytest.mark.parametrize(
    ("function", "shape", "length"),
    [
        (fill, operator.attrgetter("shape"), 3),
        (fill, lambda n: n.shape, 3),  # Its name for the input is a scalar's too.
        (fill, lambda n, **scalars: n.shape, 3),
        (decorated, lambda x, n: n, 2),
    ],
)
def test_any_callable_is_a_shape_function(local, function, shape, length):
    kernel = ta.register("filled", shape=shape)(function)
    assert local.call(kernel, local.ones(3)).get().tolist() == [2] * length


@pytest.mark.parametrize(
    "make",
    [
        lambda: ta.StaticTensorSpecList(3),
        lambda: ta.get_row_major_tensor_spec_static(np.float32, None),
        lambda: ta.trace_slice_arg("a", 3),
    ],
)
def test_what_makes_no_spec_is_refused(make):
    with pytest.raises(ta.InvalidArgument):
        make()
