"""`tensact stress --report`: a run's summary as one page, which needs no other file or script."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

from tensact.testing.stress.plots import Charts, Mark, Points
from tensact.testing.stress.report import describe_fault, describe_memory, tally, verdict
from tensact.version import __version__

# The faults that take a device down, and so are marked on every chart.
LOSSES = ("crash_session", "kill_worker", "kill_frozen_worker")

_STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --quiet: #57606a; --grid: #e1e4e8;
  --panel: #f4f6f8; --good: #17753a; --bad: #c21f2b; --warn: #8a5a00;
  --c0: #0b62c4; --c1: #c25e00; --c2: #8a3fc7; --c3: #0a8072 }
@media (prefers-color-scheme: dark) { :root { --page: #11151a; --ink: #e4e9ee; --quiet: #9ba6b2;
  --grid: #2b323b; --panel: #1b2129; --good: #56d07a; --bad: #ff7b78; --warn: #e3b341;
  --c0: #62aeff; --c1: #ffa04d; --c2: #cd9dff; --c3: #3fd0bd } }
body { max-width: 960px; margin: 2rem auto; padding: 0 1rem; background: var(--page);
  color: var(--ink); font: 15px/1.5 system-ui, sans-serif }
h1 { font-size: 1.6rem; margin: 0 } h2 { font-size: 1rem; margin: 1.4rem 0 .3rem }
.clean { color: var(--good) } .FAILED { color: var(--bad) } .interrupted { color: var(--warn) }
.quiet, dt { color: var(--quiet) }
pre, summary { white-space: pre-wrap; overflow-wrap: anywhere }
pre { background: var(--panel); padding: .6rem .8rem; border-radius: 6px; font-size: 13px }
details pre { max-height: 20rem; overflow-y: auto }
summary { color: var(--bad); cursor: pointer }
dl { display: grid; grid-template-columns: repeat(auto-fill, minmax(9rem, 1fr)); gap: .6rem 1rem }
dt { font-size: 13px } dd { margin: 0; font-size: 1.15rem; font-variant-numeric: tabular-nums }
.chart { overflow-x: auto } svg { display: block; min-width: 720px }
svg text, circle { fill: var(--quiet); font-size: 12px }
.grid { stroke: var(--grid) }
.line { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linecap: round;
  stroke-linejoin: round }
.loss { stroke: var(--quiet); stroke-dasharray: 3 3; opacity: .45 }
.found { stroke: var(--bad); stroke-width: 2 }
.key { font-weight: normal; font-size: 13px; margin-left: 1rem; display: inline-block }
.key::before { content: ""; display: inline-block; width: 1rem; margin: 0 .3rem .25em 0;
  border-top: 2px solid }
.c0 { color: var(--c0) } .c1 { color: var(--c1) } .c2 { color: var(--c2) } .c3 { color: var(--c3) }
"""


def render(summary: Mapping[str, Any], command: str) -> str:
    outcome = verdict(summary)
    latencies = {
        f"program latency, {name}": f"{ms:,.1f} ms"
        for name, ms in summary["latency_ms"].items()
        if ms is not None and name in ("p50", "p99")
    }
    figures = {
        "seconds": f"{summary['seconds']:,.1f}",
        **{
            name.replace("_", " "): f"{summary[name]:,}"
            for name in ("programs", "checks", "ops_per_second")
        },
        **latencies,
    }
    parts = [
        "<!doctype html><html lang=en><meta charset=utf-8>",
        '<meta name=viewport content="width=device-width, initial-scale=1">',
        f"<title>tensact stress: {outcome}</title><style>{_STYLE}</style>",
        f"<h1>tensact stress: <span class={outcome}>{outcome}</span></h1>",
        f"<p>{escape(tally(summary))}; {escape(describe_memory(summary))}.</p>",
        f"<pre>{escape(command)}</pre>",
        "<p class=quiet>That command sends the same programs, though they interleave anew.</p>",
        _figures(figures),
        *_findings(summary),
        *_charts(summary),
    ]
    if summary["injected"]:
        counts = {kind: f"{count:,}" for kind, count in summary["injected"].items()}
        parts += ["<h2>Faults injected, in the runtime and in programs</h2>", _figures(counts)]
    return "\n".join([*parts, f"<p class=quiet>tensact {__version__}</p></html>\n"])


def _figures(figures: Mapping[str, str]) -> str:
    cells = (f"<div><dt>{escape(k)}</dt><dd>{escape(v)}</dd></div>" for k, v in figures.items())
    return f"<dl>{''.join(cells)}</dl>"


def _findings(summary: Mapping[str, Any]) -> Iterator[str]:
    if summary["faults"]:
        yield "<h2>What went wrong</h2>"
    for number, fault in enumerate(summary["faults"]):
        headline, *rest = describe_fault(fault)
        details = "\n".join([f"  found at {fault['at']:.1f} s", *rest])
        yield (
            f"<details{'' if number else ' open'}><summary>{escape(headline)}</summary>"
            f"<pre>{escape(details)}</pre></details>"
        )


def _charts(summary: Mapping[str, Any]) -> Iterator[str]:
    samples = [((each["start"] + each["end"]) / 2, each) for each in summary["timeline"]]
    events: dict[str, list[float]] = {}
    for at, sample in samples:
        for kind in sample["injected"]:
            events.setdefault(kind, []).append(at)
    losses = sorted({at for kind in LOSSES for at in events.get(kind, ())})
    marks = [Mark(fault["at"], "found", fault["message"]) for fault in summary["faults"]]
    notes = ["A solid red line marks where something went wrong."] if marks else []
    if 0 < len(losses) <= len(samples) // 3:  # More would hide the data; the last chart has them.
        marks = [*(Mark(at, "loss", "a device was taken down") for at in losses), *marks]
        notes.append("A dashed line marks where a device was taken down.")
    yield f"<p class=quiet>{' '.join(notes)}</p>"

    def series(field: str, unit: int = 1) -> dict[str, Points]:
        names = dict.fromkeys(name for _, sample in samples for name in sample[field])
        return {
            name: [(at, (v := each[field].get(name)) and v / unit) for at, each in samples]
            for name in names
        }

    charts = Charts(summary["seconds"], marks)
    yield charts.lines("Ops a second", {"ops": [(at, s["ops_per_second"]) for at, s in samples]})
    yield charts.lines("Program latency, ms", series("latency_ms"), log=True)
    yield charts.lines("Memory, MiB", series("memory_bytes", 1 << 20))
    if events:
        yield charts.dots("Faults in the runtime", dict(sorted(events.items())))
