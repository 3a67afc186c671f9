"""Our calls against the installed CuPy, which imports without a GPU.

Reading the source finds each call that can be traced to the module. Calls on objects that are
passed around run on the double, which in turn may offer nothing that CuPy lacks.
"""

from pathlib import Path

import pytest
from cupy_double import make_double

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
