"""What the four operations of arithmetic show beyond the matrix in test_elementwise.py."""

import itertools
import operator

import numpy as np
import pytest
from op_samples import assert_same, refused

import tensact as ta
from tensact.testing.conformance.samples import BFLOAT16, COMPLEXES, sample

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]
IN_PLACE = [operator.iadd, operator.isub, operator.imul, operator.itruediv]


@pytest.fixture
def placement():
    """Placement does not choose kernels: test_ops_in_workers.py covers the others."""
    return "thread"


def test_complex_division_by_zero_raises_nothing(s):
    for dtype in COMPLEXES:
        values = np.array([1 + 1j, -1 + 2j, 0], dtype)
        assert_same(s.tensor(values) / 0, values / 0)


def test_bfloat16_promotes_as_float16_does(s):
    promoted = {
        "bool": BFLOAT16,
        "int8": BFLOAT16,
        "uint8": BFLOAT16,
        "int16": "float32",
        "int32": "float64",
        "float16": "float32",
        "float32": "float32",
        "float64": "float64",
        "complex64": "complex64",
    }
    a = sample(9, BFLOAT16)
    for other, result in promoted.items():
        b = sample(9, other, 1)
        expected = a.astype(result) + b.astype(result)
        assert_same(s.tensor(a) + s.tensor(b), expected, other)
        assert_same(s.tensor(b) + s.tensor(a), expected, other)
    assert_same(s.tensor(a) * 0.1, a * np.array(0.1, BFLOAT16))
    assert_same(s.tensor(a) + 1j, a.astype(np.complex64) + 1j)


def test_a_weak_scalar_beyond_the_dtype(s):
    with refused(ta.InvalidArgument, "add", 128, "int8"):
        s.ones(2, "int8") + 128
    with refused(ta.InvalidArgument, "multiply", -1, "uint64"):
        s.ones(2, "uint64") * -1
    with refused(ta.InvalidArgument, "add", "float64"):
        s.ones(2) + 10**400
    assert_same(s.ones(1, "uint64") + (2**64 - 2), np.array([2**64 - 1], np.uint64))
    assert_same(s.ones(1, "int8") / 1000, np.array([0.001]))
    assert_same(s.ones(1, "float16") * 1e6, np.array([np.inf], np.float16))


def test_operators_take_arrays_and_scalars_on_either_side(s):
    a, b = sample((2, 3), "float32"), sample(3, "float32", 1)
    x = s.tensor(a)
    for apply in OPERATORS:
        for other in (b, 2, np.float64(0.3), b.tolist()):
            assert_same(apply(x, other), apply(a, other), apply)
            assert_same(apply(other, x), apply(other, a), apply)
    assert_same(s.add(1, 2.5), np.array(3.5))
    assert_same(s.sqrt(b * b), np.sqrt(b * b))


def test_broadcasting_with_rank_zero_and_empty(s):
    shapes = [(), (1,), (3,), (0,), (2, 1), (1, 3), (2, 3), (0, 1), (4, 1, 1), (1, 0, 3)]
    for left, right in itertools.product(shapes, repeat=2):
        a, b = sample(left, "float32"), sample(right, "float32", 1)
        try:
            expected = a - b
        except ValueError:
            with refused(ta.ShapeMismatch, "subtract", left, right):
                s.tensor(a) - s.tensor(b)
        else:
            assert_same(s.tensor(a) - s.tensor(b), expected, (left, right))


def test_in_place_operators_keep_the_tensor_and_its_dtype(s):
    for update, other in itertools.product(IN_PLACE, ["float32", "float64", "int16"]):
        a, b = sample((2, 3), "float32"), sample(3, other, 1)
        x = s.tensor(a)
        assert update(x, s.tensor(b)) is x
        assert_same(x, update(a, b), (update, other))
    counts = s.full(2, 127, "int8")
    counts += s.ones(2, "int64")
    assert_same(counts, np.full(2, -128, np.int8))


def test_overlap_gives_the_result_of_reading_first(s):
    a = sample((6, 6), "float64")
    views = [
        (lambda m: m[1:], lambda m: m[:-1]),
        (lambda m: m[:-1], lambda m: m[1:]),
        (lambda m: m, lambda m: m),
        (lambda m: m, lambda m: m.T),
        (lambda m: m, lambda m: m[2]),
        (lambda m: m[0], lambda m: m[0, ::-1]),
        (lambda m: m[0, ::2], lambda m: m[0, :3]),
        (lambda m: m[0], lambda m: m[0, 1, ...]),
    ]
    for (written, read), name in itertools.product(
        views, ["add", "subtract", "multiply", "divide"]
    ):
        x, expected = s.tensor(a), a.copy()
        written(expected)[...] = getattr(np, name)(written(a), read(a))
        getattr(s, name)(written(x), read(x), out=written(x))
        assert_same(x, expected, name)


def test_a_result_is_not_an_alias_of_its_operand(s):
    x = s.ones(3)
    results = [x + 0, x * 1, x.astype("float64"), s.sum(x, ())]
    x += 1
    for result in results:
        assert_same(result, np.ones(3))
