"""dot_general's factors and `out`, grouped_gemm, and the cache of contraction plans."""

import gc
import itertools
import tracemalloc
import weakref

import numpy as np
import pytest
from arrangements import LAYOUTS, layout, mixed, on_threads
from op_samples import assert_same, refused

import tensact as ta
from tensact.tensors import ops
from tensact.tensors.contraction import MAX_CACHED_PRODUCTS
from tensact.tensors.costs import work_of
from tensact.tensors.errors import IndexOutOfRange
from tensact.tensors.plan import plan_for
from tensact.tensors.spec import spec_of
from tensact.testing.conformance.samples import ARITHMETIC, BOOL, COMPLEXES, E4M3, FLOATS, sample

MATRICES = ((1, 0), ((), ()))
BATCHES = ((2, 1), (0, 0))


def whole(shape, dtype, seed=0):
    """Small whole numbers, whose products and sums are exact in every dtype."""
    real, imag = np.random.default_rng(seed).integers(-2, 3, (2, *shape))
    return np.asarray(real + 1j * imag if np.dtype(dtype) in COMPLEXES else real).astype(dtype)


@on_threads
def test_accumulating_into_out(s):
    cases = list(itertools.product([(1, 0), (1, 1), (3, 0), (2, 3), (0, 2)], (4, 0)))
    for ((alpha, beta), inner), dtype, turn in mixed(cases, ARITHMETIC):
        if dtype == BOOL:
            alpha, beta = bool(alpha), bool(beta)
        elif dtype in COMPLEXES:
            alpha, beta = alpha * 1j, beta * (1 - 1j)
        x, y = whole((2, 3, inner), dtype), whole((2, inner, 2), dtype, 1)
        old = whole((2, 3, 2), dtype, 2)
        out = layout(turn)(s, old)
        result = s.dot_general(s.tensor(x), y, BATCHES, alpha=alpha, beta=beta, out=out)
        assert result is out
        scaled, note = alpha * (x @ y), (alpha, beta, inner, dtype, turn)
        np.testing.assert_array_equal(out.get(), (scaled + beta * old).astype(dtype), note)
        fresh = s.dot_general(x, s.tensor(y), BATCHES, alpha=alpha)
        np.testing.assert_array_equal(fresh.get(), scaled.astype(dtype), note)


@on_threads
def test_a_strided_out_leaves_its_neighbours_alone(s):
    x, y = whole((2, 3, 4), "float32") + 3, whole((2, 4, 2), "float32") + 3
    for beta, key in itertools.product((0, 1), (np.s_[:, 1:4, 1:3], np.s_[::-1, ::2, ::-2])):
        expected = np.ones((2, 5, 4), "float32")
        around = s.tensor(expected)
        s.dot_general(s.tensor(x), s.tensor(y), BATCHES, beta=beta, out=around[key])
        expected[key] = x @ y + beta
        assert_same(around, expected, (beta, key))


@on_threads
def test_only_beta_zero_ignores_nan_in_out(s):
    for dtype, arrange in itertools.product([*FLOATS, COMPLEXES[0]], LAYOUTS):
        x, nan = s.ones((2, 2), dtype=dtype), np.full((2, 2), np.nan, dtype)
        ignored = s.dot_general(x, x, MATRICES, alpha=2, out=arrange(s, nan))
        assert_same(ignored, np.full((2, 2), 4, dtype))
        assert np.isnan(s.dot_general(x, x, MATRICES, beta=0.5, out=arrange(s, nan)).get()).all()


@on_threads
def test_nan_and_infinity_follow_ieee(s):
    for dtype in FLOATS:
        x = np.array([[np.inf, 1], [np.nan, 1], [np.inf, -np.inf], [1, 2]], dtype)
        y = np.array([[1, 0], [1, 1]], dtype)
        expected = np.array([[np.inf, np.nan], [np.nan] * 2, [np.nan] * 2, [3, 2]], dtype)
        assert_same(s.dot_general(s.tensor(x), s.tensor(y), MATRICES), expected, dtype)


@on_threads
def test_out_may_overlap_an_operand(s):
    # The larger size is a long product with few results, which takes another way to BLAS.
    for side, beta in itertools.product((3, 22), (0, 2)):
        x, y = whole((side, side), "float64") + 3, whole((side, side), "float64", 1) + 3
        left, right = s.tensor(x), s.tensor(y)
        s.dot_general(left, right, MATRICES, beta=beta, out=left)
        assert_same(left, x @ y + beta * x)
        s.dot_general(right, right, MATRICES, beta=beta, out=s.flip(right, 0))
        assert_same(right, (y @ y + beta * y[::-1])[::-1])
    x = whole((2, 2, 4096), "float64") + 3
    tensor = s.tensor(x)
    out = s.flip(tensor, 0)[:, :, :2]
    assert_same(s.dot_general(tensor, tensor, ((2, 2), (0, 0)), out=out), x @ x.swapaxes(1, 2))


@on_threads
def test_mixed_dtypes_negative_axes_and_broadcast_operands(s):
    for own, other in [("int8", "float16"), ("uint8", "int8"), ("float64", "complex64")]:
        x, y = np.abs(whole((3, 4), own)) + 1, whole((4,), other)
        rows = s.broadcast_to(s.tensor(y), (2, 4))
        result = s.dot_general(s.tensor(x), rows, ((-1, -1), ((), ())), conj_lhs=1, conj_rhs=1)
        expected = x @ np.tile(y, (2, 1)).conj().T
        assert result.dtype == expected.dtype
        np.testing.assert_array_equal(result.get(), expected)


@on_threads
def test_matmul_of_views_with_broadcast_batches(s):
    shapes = [((2, 3, 4), (4, 2)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((3, 4), (2, 4, 2))]
    shapes += [((2, 1, 3, 4), (3, 4, 2)), ((2, 3, 4), (1, 1, 4, 2)), ((1, 3, 4), (0, 4, 2))]
    for (x_shape, y_shape), turn, other in itertools.product(shapes, range(5), range(5)):
        x, y = whole(x_shape, "float32") + 3, whole(y_shape, "float32", 1) + 3
        result = s.matmul(layout(turn)(s, x), layout(other)(s, y))
        assert_same(result, x @ y, (x_shape, y_shape, turn, other))


@on_threads
def test_grouped_gemm(s):
    sizes = [(2, 3, 4, "float32"), (1, 5, 1, "int16"), (3, 0, 2, "float64")]
    lefts = [whole((m, k), dtype) + 3 for m, k, _, dtype in sizes]
    rights = [whole((k, n), dtype, 1) + 3 for _, k, n, dtype in sizes]
    results = s.grouped_gemm([s.tensor(x) for x in lefts], rights)
    for result, x, y in zip(results, lefts, rights, strict=True):
        assert_same(result, x @ y)
    assert s.grouped_gemm([], []) == []


def test_blas_reads_heads_and_transposed_weights_in_place():
    hidden, weight = sample((1024, 384), "float32"), sample((512, 384), "float32")
    heads = hidden.reshape(32, 32, 12, 32)
    context = np.empty_like(heads).transpose(0, 2, 1, 3)
    by_head, both = heads.transpose(0, 2, 1, 3), ((0, 1), (0, 1))
    scores = by_head @ by_head.swapaxes(2, 3)

    def check(s):
        for call, expected in [
            (lambda: s.dot_general(heads, heads, ((3, 3), ((0, 2), (0, 2)))), scores),
            (lambda: s.matmul(by_head, by_head.swapaxes(2, 3)), scores),
            (lambda: s.dot_general(scores, by_head, ((3, 2), both), out=context), scores @ by_head),
            (lambda: s.matmul(hidden.reshape(32, 32, 384), weight.T), hidden @ weight.T),
        ]:
            tracemalloc.start()
            result = call()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < (0 if result is context else result.nbytes) + hidden.nbytes // 4
            np.testing.assert_allclose(result.reshape(expected.shape), expected, atol=1e-2)

    ta.CpuBackend().with_backend_session(check)


def _counts(rt, session):
    session.sync()
    return [(x.contraction_plan_hits, x.contraction_plan_misses) for x in rt.stats().sessions]


def test_each_session_caches_plans_by_shape_strides_and_axes(rt, device):
    s, _idle = device.session(), device.session()
    x, y = s.ones((40, 40)), s.ones((40, 40))
    for alpha in (1, 2, 3):
        s.dot_general(x, y, MATRICES, alpha=alpha)
    assert sorted(_counts(rt, s)) == [(0, 0), (2, 1)]
    for _ in range(2):
        s.dot_general(x, y, ((0, 0), ((), ())))
        s.dot_general(x, s.permute_dims(y, (1, 0)), MATRICES)
        s.dot_general(x[:30], y, MATRICES)
        s.matmul(y, x)
    assert sorted(_counts(rt, s)) == [(0, 0), (6, 5)]


def test_the_cache_counts_on_cuda(cuda, rt):
    s = rt.spawn(cuda).session()
    x = s.ones((4, 4))
    for _ in range(3):
        s.dot_general(x, x, MATRICES)
    assert _counts(rt, s) == [(2, 1)]


@on_threads
def test_the_cache_drops_the_plan_least_recently_used(rt, session):
    x = session.ones((MAX_CACHED_PRODUCTS + 1, 1))
    for rows in [*range(1, MAX_CACHED_PRODUCTS + 1), 1, MAX_CACHED_PRODUCTS + 1, 1, 2]:
        session.dot_general(x[:rows], x[:1], MATRICES)
    assert _counts(rt, session) == [(2, 1026)]


def test_the_cache_keeps_no_operand():
    def check(s):
        x = np.ones((3, 3))
        s.dot_general(x, x, MATRICES)
        watched = weakref.ref(x)
        del x
        gc.collect(0)
        assert watched() is None

    ta.CpuBackend().with_backend_session(check)


def test_the_work_of_a_matmul_is_its_multiply_adds():
    x, y = (spec_of(shape, np.dtype("float32")) for shape in [(2, 1, 5, 7), (3, 7, 11)])
    plan = plan_for(ops.MATMUL, (), False, x, y)
    assert work_of(plan) == 2 * 3 * 5 * 7 * 11


@on_threads
def test_bad_requests_are_refused_at_the_call(rt, session):
    s = session
    x, y, out = s.ones((2, 3)), s.ones((3, 2)), s.ones((2, 2))
    ints, narrow, frozen = s.astype(out, "int8"), s.astype(x, E4M3), s.copy(out).freeze()
    s.sync()
    before = rt.stats().sessions[0].completed_ops
    for error, named, call in [
        (ta.InvalidArgument, "dimension_numbers", lambda: s.dot_general(x, y, (1, 0))),
        (ta.InvalidArgument, "axis 2", lambda: s.dot_general(x, y, ((2, 0), ((), ())))),
        (ta.InvalidArgument, "repeat", lambda: s.dot_general(x, y, ((1, 0), (1, 0)))),
        (ta.ShapeMismatch, "contracting", lambda: s.dot_general(x, x, MATRICES)),
        (ta.ShapeMismatch, "batch", lambda: s.dot_general(x, y, ((1, 0), (0, ())))),
        (ta.InvalidArgument, "scalar", lambda: s.dot_general(x, 2, (((), ()), ((), ())))),
        (ta.Unsupported, "astype", lambda: s.dot_general(narrow, y, MATRICES)),
        (ta.InvalidArgument, "no out", lambda: s.dot_general(x, y, MATRICES, beta=1)),
        (ta.InvalidArgument, "alpha", lambda: s.dot_general(x, y, MATRICES, alpha=out)),
        (ta.DTypeMismatch, "1j", lambda: s.dot_general(x, y, MATRICES, alpha=1j)),
        (ta.DTypeMismatch, "0.5", lambda: s.dot_general(ints, ints, MATRICES, alpha=0.5)),
        (ta.DTypeMismatch, "128", lambda: s.dot_general(ints, ints, MATRICES, alpha=128)),
        (ta.ShapeMismatch, "out", lambda: s.dot_general(x, y, MATRICES, out=x)),
        (ta.DTypeMismatch, "out", lambda: s.dot_general(x, y, MATRICES, out=ints)),
        (ta.InvalidArgument, "frozen", lambda: s.dot_general(x, y, MATRICES, out=frozen)),
        (ta.InvalidArgument, "2 left", lambda: s.grouped_gemm([x, x], [y])),
        (ta.ShapeMismatch, "pair 1", lambda: s.grouped_gemm([x, x], [y, x])),
    ]:
        with refused(error, named):
            call()
    s.sync()
    assert rt.stats().sessions[0].completed_ops == before


@on_threads
def test_a_failed_out_stays_failed_unless_it_is_overwritten(s):
    x = s.ones((2, 2))
    out = s.take(x, s.tensor([0, 5]), 0)
    with pytest.raises(IndexOutOfRange):
        s.dot_general(x, x, MATRICES, beta=1, out=out).get(timeout=30)
    assert_same(s.dot_general(x, x, MATRICES, out=out), np.full((2, 2), 2, x.dtype))
