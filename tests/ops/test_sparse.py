"""Sparse matrices, against dense NumPy."""

import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import scipy.sparse

import tensact as ta
from tensact.backends.cpu import sparse as cpu_sparse
from tensact.backends.cpu.generator import code_cache
from tensact.tensors import dtypes
from tensact.testing import check_backend
from tensact.testing.conformance.samples import ARITHMETIC, sample

DENSE = np.array([[1.0, 0, 2, 0], [0, 0, 0, 0], [0, 3, 4, 0], [5, 0, 0, 6], [0, 0, 7, 0], [0] * 4])
FORMATS = ("csr", "csc", "coo", "bsr", "dia", "lil", "dok")


def same(tensor, values):
    np.testing.assert_array_equal(tensor.get(), values, strict=True)


def test_products_transposes_and_diagonals(s):
    for dense in (DENSE, DENSE[:0], DENSE[:, :0], 0 * DENSE):
        stored = s.sparse(scipy.sparse.csr_array(dense))
        for a, due in ((stored, dense), (stored.T, dense.T)):
            assert (a.shape, a.ndim, a.dtype, a.session) == (due.shape, 2, due.dtype, s)
            assert a.nnz == np.count_nonzero(due)
            rows, columns = due.shape
            x, y = np.arange(columns * 6).reshape(columns, 6), np.arange(rows * 3).reshape(3, rows)
            for right, left in ((x, y), (s.tensor(x), s.tensor(y))):
                same(a @ right[::-1, ::2], due @ x[::-1, ::2])
                same(a.dot(right[:, 1]), due @ x[:, 1])
                same(left @ a, y @ due)
                same(left[1] @ a, y[1] @ due)
            same(a.toarray(), due)
            np.testing.assert_array_equal(a.get().toarray(), due, strict=True)
            for k in (0, 2, -1, 9, -(2**70)):
                same(a.diagonal(k), due.diagonal(max(k, -9)))


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_read_and_left_as_it_was(local, name, kind):
    for dense in (DENSE, 0 * DENSE, DENSE[:0], DENSE != 0, 1j * DENSE):
        matrix = getattr(scipy.sparse, f"{name}_{kind}")(dense)
        before = pickle.dumps(matrix)
        same(local.sparse(matrix).toarray(), dense)
        assert pickle.dumps(matrix) == before


@pytest.mark.parametrize("index", ["int32", "int64"])
def test_unsorted_and_repeated_entries_are_summed_in_a_copy(local, index):
    arrays = np.array([1.0, 2, 4, 8]), np.array([2, 0, 2, 1], index), np.array([0, 3, 3, 4], index)
    matrix = scipy.sparse.csr_array(arrays, shape=(3, 3))
    a = local.sparse(matrix)
    assert (matrix.data.tolist(), matrix.indices.tolist()) == ([1, 2, 4, 8], [2, 0, 2, 1])
    matrix.data[:] = matrix.indices[:] = a.get().indices[:] = 99
    assert (a.nnz, a.toarray().get().tolist()) == (3, [[2, 0, 5], [0, 0, 0], [0, 8, 0]])


@pytest.mark.parametrize("name", dtypes.ALL_NAMES)
def test_every_dtype(local, name):
    a, dense = local.sparse(scipy.sparse.csr_array(DENSE), name), DENSE.astype(dtypes.by_name(name))
    same(a.toarray(), dense)
    same(a.diagonal(), dense.diagonal())
    assert a.get().toarray().tolist() == dense.tolist()
    if name in dtypes.FLOAT8S:
        with pytest.raises(ta.Unsupported, match="astype"):
            a @ np.ones(4)
        a, dense = a.astype("float32"), dense.astype("float32")
    for other in ("int8", "float32", "complex64"):
        x = np.arange(4).astype(other)
        promoted = (local.tensor(dense) @ x).dtype
        same(a @ x, (dense.astype(promoted) @ x.astype(promoted)).astype(promoted))


def test_scaling(local):
    a = local.sparse(scipy.sparse.csr_array(DENSE), "float32")
    two = local.tensor(2, "float32")
    for scaled in (a * 2, 2 * a, np.float32(2) * a, two * a, a * two, a / 0.5, -(a * -2)):
        same(scaled.toarray(), 2 * DENSE.astype("float32"))
    transpose = a.T
    a *= 6
    a /= 2
    same(transpose.toarray(), 3 * DENSE.T.astype("float32"))


def test_a_frozen_matrix_is_shared_and_another_is_copied(rt, device):
    first, second, far = device.session(), device.session(), rt.spawn("cpu").session()
    a = first.sparse(scipy.sparse.csr_array(np.ones((100, 100))))
    copy = a.T.to(far, "float32")
    a *= 2
    same(copy @ np.ones(100, "float32"), np.full(100, 100, "float32"))
    first.sync()
    before = rt.stats().devices[0].live_bytes
    shared = a.freeze().to(second)
    second.sync()
    assert rt.stats().devices[0].live_bytes == before
    same(shared @ np.ones(100), np.full(100, 200.0))
    with pytest.raises(ta.InvalidArgument, match="frozen"):
        shared *= 2


@pytest.mark.parametrize(
    ("name", "member", "value", "message"),
    [
        ("csr", "indices", [0, 2, 1, 2, 0, 4, 2], "indices holds 4"),
        ("csr", "indices", [0, 2, 1, 2, 0, -1, 2], "indices holds -1"),
        ("csr", "indices", [0, 2, 1, 2, 0, 2**32, 2], "indices holds 4294967296"),
        ("csr", "indices", [0.5] * 7, "integers"),
        ("csr", "indices", [0], "1 indices for 7 values"),
        ("csr", "indptr", [0, 2, 2, 4, 6, 7, 8], "indptr holds 8"),
        ("csr", "indptr", [0, 7, 2, 4, 6, 7, 7], "never decrease"),
        ("csr", "indptr", [1, 2, 2, 4, 6, 7, 7], "start at 0"),
        ("csr", "indptr", [0, 7], "2 elements, not 7"),
        ("csc", "indices", [0, 3, 2, 0, 2, 6, 3], "indices holds 6"),
        ("bsr", "data", np.ones((1, 4, 4)), "do not tile"),
        ("coo", "coords", (np.full(7, 6), np.zeros(7, int)), "row index holds 6"),
        ("coo", "data", [1.0], "length"),
        ("dia", "offsets", [0], "1 offsets"),
        ("lil", "rows", np.array([[0, 9], [], [1, 2], [0, 3], [2], []], object), "index holds 9"),
        ("lil", "rows", np.array([[0], [], [1, 2], [0, 3], [2], []], object), "equal length"),
    ],
)
def test_a_corrupt_matrix_is_refused_at_the_call(local, name, member, value, message):
    matrix = scipy.sparse.csr_array(DENSE).asformat(name)
    setattr(matrix, member, np.array(value) if isinstance(value, list) else value)
    with pytest.raises(ta.InvalidArgument, match=f"corrupt: .*{message}"):
        local.sparse(matrix)


def test_wrong_requests_are_refused_at_the_call(rt, local):
    matrix = scipy.sparse.csr_array(DENSE)
    a, elsewhere = local.sparse(matrix), rt.spawn("cpu").session().ones(4)
    for error, message, call in [
        (ta.InvalidArgument, "SciPy sparse", lambda: local.sparse(DENSE)),
        (ta.InvalidArgument, "one already", lambda: local.sparse(a)),
        (ta.InvalidArgument, r"s\.sparse", lambda: local.tensor(matrix)),
        (ta.ShapeMismatch, "rank 2", lambda: local.sparse(scipy.sparse.coo_array(np.ones(3)))),
        (ta.DTypeMismatch, "imaginary", lambda: local.sparse(1j * matrix, "float64")),
        (ta.ShapeMismatch, r"\(6, 4\).*\(6,\)", lambda: a @ np.ones(6)),
        (ta.ShapeMismatch, r"\(6, 4\).*\(2, 4\)", lambda: np.ones((2, 4)) @ a),
        (ta.ShapeMismatch, "a vector or a matrix", lambda: a @ np.ones((4, 4, 4))),
        (ta.ShapeMismatch, "a vector or a matrix", lambda: a @ 2),
        (ta.Unsupported, "dense", lambda: a @ a.T),
        (ta.Unsupported, "dense", lambda: a @ matrix.T),
        (ta.InvalidArgument, "one number", lambda: a * np.ones(7)),
        (ta.InvalidArgument, "belongs to", lambda: a @ elsewhere),
        (ta.InvalidArgument, "toarray", lambda: np.asarray(a)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.fixture
def no_code(monkeypatch):
    """As in a new process, but that small products start no compiler."""
    compiled = {}
    for module in cpu_sparse, code_cache:
        monkeypatch.setattr(module, "compiled", compiled)
    monkeypatch.setattr(cpu_sparse, "_note_library_call", lambda form: None)


def test_generated_code_passes_the_conformance_suite(monkeypatch):
    monkeypatch.setattr(cpu_sparse, "_WAITS_FOR_COMPILER_FROM", 0)
    chosen = ["bool", "int8", "uint64", "bfloat16", "float64", "complex64"]
    cases = "csr_matmul", "csr_to_dense"
    assert check_backend(ta.CpuBackend(), *cases, dtypes=chosen).passed == cases


@pytest.mark.parametrize("dtype", [d for d in ARITHMETIC if d.name[0] in "fc"], ids=str)
def test_compiling_changes_no_bit(no_code, monkeypatch, dtype):
    arrays = sample(90, dtype), np.arange(90) * 7 % 10, np.arange(0, 91, 9)

    def products():
        with ta.CpuBackend().scope() as cpu:
            return [
                cpu.csr_matmul(*arrays, sample(shape, dtype), columns=10, transposed=t).tobytes()
                for shape in (10, (10, 71))
                for t in (False, True)
            ]

    by_library = products()
    assert not cpu_sparse.compiled
    monkeypatch.setattr(cpu_sparse, "_WAITS_FOR_COMPILER_FROM", 0)
    assert products() == by_library
    assert len(cpu_sparse.compiled) == 4


def test_small_products_go_on_while_their_code_is_compiled(local, monkeypatch, eventually):
    may_compile, compile_form, compiled = threading.Event(), code_cache._compile, {}
    for module in cpu_sparse, code_cache:
        monkeypatch.setattr(module, "compiled", compiled)
    monkeypatch.setattr(cpu_sparse, "_library_calls", cpu_sparse.Counter())
    monkeypatch.setattr(code_cache, "_compile", lambda f: may_compile.wait(60) and compile_form(f))
    a, x = local.sparse(scipy.sparse.csr_array(DENSE)), np.arange(4.0)
    try:
        for _ in range(20):
            assert (a @ x).get(20).tolist() == (DENSE @ x).tolist()
    finally:
        may_compile.set()
    eventually(lambda: cpu_sparse.compiled)
    same(a @ x, DENSE @ x)


@pytest.mark.parametrize("width", [(), (5,)])
def test_large_products_are_split_over_threads(rt, width):
    rng = np.random.default_rng(0)
    dense = rng.integers(-2, 3, (2500, 700)).astype(float)
    dense[100:900] = dense[-3:] = 0
    a = rt.spawn("cpu").session(threads=3).sparse(scipy.sparse.csr_array(dense))
    for matrix, due in ((a, dense), (a.T, dense.T)):
        x = rng.integers(-9, 9, (due.shape[1], *width)).astype(float)
        same(matrix @ x, due @ x)
    assert sum(thread.name.startswith("tensact-loop") for thread in threading.enumerate()) >= 2


def test_importing_tensact_does_not_import_scipy():
    code = "import sys, tensact; assert 'scipy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
