"""A call uses captured values as they stood then. The oracle is the same formula, run directly."""

import contextlib
import gc
import importlib.util
import itertools
import sys
import textwrap
import threading
import tracemalloc

import numpy as np
import pytest

import tensact as ta
from tensact.actors.remote import wire

PRELUDE = """
import argparse, collections, contextlib, dataclasses, enum, functools, threading, types, typing
import numpy as np
import tensact as ta

def kernel(out: ta.OutputTensor, x: ta.InputTensor):
    ta.foreach(lambda i: f(x[i]), out)
"""
# What defines `f`, and then a statement that changes it, for several values of `n`.
CASES = {
    "global": ("G = 1\ndef f(v): return v * G", "G = n"),
    "shadowed builtin": ("def f(v): return v * abs(-1)", "abs = lambda _, n=n: n"),
    "cell": (
        "def make(g):\n def put(n):\n  nonlocal g; g = n\n return (lambda v: v * g), put\n"
        "f, put = make(1)",
        "put(n)",
    ),
    "default": ("def f(v, g=1): return v * g", "f.__defaults__ = (n,)"),
    "keyword default": ("def f(v, *, g=1): return v * g", "f.__kwdefaults__['g'] = n"),
    "mutable default": ("L = [1]\ndef f(v, g=L): return v * g[0]", "L[0] = n"),
    "function attribute": ("def f(v): return v * f.g\nf.g = 1", "f.g = n"),
    "redefined helper": (
        "def h(v): return v\ndef f(v): return h(v)",
        "def h(v, n=n): return v + n",
    ),
    "replaced code": ("def f(v): return v", "f.__code__ = eval(f'lambda v: v * {n}').__code__"),
    "recursion": ("G = 1\ndef f(v, k=2): return f(v * G, k - 1) if k else v", "G = n"),
    "nested containers": (
        "D = {'a': ([collections.deque([1])],)}\ndef f(v): return v * D['a'][0][0][-1]",
        "D['a'][0][0].append(n)",
    ),
    "set": ("S = {1}\ndef f(v): return v * sum(S)", "S.add(n)"),
    "table": ("T = np.ones((2, 3)).T\ndef f(v): return v * T[2, 0] + T[0, 1]", "T[2, 0] = n"),
    "read-only view": (
        "T = np.ones(4)\nV = np.broadcast_to(T[::2], (2, 2))\ndef f(v): return v * V[1, 1]",
        "T[2] = n",
    ),
    "namespaces": (
        "A = argparse.Namespace(b=types.SimpleNamespace(g=1))\ndef f(v): return v * A.b.g",
        "A.b.g = n",
    ),
    "dataclass": (
        "@dataclasses.dataclass(slots=True)\nclass C:\n g: float\nc = C(1)\n"
        "def f(v): return v * dataclasses.replace(c).g",
        "c.g = n",
    ),
    "hashed objects": (
        "@dataclasses.dataclass(frozen=True)\nclass K:\n k: int\nD = {K(1): 1}\n"
        "F = frozenset(D)\ndef f(v): return v * D[K(1)] + (K(1) in F)",
        "D[K(1)] = n",
    ),
    "named tuple": (
        "class P(typing.NamedTuple):\n g: list\np = P([1])\ndef f(v): return v * p._replace().g[0]",
        "p.g[0] = n",
    ),
    "instance from a cache": (
        "class C: pass\nG = 1\nmake = functools.cache(lambda: C())\nmake.__qualname__ = 'make'\n"
        "def f(v): return v * G + isinstance(make(), C)",
        "G = n",
    ),
    "generic class": (
        "G, T = 1, typing.TypeVar('T')\nclass A(typing.Generic[T]):\n def m(self): return G\n"
        "class B(A[T]): pass\ndef f(v): return v * B[int]().m()",
        "G = n",
    ),
    "class attribute": ("class C: g = 1\ndef f(v): return v * C.g", "C.g = n"),
    "methods": (
        "G = 1\nclass A:\n @property\n def g(self): return G\n def m(self, v): return v * self.g\n"
        "class B(A):\n def m(self, v): return super().m(v) + isinstance(self, A)\nf = B().m",
        "G = n",
    ),
    "enum": (
        "class E(enum.Enum): A = 1; B = 2\ne = E.A\ndef f(v): return v * (e is E.B)",
        "e = E(n % 2 + 1)",
    ),
    "partial": ("L = [1]\nf = functools.partial(lambda v, g: v * g[0], g=L)", "L[0] = n"),
    "bound built-in": ("D = {0: 1}\nget = D.get\ndef f(v): return v * get(0)", "D[0] = n"),
    "library decorator": (
        "G = 1\n@contextlib.contextmanager\ndef c(): yield G\n"
        "def f(v):\n with c() as g: return v * g",
        "G = n",
    ),
    "module attribute": ("import {settings} as m\ndef f(v): return v * m.GAIN", "m.GAIN = n"),
    "imported helper": ("import {settings} as m\nf = m.amplify", "m.GAIN = n"),
    "beside a lock": (
        "D = {'lock': threading.Lock(), 'g': 1}\ndef f(v):\n with D['lock']: return v * D['g']",
        "D['g'] = n",
    ),
}
_numbers = itertools.count()


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Imports source text as a module that a worker can import too."""
    monkeypatch.syspath_prepend(tmp_path)

    def module(source):
        name = f"{tmp_path.name}_{next(_numbers)}"
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
        return sys.modules[name]

    return module


@contextlib.contextmanager
def held_input(rt, session):
    """A tensor of one 3, which arrives only after the block. So no call has run before then."""
    source, gate = rt.spawn("cpu").session(), threading.Event()
    source.submit(lambda _: gate.wait(60))
    try:
        yield source.full(1, 3.0).to(session)
    finally:
        gate.set()


def test_each_call_sees_the_values_of_its_own_line(rt, anywhere, define):
    settings = define("GAIN = 1\ndef amplify(v): return v * GAIN")
    got, expected = {}, {}
    with held_input(rt, anywhere) as x:
        for name, (source, change) in CASES.items():
            module = define(PRELUDE + source.replace("{settings}", settings.__name__))
            for module.n in (2, 5, 6):
                for call in range(2):
                    got[name, module.n, call] = anywhere.call(module.kernel, x)
                    expected[name, module.n, call] = module.f(3.0)
                exec(change, vars(module))
    assert {key: tensor.item() for key, tensor in got.items()} == expected


def test_hooks_and_inner_kernels(rt, anywhere):
    class Scaled(ta.ComputeOutputFusion):
        def __init__(self, factor):
            self.factor = factor

        def compute(self, index, value):
            return value * self.factor + offset

    declared, attached, offset = Scaled(1), Scaled(1), 0

    @ta.register("captured_inner")
    def inner(out: ta.FusedOutputTensor, x: ta.InputTensor):
        ta.foreach(lambda i: x[i], out.with_fusion(attached))

    def outer(
        a: ta.FusedOutputTensor[ta.StaticTensorSpec(fusion=declared)],
        b: ta.FusedOutputTensor,
        x: ta.InputTensor,
    ):
        ta.foreach(lambda i: x[i], a)
        inner(b, x)

    steps, results = [(1, 1, 0), (2, 1, 0), (2, 5, 0), (2, 5, 7)], []
    with held_input(rt, anywhere) as x:
        for declared.factor, attached.factor, offset in steps:  # noqa: B007
            results.append(anywhere.call(outer, x))
    assert [(a.item(), b.item()) for a, b in results] == [
        (3 * p + q, 3 * r + q) for p, r, q in steps
    ]


def test_a_captured_kernel_keeps_its_attributes(anywhere):
    @ta.register("with_an_attribute")
    def inner(out: ta.OutputTensor):
        pass

    def outer(out: ta.OutputTensor):
        out[...] = inner.gain

    inner.gain = 7
    assert anywhere.call(outer, out=anywhere.zeros(())).item() == 7


def test_a_worker_sees_a_change_in_a_librarys_object(rt):
    s, curve = rt.spawn("cpu", placement="process").session(), np.polynomial.Polynomial([1.0])

    def kernel(out: ta.OutputTensor):
        out[...] = curve(0.0)

    for curve.coef[0] in (2, 3):
        assert s.call(kernel, out=s.zeros(())).item() == curve(0.0)


def test_what_a_kernel_writes_on_a_thread_is_as_if_run_line_by_line(rt, local, define):
    source = textwrap.dedent("""
        calls, seen, kinds, totals, state = 0, [], set(), np.zeros(2), {"gain": 1, "count": 0}
        lock = threading.Lock()
        def f(v):
            global calls
            with lock:
                calls += 1
            state["count"] += 1
            seen.append(state["gain"])
            kinds.add(calls % 3)
            totals[0] += state["gain"]
            return v * state["gain"] + calls + len(seen) + state["count"] + totals[0]
        def other(out: ta.OutputTensor, x: ta.InputTensor):
            out[...] = calls
    """)
    ours, direct = define(PRELUDE + source), define(PRELUDE + source)
    got, expected = [], []
    for _ in range(2):
        with held_input(rt, local) as x:
            for gain in (2, 2, 3, 4):
                ours.state["gain"] = direct.state["gain"] = gain
                got += [local.call(ours.kernel, x), local.call(ours.other, x)]
                expected += [direct.f(3.0), direct.calls]
        assert [each.item() for each in got] == expected
    for name in ("calls", "seen", "kinds", "totals", "state"):
        np.testing.assert_equal(getattr(ours, name), getattr(direct, name))


def test_a_kernels_own_exception_keeps_its_class(local):
    class Refusal(Exception):
        pass

    def kernel(out: ta.OutputTensor):
        raise Refusal

    with pytest.raises(ta.BackendError) as caught:
        local.call(kernel, out=local.zeros(1)).get()
    assert type(caught.value.__cause__) is Refusal


def test_a_kernel_crosses_again_only_when_it_has_changed(rt, define, monkeypatch):
    s, records, pack = rt.spawn("cpu", placement="process").session(), [], wire.pack
    monkeypatch.setattr(wire, "pack", lambda packet: records.extend(packet[1]) or pack(packet))
    modules = [define(PRELUDE + CASES[name][0]) for name in ("dataclass", "beside a lock")]
    for modules[0].c.g in (1, 1, 1, 2, 2):
        for module in modules:
            s.call(module.kernel, s.ones(1)).get()
    assert sum(type(each) is tuple and each[0] == wire.KERNEL for each in records) == 3


def test_copies_take_room_in_the_queue(rt, define):
    s = rt.spawn("cpu").session(max_pending_bytes=100_000, on_full="raise")
    module = define(PRELUDE + "T, G = np.ones(10_000), 1\ndef f(v): return v * T[0] * G")
    with held_input(rt, s) as x:
        for module.G in range(5):  # The table is the same, so it is copied once.
            s.call(module.kernel, x)
        module.T[0] = 2
        with pytest.raises(ta.Overloaded):
            s.call(module.kernel, x)


def test_old_values_are_freed_without_the_collector(local, define):
    module = define(PRELUDE + "def f(v): return v * T[0]")
    gc.disable()
    tracemalloc.start()
    try:
        for step in range(40):
            module.T = np.full(1 << 17, float(step))
            for _ in range(1 + step % 2):
                assert local.call(module.kernel, local.ones(1)).item() == step
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 8 * module.T.nbytes
