"""A BLAS limit reaches sessions also where each thread has a count of its own."""

import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import threadpoolctl

import tensact as ta
from tensact.backends.system import blas

DEFAULT = 8


class PerThreadLibrary(threading.local):
    """How threadpoolctl shows MKL and an OpenMP build of OpenBLAS."""

    num_threads = DEFAULT

    def __init__(self, internal_api, threading_layer):
        self.internal_api, self.threading_layer = internal_api, threading_layer

    def set_num_threads(self, count):
        self.num_threads = count


@pytest.fixture(params=[("mkl", "intel"), ("openblas", "openmp")], ids=lambda each: each[0])
def library(request, monkeypatch):
    library = PerThreadLibrary(*request.param)
    found = SimpleNamespace(lib_controllers=[library])
    monkeypatch.setattr(threadpoolctl.ThreadpoolController, "select", lambda *_, **__: found)
    monkeypatch.setattr(blas, "_per_thread", [])
    return library


class Wrapper(ta.Backend):
    @contextmanager
    def scope(self):
        with ta.CpuBackend().scope() as session:
            yield session


@pytest.mark.parametrize("device", ["cpu", Wrapper()], ids=["cpu", "wrapper"])
def test_a_new_session_has_the_limit_and_the_caller_gets_its_count_back(library, device):
    library.num_threads = 5
    with ta.Runtime(blas_threads=3) as rt:
        assert rt.spawn(device).session().submit(lambda _: library.num_threads).result(20) == 3
        assert library.num_threads == 3
    assert library.num_threads == 5


def test_an_open_sessions_products_follow_the_newest_limit(library, monkeypatch):
    counts, matmul = [], np.matmul
    monkeypatch.setattr(np, "matmul", lambda *a: counts.append(library.num_threads) or matmul(*a))
    with ta.Runtime() as rt:
        x = rt.spawn().session().ones((64, 64))
        with ta.Runtime(blas_threads=3):
            (x @ x).get(20)
            with ta.Runtime(blas_threads=1):
                (x @ x).get(20)
            (x @ x).get(20)
        (x @ x).get(20)
    assert counts == [3, 1, 3, DEFAULT]


def test_a_direct_call_leaves_its_thread_as_it_was(library):
    counts = []

    def call():
        ta.CpuBackend().with_backend_session(lambda _: counts.append(library.num_threads))
        counts.append(library.num_threads)

    with ta.Runtime(blas_threads=3):
        caller = threading.Thread(target=call)
        caller.start()
        caller.join(20)
    assert counts == [3, DEFAULT]


def test_a_forked_child_keeps_openblas_on_openmp_to_one_thread(library, monkeypatch, request):
    monkeypatch.setattr(blas, "_first_process", os.getppid())
    blas._broken_by_fork.cache_clear()
    request.addfinalizer(blas._broken_by_fork.cache_clear)
    with ta.Runtime() as rt:
        count = rt.spawn().session().submit(lambda _: library.num_threads).result(20)
    assert count == {"openblas": 1, "mkl": DEFAULT}[library.internal_api]
