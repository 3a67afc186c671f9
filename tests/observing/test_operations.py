"""Names, readiness, lasting counters, actors' statistics and the Prometheus collector."""

import asyncio
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from held_session import PATIENCE

import tensact as ta
from tensact.device import slot_of

ODD = '<b>"a\\b" & {é}'


def test_a_name_shows_in_errors_statistics_traces_and_threads(rt, device, path, read):
    with rt.trace(path):
        session = device.session(name=ODD)
        thread = session.submit(lambda _: threading.current_thread().name).result(PATIENCE)
    name = f"cpu#0/{ODD}"
    assert (session.name, rt.stats().sessions[0].name, thread) == (name, name, f"tensact-{name}")
    assert read().names(name) == ["submit: <lambda>"]
    assert ODD in [cell.text for cell in ElementTree.XML(rt.stats()._repr_html_()).iter("td")]
    session.close()
    with pytest.raises(ta.RuntimeStateError) as caught:
        session.ones(1)
    assert name in str(caught.value)


def test_open_sessions_never_share_a_name(rt):
    device = rt.spawn()
    with ThreadPoolExecutor(4) as pool:
        sessions = {s.name: s for s in pool.map(lambda _: device.session(name="a"), range(8))}
    assert set(sessions) == {"cpu#0/a", *(f"cpu#0/a#{n}" for n in range(2, 9))}
    sessions["cpu#0/a"].close()
    assert asyncio.run(device.asession(name="a")).name == "cpu#0/a"


@pytest.mark.parametrize("name", ["", "  ", "a\nb", "\ud800", "x" * 101, b"a", 3, "session-0"])
def test_bad_names_are_refused(rt, name):
    with pytest.raises(ta.InvalidArgument, match="session: name"):
        rt.spawn().session(name=name)


def test_counters_outlast_sessions_and_restarts_and_readiness_waits_for_the_hook(rt, eventually):
    entered, release = threading.Event(), threading.Event()
    device = rt.spawn(
        placement="process", on_restart=lambda _: entered.set() or release.wait(PATIENCE)
    )

    def work():
        session = device.session()
        x = session.ones(4) + 1
        session.sync()
        return x

    def now():
        (stats,) = rt.stats().devices
        return stats.ready, stats.completed_ops, stats.list_picks + stats.strided_picks

    x = work()
    picks = now()[2]
    assert picks > 0
    x.session.close()
    assert now() == (True, 2, picks)
    x = work()
    x.session.submit(lambda _: os._exit(1)).exception(PATIENCE)
    assert entered.wait(PATIENCE)
    assert now() == (False, 4, 2 * picks)
    assert rt.stats().devices[0].live_tensors == rt.stats().devices[0].pending_ops == 0
    release.set()
    eventually(lambda: now()[0])
    work()
    assert now() == (True, 6, 3 * picks)


def test_counters_count_each_op_once_while_sessions_close(rt):
    device = rt.spawn()

    def churn():
        for _ in range(100):
            with device.session() as session:
                session.ones(1)

    readings = []
    with ThreadPoolExecutor(2) as pool:
        churning = [pool.submit(churn) for _ in range(2)]
        while not all(each.done() for each in churning):
            readings.append(rt.stats().devices[0].completed_ops)
            threading.Event().wait(0.0001)
    readings.append(rt.stats().devices[0].completed_ops)
    assert (readings, readings[-1]) == (sorted(readings), 200)


class FakeActor(SimpleNamespace):
    __hash__ = object.__hash__


@pytest.fixture
def hosting(rt):
    device = rt.spawn()
    samples = {"embed": [(0.002, 95), (0.5, 5)], "unused": []}
    counts = {"pending_calls": 2, "completed_calls": 100, "failed_calls": 7, "restarts": 3}
    actor = FakeActor(name=f"cpu#0/{ODD}", is_ready=False, latencies=lambda: samples, **counts)
    slot_of(device).hosted[actor] = None
    yield device
    slot_of(device).hosted.clear()


def test_actors_are_reported_and_tabled(rt, hosting):
    stats = rt.stats()
    (actor,) = stats.devices[0].actors
    assert (actor.ready, actor.pending_calls, actor.failed_calls) == (False, 2, 7)
    assert {name: (x.p50, x.p99) for name, x in actor.latency.items()} == {"embed": (0.002, 0.5)}
    expected = [
        f"{ODD} (actor, not ready) 2 100 (7 failed) 3",
        "embed() 2.0 ms 2.0 ms 500.0 ms",
    ]
    assert [" ".join(line.split()) for line in str(stats).splitlines()[2:]] == expected
    rows = list(ElementTree.XML(stats._repr_html_()).iter("tr"))
    assert [" ".join(row.itertext()) for row in rows[2:]] == expected
    assert {len(row) for row in rows} == {10}


@pytest.fixture
def scraper():
    """Registers a runtime's collector. Gives a function that parses the text of a scrape."""
    client = pytest.importorskip("prometheus_client")
    from prometheus_client.openmetrics import exposition, parser
    from prometheus_client.parser import text_string_to_metric_families

    from tensact.prometheus import Collector

    registry = client.CollectorRegistry()

    def scrape():
        # This parser is the strict one: it refuses wrong units, suffixes and repeated series.
        list(parser.text_string_to_metric_families(exposition.generate_latest(registry).decode()))
        families = text_string_to_metric_families(client.generate_latest(registry).decode())
        return {
            (x.name.removeprefix("tensact_"), *x.labels.values()): (family.type, x.value)
            for family in families
            for x in family.samples
        }

    return lambda runtime: registry.register(Collector(runtime)) or scrape


def test_the_exposition_text(rt, hosting, scraper):
    scrape = scraper(rt)
    tensors = [hosting.session(name=ODD).ones(count) for count in (10, 20)]
    for tensor in tensors:
        tensor.session.sync()
    expected = {
        ("device_ready", "cpu#0"): ("gauge", 1),
        ("device_restarts_total", "cpu#0"): ("counter", 0),
        ("device_completed_ops_total", "cpu#0"): ("counter", 2),
        ("device_live_bytes", "cpu#0"): ("gauge", 240),
        ("session_live_bytes", "cpu#0", ODD): ("gauge", 80),
        ("session_live_bytes", "cpu#0", f"{ODD}#2"): ("gauge", 160),
        ("session_conversions_total", "cpu#0", ODD, "list"): ("counter", 0),
        ("actor_ready", ODD, "cpu#0"): ("gauge", 0),
        ("actor_failed_calls_total", ODD, "cpu#0"): ("counter", 7),
        ("actor_call_latency_seconds", ODD, "cpu#0", "embed", "0.5"): ("summary", 0.002),
        ("actor_call_latency_seconds", ODD, "cpu#0", "embed", "0.99"): ("summary", 0.5),
    }
    found = scrape()
    assert {key: found.get(key) for key in expected} == expected
    assert 0 < found["session_op_latency_seconds", "cpu#0", "0.9", ODD][1] < PATIENCE
    with pytest.raises(ValueError, match="Duplicated"):
        scraper(rt)


def test_a_collector_does_not_keep_its_runtime(scraper):
    rt = ta.Runtime()
    rt.spawn()
    scrape, dropped = scraper(rt), weakref.ref(rt)
    assert scrape()
    del rt
    gc.collect()
    assert (dropped(), scrape()) == (None, {})
