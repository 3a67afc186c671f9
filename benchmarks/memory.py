"""Resident memory under a long run and under a flood. Linux only."""

import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import Figure, require

import tensact as ta

MIB = 1 << 20
BYTE_LIMIT = 64 * MIB


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / MIB


def _dropped_handles(device: ta.Device) -> Figure:
    session = device.session()
    total = one = session.ones(16)
    readings = []
    for _ in range(10):
        for _ in range(100_000):
            total = total + one
        session.sync()
        readings.append(resident_mib())
    require((total.get() == 1_000_001).all(), "the chain's total is wrong")
    work = "1 M ops with handles dropped: growth after the first 100,000"
    return Figure(
        work, f"{readings[-1]:.0f} MiB resident", readings[-1] - readings[0], "≤", 2, " MiB"
    )


def _flood(device: ta.Device) -> Figure:
    session = device.session(max_pending_bytes=BYTE_LIMIT)
    block, stall = np.ones(MIB // 8), threading.Event()

    def produce() -> None:
        for _ in range(1024):
            session.tensor(block)

    session.submit(lambda _: stall.wait(60))
    before = resident_mib()
    producer = threading.Thread(target=produce)
    producer.start()
    time.sleep(2)
    growth, was_blocked = resident_mib() - before, producer.is_alive()
    stall.set()
    producer.join()
    session.sync()
    require(was_blocked, "the producer was never held back")
    work = "1 GiB sent to a stalled session: growth against its 64 MiB limit"
    return Figure(work, f"{growth:.1f} MiB", growth * MIB / BYTE_LIMIT, "≤", 1.1)


def figures() -> Iterator[Figure]:
    with ta.Runtime() as rt:
        device = rt.spawn("cpu")
        yield _dropped_handles(device)
        yield _flood(device)
