"""Ops that reach CUDA by their library call or composite, and the double's mapping of CuPy."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from stream_control import WAIT

import tensact as ta
from tensact.backends.cuda import kernels
from tensact.backends.cuda.backend import CudaBackend
from tensact.tensors import ops
from tensact.tensors.dtypes import FLOAT64
from tensact.tensors.plan import Plan
from tensact.tensors.spec import spec_of
from tensact.testing import check_backend

WITH_A_LIBRARY_CALL = [
    op.name for op in ops.OPS.values() if op.library or (op.ufunc and not op.fusible)
]
needs_cupy = pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy, but no GPU")


@pytest.fixture
def s(cuda, rt):
    return rt.spawn(cuda).session()


@pytest.mark.parametrize("name", WITH_A_LIBRARY_CALL)
def test_a_library_call_uses_only_what_cupy_has(double, name):
    """The double refuses the rest. test_suite.py runs float32."""
    dtypes = ["bool", "int8", "uint64", "bfloat16", "complex64"]
    assert check_backend(CudaBackend(), name, dtypes=dtypes).passed == (name,)


def run_as_library_call(call, values):
    op = replace(ops.COPY, name="trial", library=call)
    with CudaBackend().scope() as backend:
        x = backend.upload(values)
        result = backend._apply(op, (x,))
        backend.assign(x, 0)  # This would show in a result that is a view of x.
        return backend.download(result)


@needs_cupy
@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("vecmat", "no attribute 'vecmat'"),
        (lambda xp, x: xp.linalg.svdvals(x), "no attribute 'svdvals'"),
        (lambda xp, x: xp.sort(x, stable=True), "unexpected keyword argument 'stable'"),
        (lambda xp, x: x.take([0], mode="clip"), "unexpected keyword argument 'mode'"),
        (lambda xp, x: xp.add(x, x, subok=True), "Wrong arguments"),
        (lambda xp, x: xp.logaddexp(x, x), "Wrong type"),
        (lambda xp, x: x.astype(np.clongdouble), "Unsupported dtype"),
        (lambda xp, x: x + np.ones(2), "Unsupported type"),
        (lambda xp, x: xp.add.at(x, [0], 1), "no attribute 'at'"),
    ],
)
def test_a_call_that_cupy_would_refuse_fails_on_the_double(double, call, complaint):
    with pytest.raises(ta.BackendError, match=complaint):
        run_as_library_call(call, np.ones(2, complex))


@pytest.mark.parametrize(
    "call",
    [
        lambda xp, x: xp.sort(x, axis=0),
        lambda xp, x: xp.linalg.inv(x),
        lambda xp, x: xp.fft.fft(x).real.T,
        lambda xp, x: xp.lib.stride_tricks.as_strided(x),
    ],
)
def test_a_new_library_call_needs_no_cuda_code(cuda, call):
    values = np.array([[4.0, 1.0], [2.0, 3.0]])
    np.testing.assert_allclose(run_as_library_call(call, values), call(np, values), 1e-14)


def test_a_composite_may_write_to_out(cuda):
    op = replace(ops.COPY, name="twice", composite=lambda s, x: s.add(x, x))
    with CudaBackend().scope() as backend:
        out = backend.zeros(3)
        backend._apply(op, (backend.arange(3.0),), (), out)
        assert backend.download(out).tolist() == [0, 2, 4]


def test_the_double_runs_a_library_function_late_and_counts_hidden_waits(double):
    cupy, double.eagerness = double.cupy, 0
    x = cupy.arange(4.0)
    y = cupy.cumsum(x[::-1]) * 2
    assert not double.host_syncs
    assert double.current_queue().pending >= 3
    for waits in (lambda: int(y[0]), lambda: y[y > 6], lambda: cupy.nonzero(y)):
        double.host_syncs.clear()
        waits()
        assert double.host_syncs == {"stream": 1}
    assert y.get().tolist() == [6, 10, 12, 12]


def test_library_calls_keep_float32_subnormals(s):
    tiny = np.float32([1e-45, 3e-42, -1e-39])
    x = s.tensor(tiny)
    np.testing.assert_allclose(s.atan2(x, x[::-1]).get(WAIT), np.arctan2(tiny, tiny[::-1]), 1e-6)
    np.testing.assert_array_equal(s.cumulative_sum(x).get(WAIT), np.cumsum(tiny), strict=True)


def test_a_pad_with_a_step_beyond_a_machine_word(s):
    assert s.pad(s.ones(1), 1, 1, 2**70).get(WAIT).tolist() == [0, 1, 0]


def test_a_scan_too_long_for_cupy_is_refused(double):
    plan = Plan(ops.CUMULATIVE_SUM, (0, None, False), False, spec_of((2**31,), FLOAT64))
    with pytest.raises(ta.BackendError, match=r"below 2\*\*31"):
        kernels.bind(plan)


def test_cupy_joins_no_part_whose_stride_it_would_cut(double, rt, monkeypatch):
    strides, stack = [], double.cupy.stack

    def watched(parts, axis):
        strides.extend(part.strides for part in parts)
        return stack(parts, axis)

    monkeypatch.setattr(double.cupy, "stack", watched)
    monkeypatch.setattr(kernels, "_LONGEST_JOINED_STRIDE", 32)
    s = rt.spawn("cuda:0").session()
    x = s.arange(8.0)
    assert s.stack([x[::4], x[:4:2]]).get(WAIT).tolist() == [[0, 4], [0, 2]]
    assert strides == [(8,), (16,)]
