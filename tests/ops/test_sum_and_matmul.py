import itertools

import numpy as np
from op_samples import (
    ARITHMETIC,
    BFLOAT16,
    FLOATS,
    INEXACT,
    assert_same,
    assert_within,
    epsilon,
    refused,
    sample,
    wide,
)

import tensact as ta

MATMUL_SHAPES = [
    ((3,), (3,)),
    ((2, 3), (3,)),
    ((3,), (3, 4)),
    ((2, 3), (3, 4)),
    ((2, 1), (1, 4)),
    ((5, 2, 3), (3,)),
    ((3,), (5, 3, 4)),
    ((2, 1, 2, 3), (3, 3, 4)),
    ((0,), (0,)),
    ((2, 0), (0, 4)),
    ((0, 3), (3, 4)),
    ((2, 3), (3, 0)),
    ((0, 2, 3), (1, 3, 4)),
]


def check_sum(s, a, axis, keepdims):
    result, note = s.sum(s.tensor(a), axis, keepdims=keepdims), (a.dtype, a.shape, axis)
    if a.dtype not in INEXACT:
        assert_same(result, a.sum(axis, keepdims=keepdims), note)
        return
    terms = a.size // max(result.size, 1)
    bound = terms * epsilon(a.dtype) * np.abs(wide(a)).sum(axis, keepdims=keepdims)
    assert_within(result, wide(a).sum(axis, keepdims=keepdims), a.dtype, bound, note)


def check_product(result, a, b, dtype):
    note = (a.dtype, a.shape, b.shape)
    if dtype not in INEXACT:
        assert_same(result, a @ b, note)
        return
    bound = (a.shape[-1] + 1) * epsilon(dtype) * (np.abs(wide(a)) @ np.abs(wide(b)))
    assert_within(result, wide(a) @ wide(b), dtype, bound, note)


def test_sum_over_any_axes(s):
    axes = [None, 0, -1, (), (2, 0), (0, 1, 2)]
    for dtype, axis, keepdims in itertools.product(ARITHMETIC, axes, [False, True]):
        check_sum(s, sample((2, 3, 4), dtype), axis, keepdims)


def test_sum_of_rank_zero_and_empty(s):
    cases = [((), None), ((), ()), ((0,), None), ((0, 3), 0), ((0, 3), 1), ((1, 0), 1)]
    for dtype, (shape, axis) in itertools.product(ARITHMETIC, cases):
        check_sum(s, sample(shape, dtype), axis, False)


def test_sum_converts_each_term_to_the_dtype_asked_for(s):
    assert_same(s.sum(s.full(3, 100, "int8"), dtype="int8"), np.int8(44))
    assert_same(s.sum(s.tensor([1.9, 1.9, np.nan]), dtype="int32"), np.int32(2))
    assert_same(s.sum(s.full(2, 60000, "float16"), dtype="float32"), np.float32(120000))
    assert_same(s.sum(s.tensor([1, -1]), dtype=bool), np.True_)


def test_sixteen_bit_sums_do_not_stall(s):
    for dtype in (np.float16, BFLOAT16):
        ones = s.ones((4096, 2), dtype)
        assert_same(ones.sum(0), np.full(2, 4096, dtype))
        assert_same(ones.T @ ones, np.full((2, 2), 4096, dtype))


def test_nan_and_infinity_propagate(s):
    for dtype in FLOATS:
        x = s.tensor([[1, np.inf], [np.inf, -np.inf], [np.nan, 0]], dtype)
        assert_same(x.sum(1), np.array([np.inf, np.nan, np.nan], dtype))
        assert_same(x @ s.ones(2, dtype), np.array([np.inf, np.nan, np.nan], dtype))
        assert_same(x @ s.zeros(2, dtype), np.full(3, np.nan, dtype))


def test_matmul_of_vectors_matrices_and_batches(s):
    for dtype, (left, right) in itertools.product(ARITHMETIC, MATMUL_SHAPES):
        a, b = sample(left, dtype), sample(right, dtype, 1)
        check_product(s.tensor(a) @ s.tensor(b), a, b, dtype)


def test_matmul_with_a_long_contracted_axis(s):
    n = 4200
    shapes = [((4, n), (n,)), ((2, n), (n, 2)), ((n,), (2, n, 2)), ((2, 1, 1, n), (2, n, 1))]
    for dtype, (left, right) in itertools.product(["int32", "float32"], shapes):
        a, b = sample(left, "int8") // 16, sample(right, "int8", 1) // 16
        a, b = a.astype(dtype), b.astype(dtype)
        assert_same(s.tensor(a) @ s.tensor(b), a @ b, (left, right))


def test_matmul_promotes_and_takes_arrays(s):
    for left, right in [("int8", "uint8"), ("int32", "float32"), ("float64", "complex64")]:
        a, b = sample((2, 3), left), sample((3, 2), right, 1)
        for result in (s.tensor(a) @ s.tensor(b), a @ s.tensor(b), s.tensor(a) @ b):
            check_product(result, a, b, np.result_type(a, b))


def test_views_are_operands_like_any_other(s):
    a = np.arange(48.0).reshape(6, 8)
    x = s.tensor(a)
    assert_same(x[::-2, 1:].T.sum(1), a[::-2, 1:].T.sum(1))
    assert_same(x.T[::-1] @ x[:, ::3], a.T[::-1] @ a[:, ::3])
    assert_same(s.broadcast_to(x[1], (5, 8)) @ x[2, ::-1], np.full(5, a[1] @ a[2, ::-1]))


def test_wrong_axes_and_shapes_are_refused(s):
    x = s.ones((2, 3))
    for axis in (2, -3, (0, -2)):
        with refused(ta.InvalidArgument, "sum", axis, (2, 3)):
            s.sum(x, axis)
    with refused(ta.DTypeMismatch, "sum", "complex128", "float64"):
        s.sum(x * 1j, dtype="float64")
    for left, right in [((2, 3), (2, 3)), ((3,), (4,)), ((), (1,)), ((2, 1, 3), (3, 3, 1))]:
        with refused(ta.ShapeMismatch, "matmul", left, right):
            s.ones(left) @ s.ones(right)
