"""Our calls against the installed CuPy, which imports without a GPU.

Reading the source finds each call that can be traced to the module. Calls on objects that are
passed around run on the double, which in turn may offer nothing that CuPy lacks.
"""

from pathlib import Path

import numpy as np
import pytest
from cupy_double import make_double

from tensact.backends.cuda.allocation import as_cupy
from tensact.backends.cuda.array import DeviceArray
from tensact.tensors.layout import Layout

cupy = pytest.importorskip("cupy", reason="needs CuPy, but no GPU")

from cupy_calls import CallCheck, extras  # noqa: E402

ROOT = Path(__file__).parents[2]
SOURCES = sorted([*ROOT.glob("backends/cuda/*.py"), *ROOT.glob("benchmarks/gpu*.py")])


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_our_calls_fit_cupy(path):
    assert not CallCheck(path.read_text()).problems


def test_the_check_reaches_the_calls_that_matter():
    calls = {call for path in SOURCES for call in CallCheck(path.read_text()).calls}
    names = {call.rpartition(".")[2] for call in calls}
    assert names >= {"RawKernel", "Stream", "alloc", "matmul", "memcpyAsync", "getDeviceCount"}
    assert names >= {"MemoryPool", "PinnedMemory", "UnownedMemory", "pointerGetAttributes"}


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("cupy().cuda.Strem()", "has no"),
        ("cupy().cuda.Stream(nonblocking=True)", "unexpected keyword"),
        ("cupy().cuda.runtime.memcpyAsync(1, 2, 3, 4)", "missing a required"),
        ("cupy().cuda.alloc(1, 2)", "too many"),
        ("cupy().ndarray((), ptr=1)", "unexpected keyword"),
        ("rt = cupy().cuda.runtime\nprint(rt.memcpyHostToGpu)", "has no"),
        ("def f(self): self.s.wait(1)\ndef g(self): self.s = cupy().cuda.Stream()", "has no"),
        ("with cupy.cuda.Stream() as s: s.record().synchronize(1)", "too many"),
        ("k = cupy().RawKernel('', 'k')\nk((1,), (1,))", "missing a required"),
    ],
)
def test_a_wrong_call_is_found(source, problem):
    (found,) = CallCheck(source).problems
    assert problem in found


def test_the_double_offers_nothing_that_cupy_lacks():
    assert not list(extras(make_double().cupy, cupy))


@pytest.mark.parametrize(
    ("name", "member"),
    [
        ("memcpyLater", lambda: 0),
        ("memcpyDefault", 5),
        ("hostAlloc", lambda size: 0),
        ("freeHost", lambda address: 0),
    ],
)
def test_an_invention_of_the_double_is_found(name, member):
    fake = make_double().cupy
    setattr(fake.cuda.runtime, name, member)
    (found,) = extras(fake, cupy)
    assert name in found


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[::-1, 1::2], lambda x: np.broadcast_to(x[1], (5, 4))],
    ids=["transposed", "reversed", "broadcast"],
)
def test_cupy_takes_our_layouts(view):
    whole = np.zeros((3, 4))
    part = view(whole)
    memory = cupy.cuda.UnownedMemory(whole.ctypes.data, whole.nbytes, whole, 0)  # Never read.
    offset = (part.ctypes.data - whole.ctypes.data) // 8
    layout = Layout(part.shape, tuple(stride // 8 for stride in part.strides), offset)
    raw = as_cupy(DeviceArray(cupy.cuda.MemoryPointer(memory, 0), whole.dtype, layout))
    assert (raw.shape, raw.strides, raw.data.ptr) == (part.shape, part.strides, part.ctypes.data)
