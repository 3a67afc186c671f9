"""An expression gives on Tensors what it gives on NumPy arrays, without leaving the session."""

import operator
from array import array as packed
from collections import deque
from fractions import Fraction

import numpy as np
import pytest
import scipy.special

import tensact as ta

X = np.array([[0.5, -1.5, 2.0], [3.0, 0.25, -4.0]])
Y = np.array([2.0, -1.5, 3.0])
EDGES = np.array([0.0, -1.0, np.nan, np.inf, -np.inf])
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]

EXPRESSIONS = """
    -x; +x; abs(x); x ** 2; x @ y; X @ y; x @ Y; x.copy(); x.mean(0); x.max(); x.min(1)
    x.argmax(1, keepdims=True); x.argmin(); (x > 0) & (y > 0); (x > 0) | False; True ^ (x > 0)
    ~(x > 0); (Y > 0) & (x > 0); np.exp(x); np.abs(x); np.sign(x); np.square(x); np.power(y, 3)
    np.maximum(x, Y); np.minimum(0, x); np.tanh(x); np.conj(x * 1j); scipy.special.erf(x)
    np.matmul(x, y); np.positive(x); np.isnan(e); np.isinf(e); np.isfinite(e); np.isinf(e + 1j)
    np.isfinite(x > 0); np.isfinite(e + 1j); np.add.reduce(x); np.maximum.reduce(x, axis=1)
    np.multiply.reduce(x, None); np.sum(x, 1, np.float32); np.prod(x); np.amax(x, axis=0)
    np.mean(x, keepdims=True); np.argmax(x, 1); np.any(e, 0); np.all(e); np.all(x > 0, axis=0)
    np.any(x[:0]); np.all(x[:0]); np.where(x > 0, x, 0); np.where(e, 1, 2)
    np.where([1, 0, 1], y, 0); np.dot(2.0, x)
    np.clip(x, 0, 1); np.clip(x, max=1); np.real(x * 1j); np.imag(x * 1j); np.astype(x, "f4")
    np.copy(x); np.reshape(x, (3, 2)); np.ravel(x.T); np.transpose(x); np.permute_dims(x, (1, 0))
    np.swapaxes(x, -1, 0); np.expand_dims(x, (0, -1)); np.squeeze(x[:1, :1]); np.squeeze(x[:1], 0)
    np.broadcast_to(y, (2, 3)); np.flip(x, 1); np.diagonal(x, 1); np.tril(x); np.triu(x, 1)
    np.concatenate([X, x], 1); np.stack((y, Y), -1); np.take(x, [4, 0]); np.dot(x, y)
    np.dot(x.T, x); np.vdot(y, y); np.zeros_like(x); np.ones_like(x, "i1"); np.full_like(y, 7)
    np.square(x > 0); np.dot(x.astype("f4"), 2); x.sum(dtype="f4"); y == range(3); range(3) + y
    np.clip(y.astype("i1"), -200, 2); np.clip(y.astype("i1"), 0, 200); np.dot(x, [1, 2, 3])
    np.concatenate([x, [7.0]], None); np.clip(2.5, x.astype("f4"), None)
    np.clip(300, y.astype("i1"), 400)
"""
WITH_OUT = """
    np.add(x, y, out=out); np.negative(y, out); np.add(1, 2, out=out); np.isinf(e, out=out)
    np.clip(x, 0, 1, out=out); np.positive(Y, out=out); np.add.reduce(np.stack([x, x]), out=out)
"""
KEYS = """
    [1, 0, 1]; []; i; I; :, i; ..., i; i, 1; 1, i; 0, :, i; i, None, 0; None, i, ::-1; 1, ..., i
    1:, None, i; I[0, 0, ...]; :, (2, 0); range(2); (), 1; I[0, 0, ...], I[0, 1, ...], 2
    [[], []]; :, [()]
"""


def each(source):
    return [part.strip() for line in source.strip().splitlines() for part in line.split(";")]


def assert_like(session, got, expected, what):
    assert isinstance(got, ta.Tensor), what
    assert got.session is session
    expected = np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
    np.testing.assert_allclose(got.get(), expected, rtol=1e-12, err_msg=str(what))


@pytest.fixture(autouse=True)
def _quiet_oracle():
    with np.errstate(all="ignore"):
        yield


def test_operators_take_arrays_and_scalars_on_either_side(session):
    x = session.tensor(X)
    for name in ARITHMETIC + COMPARISONS:
        apply = getattr(operator, name)
        assert_like(session, apply(x, session.tensor(Y)), apply(X, Y), name)
        for other in (Y, 2, -1.5, np.float32(3), np.array(2), Y.tolist()):
            assert_like(session, apply(x, other), apply(X, other), (name, other))
            assert_like(session, apply(other, x), apply(other, X), (other, name))


def test_in_place_operators_write_through_views_and_narrow_within_a_kind(session):
    cases = [(name, X.astype("float32"), Y) for name in ARITHMETIC]
    cases += [(name, X > 0, Y > 0) for name in ("and", "or", "xor")]
    for name, start, other in [*cases, ("matmul", X, np.eye(3)[::-1])]:
        x, expected, apply = session.tensor(start), start.copy(), getattr(operator, f"i{name}")
        view = x[1:]
        assert apply(view, other) is view
        apply(expected[1:], other)
        assert_like(session, x, expected, name)


def test_numpy_calls_stay_on_the_session(session):
    constants = {"np": np, "scipy": scipy, "X": X, "Y": Y}
    arrays = {"x": X, "y": Y, "e": EDGES}
    tensors = {name: session.tensor(array) for name, array in arrays.items()}
    for source in each(EXPRESSIONS):
        got, expected = (eval(source, constants, values) for values in (tensors, arrays))
        assert_like(session, got, expected, source)
    assert (np.shape(tensors["x"]), np.ndim(tensors["x"]), np.size(tensors["x"])) == ((2, 3), 2, 6)


def test_a_ufunc_writes_into_a_tensor(session):
    x, out = session.tensor(X), session.zeros((2, 3), "float32")
    assert np.add(X, Y, out=out) is out
    assert_like(session, out, (X + Y).astype("float32"), "narrowed")
    assert_like(session, np.less(x, 0, out=out), (X < 0).astype("float32"), "widened")
    arrays = {"x": X, "y": Y, "e": EDGES[2:]}
    tensors = {name: session.tensor(array) for name, array in arrays.items()}
    for source in each(WITH_OUT):
        out, expected = session.zeros((2, 3), "complex64"), np.zeros((2, 3), "complex64")
        assert eval(source, {"np": np, "Y": Y, "out": out}, tensors) is out
        eval(source, {"np": np, "Y": Y, "out": expected}, arrays)
        assert_like(session, out, expected, source)


@pytest.mark.parametrize("reduce", [np.sum, np.prod, np.mean, np.add.reduce, np.multiply.reduce])
def test_a_reduction_into_a_wider_tensor_accumulates_in_its_dtype(local, reduce):
    for values in (
        np.array([2**62, 2**62, 2**62]),
        np.array([60000, 60000, 1], "float16"),
        np.array([3e38, 3e38, 1e38], "float32"),
    ):
        out = local.zeros(())
        assert reduce(local.tensor(values), out=out) is out
        assert_like(local, out, reduce(values, out=np.zeros(())), values)


@pytest.mark.parametrize("reduce", [np.sum, np.mean])
def test_a_reduction_into_a_wider_tensor_makes_no_wide_copy(rt, reduce):
    s = rt.spawn("cpu").session(memory_limit=1 << 19)
    values = np.arange(1 << 16).reshape(4, -1).astype("uint8")
    for options in ({}, {"axis": 1}, {"axis": (0, 1), "keepdims": True}):
        expected = reduce(values, dtype="float64", **options)
        out = reduce(s.tensor(values), out=s.zeros(expected.shape), **options)
        np.testing.assert_array_equal(out.get(), expected)


def test_the_mean_of_integers_is_not_summed_in_a_narrow_out(local):
    values = np.arange(1 << 17).astype("uint8")
    out = np.mean(local.tensor(values), out=local.zeros((), "float16"))
    assert out.item() == values.mean()


@pytest.mark.parametrize("key", each("...; 1; :, 1; 0, ::-1; :, ::2; :1, ::2; 1:, 1:; :1, :1"))
def test_ravel_is_a_view_only_where_numpys_is(local, key):
    expected = np.zeros((3, 4))
    x = local.tensor(expected)
    for each_one in (x, expected):
        np.ravel(eval(f"x[{key}]", {"x": each_one}))[...] = 1
    assert_like(local, x, expected, key)


def test_equality_with_numbers_that_no_op_takes_is_refused_and_not_false(local):
    class Column:
        def __array__(self, dtype=None, copy=None):
            return np.ones(1)

    x = local.ones(1)
    for other in (Column(), packed("d", [1]), deque([1]), Fraction(1)):
        for compare in (operator.eq, operator.ne):
            for operands in ((x, other), (other, x)):
                with pytest.raises(ta.InvalidArgument, match=type(other).__name__):
                    compare(*operands)
    for unrelated in ("1", b"1", None, ..., Column, {1}):
        assert (x == unrelated, x != unrelated) == (False, True)


def test_a_rank_zero_array_indexes_as_an_integer_that_copies(session):
    x, one = session.tensor(X), np.array(1)
    row = x[one]
    x[one, one] = 7
    x[one, ::2] = 0
    assert_like(session, row, X[1], "read")
    assert_like(session, x[1], [0.0, 7, 0], "written")


def test_one_array_of_integers_indexes_as_in_numpy(session):
    cube, indices = np.arange(24.0).reshape(2, 3, 4), np.array([[1, 0], [-1, 1], [0, 0]])
    x, i = session.tensor(cube), session.tensor(indices)
    for key in each(KEYS):
        got = eval(f"x[{key}]", {"x": x, "i": i, "I": indices})
        assert_like(session, got, eval(f"x[{key}]", {"x": cube, "i": indices, "I": indices}), key)


def test_an_integer_that_the_dtype_cannot_hold_still_compares(session):
    values = np.array([0, 255], "uint8")
    for name in COMPARISONS:
        apply = getattr(operator, name)
        for number in (-1, 256, 2**70):
            assert_like(session, apply(session.tensor(values), number), apply(values, number), name)


REFUSED = {
    "X.copy().__iadd__(x)": (ta.Unsupported, "would download"),
    "x + np.ma.array(X)": (ta.InvalidArgument, "masked"),
    "x.session.tensor([[x[0, 0]]])": (ta.InvalidArgument, "would download"),
    "ta.encode_frame(x)": (ta.InvalidArgument, "would download"),
    "np.clip(x, 0, 1, out=X)": (ta.Unsupported, "would download"),
    "np.add(x, 1, out=x[0])": (ta.ShapeMismatch, "out has shape"),
    "np.clip(x, 0, 1, out=x > 0)": (ta.DTypeMismatch, "out has dtype"),
    "x & x": (ta.Unsupported, "takes bool and integers"),
    "x[x]": (ta.InvalidArgument, "integers"),
    "np.squeeze(x, 0)": (ta.InvalidArgument, "squeeze"),
    "np.swapaxes(x, (0, 1), 0)": (TypeError, "swapaxes"),
    "np.clip(x, 0, 1, min=2)": (ta.InvalidArgument, "twice"),
    "np.clip(x, 0, 1, max=2)": (ta.InvalidArgument, "twice"),
    "x.__iadd__(1j)": (ta.DTypeMismatch, "complex128"),
}


def test_nothing_downloads_silently_and_repr_never_waits(rt):
    session = rt.spawn("cpu").session()
    x = session.tensor(X)

    def refuse_all(_):  # Here any wait for a session raises, so a download would show.
        for source, (error, words) in REFUSED.items():
            with pytest.raises(error, match=words):
                eval(source, {"np": np, "ta": ta, "x": x, "X": X})
        return repr(x + 1), x == None, x != "x"  # noqa: E711

    text, *comparisons = session.submit(refuse_all).result(20)
    assert "shape=(2, 3), dtype=float64" in text
    assert comparisons == [False, True]
    np.testing.assert_array_equal(x.get(), X)
