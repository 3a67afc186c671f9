"""A runtime's statistics as Prometheus metrics. It needs the `prometheus` extra."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensact.actors.observing.latency import Latency
from tensact.runtime import Runtime
from tensact.stats import DeviceStats
from tensact.tensors.errors import InvalidArgument

try:
    from prometheus_client import registry
    from prometheus_client.metrics_core import Metric
except ModuleNotFoundError as error:
    error.add_note("tensact.prometheus needs it: pip install 'tensact[prometheus]'")
    raise

__all__ = ["Collector"]


class _Family(NamedTuple):
    name: str
    kind: str
    help: str
    # The field of the statistics that it shows; or a label, and the field for each of its values.
    field: str | tuple[str, dict[str, str]]


_WORK = (
    _Family("pending_ops", "gauge", "Ops sent and not complete", "pending_ops"),
    _Family("pending_bytes", "gauge", "Bytes that pending ops stand for", "pending_bytes"),
    _Family("live_tensors", "gauge", "Storages held", "live_tensors"),
    _Family("live_bytes", "gauge", "Bytes of the storages held", "live_bytes"),
    _Family("completed_ops", "counter", "Ops complete, failed or not", "completed_ops"),
    _Family("fused_ops", "counter", "Ops that ran in a loop with others", "fused_ops"),
    _Family("fused_loops", "counter", "Loops that stood for several ops", "fused_loops"),
    _Family(
        "picks",
        "counter",
        "The selector's choices",
        ("representation", {"list": "list_picks", "strided": "strided_picks"}),
    ),
    _Family(
        "conversions",
        "counter",
        "Changes of representation",
        ("to", {"list": "conversions_to_list", "strided": "conversions_to_strided"}),
    ),
    _Family(
        "contraction_plan_lookups",
        "counter",
        "Uses of the cache of contraction plans",
        ("result", {"hit": "contraction_plan_hits", "miss": "contraction_plan_misses"}),
    ),
)
_SUPERVISED = (
    _Family("ready", "gauge", "1 if it is running and not restarting, or else 0", "ready"),
    _Family("restarts", "counter", "Restarts", "restarts"),
)
_CALLS = (
    _Family("pending_calls", "gauge", "Calls made and not complete", "pending_calls"),
    _Family("completed_calls", "counter", "Calls complete", "completed_calls"),
    _Family("failed_calls", "counter", "Calls that failed", "failed_calls"),
)

_Labelled = Sequence[tuple[dict[str, str], Any]]


class Collector(registry.Collector):
    """Reads `runtime.stats()` at each scrape, which never waits. Register it with a registry.

    It holds the runtime weakly, and has no samples once that is closed or dropped.
    """

    def __init__(self, runtime: Runtime) -> None:
        if not isinstance(runtime, Runtime):
            raise InvalidArgument(f"Collector: expected a Runtime, not {type(runtime).__name__}")
        self._runtime = weakref.ref(runtime)

    def describe(self) -> list[Metric]:
        """Its metrics without samples, by which a registry refuses a second collector."""
        return list(_metrics(()))

    def collect(self) -> list[Metric]:
        """Its metrics as they stand."""
        runtime = self._runtime()
        return list(_metrics(() if runtime is None else runtime.stats().devices))


def _metrics(stats: Sequence[DeviceStats]) -> Iterator[Metric]:
    devices = [({"device": device.name}, device) for device in stats]
    sessions = [(_labels(d, "session", each.name), each) for d in stats for each in d.sessions]
    actors = [(_labels(d, "actor", each.name), each) for d in stats for each in d.actors]
    yield from (_metric("device", family, devices) for family in (*_SUPERVISED, *_WORK))
    yield _quantiles("device_op", [(labels, each.latency) for labels, each in devices])
    yield from (_metric("session", family, sessions) for family in _WORK)
    yield _quantiles("session_op", [(labels, each.latency) for labels, each in sessions])
    yield from (_metric("actor", family, actors) for family in (*_SUPERVISED, *_CALLS))
    methods = [
        (labels | {"method": method}, latency)
        for labels, actor in actors
        for method, latency in actor.latency.items()
    ]
    yield _quantiles("actor_call", methods)


def _labels(device: DeviceStats, kind: str, name: str) -> dict[str, str]:
    return {"device": device.name, kind: name.removeprefix(f"{device.name}/")}


def _metric(subject: str, family: _Family, records: _Labelled) -> Metric:
    unit = "bytes" if family.name.endswith("_bytes") else ""
    metric = Metric(f"tensact_{subject}_{family.name}", family.help, family.kind, unit)
    sample = f"{metric.name}_total" if family.kind == "counter" else metric.name
    for labels, record in records:
        if isinstance(family.field, str):
            metric.add_sample(sample, labels, float(getattr(record, family.field)))
        else:
            label, fields = family.field
            for value, field in fields.items():
                metric.add_sample(sample, labels | {label: value}, float(getattr(record, field)))
    return metric


def _quantiles(subject: str, latencies: Sequence[tuple[dict[str, str], Latency | None]]) -> Metric:
    """A summary with no sum or count, because only a sample of the work is timed."""
    name = f"tensact_{subject}_latency_seconds"
    metric = Metric(name, "From sending to completion, over recent samples", "summary", "seconds")
    for labels, latency in latencies:
        if latency is not None:
            times = latency.p50, latency.p90, latency.p99, latency.max
            for quantile, seconds in zip(("0.5", "0.9", "0.99", "1.0"), times, strict=True):
                metric.add_sample(name, labels | {"quantile": quantile}, seconds)
    return metric
