"""Each structure, indexing and contraction op, through workers, wrappers and direct calls."""

from contextlib import contextmanager

import numpy as np
import pytest
from op_samples import refused

import tensact as ta
from tensact.tensors.errors import IndexOutOfRange
from tensact.testing.conformance.samples import BFLOAT16

DTYPES = ["int32", BFLOAT16, "complex128"]
MATRICES = ((1, 0), ((), ()))


def calls(s, upload, dtype):
    """(op, result, what NumPy gives). The values are small enough to be exact."""
    a = np.arange(12).reshape(3, 4) % 5
    x, at, starts = upload(a.astype(dtype)), upload(np.array([[2], [0]])), upload(np.array([1, 9]))
    rows, out = upload(a[:2].astype(dtype)), upload(np.ones((3, 3), dtype))
    added, updated = a.copy(), a.copy()
    added[[2, 0]] += a[:2]
    updated[1:] = a[:2]
    alpha = 2j if dtype == "complex128" else 2
    yield "flip", s.flip(x, 1), a[:, ::-1]
    yield "copy", s.copy(x), a
    yield "diagonal", s.diagonal(x, offset=1), np.diagonal(a, 1)
    yield "embed_diagonal", s.embed_diagonal(rows), np.array([np.diag(row) for row in a[:2]])
    yield "tril", s.tril(x, -1), np.tril(a, -1)
    yield "triu", s.triu(x, -(2**70)), a
    yield "concat", s.concat([x, rows]), np.vstack([a, a[:2]])
    yield "concat", s.concat([x, rows], None), np.append(a, a[:2])
    yield "stack", s.stack([x, x], -1), np.stack([a, a], -1)
    padded = np.pad(a[:, :3], ((1, 0), (0, 0)), constant_values=7)
    yield "pad", s.pad(x, (1, 0), (0, -1), value=7), padded
    yield "take", s.take(x, at, 1), a[:, [[2], [0]]]
    yield "take", s.take(x, [5, -1]), a.ravel()[[5, -1]]
    yield "take", s.take(x, np.uint8(1), 0), a[1]
    numbers = {"offset_dims": 1, "collapsed_slice_dims": 0, "start_index_map": 0}
    yield "gather", s.gather(x, at, slice_sizes=(1, 4), **numbers), a[[2, 0]]
    numbers = {"update_window_dims": 1, "inserted_window_dims": 0}
    result = s.scatter_add(x, at, rows, scatter_dims_to_operand_dims=0, **numbers)
    yield "scatter_add", result, added
    yield "dynamic_slice", s.dynamic_slice(x, starts, (1, 2)), a[1:2, 2:]
    yield "dynamic_slice", s.dynamic_slice(x, (np.int8(1), 2**70), (1, 2)), a[1:2, 2:]
    yield "dynamic_update_slice", s.dynamic_update_slice(x, rows, starts), updated
    numbers = ((1, 1), ((), ()))
    yield "dot_general", s.dot_general(x, rows, numbers, conj_rhs=True), a @ a[:2].T
    result = s.dot_general(x, x, numbers, alpha=alpha, beta=-1, out=out)
    yield "dot_general", result, alpha * a @ a.T - 1
    yield "matmul", s.grouped_gemm([rows], [s.permute_dims(x, (1, 0))])[0], a[:2] @ a.T


def check_all(s, upload, download):
    """Gives the names of the ops that ran."""
    names = set()
    for dtype in DTYPES:
        for name, result, expected in calls(s, upload, dtype):
            actual = download(result)
            np.testing.assert_array_equal(actual, expected.astype(dtype), name, strict=True)
            names.add(name)
    with refused(IndexOutOfRange, "take", "index 4"):
        download(s.take(upload(np.ones(4)), upload(np.array([4]))))
    return names


def check_session(s):
    return check_all(s, s.tensor, lambda tensor: tensor.get(timeout=30))


def check_direct(s):
    return check_all(s, s.upload, s.download)


def wrapping(backend, wrap):
    class Wrapping(ta.Backend):
        @contextmanager
        def scope(self):
            with backend().scope() as session:
                yield wrap(session)

    return Wrapping()


class Spy(ta.BackendSession):
    """Overrides every op, as a user's back end does, and so has to be given each argument."""

    def __init__(self, inner, seen):
        super().__init__()
        for name in dir(ta.BackendSession):
            if not name.startswith("_") and name not in ("native_session", "linalg"):
                setattr(self, name, self._noting(name, getattr(inner, name), seen))

    @staticmethod
    def _noting(name, method, seen):
        return lambda *args, **keywords: seen.add(name) or method(*args, **keywords)


backends = pytest.mark.parametrize("backend", [ta.CpuBackend, ta.ListBackend])


def test_sessions_on_every_placement(s):
    check_session(s)


@backends
def test_direct_calls(backend):
    backend().with_backend_session(check_direct)
    wrapping(backend, ta.BackendSession).with_backend_session(check_direct)


@backends
def test_a_direct_grouped_gemm_names_the_pair_at_fault(backend):
    def check(s):
        x, y = s.upload(np.ones((2, 2))), s.upload(np.ones((3, 3)))
        with refused(ta.ShapeMismatch, "pair 1"):
            s.grouped_gemm([x, x], [x, y])

    backend().with_backend_session(check)


@backends
def test_a_users_back_end_gets_every_op_through_its_method(rt, backend):
    seen = set()
    names = check_session(rt.spawn(wrapping(backend, lambda inner: Spy(inner, seen))).session())
    assert names - seen == {"flip"}  # Every view arrives as `view`.


def test_a_wrapper_reports_its_delegates_plan_cache(rt):
    s = rt.spawn(wrapping(ta.CpuBackend, ta.BackendSession)).session()
    x = s.ones((2, 2))
    for _ in range(3):
        s.dot_general(x, x, MATRICES)
    s.sync()
    (stats,) = rt.stats().sessions
    assert (stats.contraction_plan_hits, stats.contraction_plan_misses) == (2, 1)


def test_a_back_end_that_lacks_an_op_says_which():
    s, x = ta.BackendSession(), np.ones((2, 2))
    for name, arguments in [
        ("flip", (x,)),
        ("concat", ([x, x],)),
        ("pad", (x, (0, 0), (1, 1))),
        ("take", (x, 0)),
        ("dynamic_slice", (x, np.zeros(2, int), (1, 1))),
        ("dot_general", (x, x, MATRICES)),
    ]:
        with refused(ta.Unsupported, name):
            getattr(s, name)(*arguments)
