"""The tester's measure of a process's memory counts what is held, and not what has been freed.

Each test has a process of its own, since a heap remembers all that ran before.
"""

import json
import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

# The leak and the run's end follow the samples, so the machine's speed does not matter.
LEAKING_RUN = """
import itertools, json, mmap
import numpy as np
from tensact.testing.stress import actions, runner, timeline

np.ones(16 << 20, np.uint8)  # From now on, glibc takes arrays up to this size from its heap.
earlier = [np.ones(1 << 20, np.uint8) for _ in range({freed_mib})]
kept = earlier[::20] + earlier[-1:]
del earlier

run, samples = runner.Run(runner.Options(600, threads=1, {judged_by}=0)), itertools.count(1)

def leak_and_take_a_sample(*_):
    kept.extend({leak} for _ in range({leak_mib}))
    if next(samples) == 30:
        run._stop.set()
    return True

actions.ACTIONS = {{lambda p, x: None: 1}}
timeline.Timeline.is_due = leak_and_take_a_sample
print(json.dumps([fault["message"] for fault in run.watch()["faults"]]))
"""

# Threads free all but a few of their objects, which keep the pages of the rest resident.
SCATTERING_THREADS = """
import os, threading
import numpy as np
from tensact.testing.stress.memory_measure import held_bytes, private_bytes

def scatter():
    for _ in range(2):  # The second is in the heap, which its advice on huge pages splits.
        np.ones(12 << 20, np.uint8)
    kept.append([bytes(600) + b"x" for _ in range(40_000)][::6])

kept, before = [], (held_bytes(), private_bytes(os.getpid()))
threads = [threading.Thread(target=scatter) for _ in range(3)]
for thread in threads:
    thread.start()
scatter()
for thread in threads:
    thread.join()
after = held_bytes(), private_bytes(os.getpid())
print([(now - then) >> 20 for then, now in zip(before, after)])
"""
ON_THE_HEAP = "np.ones(1 << 20, np.uint8)"
MAPPED = "np.frombuffer(mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE), np.uint8).__iadd__(1)"


def printed_by(program, **values):
    command = [sys.executable, "-c", program.format(**values)]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    return json.loads(subprocess.check_output(command, env=env, timeout=90))


@pytest.mark.parametrize(
    ("freed_mib", "judged_by", "leak"),
    [
        (0, "memory_seconds", ON_THE_HEAP),
        (200, "memory_ops", ON_THE_HEAP),
        (0, "memory_ops", MAPPED),
    ],
)
def test_steady_growth_is_caught_whatever_was_freed_before_the_run(freed_mib, judged_by, leak):
    values = {"freed_mib": freed_mib, "leak_mib": 4, "judged_by": judged_by, "leak": leak}
    (message,) = printed_by(LEAKING_RUN, **values)
    assert "the memory of the app grew steadily" in message


def test_the_same_run_without_its_leak_is_clean():
    assert printed_by(LEAKING_RUN, freed_mib=200, leak_mib=0, judged_by="memory_ops", leak=0) == []


def test_freed_memory_between_live_objects_does_not_count():
    held_mib, resident_mib = printed_by(SCATTERING_THREADS)
    assert 14 <= held_mib <= 22  # 26,668 objects of about 650 bytes.
    assert resident_mib > 60
