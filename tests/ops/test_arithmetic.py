import itertools
import operator

import numpy as np
from op_samples import (
    ARITHMETIC,
    BFLOAT16,
    BOOL,
    COMPLEXES,
    E4M3,
    E5M2,
    FLOATS,
    INTEGERS,
    STANDARD,
    assert_like_numpy,
    assert_same,
    edges,
    refused,
    sample,
)

import tensact as ta

BINARY = ["add", "subtract", "multiply", "divide"]
OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]
IN_PLACE = [operator.iadd, operator.isub, operator.imul, operator.itruediv]


def defined_for(*operands):
    return [name for name in BINARY if name != "subtract" or np.result_type(*operands) != BOOL]


def nonzero(shape, dtype, seed=0):
    array = sample(shape, dtype, seed)
    array[array == 0] = 1
    return array


def test_every_pair_of_edge_values(s):
    for dtype in [BOOL, *INTEGERS, *FLOATS]:
        row = edges(dtype)
        x, y = s.tensor(row[:, None]), s.tensor(row)
        for name in defined_for(row):
            expected = getattr(np, name)(row[:, None], row)
            assert_same(getattr(s, name)(x, y), expected, (name, dtype))


def test_negative_and_sqrt_of_edge_values(s):
    for dtype in INTEGERS + FLOATS:
        values = edges(dtype)
        assert_same(-s.tensor(values), -values, dtype)
        assert_same(s.sqrt(s.tensor(values)), np.sqrt(values), dtype)
    assert_same(s.sqrt(s.tensor([True, False])), np.array([1, 0], np.float16))


def test_complex_sqrt_keeps_to_its_side_of_the_branch_cut(s):
    for dtype in COMPLEXES:
        values = np.array([complex(-4, 0.0), complex(-4, -0.0), 0, 3 + 4j, -1e20j], dtype)
        assert_like_numpy(s.sqrt(s.tensor(values)), np.sqrt(values))
        assert_same(s.negative(s.tensor(values)), -values)


def test_complex_division_by_zero_raises_nothing(s):
    for dtype in COMPLEXES:
        values = np.array([1 + 1j, -1 + 2j, 0], dtype)
        assert_same(s.tensor(values) / 0, values / 0)


def test_promotion_follows_numpy(s):
    arrays = [nonzero(4, dtype, seed) for seed, dtype in enumerate(STANDARD)]
    pairs = [(array, s.tensor(array)) for array in arrays]
    for (a, x), (b, y) in itertools.product(pairs, repeat=2):
        for name in defined_for(a, b):
            note = (name, a.dtype, b.dtype)
            assert_like_numpy(getattr(s, name)(x, y), getattr(np, name)(a, b), note)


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


def test_python_scalars_are_weak_and_numpy_scalars_are_not(s):
    for dtype in STANDARD:
        a = nonzero(4, dtype)
        x = s.tensor(a)
        for scalar in (True, 3, 0.1, 2 - 1j, np.int16(-3), np.float32(0.1), np.float64(0.1)):
            for name in defined_for(a, scalar):
                ours, numpys, note = getattr(s, name), getattr(np, name), (name, dtype, scalar)
                assert_like_numpy(ours(x, scalar), numpys(a, scalar), note)
                assert_like_numpy(ours(scalar, x), numpys(scalar, a), note)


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


def test_out_is_filled_and_returned(s):
    for dtype, shape in itertools.product(ARITHMETIC[1:], [(), (0,), (2, 3)]):
        a, b = nonzero(shape, dtype), nonzero(shape, dtype, 1)
        cases = [(name, (a, b)) for name in BINARY] + [("negative", (a,)), ("sqrt", (a,))]
        for name, arrays in cases:
            expected = np.asarray(getattr(np, name)(*arrays))
            out = s.zeros(shape, expected.dtype)
            assert getattr(s, name)(*map(s.tensor, arrays), out=out) is out
            assert_like_numpy(out, expected, (name, dtype))


def test_out_may_be_a_strided_view(s):
    expected, x = np.zeros((4, 6)), s.zeros((4, 6))
    np.add(np.arange(3), np.ones((2, 1)), out=expected[::-2, 1::2])
    s.add(s.arange(3), s.ones((2, 1)), out=x[::-2, 1::2])
    assert_same(x, expected)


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
    for (written, read), name in itertools.product(views, BINARY):
        x, expected = s.tensor(a), a.copy()
        written(expected)[...] = getattr(np, name)(written(a), read(a))
        getattr(s, name)(written(x), read(x), out=written(x))
        assert_same(x, expected, name)


def test_overlapping_vectors_whose_strides_differ(s):
    a = np.arange(100.0)
    keys = [np.s_[:40], np.s_[1:41], np.s_[:80:2], np.s_[3:83:2], np.s_[45:5:-1], np.s_[79::-2]]
    for written, read in itertools.product(keys, repeat=2):
        x, expected = s.tensor(a), a.copy()
        expected[written] = -a[read]
        s.negative(x[read], out=x[written])
        expected[written] = expected[read] + expected[written]
        s.add(x[read], x[written], out=x[written])
        assert_same(x, expected, (written, read))


def test_a_result_is_not_an_alias_of_its_operand(s):
    x = s.ones(3)
    results = [x + 0, x * 1, x.astype("float64"), s.sum(x, ())]
    x += 1
    for result in results:
        assert_same(result, np.ones(3))


def test_dtypes_without_the_op_are_unsupported(s):
    for dtype in (E4M3, E5M2):
        x = s.ones(2, dtype)
        for name, count in [("add", 2), ("matmul", 2), ("sqrt", 1), ("sum", 1)]:
            with refused(ta.Unsupported, name, dtype):
                getattr(s, name)(*[x] * count)
    with refused(ta.Unsupported, "subtract", "bool"):
        s.ones(2, bool) - True
    with refused(ta.Unsupported, "negative", "bool"):
        s.negative(s.ones(2, bool))
