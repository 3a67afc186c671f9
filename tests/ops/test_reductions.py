"""Every reduction, by dtype, axes and layout, on every back end."""

import itertools

import numpy as np
import pytest
from op_samples import assert_reduced, assert_same, is_double, refused

import tensact as ta
from tensact.tensors import ops
from tensact.testing.conformance.reduction_oracle import PICKING, REDUCTIONS
from tensact.testing.conformance.reduction_trials import edge_pairs
from tensact.testing.conformance.samples import (
    ARITHMETIC,
    BFLOAT16,
    COMPLEXES,
    E4M3,
    FLOATS,
    INTEGERS,
    sample,
)

# On the double, every op runs in float32, and these too.
MORE_ON_THE_DOUBLE = [
    ("sum", "int8"),
    ("prod", "complex64"),
    ("mean", BFLOAT16),
    ("sum_squares", "complex128"),
    ("max", "uint64"),
    ("argmin", "int8"),
]


@pytest.fixture
def placement():
    """Placement does not choose kernels: test_ops_in_workers.py covers the others."""
    return "thread"


@pytest.fixture
def cases(request):
    """Pairs of an op and a dtype that it takes."""
    if is_double(request):
        pairs = [(name, "float32") for name in REDUCTIONS] + MORE_ON_THE_DOUBLE
        return [(name, np.dtype(dtype)) for name, dtype in pairs]
    pairs = itertools.product(REDUCTIONS, ARITHMETIC)
    return [(name, dtype) for name, dtype in pairs if name not in PICKING or dtype not in COMPLEXES]


def check(s, name, a, axis=None, keepdims=False):
    assert_reduced(getattr(s, name)(s.tensor(a), axis, keepdims=keepdims), name, a, axis, keepdims)


def test_the_suite_knows_every_reduction():
    table = {name for name, op in ops.OPS.items() if op.kind is ops.Kind.REDUCTION}
    assert table == {*REDUCTIONS, "norm_squared"}


def test_any_axes(s, cases):
    axes = [None, 0, 1, -1, (), (2, 0), (0, 1, 2)]
    for (name, dtype), axis, keepdims in itertools.product(cases, axes, [False, True]):
        check(s, name, sample((2, 3, 4), dtype), axis, keepdims)


def test_views(s, cases):
    views = [lambda m: m.T, lambda m: m[::-2, 1::3], lambda m: m[1:3]]
    for (name, dtype), view, axis in itertools.product(cases, views, [None, 0, 1]):
        a = sample((4, 7), dtype)
        assert_reduced(getattr(s, name)(view(s.tensor(a)), axis), name, view(a), axis)
    for name, dtype in cases:
        row = sample(5, dtype)
        repeated = s.broadcast_to(s.tensor(row), (3, 5))
        assert_reduced(getattr(s, name)(repeated, 0), name, np.broadcast_to(row, (3, 5)), 0)


def test_rank_zero_and_empty(s, cases):
    shapes = [((), None), ((), ()), ((0, 3), 1), ((0,), ())]
    without_terms = [((0,), None), ((0, 3), 0), ((1, 0), 1), ((0, 0), 1)]
    for (name, dtype), (shape, axis) in itertools.product(cases, shapes + without_terms):
        if name in PICKING and (shape, axis) in without_terms:
            with refused(ta.ShapeMismatch, name, shape):
                getattr(s, name)(s.tensor(sample(shape, dtype)), axis)
        else:
            check(s, name, sample(shape, dtype), axis)


def test_every_pair_of_edge_values(s, cases):
    for name, dtype in cases:
        if dtype not in COMPLEXES:
            pairs = edge_pairs(name, dtype)
            check(s, name, pairs, 1)
            check(s, name, pairs.T.copy(), 0)


def test_the_first_nan_or_tie_wins(s):
    x = s.tensor([[1, 7, 7, 1], [2, np.nan, 9, np.nan], [-0.0, 0, 0, -0.0]], "float32")
    assert_same(s.argmax(x, 1), np.array([1, 1, 0]))
    assert_same(s.argmin(x, 1), np.array([0, 1, 0]))
    assert_same(s.argmax(x.T, (1, 0)), np.int64(4))
    assert_same(s.max(x[:2], 1), np.array([7, np.nan], np.float32))


def test_each_term_is_converted_to_the_dtype_asked_for(s, request):
    assert_same(s.sum(s.tensor([1.9, 1.9, np.nan]), dtype="int32"), np.int32(2))
    assert_same(s.sum(s.tensor([60000] * 2, "float16"), dtype="float32"), np.float32(120000))
    if not is_double(request):
        assert_same(s.sum(s.full(3, 100, "int8"), dtype="int8"), np.int8(44))
        assert_same(s.sum(s.tensor([1, -1]), dtype=bool), np.True_)
        assert_same(s.sum(s.tensor([2049, -2048]), dtype="float16"), np.float16(0))
        assert_same(s.prod(s.tensor([16, 17]), dtype="uint8"), np.uint8(16))
        assert_same(s.prod(s.tensor([2.9, 3.9]), dtype="int64"), np.int64(6))
        assert_same(s.prod(s.tensor([2, 0]), dtype=bool), np.False_)


def test_sixteen_bit_floats_are_rounded_once(s, request):
    for dtype in [BFLOAT16] if is_double(request) else FLOATS[:2]:
        ones = s.tensor(np.ones((4096, 2), dtype))
        assert_same(s.mean(ones, 0), np.ones(2, dtype))
        if not is_double(request):
            assert_same(s.sum(ones, 0), np.full(2, 4096, dtype))
            assert_same(s.sum_squares(ones, 0), np.full(2, 4096, dtype))
            assert_same(s.mean(ones * 1024), np.array(1024, dtype))
            assert_same(s.prod(s.tensor([1024, 1024, 1 / 1024], dtype)), np.array(1024, dtype))


def test_the_mean_of_integers_does_not_wrap(s, request):
    for dtype in INTEGERS[3:4] if is_double(request) else INTEGERS:
        high = np.iinfo(dtype).max
        assert_same(s.mean(s.tensor([high] * 4, dtype)), np.float64(high))


def test_a_result_is_not_an_alias_of_its_operand(s):
    x = s.tensor(np.ones(3, np.float32))
    results = [getattr(s, name)(x, ()) for name in set(REDUCTIONS) - {"argmax", "argmin"}]
    x += 1
    for result in results:
        assert_same(result, np.ones(3, np.float32))


def test_wrong_axes_and_dtypes_are_refused(s):
    x = s.tensor(np.ones((2, 3)))
    for name in REDUCTIONS:
        for axis in (2, -3, (0, -2)):
            with refused(ta.InvalidArgument, name, axis, (2, 3)):
                getattr(s, name)(x, axis)
        with refused(ta.InvalidArgument, name):
            getattr(s, name)(x, 1.5)
        with refused(ta.Unsupported, name, E4M3):
            getattr(s, name)(s.tensor(np.ones(2, E4M3)))
    for name in PICKING:
        with refused(ta.Unsupported, name, "complex128"):
            getattr(s, name)(s.tensor([1j]))
    for name in ("sum", "prod"):
        with refused(ta.DTypeMismatch, name, "complex128", "float64"):
            getattr(s, name)(s.tensor([1j]), dtype="float64")
