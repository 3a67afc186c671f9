"""The example, the stress tester and the benchmarks, on a GPU and on the double."""

import contextlib
import functools
import importlib
import json
import runpy
from pathlib import Path

import pytest

from tensact.cli.command import main
from tensact.testing.stress.runner import Options, stress

ROOT = Path(__file__).parents[2]
TINY = {"vector": 300, "repeats": 2, "chain": 5, "side": 8, "chunks": 3, "rounds": 1, "warm_ups": 1}
TINY["layer"] = 16


@pytest.fixture
def example():
    return runpy.run_path(str(ROOT / "examples" / "conjugate_gradient.py"))["main"]


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("gpu")
    monkeypatch.setattr(module, "_torch", lambda: None)  # It takes seconds to import.
    return module


def test_the_example_converges(cuda, example, capsys):
    assert example(["--device", cuda, "--rhs", "2", "--side", "36"]) == 0
    assert float(capsys.readouterr().out.split("residual ")[-1].split()[0]) <= 1e-8


def test_a_short_stress_run_is_clean(cuda, capsys):
    status = main(["stress", "--device", cuda, "--seconds=2", "--hang-seconds=90", "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (status, summary["faults"]) == (0, [])
    assert summary["checks"] > 0


def test_a_descriptor_that_the_driver_keeps_is_no_leak(double):
    runtime = double.cupy.cuda.runtime
    host_alloc = runtime.hostAlloc
    with contextlib.ExitStack() as stack:
        open_once = functools.cache(lambda: stack.enter_context(Path(__file__).open()))
        runtime.hostAlloc = lambda size, flags: open_once() and host_alloc(size, flags)
        summary = stress(Options(0.1, threads=1, device="cuda:0"))
    assert summary["faults"] == []


def test_the_device_flag_reaches_the_runtime(double, example, capsys):
    assert example(["--device", "cuda:2"]) == 1
    assert "cuda:2" in capsys.readouterr().err
    assert main(["stress", "--device", "cuda:2"]) == 2
    assert "cuda:2" in capsys.readouterr().err


def test_info_lists_each_gpu(double, capsys):
    assert main(["info"]) == 0
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert ["cuda:1", "Test double"] in lines
    assert ["cupy", double.cupy.__version__] in lines


def test_the_benchmarks_run_and_accept_right_values(cuda, rt, benchmarks):
    figures = list(benchmarks.figures(rt.spawn(cuda), benchmarks.Sizes(**TINY)))
    assert [figure.value is None for figure in figures] == ["PyTorch" in f.work for f in figures]
    assert len(figures) == 19


def test_the_benchmarks_refuse_a_wrong_value(double, rt, benchmarks):
    double.cupy.add = double.cupy.multiply
    with pytest.raises(AssertionError, match="CuPy gave a wrong value"):
        list(benchmarks.figures(rt.spawn("cuda:0"), benchmarks.Sizes(**TINY)))
