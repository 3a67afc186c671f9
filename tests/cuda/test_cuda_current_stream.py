"""A session keeps to its own stream and GPU, whatever a user's function makes current."""

import contextlib
import threading

import numpy as np
import pytest
from stream_control import WAIT, stream_of

import tensact as ta
from tensact.backends.cuda.backend import CudaBackend

VALUES = np.arange(6.0)


def enter_and_leave(cp):
    with cp.cuda.Stream(non_blocking=True):
        pass


def use_another(cp):
    cp.cuda.Stream(non_blocking=True).use()


def use_another_and_fail(cp):
    use_another(cp)
    raise KeyError


@pytest.fixture
def cp(cuda):
    import cupy

    return cupy


def test_leaving_a_stream_block_returns_to_the_sessions_stream(cp, rt):
    def current_after_a_block(backend):
        enter_and_leave(cp)
        return cp.cuda.get_current_stream()

    s = rt.spawn("cuda:0").session()
    assert s.submit(current_after_a_block).result(WAIT) == stream_of(s)


@pytest.mark.parametrize("stray", [enter_and_leave, use_another, use_another_and_fail])
def test_later_ops_stay_on_the_sessions_stream(cp, rt, stray):
    s = rt.spawn("cuda:0").session()
    with contextlib.suppress(KeyError):
        s.submit(lambda backend: stray(cp)).result(WAIT)
    np.testing.assert_array_equal((s.tensor(VALUES) + 1).get(WAIT), VALUES + 1)
    assert s.submit(lambda backend: cp.cuda.get_current_stream()).result(WAIT) == stream_of(s)


def test_later_ops_stay_on_the_sessions_gpu(double, rt):
    s = rt.spawn("cuda:0").session()
    s.submit(lambda backend: double.cupy.cuda.Device(1).use()).result(WAIT)
    np.testing.assert_array_equal((s.tensor(VALUES) + 1).get(WAIT), VALUES + 1)


def test_back_end_ops_ignore_the_current_stream_and_leave_it(cp, rt):
    def work(backend):
        with cp.cuda.Stream(non_blocking=True) as side:
            x = backend.negative(backend.upload(VALUES))
            result = backend.download(backend.view(x, (3,), (2,), 0))
            assert cp.cuda.get_current_stream() == side
        return result

    result = rt.spawn("cuda:0").session().submit(work).result(WAIT)
    np.testing.assert_array_equal(result, -VALUES[::2])


def test_an_outer_scope_works_inside_another_gpus(double):
    with CudaBackend(0).scope() as outer, CudaBackend(1).scope():
        result = outer.download(outer.negative(outer.upload(VALUES)))
        assert double.cupy.cuda.Device().id == 1
    np.testing.assert_array_equal(result, -VALUES)


def test_a_scope_restores_a_stream_chosen_by_use(cp):
    chosen = cp.cuda.Stream().use()
    try:
        with CudaBackend().scope():
            assert cp.cuda.get_current_stream() != chosen
        assert cp.cuda.get_current_stream() == chosen
    finally:
        cp.cuda.Stream.null.use()


def test_a_download_in_a_function_does_not_end_the_hold_on_its_loans(double, rt):
    double.eagerness = 0
    device = rt.spawn("cuda:0")
    s, t = device.session(), device.session()

    def read_after_a_download(backend, x):
        raw = ta.with_cuda_session(backend, lambda cuda: cuda.raw(x))
        backend.download(x)
        return raw.copy()

    started = threading.Event()
    t.submit(lambda backend: started.wait(WAIT))
    future = t.submit(read_after_a_download, s.tensor(VALUES).to(t))
    started.set()
    np.testing.assert_array_equal(future.result(WAIT).get(), VALUES)
