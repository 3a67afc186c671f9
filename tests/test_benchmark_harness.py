import runpy
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
harness = runpy.run_path(str(BENCHMARKS / "harness.py"))


def test_figures_have_three_digits_and_large_ones_no_exponent():
    durations = [harness["duration"](seconds) for seconds in (12.34e-6, 999.7e-6, 0.9997, 1234)]
    assert durations == ["12.3 µs", "1000 µs", "1000 ms", "1230 s"]
    # The chart reads these cells, and would pass over one with an exponent.
    assert "| 1230× |" in str(harness["Figure"]("work", "", 1234.5, "≥", 10))
    assert "| 2.35e-08 |" in str(harness["Figure"]("work", "", 2.346e-8, "≤", 1e-6, ""))


def test_the_tracing_benchmark_finds_the_hooks_that_it_takes_out(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    tracing = runpy.run_path(str(BENCHMARKS / "tracing.py"))
    for owner, names in tracing["HOOKED"].items():
        for method in (vars(owner)[name] for name in names):
            assert {*tracing["_unhooked"](method).__code__.co_names} != {*method.__code__.co_names}
