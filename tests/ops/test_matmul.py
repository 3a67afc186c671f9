import itertools

import numpy as np
from op_samples import assert_same, assert_within, refused

import tensact as ta
from tensact.testing.conformance.samples import (
    ARITHMETIC,
    BFLOAT16,
    FLOATS,
    INEXACT,
    epsilon,
    sample,
    wide,
)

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


def check_product(result, a, b, dtype):
    note = (a.dtype, a.shape, b.shape)
    if dtype not in INEXACT:
        assert_same(result, a @ b, note)
        return
    bound = (a.shape[-1] + 1) * epsilon(dtype) * (np.abs(wide(a)) @ np.abs(wide(b)))
    assert_within(result, wide(a) @ wide(b), dtype, bound, note)


def test_sixteen_bit_sums_do_not_stall(s):
    for dtype in (np.float16, BFLOAT16):
        ones = s.ones((4096, 2), dtype)
        assert_same(ones.T @ ones, np.full((2, 2), 4096, dtype))


def test_nan_and_infinity_propagate(s):
    for dtype in FLOATS:
        x = s.tensor([[1, np.inf], [np.inf, -np.inf], [np.nan, 0]], dtype)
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
    assert_same(x.T[::-1] @ x[:, ::3], a.T[::-1] @ a[:, ::3])
    assert_same(s.broadcast_to(x[1], (5, 8)) @ x[2, ::-1], np.full(5, a[1] @ a[2, ::-1]))


def test_wrong_shapes_are_refused(s):
    for left, right in [((2, 3), (2, 3)), ((3,), (4,)), ((), (1,)), ((2, 1, 3), (3, 3, 1))]:
        with refused(ta.ShapeMismatch, "matmul", left, right):
            s.ones(left) @ s.ones(right)
