"""The runtime is a fixture, so that one suite runs on every back end and placement."""

import contextlib
import functools
import gc
import os
import signal
import sys
import time
import zlib
from importlib.util import find_spec

import pytest
from cupy_double import HAS_COMPILER, make_double
from hypothesis import HealthCheck, settings
from loopback_cluster import STAY_LOCAL, LoopbackCluster

import tensact as ta
from tensact.actors.core import stopping
from tensact.actors.remote import process_link
from tensact.backends.cpu.generator import generated

os.environ.update(STAY_LOCAL)  # Ray reads these as it is imported, which any test may cause.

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
    "cuda": (None, lambda: "cuda:0"),
    "cuda-double": (None, lambda: "cuda:0"),
}
# The fixture that each CUDA parameter needs.
PROVIDERS = {"cuda": "gpu", "cuda-double": "double"}
# What --quick leaves out: these folders and files start workers, compile or wait on real time.
SLOW = {"cli", "cuda", "examples", "mutants", "placement", "ray_placement"}
SLOW |= {"test_against_lax.py", "test_ctrl_c.py", "test_docs.py", "test_forks.py"}
# A simulation pays for each `threading.local` in the process, and every CuPy double leaves two.
FIRST = {"simulation", "examples"}
# What these test does not depend on the link, so only TENSACT_SLOW=1 repeats them on Ray.
SAME_ON_ANY_LINK = {"ops", "numpy_api", "handles"}
# Tests were selected, but too few for this shard to get one.
_IS_SPARE_SHARD = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only quick tests, on CPU threads")
    parser.addoption(
        "--shard",
        nargs=2,
        type=int,
        default=(1, 1),
        metavar=("K", "N"),
        help="of each N selected tests, run only the Kth; `make test-gpu` runs a shard a core",
    )
    if not find_spec("pytest_timeout"):  # A GPU machine's environment may lack it.
        parser.addini("timeout", "ignored without pytest-timeout")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would every process that a test interrupts.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if not find_spec("xdist"):
        config.addinivalue_line("markers", "xdist_group: ignored without pytest-xdist")
    if not find_spec("pytest_timeout"):
        config.addinivalue_line("markers", "timeout: ignored without pytest-timeout")


def pytest_itemcollected(item):
    if "gpu" in _providers(item):
        item.add_marker("gpu")
        item.add_marker(pytest.mark.timeout(300))  # One test may compile 400 kernels.
    # When tests run in parallel, one process keeps the Ray cluster and one each module's workers.
    on_ray = _params(item).get("placement") == "ray" or "ray_cluster" in item.fixturenames
    item.add_marker(pytest.mark.xdist_group("ray" if on_ray else item.path.stem))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if _fits_its_placement(item)]
    items.sort(key=lambda item: item.path.parent.name not in FIRST)
    if config.getoption("quick"):
        items[:] = filter(_is_quick, items)
    yield  # -m and -k select here.
    shard, shards = config.getoption("shard")
    config.stash[_IS_SPARE_SHARD] = 0 < len(items) < shard
    items[:] = items[shard - 1 :: shards]


def pytest_sessionfinish(session, exitstatus):
    is_spare = session.config.stash.get(_IS_SPARE_SHARD, False)
    if is_spare and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK


def pytest_ignore_collect(collection_path, config):
    return True if config.getoption("quick") and collection_path.name in SLOW else None


def _is_quick(item):
    on_a_thread = _params(item).get("placement", "thread") == "thread"
    return on_a_thread and not _providers(item) and "ray_cluster" not in item.fixturenames


def _fits_its_placement(item):
    params = _params(item)
    if params.get("placement") == "ray":
        # tracemalloc.stop() can crash while Ray's own threads enter Python (CPython gh-128679).
        if item.get_closest_marker("traces_memory"):
            return False
        if os.environ.get("TENSACT_SLOW") != "1" and not _always_runs_on_ray(item):
            return False
        # The cluster has no GPU, and process placement already runs each back end in a worker.
        about_a_backend = _providers(item) or item.path.parent.name == "backends"
        return not about_a_backend and params.get("s", "measured") == "measured"
    # The double stands in for CuPy in this process alone.
    return "double" not in _providers(item) or params.get("placement", "thread") == "thread"


def _always_runs_on_ray(item):
    """A Ray actor takes seconds to start, so a fixed third of the other shared tests run there."""
    if (folder := item.path.parent.name) in SAME_ON_ANY_LINK:
        return False
    return folder == "ray_placement" or zlib.crc32(item.name.encode()) % 3 == 0


def _params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _providers(item):
    params = _params(item)
    wanted = {*item.fixturenames, *(PROVIDERS.get(params.get(name)) for name in ("s", "cuda"))}
    return wanted & set(PROVIDERS.values())


@functools.cache
def _has_gpu():
    from tensact.backends.cuda.probe import gpus

    return bool(gpus())


@pytest.fixture(scope="session")
def ray_cluster():
    """Two Ray nodes on loopback, which this process has joined."""
    if not find_spec("ray"):
        pytest.skip("needs Ray")
    with LoopbackCluster() as cluster:
        yield cluster


@pytest.fixture(params=["thread", "process", "ray"])
def placement(request):
    if request.param == "ray":
        request.getfixturevalue("ray_cluster")
    return request.param


@pytest.fixture
def eventually():
    """Waits for a state that no message announces, and sends none."""

    def wait(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.001)

    return wait


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """Many tests collect garbage, and would each walk all that the earlier modules loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def waits_for_code(monkeypatch):
    """Otherwise a test of a generated loop might only meet NumPy, while the loop compiles."""
    monkeypatch.setattr(generated, "WAITS_FROM", 0)


@pytest.fixture
def patient_abort(monkeypatch):
    """An abort waits for its threads to end, even if the machine stalls for its usual second."""
    monkeypatch.setattr(stopping, "_GRACE_SECONDS", 20)


@pytest.fixture
def patient_link(monkeypatch):
    """A link waits for its dead worker's signal or exit code, even if the machine stalls."""
    monkeypatch.setattr(process_link, "_FATE_SECONDS", 20)


@pytest.fixture
def app_prelude(request, placement):
    """What a script must run before it can spawn on `placement`."""
    return request.getfixturevalue("ray_cluster").join_source if placement == "ray" else ""


@pytest.fixture
def double(monkeypatch):
    """Two simulated GPUs in CuPy's place. The `cupy_double` package describes the controls."""
    if not HAS_COMPILER:
        pytest.skip("the CuPy test double needs g++")
    machine = make_double()
    for name, module in {"cupy": machine.cupy, **machine.extensions}.items():
        monkeypatch.setitem(sys.modules, name, module)
    yield machine
    machine.release()
    machine.drain()
    assert not machine.hazards


@pytest.fixture
def gpu():
    """The name of a real GPU."""
    if not _has_gpu():
        pytest.skip("needs CuPy and a CUDA GPU")
    return "cuda:0"


@pytest.fixture(params=PROVIDERS)
def cuda(request):
    """The name of a real GPU, and then of the double's."""
    request.getfixturevalue(PROVIDERS[request.param])
    return "cuda:0"


@pytest.fixture
def rt(request):
    for name in _providers(request.node):
        request.getfixturevalue(name)  # The double has to outlive the runtime.
    with ta.Runtime() as runtime:
        yield runtime


@pytest.fixture
def device(rt, placement):
    return rt.spawn("cpu", placement=placement)


@pytest.fixture
def session(request, placement, _shared_device):
    """A CPU session. Its worker is shared, unless the test also uses `rt` or `device`."""
    if placement == "thread" or {"rt", "device"} & {*request.fixturenames}:
        yield request.getfixturevalue("device").session()
    else:
        with _shared_device("measured", placement).session() as session:
            yield session


@pytest.fixture
def local(rt):
    """A CPU session on a thread, for what no placement changes."""
    return rt.spawn("cpu").session()


@pytest.fixture(scope="module")
def _shared_device():
    """Workers are slow to start, so a module's tests share one for each back end."""
    with contextlib.ExitStack() as runtimes:

        @functools.cache
        def spawn(backend, placement):
            config, make_device = BACKENDS[backend]
            runtime = runtimes.enter_context(ta.Runtime(selector=config))
            return runtime.spawn(make_device(), placement=placement)

        yield spawn


@pytest.fixture(params=BACKENDS)
def s(request, rt, placement, _shared_device):
    """A session on each back end, and in each representation, in turn. Its device may be shared."""
    if placement == "thread" or request.param in PROVIDERS:
        config, make_device = BACKENDS[request.param]
        rt.selector.configure(config)
        yield rt.spawn(make_device(), placement=placement).session()
    else:
        with _shared_device(request.param, placement).session() as session:
            yield session
