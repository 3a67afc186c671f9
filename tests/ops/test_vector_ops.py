"""The contract of vdot, norm_squared and axpby."""

import itertools

import numpy as np
from op_samples import assert_same, assert_within, refused

import tensact as ta
from tensact.testing.conformance.samples import (
    BOOL,
    COMPLEXES,
    E4M3,
    E5M2,
    FLOATS,
    INEXACT,
    INTEGERS,
    epsilon,
    sample,
    wide,
)

SHAPES = [(), (0,), (2, 0), (1,), (7,), (3, 4, 5), (600,)]
VIEWS = [lambda m: m.T, lambda m: m[::-1, ::-1], lambda m: m[1::2, :4], lambda m: m[:, 2]]


def summation_bound(dtype, terms):
    """One rounding into `dtype`, after accumulating in double."""
    return (epsilon(dtype) + terms.size * epsilon(np.float64)) * np.abs(terms).sum()


def check_vdot(s, x, y, a, b):
    terms = wide(a).conj() * wide(b)
    assert_within(s.vdot(x, y), terms.sum(), a.dtype, summation_bound(a.dtype, terms), a.shape)


def check_norm_squared(s, x, a):
    terms = np.abs(wide(a)) ** 2
    bound = 2 * summation_bound(a.dtype, terms)
    assert_within(s.norm_squared(x), terms.sum(), a.real.dtype, bound, a.shape)


def check_axpby(y, alpha, a, beta, b):
    bound = 4 * epsilon(a.dtype) * (np.abs(alpha * wide(a)) + np.abs(beta * wide(b)))
    assert_within(y, alpha * wide(a) + beta * wide(b), a.dtype, bound, a.shape)


def test_values_for_every_dtype_and_shape(s):
    for dtype, shape in itertools.product(INEXACT, SHAPES):
        a, b = sample(shape, dtype), sample(shape, dtype, 1)
        x, y = s.tensor(a), s.tensor(b)
        check_vdot(s, x, y, a, b)
        check_norm_squared(s, x, a)
        alpha, beta = (1.5 - 2j, 0.25j) if dtype in COMPLEXES else (1.5, -3)
        assert s.axpby(alpha, x, beta, y) is y
        check_axpby(y, alpha, a, beta, b)
        assert_same(x, a)


def test_views_are_read_in_their_own_order(s):
    for dtype, view in itertools.product(INEXACT, VIEWS):
        a = sample((6, 5), dtype)
        b = sample(view(a).shape, dtype, 1)
        x, y = view(s.tensor(a)), s.tensor(b)
        check_vdot(s, x, y, view(a), b)
        check_vdot(s, y, x, b, view(a))
        check_norm_squared(s, x, view(a))
        check_axpby(s.axpby(2, x, 0.5, y), 2, view(a), 0.5, b)


def test_broadcast_and_frozen_tensors_are_read(s):
    x = s.broadcast_to(s.tensor([1.0, 2.0]).freeze(), (3, 2))
    assert_same(s.vdot(x, x), np.array(15.0))
    assert_same(s.norm_squared(x), np.array(15.0))
    assert_same(s.axpby(2, x, 1, s.ones((3, 2))), np.array([[3.0, 5.0]] * 3))


def test_vdot_conjugates_its_first_operand(s):
    assert_same(s.vdot(s.tensor([1j]), s.tensor([1 + 0j])), np.array(-1j))


def test_single_precision_accumulates_in_double(s):
    for dtype in ("float32", "complex64"):
        x = s.tensor([2.0**30, *[1] * 100, -(2.0**30)], dtype)
        assert_same(s.vdot(x, s.ones(102, dtype)), np.array(100, dtype))
        assert_same(s.norm_squared(s.tensor([4096, *[1] * 100], dtype)), np.float32(2**24 + 100))
        huge = s.tensor([2.0**100, 2.0**100], dtype)
        assert_same(s.vdot(huge, s.tensor([2.0**100, -(2.0**100)], dtype)), np.array(0, dtype))


def test_nan_and_infinity_propagate(s):
    for dtype in FLOATS:
        x = s.tensor([1, -np.inf], dtype)
        assert_same(s.vdot(x, s.ones(2, dtype)), np.array(-np.inf, dtype))
        assert_same(s.vdot(x, s.zeros(2, dtype)), np.array(np.nan, dtype))
    for dtype in INEXACT:
        real = np.zeros(0, dtype).real.dtype
        assert_same(s.norm_squared(s.tensor([1, -np.inf], dtype)), np.array(np.inf, real))
        assert_same(s.norm_squared(s.tensor([1, np.nan], dtype)), np.array(np.nan, real))
    assert_same(s.norm_squared(s.tensor([1e30], "float32")), np.float32(np.inf))
    assert_same(s.norm_squared(s.tensor([1e200j])), np.float64(np.inf))


def test_the_axpby_formula_is_literal(s):
    for dtype in FLOATS:
        odd, expected = [np.nan, np.inf, 1], np.array([np.nan, np.nan, 2], dtype)
        assert_same(s.axpby(2, s.ones(3, dtype), 0, s.tensor(odd, dtype)), expected, dtype)
        assert_same(s.axpby(0, s.tensor(odd, dtype), 2, s.ones(3, dtype)), expected, dtype)


def test_axpby_takes_each_kind_of_scalar(s):
    for dtype in INEXACT:
        for two in (2, 2.0, dtype.type(2), s.tensor(2, dtype), s.arange(3, dtype=dtype)[2, ...]):
            y = s.axpby(two, s.tensor([1, 2], dtype), two, s.tensor([3, 5], dtype))
            assert_same(y, np.array([8, 14], dtype), (dtype, two))


def test_a_scalar_that_lies_in_y_is_read_first(s):
    y = s.tensor([2.0, 3.0, 4.0])
    s.axpby(y[0, ...], s.ones(3), y[1, ...], y)
    assert_same(y, np.array([8.0, 11.0, 14.0]))


def test_axpby_writes_in_ys_storage(s):
    m = s.tensor(np.arange(12.0).reshape(3, 4))
    flat = m.reshape(-1)
    s.axpby(10, m[0], 1, m[1])
    s.axpby(1, flat[::9], 0, flat[1:3])  # Elements 0 and 9 lie around y, not in it.
    assert_same(m, np.array([[0, 0, 9, 3], [4, 15, 26, 37], [8, 9, 10, 11]], float))


def test_axpby_refuses_a_wrong_destination_and_leaves_it_unchanged(s):
    a = np.arange(16.0).reshape(4, 4)
    m = s.tensor(a)
    flat = m.reshape(-1)
    for x, y in [(m, m), (m.T, m), (flat[:5], flat[4:9]), (m[:, 1], m[2]), (m[0, ::-1], m[0])]:
        with refused(ta.InvalidArgument, "axpby", "overlap"):
            s.axpby(1, x, 1, y)
    for y in (m.T, m[:, 0], m[0, ::-1], m[::2]):
        with refused(ta.InvalidArgument, "axpby", "compact"):
            s.axpby(1, s.ones(y.shape), 1, y)
    with refused(ta.InvalidArgument, "axpby", "broadcast"):
        s.axpby(1, s.ones((2, 4)), 1, s.broadcast_to(m[0], (2, 4)))
    with refused(ta.InvalidArgument, "axpby", "Tensor"):
        s.axpby(1, m, 1, a)
    with refused(ta.InvalidArgument, "axpby", "frozen"):
        s.axpby(1, s.ones((4, 4)), 1, m.freeze())
    assert_same(m, a)


def test_axpby_refuses_a_wrong_scalar_and_leaves_y_unchanged(s):
    x, y = s.ones(2, "float32"), s.ones(2, "float32")
    wrong = [
        (1j, ta.DTypeMismatch, "complex", "float32"),
        (np.complex64(1), ta.DTypeMismatch, "complex64", "float32"),
        (np.float64(1), ta.DTypeMismatch, "float64", "float32"),
        (np.int32(1), ta.DTypeMismatch, "int32", "float32"),
        (s.tensor(1.0), ta.DTypeMismatch, "float64", "float32"),
        (s.ones(1, "float32"), ta.ShapeMismatch, (1,), ()),
        (None, ta.InvalidArgument, "NoneType"),
    ]
    for scalar, error, *named in wrong:
        with refused(error, "axpby", *named):
            s.axpby(scalar, x, 2, y)
        with refused(error, "axpby", *named):
            s.axpby(2, x, scalar, y)
    assert_same(y, np.ones(2, np.float32))


def test_shapes_and_dtypes_must_be_equal(s):
    y = s.ones((2, 3))
    for name, op in [("vdot", s.vdot), ("axpby", lambda x, y: s.axpby(1, x, 1, y))]:
        for shape in [(6,), (3, 2), (1, 3), ()]:
            with refused(ta.ShapeMismatch, name, shape, (2, 3)):
                op(s.ones(shape), y)
        for dtype in ("float32", "complex128"):
            with refused(ta.DTypeMismatch, name, dtype, "float64"):
                op(s.ones((2, 3), dtype), y)
    assert_same(y, np.ones((2, 3)))


def test_only_float_and_complex_dtypes_are_supported(s):
    for dtype in [BOOL, *INTEGERS, E4M3, E5M2]:
        x, y = s.ones(2, dtype), s.ones(2, dtype)
        with refused(ta.Unsupported, "vdot", dtype):
            s.vdot(x, y)
        with refused(ta.Unsupported, "norm_squared", dtype):
            s.norm_squared(x)
        with refused(ta.Unsupported, "axpby", dtype):
            s.axpby(1, x, 1, y)
    s.sync()  # On a busy machine, the double can compile for longer than closing waits.
