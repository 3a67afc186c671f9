import numpy as np
from op_samples import assert_same, refused

import tensact as ta
from tensact.testing.conformance.samples import ALL, BFLOAT16, E4M3, INEXACT, INTEGERS, sample

SHAPES = [(), (0,), (1,), (5,), (2, 0, 3), (2, 3, 4), (40, 30)]


def test_every_dtype_and_shape_makes_the_round_trip(s):
    for dtype in ALL:
        for shape in SHAPES:
            array = sample(shape, dtype)
            assert_same(s.tensor(array), array, (dtype, shape))


def test_zeros_ones_and_full(s):
    for dtype in ALL:
        for shape in SHAPES:
            assert_same(s.zeros(shape, dtype), np.zeros(shape, dtype), dtype)
            assert_same(s.ones(shape, dtype), np.ones(shape, dtype), dtype)
            assert_same(s.full(shape, 3, dtype), np.full(shape, 3).astype(dtype), dtype)


def test_default_dtypes_are_numpys(s):
    assert_same(s.zeros(3), np.zeros(3))
    assert_same(s.ones([2, np.int8(3)]), np.ones((2, 3)))
    for value in (True, -7, -0.0, np.nan, 1 - 2j, np.float32(0.1), np.uint64(2**64 - 1)):
        assert_same(s.full(2, value), np.full(2, value), value)
        assert_same(s.tensor(value), np.array(value), value)
    for data in ([], [[], []], [[1, 2], [3, 4]], (1, 2.5), [True, 1j], range(4)):
        assert_same(s.tensor(data), np.array(data), data)


def test_a_dtype_may_be_named_in_any_of_numpys_ways(s):
    for name in ("float32", "f4", ">f4", np.float32, np.dtype("float32")):
        assert_same(s.ones(2, name), np.ones(2, np.float32), name)
    assert_same(s.ones(2, "bfloat16"), np.ones(2, BFLOAT16))
    assert_same(s.ones(2, int), np.ones(2, np.int64))


def test_values_are_converted_on_the_way_in(s):
    assert_same(s.tensor([1.9, -300.0, np.nan], "int8"), np.array([1, -128, 0], np.int8))
    assert_same(s.tensor(np.array([300]), "uint8"), np.array([44], np.uint8))
    assert_same(s.tensor([1e300], "float32"), np.array([np.inf], np.float32))
    assert_same(s.full(1, np.inf, E4M3), np.array([448], E4M3))


def test_python_integers_of_any_size_fit_a_dtype_that_can_hold_them(s):
    assert_same(s.tensor([2**64 - 1, 1], "uint64"), np.array([2**64 - 1, 1], np.uint64))
    for dtype in ("float32", "float64", "complex128"):
        assert_same(s.tensor([[10**30, 0.5]], dtype), np.array([[1e30, 0.5]], dtype))
        assert_same(s.tensor(10**30, dtype), np.array(1e30, dtype))


def test_arange(s):
    integers = [(5,), (0,), (-3,), (2, 11, 3), (10, -10, -7), (3, 1), (2**62, 2**62 + 3)]
    floats = [(2.5,), (0, 1, 0.1), (1, -1, -0.3), (0.1, 100.0, 0.07), (1.0, 1.0)]
    for bounds in integers + floats:
        assert_same(s.arange(*bounds), np.arange(*bounds), bounds)
    for dtype in INTEGERS:
        top = np.iinfo(dtype).max
        assert_same(s.arange(top, top - 5, -2, dtype), np.array([top, top - 2, top - 4], dtype))
    for dtype in INEXACT:
        assert_same(s.arange(0, 3, 0.1, dtype), np.arange(0, 3, 0.1).astype(dtype), dtype)


def test_arange_with_an_enormous_step_holds_its_start(s):
    assert_same(s.arange(0.0, 1e-300, 1e300), np.array([0.0]))
    assert_same(s.arange(1e308, 1.5e308, 1e308), np.array([1e308]))
    assert_same(s.arange(1, 5, 2**70), np.array([1]))


def test_wrong_requests_are_refused(s):
    for shape in (-1, (2, -3), 2.0, (True,), "3", None, (1,) * 33, (2**40, 2**40)):
        with refused(ta.InvalidArgument, "zeros"):
            s.zeros(shape)
    for dtype in ("float7", object, "U3", "datetime64[s]", 3):
        with refused(ta.DTypeMismatch, "ones"):
            s.ones(2, dtype)
    for bounds in [(0, 5, 0), (np.inf,), (np.nan,), (1j,), ("3",), (0, 300, 1, "uint8")]:
        with refused(ta.InvalidArgument, "arange"):
            s.arange(*bounds)
    with refused(ta.InvalidArgument, "full", 300, "int8"):
        s.full(2, 300, "int8")
    with refused(ta.InvalidArgument, "tensor", 300, "int8"):
        s.tensor([[1], [300]], "int8")
    with refused(ta.DTypeMismatch, "full", "complex128", "float32"):
        s.full(2, 1j, "float32")
    s.sync(30)
