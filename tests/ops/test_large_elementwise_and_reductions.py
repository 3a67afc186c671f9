"""The CPU's paths for large tensors: slabs on several threads, and compiled conversions."""

import itertools

import numpy as np
import pytest
from op_samples import assert_reduced, assert_result, assert_same

import tensact as ta
from tensact.backends.cpu import elementwise, reduction, slabs
from tensact.backends.system import threads
from tensact.testing.conformance.elementwise_oracle import ARITY, is_defined
from tensact.testing.conformance.reduction_oracle import REDUCTIONS
from tensact.testing.conformance.samples import BFLOAT16, BOOL, edges, sample

FLOAT32 = np.dtype("float32")


@pytest.fixture
def large(rt):
    return rt.spawn("cpu", threads=3).session()


@pytest.fixture
def sliced(rt, monkeypatch):
    """A session that takes every tensor of a few elements for a large one."""
    monkeypatch.setattr(threads, "_MIN_ELEMENTS_A_THREAD", 2)
    monkeypatch.setattr(slabs, "_SPLIT_FROM_BYTES", 0)
    monkeypatch.setattr(elementwise, "_LONG", 4)
    for module in (elementwise, reduction):
        monkeypatch.setattr(module, "COMPILED_FROM", 4)
    rt.selector.configure(ta.TensorConfig(force_strided=True))
    return rt.spawn("cpu", threads=3).session()


def test_elementwise_slabs_of_any_shape(sliced):
    shapes = [[(29,)], [(2, 11), (11,), (2, 1)], [(9, 1), (1, 3), ()], [(), (2, 2, 2), (2, 1, 2)]]
    dtypes = map(np.dtype, [BOOL, "int16", "float16", BFLOAT16, FLOAT32, "complex64", "complex128"])
    for name, dtype, some in itertools.product(ARITY, dtypes, shapes):
        if is_defined(name, dtype):
            kinds = [BOOL if name == "where" else dtype, dtype, dtype][: ARITY[name]]
            arrays = [sample(some[at % len(some)], kind, at) for at, kind in enumerate(kinds)]
            if len(arrays) > 1 and dtype == FLOAT32:
                arrays[1] = sample(arrays[1].shape, "int8")
            result = getattr(sliced, name)(*map(sliced.tensor, arrays))
            assert_result(result, name, *arrays)
            for at, a in enumerate(arrays):
                if (a.shape, a.dtype) == (result.shape, result.dtype):
                    given = [sliced.tensor(a) for a in arrays]
                    assert_result(getattr(sliced, name)(*given, out=given[at]), name, *arrays)


def test_slabs_take_edge_values_and_scalars_without_a_warning(sliced):
    for name, dtype in itertools.product(ARITY, [FLOAT32, BFLOAT16, np.dtype("int8")]):
        if not is_defined(name, dtype):
            continue
        a = edges(dtype)
        for rest in ([a[::-1].copy(), np.roll(a, 3)], [0, 1], [3, a]):
            operands = [a > 0 if name == "where" else a, *rest][: ARITY[name]]
            result = getattr(sliced, name)(sliced.tensor(operands[0]), *operands[1:])
            assert_result(result, name, *operands)


def test_reduction_slabs_of_any_shape(sliced):
    shapes = [(9, 2, 3), (2, 11, 2), (2, 1, 13), (2, 2, 2)]
    axes = [None, 0, 1, 2, (0, 2), (1, 2), ()]
    dtypes = [BOOL, "int8", BFLOAT16, FLOAT32]
    for name, dtype, shape, axis in itertools.product(REDUCTIONS, dtypes, shapes, axes):
        a = sample(shape, dtype)
        result = getattr(sliced, name)(sliced.tensor(a), axis, keepdims=axis == 1)
        assert_reduced(result, name, a, axis, keepdims=axis == 1)


def test_the_first_extreme_or_nan_wins_across_slabs(sliced):
    for extremes in ([2, 20], [13, 14, 29], [29]):
        for name, extreme in [("argmax", 1), ("argmin", -1), ("argmax", np.nan)]:
            a = np.zeros(30)
            a[extremes] = extreme
            assert getattr(sliced, name)(sliced.tensor(a)).item() == extremes[0]


def test_only_work_that_outlasts_waking_a_thread_is_split(monkeypatch):
    started, start = [], threads.ThreadPolicy._start
    monkeypatch.setattr(threads.ThreadPolicy, "_start", lambda *a: started.append(a) or start(*a))
    short, long = np.ones(1 << 19, FLOAT32), np.ones(1 << 21, FLOAT32)
    with ta.CpuBackend(threads=2).scope() as session:
        for name in ("negative", "max", "argmax"):
            getattr(session, name)(short)
        assert not started
        for name, x in [("exp", short), ("negative", long), ("max", long), ("argmax", long)]:
            getattr(session, name)(x)
        assert len(started) == 4


def test_a_slab_never_reads_what_another_has_written(large):
    a = sample(1 << 20, FLOAT32)
    for written, read in itertools.permutations([np.s_[1:], np.s_[:-1], np.s_[:0:-1]], 2):
        x = large.tensor(a)
        assert_same(large.subtract(x[read], x[written], out=x[written]), a[read] - a[written])


def test_sixteen_bit_floats_at_full_size(large):
    for dtype in (np.float16, BFLOAT16):
        a, b = sample((900, 900), dtype), sample(900, dtype, 1)
        x, y = large.tensor(a), large.tensor(b)
        for name in ("add", "less", "maximum"):
            assert_result(getattr(large, name)(x.T, y), name, a.T, b)
        assert_same(large.where(x > 0, x, y), np.where(a > 0, a, b))
        for name, axis in itertools.product(["mean", "argmax", "sum_squares"], [None, 0]):
            assert_reduced(getattr(large, name)(x, axis), name, a, axis)


def test_long_float32_sums_keep_their_late_terms(large):
    tenths = large.full((1 << 20, 2), 0.1, FLOAT32)
    for x, axis in [(tenths, 0), (tenths.T, 1), (tenths[:, 0], 0), (tenths.reshape((-1,)), 0)]:
        n = x.shape[axis]
        for name, exact in [("sum", 0.1 * n), ("mean", 0.1), ("sum_squares", 0.01 * n)]:
            np.testing.assert_allclose(getattr(large, name)(x, axis).get(), exact, rtol=1e-6)
