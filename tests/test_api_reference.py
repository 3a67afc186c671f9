"""docs/api.md lists exactly the public names and members, with their present signatures."""

import enum
import inspect
import re
from pathlib import Path

import pytest

import tensact as ta
from tensact import collectives, prometheus, testing
from tensact.actors.observing.latency import Latency
from tensact.backends.cuda.session import CudaAccess
from tensact.backends.kernels.registry import Kernel
from tensact.backends.system.threads import ThreadPolicy
from tensact.selector import Selector
from tensact.stats import ActorStats, DeviceStats, RuntimeStats, SessionStats
from tensact.tensors.ops import Operations
from tensact.tensors.policy import Explanation
from tensact.trace import Trace

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

# By the prefix that the page gives their names.
MODULES = {"ta": ta, "collectives": collectives, "prometheus": prometheus, "testing": testing}
CLASSES = {
    "rt": ta.Runtime,
    "device": ta.Device,
    "event": ta.DeviceEvent,
    "actor": ta.ActorHandle,
    "stream": ta.Stream,
    "s": ta.Session,
    "op": Operations,
    "t": ta.Tensor,
    "matrix": ta.SparseMatrix,
    "blob": ta.Blob,
    "batcher": ta.Batcher,
    "selector": Selector,
    "explanation": Explanation,
    "config": ta.TensorConfig,
    "OperationType": ta.OperationType,
    "kernel": Kernel,
    "slice": ta.ManagedTensorSlice,
    "InputFusion": ta.InputFusion,
    "OutputFusion": ta.OutputFusion,
    "ComputeOutputFusion": ta.ComputeOutputFusion,
    "ElementwiseFusion": ta.ElementwiseFusion,
    "variadic": ta.VariadicTensors,
    "io_spec": ta.IOSpec,
    "IO": ta.IO,
    "static_spec": ta.StaticTensorSpec,
    "runtime_spec": ta.RuntimeTensorSpec,
    "backend": ta.Backend,
    "backend_session": ta.BackendSession,
    "cpu": ThreadPolicy,
    "cuda": CudaAccess,
    "stats": RuntimeStats,
    "session_stats": SessionStats,
    "device_stats": DeviceStats,
    "actor_stats": ActorStats,
    "collector": prometheus.Collector,
    "latency": Latency,
    "trace": Trace,
    "scene": testing.Scene,
    "report": testing.ConformanceReport,
    "conformance_error": testing.ConformanceError,
}
# The page lists these members once, under the other class.
LISTED_UNDER = {"s": Operations, "backend_session": Operations, "device_stats": SessionStats}
CONSTRUCTED_BY_USERS = (
    ta.Runtime,
    ta.Blob,
    ta.Batcher,
    prometheus.Collector,
    ta.TensorConfig,
    ta.IOSpec,
    ta.StaticTensorSpec,
    ta.StaticTensorSpecList,
    ta.RuntimeTensorSpec,
    ta.CpuBackend,
    ta.ListBackend,
    ta.BackendSession,
)


def members(cls):
    """Its own and its bases' public names, but not those that it has from Python's types."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("tensact"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            if inspect.isfunction(init := vars(base).get("__init__")):
                source = "" if hasattr(base, "__dataclass_fields__") else inspect.getsource(init)
                names |= set(re.findall(r"\bself\.(\w+)(?=(?:: [^=\n]+)? = )", source))
    if issubclass(cls, enum.Enum):
        names |= set(cls.__members__)
    return {name for name in names if not name.startswith("_")}


def surface():
    """Each public object, by its name on the page."""
    found = {}
    for prefix, module in MODULES.items():
        found |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    for prefix, cls in CLASSES.items():
        elsewhere = members(LISTED_UNDER[prefix]) if prefix in LISTED_UNDER else set()
        found |= {f"{prefix}.{name}": getattr(cls, name, None) for name in members(cls) - elsewhere}
    return found


def signature(value):
    """Without annotations or `self`, and empty for what users do not call."""
    if inspect.isclass(value) and value in CONSTRUCTED_BY_USERS:
        if value.__init__ is not object.__init__:
            value = value.__init__
        elif not issubclass(value, tuple):
            return "()"
    elif not inspect.isfunction(value):
        return ""
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("'", '"')


def documented():
    """In a row's first cell, a signature on its own belongs to the bare names just before it."""
    entries = {}
    for table in re.findall(r"^\| Name \|.*\n((?:\|.*\n)+)", PAGE.read_text("utf-8"), re.M):
        for row in table.splitlines():
            prefix, bare = "", []
            for name, parameters in re.findall(r"`([\w.]*)(\(.*?\))?`", row.split("|")[1]):
                if not name:
                    entries |= dict.fromkeys(bare, parameters)
                    bare = []
                    continue
                prefix = name.rpartition(".")[0] or prefix  # `rt.a`, `.b` stands for rt.b too.
                name = f"{prefix}.{name.rpartition('.')[2]}"
                assert name not in entries
                entries[name] = parameters
                bare = [] if parameters else [*bare, name]
    return entries


def test_the_page_matches_the_code():
    assert documented() == {name: signature(value) for name, value in surface().items()}


def test_no_exported_class_has_members_that_the_page_cannot_see():
    for name, cls in surface().items():
        if inspect.isclass(cls):
            listed = [members(base) for base in cls.__mro__ if base in CLASSES.values()]
            assert members(cls) == set().union(*listed), name


def test_every_callable_has_a_docstring():
    callables = {k: v for k, v in surface().items() if inspect.isfunction(v) or inspect.isclass(v)}
    assert [name for name, value in callables.items() if not inspect.getdoc(value)] == []


@pytest.mark.parametrize("cls", [ta.Session, ta.BackendSession])
def test_both_kinds_of_session_keep_the_ops_signatures(cls):
    for name in members(Operations):
        assert signature(getattr(cls, name)) == signature(getattr(Operations, name)), name
