"""Large payloads go through shared memory that stays mapped, within bounds."""

import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensact.actors.remote import segments

MIB = 1 << 20


@pytest.fixture(autouse=True)
def no_earlier_segments(watch, eventually):
    eventually(lambda: gc.collect() >= 0 and not watch.segments())


def test_segments_are_reused_and_stay_mapped(worker, far, watch, traffic):
    for value in range(30):
        assert (far.tensor(np.full(MIB, value, np.uint8)).get(20) == value).all()
    assert 0 < len(watch.segments()) < 10
    assert watch.segments(worker.pid) == watch.segments()
    assert traffic.inline_bytes == 0


def test_reuse_changes_no_snapshot_and_no_resident_tensor(far):
    tensors = [far.tensor(np.full(8 * MIB, value, np.uint8)) for value in range(4)]
    snapshots = [tensor.get(20) for tensor in tensors]
    for tensor in tensors:
        tensor += 10
    for value, tensor in enumerate(tensors):
        assert (tensor.get(20) == value + 10).all()
        assert (snapshots[value] == value).all()


def test_the_pool_grows_for_a_burst_then_bounds_its_idle_segments(
    worker, far, watch, stop, eventually, monkeypatch
):
    monkeypatch.setattr(segments, "MAX_IDLE_BYTES", 4 * MIB)
    stop(worker.pid)
    tensors = [far.tensor(np.full(MIB, value, np.uint8)) for value in range(20)]
    mapped = len(watch.segments())
    os.kill(worker.pid, signal.SIGCONT)
    assert mapped == 20
    assert [tensor[-1].item() for tensor in tensors] == list(range(20))
    for pid in ("self", worker.pid):
        eventually(lambda pid=pid: sum(watch.segments(pid).values()) == 4 * MIB)


def test_all_but_a_few_idle_segments_are_closed_after_a_while(
    worker, far, watch, stop, eventually, monkeypatch
):
    monkeypatch.setattr(segments, "IDLE_SECONDS", 0.3)
    stop(worker.pid)
    for _ in range(20):
        far.tensor(np.ones(MIB, np.uint8))
    os.kill(worker.pid, signal.SIGCONT)
    for pid in ("self", worker.pid):
        eventually(lambda pid=pid: len(watch.segments(pid)) == 4)
    eventually(lambda: sum("memfd:tensact" in each for each in watch.descriptors()) == 8)


@pytest.mark.parametrize(
    ("held", "at_most"), [("[]", 64), ("every[:-20]", 0), ("every[20:]", 0), ("every[:-60]", 30)]
)
def test_a_burst_leaves_the_app_its_descriptors(python, held, at_most):
    taken, is_right = python(f"""
        import contextlib, resource, signal

        def take_all():
            taken = []
            with contextlib.suppress(OSError):
                while True:
                    taken.append(os.dup(1))
            return taken

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with ta.Runtime() as rt:
            device = rt.spawn("cpu", placement="process")
            s, every = device.session(), take_all()
            freed = [os.close(each) for each in set(every) - set({held})]
            os.kill(device.pid, signal.SIGSTOP)
            tensors = [s.tensor(np.full(1 << 14, value)) for value in range(150)]
            print(len(freed) - len([os.close(each) for each in take_all()]))
            os.kill(device.pid, signal.SIGCONT)
            print(all((tensor.get(20) == value).all() for value, tensor in enumerate(tensors)))
    """)
    assert (int(taken) <= at_most, is_right) == (True, "True")


def test_a_full_pool_makes_room_for_another_size(monkeypatch):
    monkeypatch.setattr(segments, "MAX_SEGMENTS", 3)
    pool = segments.SegmentPool(lambda _: None)
    leased = [pool.lease(MIB) for _ in range(3)]
    assert pool.lease(2 * MIB) is None
    del leased[0]
    leased.append(pool.lease(2 * MIB))
    pool.trim()
    assert [len(segment) for segment in pool.segments] == [MIB, MIB, 2 * MIB]
    pool.close()


def test_threads_that_lease_and_trim_at_once_never_share_a_segment(monkeypatch):
    monkeypatch.setattr(segments, "MAX_IDLE_BYTES", 2 * MIB)
    pool = segments.SegmentPool(lambda _: None)

    def switch_at_each_line(frame, *_):
        if frame.f_code.co_filename == segments.__file__:
            os.stat(".")  # Releases the GIL.
            return switch_at_each_line
        return None

    def work(mark):
        sys.settrace(switch_at_each_line)
        try:
            for _ in range(300):
                if not mark:
                    pool.trim()
                elif (array := pool.lease(MIB)) is not None:
                    array[0] = mark
                    os.fstat(segments.segment_of(array).fileno())
                    assert array[0] == mark
                    del array
        finally:
            sys.settrace(None)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    pool.close()


def test_past_the_last_segment_the_socket_serves(
    worker, far, watch, stop, traffic, eventually, monkeypatch
):
    monkeypatch.setattr(segments, "MAX_SEGMENTS", 20)
    monkeypatch.setattr(segments, "IDLE_SECONDS", 600)
    count, size = segments.MAX_SEGMENTS + 30, segments.MIN_BYTES
    stop(worker.pid)
    tensors = [far.tensor(np.full(size, value, np.uint8)) for value in range(count)]
    snapshots = [tensor.fetch() for tensor in tensors]
    os.kill(worker.pid, signal.SIGCONT)
    assert all((each.result(20) == value).all() for value, each in enumerate(snapshots))
    eventually(lambda: len(watch.segments()) == segments.MAX_SEGMENTS)
    assert traffic.inline_bytes >= 30 * size


def test_resident_tensors_leave_segments_for_transfers(rt, far, traffic, monkeypatch):
    monkeypatch.setattr(segments, "MAX_SEGMENTS", 16)
    other, resident = rt.spawn("cpu", placement="process").session(), []
    for value in range(18):
        resident.append(far.tensor(np.full(8 * MIB, value, np.uint8)))
        far.sync(20)
    assert (resident[5].to(other).get(20) == 5).all()
    assert traffic.inline_bytes == 0


def test_many_resident_tensors_fit_the_usual_descriptor_limit(python):
    printed = python("""
        import resource
        from tensact.actors.remote import segments

        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        segments.KEEP_FROM_BYTES = size = segments.MIN_BYTES  # So that these count as large.
        with ta.Runtime() as rt:
            s = rt.spawn("cpu", placement="process").session()
            tensors = [s.tensor(np.full(size // 8, value)) for value in range(1100)]
            print(all((tensor.get(20) == value).all() for value, tensor in enumerate(tensors)))
            print(len(os.listdir("/proc/self/fd")) < 300)
    """)
    assert printed == ["True", "True"]


def test_a_python_that_was_built_without_memfd_create_still_shares_memory(watch, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    pool = segments.SegmentPool(lambda _: None)
    leased = pool.lease(MIB)
    assert list(watch.segments().values()) == [MIB]
    assert not os.get_inheritable(segments.segment_of(leased).fileno())
    pool.close()


@pytest.mark.parametrize(
    "lack", ["segments._find_memfd = lambda: None", "os.memfd_create = refuse"]
)
def test_everything_crosses_without_shared_memory(python, lack):
    printed = python(f"""
        from tensact.actors.remote import segments

        def refuse(*_):
            raise OSError(24, "Too many open files")

        {lack}
        with ta.Runtime() as rt:
            s, t = (rt.spawn("cpu", placement="process").session() for _ in range(2))
            data = np.arange(2_000_000.0)
            print(np.array_equal(s.tensor(data).to(t).get(20), data))
    """)
    assert printed == ["True"]


def test_no_segment_is_larger_than_memory():
    pool = segments.SegmentPool(lambda _: None)
    assert pool.lease(2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) is None
