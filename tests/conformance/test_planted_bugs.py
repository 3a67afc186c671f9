"""Each back end here has one bug, which the suite must find and put into words."""

import contextlib
import dataclasses
import re
import threading

import numpy as np
import pytest

import tensact as ta
from tensact.testing import ConformanceError, check_backend
from tensact.testing.conformance import contract


def failure(backend, case, dtype="float32"):
    with pytest.raises(ConformanceError) as caught:
        check_backend(backend, case, dtypes=[dtype])
    assert list(caught.value.report.failed) == [case]
    return str(caught.value)


def planted(inner, name, bug):
    session = ta.BackendSession(inner)
    setattr(session, name, lambda *given, **keywords: bug(inner, *given, **keywords))
    return session


def ignores_strides(s, x, out=None):
    return s.negative(np.ravel(x, "K").reshape(x.shape), out=out)


def uses_its_operand_as_scratch(s, x, out=None):
    result = s.abs(x, out=out)
    if out is None and x.flags.writeable:
        x[...] = result
    return result


def overruns_out(s, x, out=None):
    if out is not None and not out.flags.c_contiguous:
        np.lib.stride_tricks.as_strided(out, (2,), (out.itemsize,))[1] = 5
    return s.exp(x, out=out)


def forgets_overlap(s, destination, value):
    if np.shape(value) != destination.shape:
        return s.assign(destination, value)
    for at in np.ndindex(destination.shape):
        destination[at] = value[at]
    return destination


def skips_y(s, alpha, x, beta, y):
    return s.axpby(alpha, x, beta, y if beta else s.assign(y, 0))


def truncates(s, x, y, out=None):
    return s.subtract(s.floor_divide(x, y), (np.remainder(x, y) != 0) * np.int8(-1), out=out)


def reads_out(s, x, y, out=None, **keywords):
    old = 0 if out is None else out * 0
    return s.add(s.dot_general(x, y, out=out, **keywords), old, out=out)


def scales_q_up_and_r_down(s, x, mode):
    q, r = s.qr(x, mode=mode)
    return q * 2, r / 2


def rotates_the_factors(s, x, mode):
    """Q stays orthonormal and Q @ R is still x, but R is no longer triangular."""
    q, r = s.qr(x, mode=mode)
    return q[..., ::-1].copy(), r[..., ::-1, :].copy()


def sums_from_the_end(s, x, axis, **keywords):
    return s.cumulative_sum(np.flip(x, axis), axis=axis, **keywords)


# (case, dtype, the bug, what the account must say)
BUGS = [
    ("add", "float32", lambda s, x, y, out=None: s.add(x, y), "out=float32[3, 4]"),
    ("maximum", "float32", lambda s, x, y, out=None: np.fmax(x, y, out=out), "from nan, 0.0"),
    ("negative", "float32", ignores_strides, "negative(float32[3, 4] transposed)"),
    ("negative", "float32", lambda s, x, out=None: s.subtract(0, x, out=out), "-0.0 is due"),
    ("abs", "float32", uses_its_operand_as_scratch, "changed an operand, float32[3, 4]"),
    ("exp", "float32", overruns_out, "wrote outside its destination"),
    ("sin", "float32", lambda s, x, out=None: s.sin(x * 1.00001, out=out), "sin(float32[3, 4])"),
    ("floor_divide", "int8", truncates, "floor_divide(int8[3, 4], int8[3, 4])"),
    ("divide", "int8", lambda s, x, y, out=None: s.divide(x, np.float32(y)), "float32[3, 4] where"),
    ("conj", "float32", lambda s, x, out=None: x if out is None else s.conj(x, out=out), "shares"),
    ("astype", "float32", lambda s, x, dtype: x.astype(dtype), "astype(float32[35], int8)"),
    ("copy", "float32", lambda s, x: np.ascontiguousarray(x).copy(), "float32[1] where float32[]"),
    ("assign", "float32", forgets_overlap, "in shared storage"),
    ("sum", "int8", lambda s, x, **k: s.sum(x, **k | {"dtype": x.dtype}), "where int64[] is due"),
    ("mean", "float32", lambda s, x, **k: s.mean(x, **k) + 0 / x.size, "ZeroDivisionError"),
    ("argmax", "float32", lambda s, x, **k: s.argmax(np.nan_to_num(x), **k), "operand 0: [["),
    (
        "take",
        "float32",
        lambda s, x, i, axis: s.take(x, i % 3 if axis == 0 else i, axis),
        "must raise",
    ),
    ("tril", "float32", lambda s, x, k: x * np.tri(*x.shape[-2:], k, x.dtype), "k=0"),
    ("vdot", "complex64", lambda s, x, y: s.vdot(s.conj(x), y), "vdot(complex64[3, 4], "),
    ("vdot", "float32", lambda s, x, y: np.cumsum([0, *(x * y).flat], dtype="f")[-1], "62.0"),
    ("axpby", "float32", skips_y, "where nan is due"),
    ("dot_general", "float32", reads_out, "out=float32[3, 3]"),
    (
        "softmax",
        "float32",
        lambda s, x, axis: np.exp(x) / np.exp(x).sum(axis, keepdims=True),
        "nan",
    ),
    ("qr", "float32", scales_q_up_and_r_down, "(12 of 12 are wrong)"),
    ("qr", "float32", rotates_the_factors, "of 9 are wrong)"),
    ("qr", "float32", lambda s, x, mode: s.qr(x), "where float32[4, 4] is due"),
    ("cumulative_sum", "float32", sums_from_the_end, "element [0, 0, 0] is"),
    (
        "cumulative_sum",
        "int8",
        lambda s, x, **k: s.cumulative_sum(x, **k | {"dtype": x.dtype}).astype("int64"),
        "are wrong",
    ),
    ("atan2", "float32", lambda s, y, x, out=None: s.atan2(y + 0.0, x, out=out), "from -0.0, "),
    ("matmul", "float32", lambda s, x, y: None, "gave None"),
    ("upload", "float32", lambda s, array: array, "after the source is overwritten"),
    ("download", "float32", lambda s, x: x, "after an earlier download is overwritten"),
    (
        "view",
        "float32",
        lambda s, *given: s.view(*given).copy(),
        "after its storage is overwritten",
    ),
]


@pytest.mark.parametrize(("case", "dtype", "bug", "said"), BUGS, ids=[bug[0] for bug in BUGS])
def test_a_wrong_op_is_named_with_its_inputs(case, dtype, bug, said):
    with ta.CpuBackend().scope() as cpu:
        account = failure(planted(cpu, case, bug), case, dtype)
    assert re.search(rf"^  {case}\(.*{dtype}\[", account, re.M)
    assert said in account


def test_faults_are_found_in_values_that_are_not_numpy_arrays():
    def column_major(s, x):
        if len(x.shape) != 2:
            return s.copy(x)
        return s.permute_dims(s.copy(s.permute_dims(x, (1, 0))), (1, 0))

    def unchecked_view(s, x, shape, strides, offset):
        return dataclasses.replace(x, layout=type(x.layout)(shape, strides, offset))

    with ta.ListBackend().scope() as lists:
        aliasing = planted(lists, "copy", lambda s, x: x if x.layout.is_compact else s.copy(x))
        assert "shares memory" in failure(aliasing, "copy")
        transposing = planted(lists, "copy", column_major)
        transposing.view = lambda *given: unchecked_view(lists, *given)
        assert "not row-major" in failure(transposing, "copy")


class Bare:
    def __init__(self, enter):
        self.with_backend_session = enter


def test_wrong_scopes_are_found(monkeypatch):
    enter, session = ta.CpuBackend().with_backend_session, ta.BackendSession()

    def swallows(fn):
        with contextlib.suppress(LookupError):
            return enter(fn)

    for backend, said in [
        (Bare(lambda fn: fn(session)), "must raise SessionEntryError"),
        (Bare(lambda fn: enter(fn) and enter(fn)), "fn ran 2 times"),
        (Bare(lambda fn: enter(fn) and None), "not what fn returned"),
        (Bare(lambda fn: enter(lambda _: fn("session"))), "fn got a str"),
        (Bare(swallows), "but the caller got None"),
    ]:
        assert said in failure(backend, "scope")
    assert "did not run fn" in failure(Bare(lambda fn: None), "add")

    class Exclusive(ta.Backend):
        lock = threading.Lock()

        @contextlib.contextmanager
        def scope(self):
            with self.lock:
                yield session

    monkeypatch.setattr(contract, "_PATIENCE", 0.2)
    assert "from a second thread did not return" in failure(Exclusive(), "scope")
