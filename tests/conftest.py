"""The runtime is a fixture, so that one suite runs on every back end and placement."""

import pytest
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
def rt():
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
