import numpy as np
from op_samples import STANDARD, assert_same, refused

import tensact as ta
from tensact.testing.conformance.samples import ALL, sample


def arrangements(array):
    """Arrays that differ in how they lie in memory."""
    read_only = array.copy()
    read_only.flags.writeable = False
    unaligned = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    unaligned[...] = array
    record = np.zeros(array.shape, [("tag", "u1"), ("value", array.dtype)])
    record["value"] = array
    yield from (np.asfortranarray(array), array[::-1, ::2], array.T[1:], read_only, unaligned)
    yield from (record["value"], np.broadcast_to(array[0], (2, 4)), array[:0], array[1, 1, ...])
    if array.dtype in STANDARD:
        swapped = array.astype(array.dtype.newbyteorder())
        yield from (swapped, swapped.T[::-1])


def test_any_ordinary_array_arrives_with_its_values(s):
    for dtype in ALL:
        for array in arrangements(sample((3, 4), dtype)):
            expected, note = array.astype(dtype), (array.dtype, array.strides)
            assert_same(s.tensor(array), expected, note)
            assert_same(s.tensor(array, "complex128"), expected.astype("complex128"), note)
            x = s.zeros(array.shape, dtype)
            x[...] = array
            assert_same(x, expected, note)


def test_any_ordinary_array_is_an_operand(s):
    for array in arrangements(sample((3, 4), "float32")):
        assert_same(s.full(array.shape, 2, "float32") * array, array.astype("float32") * 2)


def test_a_mapped_file_is_an_ordinary_array(s, tmp_path):
    np.save(tmp_path / "values.npy", np.arange(6.0))
    assert_same(s.tensor(np.load(tmp_path / "values.npy", mmap_mode="r")), np.arange(6.0))


def test_an_array_may_be_overwritten_once_the_call_returns(s):
    for size in (3, 3000):
        array = np.ones(size)
        uploaded, added, assigned = s.tensor(array), s.zeros(size) + array, s.zeros(size)
        assigned[:] = array
        array[:] = 7
        for x in (uploaded, added, assigned):
            assert_same(x, np.ones(size))


def test_other_arrays_are_refused_by_name(s):
    masked = np.ma.masked_array([1.0, 2.0], [True, False])
    others = [
        ("object", np.array([1, 2], object)),
        ("object", [1, None]),
        ("string", np.array(["1", "2"])),
        ("string", np.array([b"1", b"2"])),
        ("string", np.array(["1", "2"], np.dtypes.StringDType())),
        ("string", ["1", "2"]),
        ("masked", masked),
        ("masked", [masked]),
        ("masked", np.ma.masked),
        ("datetime", np.array([1, 2], "datetime64[s]")),
        ("structured", np.zeros(2, [("a", "f8")])),
    ]
    x = s.ones(2)
    for name, data in others:
        with refused(ta.ValidationError, "tensor", name):
            s.tensor(data)
        with refused(ta.ValidationError, "tensor", name):
            s.tensor(data, "float64")
        with refused(ta.ValidationError, "add", name):
            x += data
        with refused(ta.ValidationError, "assign", name):
            x[:] = data
    with refused(ta.InvalidArgument, "tensor"):
        s.tensor([[1, 2], [3]])
    assert_same(x, np.ones(2))


def test_a_wrong_shape_names_both_sides_and_changes_nothing(s):
    x = s.ones((2, 3))
    with refused(ta.ShapeMismatch, "add", (2, 3), (4,)):
        x += s.ones(4)
    with refused(ta.ShapeMismatch, "multiply", (2, 3), (5, 2, 3)):
        x *= s.zeros((5, 2, 3))
    with refused(ta.ShapeMismatch, "sqrt", (2, 3), (3,)):
        s.sqrt(s.zeros(3), out=x)
    with refused(ta.ShapeMismatch, "assign", (3,), (2,)):
        x[0] = s.zeros(2)
    with refused(ta.ShapeMismatch, "set_element", (3,), ()):
        x[0, 0] = s.zeros(3)
    s.sync(30)
    assert_same(x, np.ones((2, 3)))


def test_a_wrong_dtype_names_both_sides_and_changes_nothing(s):
    x = s.ones(3, "int32")
    with refused(ta.DTypeMismatch, "add", "int32", "float64"):
        x += 0.5
    with refused(ta.DTypeMismatch, "divide", "int32", "float64"):
        x /= 2
    with refused(ta.DTypeMismatch, "add", "int32", "int8"):
        s.add(s.ones(3, "int8"), 1, out=x)
    with refused(ta.DTypeMismatch, "assign", "int32", "complex128"):
        x[:] = s.full(3, 1j)
    with refused(ta.DTypeMismatch, "set_element", "int32", "complex128"):
        x[0] = 1j
    with refused(ta.InvalidArgument, "set_element", "int32", 2**31):
        x[0] = 2**31
    s.sync(30)
    assert_same(x, np.ones(3, np.int32))


def test_a_wrong_session_names_both_sides_and_changes_nothing(s):
    other = s.device.session()
    x, foreign = s.ones(3), other.ones(3)
    requests = [
        lambda: x + foreign,
        lambda: s.add(x, x, out=foreign),
        lambda: s.axpby(1, foreign, 1, x),
        lambda: s.axpby(foreign[0], s.ones(3), 1, x),
        lambda: s.reshape(foreign, (3, 1)),
        lambda: x.__setitem__(..., foreign),
    ]
    for request in requests:
        with refused(ta.InvalidArgument, s.name, other.name, ".to("):
            request()
    assert_same(x, np.ones(3))
    assert_same(foreign, np.ones(3))


def test_out_must_be_a_tensor(s):
    array = np.zeros(3)
    with refused(ta.InvalidArgument, "add", "Tensor"):
        s.add(s.ones(3), 1, out=array)
    s.sync(30)
    assert not array.any()


def test_integers_in_a_mixed_list_arrive_exactly(session):
    large = 2**62 + 1
    for data in ([np.uint64(large), 0], [[large, 1.0]], [np.array([large], "u8"), (1,)]):
        for dtype in ("int64", "uint64"):
            expected, x = np.array(data, dtype), session.zeros(np.shape(data), dtype)
            x[...] = data
            assert_same(x, expected, data)
            assert_same(session.tensor(data, dtype), expected, data)


def test_each_item_of_a_mixed_list_converts_by_its_own_rule(session):
    wraps, saturates = np.int64(257), 300.0
    assert_same(session.tensor([wraps, saturates, np.nan, 7], "u1"), np.uint8([1, 255, 0, 7]))
    for data in ([np.int64(1), 300], [0.5, -1], [np.zeros(1), [300]]):
        with refused(ta.InvalidArgument, "tensor", "uint8"):
            session.tensor(data, "uint8")


def test_a_flag_is_not_whatever_happens_to_be_true(session):
    x, matrices = session.ones((2, 2)), ((1, 0), ((), ()))
    for junk in ("False", np.array([True, False]), x):
        for reduce in (session.sum, session.argmax):
            with refused(ta.InvalidArgument, reduce.__name__, "keepdims"):
                reduce(x, 0, keepdims=junk)
        for name in ("conj_lhs", "conj_rhs"):
            with refused(ta.InvalidArgument, "dot_general", name):
                session.dot_general(x, x, matrices, **{name: junk})
        with refused(ta.InvalidArgument, "Blob", "borrowed"):
            ta.Blob("uint8", 1, b"a", borrowed=junk)
    for flag in (np.True_, 1, 0):
        assert session.sum(x, 0, keepdims=flag).shape == ((1, 2) if flag else (2,))


def test_a_timedelta_is_no_index(session):
    x = session.ones((2, 2))
    for key in (np.timedelta64(1, "s"), (0, np.timedelta64(1, "s"))):
        with refused(ta.InvalidArgument, "index", "timedelta64"):
            x[key]
