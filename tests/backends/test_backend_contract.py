"""Scope entry, defaults, native tokens, wrappers and users' back ends."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensact as ta


@pytest.fixture(params=[ta.CpuBackend, ta.ListBackend, ta.Backend])
def backend(request):
    return request.param()


class Wrapping(ta.CpuBackend):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap
        self.entries = []

    @contextmanager
    def scope(self):
        self.entries.append(threading.current_thread())
        with super().scope() as session:
            yield self.wrap(session)


class Providing(ta.Backend):
    def __init__(self, session):
        self.session = session

    def scope(self):
        return nullcontext(self.session)


class OnlyAdds(ta.BackendSession):
    def upload(self, array):
        return array.copy()

    def download(self, x):
        return x.copy()

    def add(self, x1, x2, *, out=None):
        return np.add(x1, x2, out=out)


def test_fn_runs_once_and_what_it_returns_passes_through(backend):
    sessions = []
    assert (
        backend.with_backend_session(lambda given: sessions.append(given) or sessions) is sessions
    )
    (session,) = sessions
    assert isinstance(session, ta.BackendSession)


@pytest.mark.parametrize("kind", [KeyError, StopIteration, KeyboardInterrupt, ta.Unsupported])
def test_what_fn_raises_passes_through_and_the_scope_is_left(backend, kind):
    error = kind("from fn")

    def fail(session):
        raise error

    with pytest.raises(kind) as caught:
        backend.with_backend_session(fail)
    assert caught.value is error
    assert backend.with_backend_session(lambda session: 1) == 1


def test_nested_entry_is_refused_on_this_thread_only(backend):
    ran = []

    def outer(session):
        for _ in range(2):
            with pytest.raises(ta.SessionEntryError, match="already entered"):
                backend.with_backend_session(ran.append)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(backend.with_backend_session, lambda session: "entered").result(30)

    assert backend.with_backend_session(outer) == "entered"
    assert not ran


def test_a_closed_or_poisoned_back_end_refuses_entry(backend):
    ran = []
    backend.close()
    with pytest.raises(ta.SessionEntryError, match="closed"):
        backend.with_backend_session(ran.append)
    backend.poison(OSError("fell off the bus"))
    backend.close()
    with pytest.raises(ta.SessionEntryError, match="fell off the bus"):
        backend.with_backend_session(ran.append)
    assert not ran


def test_every_capability_defaults_to_unsupported():
    x = object()
    requests = {
        **dict.fromkeys(["upload", "download", "negative", "sqrt", "sum", "norm_squared"], (x,)),
        **dict.fromkeys(["add", "subtract", "multiply", "divide", "matmul", "vdot"], (x, x)),
        **dict.fromkeys(["reshape", "permute_dims", "broadcast_to"], (x, (0,))),
        **dict.fromkeys(["zeros", "ones", "arange"], (3,)),
        "full": (3, 1.0),
        "astype": (x, "int8"),
        "axpby": (1, x, 1, x),
        "assign": (x, 1),
        "get_element": (x, 0),
        "set_element": (x, 0, 1),
        "view": (x, (1,), (1,), 0),
    }
    for name, arguments in requests.items():
        with pytest.raises(ta.Unsupported, match=f"^{name}: BackendSession"):
            getattr(ta.BackendSession(), name)(*arguments)


def test_a_cpu_token_gives_the_thread_policy(device):
    def threads(session):
        return ta.with_cpu_session(session.native_session(), lambda policy: policy.threads)

    assert ta.CpuBackend(3).with_backend_session(threads) == 3
    assert device.session(threads=2).submit(threads).result(30) == 2


def test_other_sessions_have_no_token():
    for backend in (ta.Backend(), ta.ListBackend(), Wrapping(ta.BackendSession)):
        assert backend.with_backend_session(lambda session: session.native_session()) is None
        with pytest.raises(ta.Unsupported, match="with_cpu_session"):
            backend.with_backend_session(lambda session: ta.with_cpu_session(session, repr))


def test_a_wrapper_may_forward_its_delegates_token(rt):
    class Forwarding(ta.BackendSession):
        def __init__(self, delegate):
            super().__init__(delegate)
            self.native_session = delegate.native_session

    session = rt.spawn(Wrapping(Forwarding)).session(threads=3)
    policy = session.submit(lambda inner: ta.with_cpu_session(inner, lambda policy: policy))
    assert policy.result(30).threads == 3
    assert (session.ones(3) * 2).sum().item() == 6


@pytest.mark.parametrize("config", [None, ta.TensorConfig(force_list=True)])
def test_no_fast_path_bypasses_a_wrapper(rt, config):
    seen = []

    class Recording(ta.BackendSession):
        def add(self, x1, x2, *, out=None):
            seen.append("add")
            return super().add(x1, x2, out=out)

        def axpby(self, alpha, x, beta, y):
            seen.append("axpby")
            return super().axpby(alpha, x, beta, y)

    rt.selector.configure(config)
    backend = Wrapping(Recording)
    session = rt.spawn(backend).session()
    for size in (2, 1 << 18):
        seen.clear()
        x = session.full(size, 1.0)
        y = x + x
        y[::-1] += 1
        session.axpby(2, x, 10, y)
        y[0] = session.arange(4).astype(float).sum()
        assert_array_equal(y[:2].get(30), [6, 32])
        assert seen == ["add", "add", "axpby"]
    (entered_on,) = backend.entries
    assert entered_on is not threading.current_thread()


def test_a_users_back_end_runs_what_it_provides(rt):
    session = rt.spawn(Providing(OnlyAdds())).session()
    x = session.tensor([[1.0, 2.0], [3.0, 4.0]])
    with pytest.raises(ta.Unsupported, match="multiply: OnlyAdds"):
        (x * 2).get(30)
    x[1] += 10
    assert_array_equal((x + x.T).get(30), [[2, 15], [15, 28]])
    assert (session.tensor(1) + 2).item() == 3


def test_a_providers_failure_is_a_backend_error(rt):
    class Faulty(OnlyAdds):
        def negative(self, x):
            raise OSError("no driver")

        def sqrt(self, x):
            return x[:1]

    session = rt.spawn(Providing(Faulty())).session()
    x = session.tensor([1.0, 4.0])
    with pytest.raises(ta.BackendError, match=r"negative.*no driver") as caught:
        (-x).get(30)
    assert isinstance(caught.value.__cause__, OSError)
    with pytest.raises(ta.BackendError, match=r"sqrt.*float64\[1\].*float64\[2\]"):
        session.sqrt(x).get(30)
    assert_array_equal((x + x).get(30), [2, 8])
