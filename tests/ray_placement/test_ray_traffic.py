"""What crosses a Ray link, by which way, and in how many calls."""

import contextlib
import functools
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tensact as ta
from tensact.actors.remote.ray_link import RayLink
from tensact.actors.remote.ray_parcel import PARCEL_FROM_BYTES

linux_only = pytest.mark.skipif(not os.path.exists("/proc/net/tcp"), reason="reads /proc")


@pytest.fixture
def calls(ray, monkeypatch):
    """The name of each actor method that this process calls."""
    made, submit = [], ray.actor.ActorHandle._actor_method_call

    def counted(handle, method, *arguments, **options):
        made.append(method)
        return submit(handle, method, *arguments, **options)

    monkeypatch.setattr(ray.actor.ActorHandle, "_actor_method_call", counted)
    return made


@pytest.fixture
def driver_bytes(ray, monkeypatch):
    """The size of each object that Ray packs or unpacks in this process."""
    from ray._private.serialization import SerializationContext as Context

    sizes, pack, unpack = [], Context.serialize, Context.deserialize_objects

    def packed(context, value):
        serialized = pack(context, value)
        sizes.append(serialized.total_bytes)
        return serialized

    def unpacked(context, objects, *arguments, **options):
        sizes.extend(len(each[0]) for each in objects if each[0] is not None)
        return unpack(context, objects, *arguments, **options)

    monkeypatch.setattr(Context, "serialize", packed)
    monkeypatch.setattr(Context, "deserialize_objects", unpacked)
    return sizes


def test_a_payload_between_nodes_does_not_pass_through_the_driver(spawn_on, driver_bytes):
    source, target, n = spawn_on("far").session(), spawn_on("near").session(), 1 << 20
    moved = source.arange(float(n)).to(target)
    assert moved.sum().item() == n * (n - 1) // 2
    assert sum(driver_bytes) < moved.size // 10
    assert np.array_equal(moved.get(20), np.arange(n))
    assert sum(driver_bytes) > 8 * moved.size


def test_a_payload_outlives_the_device_that_sent_it(spawn_on, tmp_path):
    device, target = spawn_on("far"), spawn_on("near").session()
    os.mkfifo(gate := tmp_path / "gate")
    target.submit(lambda _: gate.read_bytes())
    moved = device.session().arange(100_000.0).to(target)
    try:
        device.close()
    finally:
        gate.write_bytes(b"")
    assert np.array_equal(moved.get(20), np.arange(100_000))


def test_payloads_of_any_size_cross_every_placement_writable_and_aligned(rt, spawn_on):
    far, near = spawn_on("far").session(), spawn_on("near").session()
    thread, process = (rt.spawn(placement=each).session() for each in ("thread", "process"))
    for nbytes in (0, 1, PARCEL_FROM_BYTES - 1, PARCEL_FROM_BYTES, 20 << 20):
        for dtype in map(np.dtype, ("uint8", "complex128")):
            expected = (np.arange(nbytes // dtype.itemsize) % 200).astype(dtype)
            x = far.tensor(expected)
            for session in (near, process, far, thread, near):
                x += 1
                x = x.to(session)
            result = x.get(60)
            assert np.array_equal(result, expected + 5)
            assert (result.flags.writeable, result.flags.aligned) == (True, True)


def test_the_object_store_is_given_back(spawn_on, ray):
    from ray._private.worker import global_worker

    source, target = spawn_on("far").session(), spawn_on("near").session()
    references = global_worker.core_worker.get_all_reference_counts
    before, x = set(references()), source.ones(1 << 20)
    for _ in range(10):
        x.to(target).get(20)
    deadline = time.monotonic() + 20
    # Each link keeps its last delivery, and the two results of its pending poll.
    while len(set(references()) - before) > 2 * 3:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_packets_sent_during_a_call_go_together_and_in_order(spawn_on, calls, monkeypatch):
    session, entered, opened = spawn_on("far").session(), threading.Event(), threading.Event()
    x = session.zeros((), dtype="int64")
    session.sync()
    deliver = RayLink._deliver

    def stalled(link):
        entered.set()
        assert opened.wait(20)
        return deliver(link)

    monkeypatch.setattr(RayLink, "_deliver", stalled)
    calls.clear()
    snapshots = []
    for _ in range(200):
        x += 1
        snapshots.append(x.fetch())
        assert entered.wait(20)
    opened.set()
    assert [each.result(20) for each in snapshots] == list(range(1, 201))
    assert 0 < calls.count("deliver") < 20


def test_dependent_ops_take_few_calls(spawn_on, calls):
    x = spawn_on("far").session().zeros(4)
    for _ in range(5000):
        x = x + 1
    assert x.get(60).tolist() == [5000] * 4
    assert 0 < len(calls) < 500


def test_an_idle_link_makes_no_calls(spawn_on, calls, eventually):
    spawn_on("far").session().ones(1).get(20)
    # The tensor's free comes first, and the poll that follows an answer.
    first_seen = functools.cache(lambda count: time.monotonic())
    eventually(lambda: first_seen(len(calls)) + 2.5 < time.monotonic())


def test_large_functions_results_and_errors_cross(spawn_on):
    session, table = spawn_on("far").session(), np.arange(100_000)
    assert np.array_equal(session.submit(lambda _: table + 1).result(20), table + 1)

    def fail(_):
        raise KeyError(table)

    assert np.array_equal(session.submit(fail).exception(20).args[0], table)
    with pytest.raises(ta.InvalidArgument, match="cannot be sent"):
        session.submit(lambda _: threading.Lock()).result(20)


@linux_only
def test_the_cluster_listens_on_loopback_alone(ray_cluster, spawn_on):
    worker = spawn_on("far").pid
    sockets = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (
                os.getsid(int(process.name)) == os.getsid(worker)
                or int(process.name) == os.getpid()
            ):
                for descriptor in (process / "fd").iterdir():
                    with contextlib.suppress(OSError):
                        sockets.add(os.readlink(descriptor))
    tables = [table.read_text() for table in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    hosts = {
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    }
    assert hosts
    # 127.0.0.1, the same in IPv6, and ::1.
    assert hosts <= {"0100007F", "0" * 16 + "FFFF00000100007F", "0" * 24 + "01000000"}
