"""The runtime is a fixture, so that one suite runs on every back end and placement."""

import sys

import pytest
from cupy_double import HAS_COMPILER, make_double
from hypothesis import HealthCheck, settings

import tensact as ta

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# name: (selector config, what makes the device argument of spawn)
BACKENDS = {
    "measured": (None, lambda: "cpu"),
    "strided": (ta.TensorConfig(force_strided=True), lambda: "cpu"),
    "list": (ta.TensorConfig(force_list=True), lambda: "cpu"),
    "list-backend": (None, ta.ListBackend),
}


@pytest.fixture(params=["thread"])
def placement(request):
    return request.param


@pytest.fixture
def double(monkeypatch):
    """Two simulated GPUs in CuPy's place. The `cupy_double` package describes the controls."""
    if not HAS_COMPILER:
        pytest.skip("the CuPy test double needs g++")
    machine = make_double()
    monkeypatch.setitem(sys.modules, "cupy", machine.cupy)
    yield machine
    machine.release()
    machine.drain()
    assert not machine.hazards


@pytest.fixture
def rt(request):
    if "double" in request.fixturenames:
        request.getfixturevalue("double")  # It has to outlive the runtime.
    with ta.Runtime() as runtime:
        yield runtime


@pytest.fixture
def device(rt, placement):
    return rt.spawn("cpu", placement=placement)


@pytest.fixture
def session(device):
    """A CPU session under the default selector."""
    return device.session()


@pytest.fixture(params=BACKENDS)
def s(request, rt, placement):
    """A session on each back end, and in each representation, in turn."""
    config, make_device = BACKENDS[request.param]
    rt.selector.configure(config)
    return rt.spawn(make_device(), placement=placement).session()
