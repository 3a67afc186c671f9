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
import itertools, json
import numpy as np
from tensact.testing.stress import actions, runner, timeline

np.ones(16 << 20, np.uint8)  # From now on, glibc takes arrays up to this size from its heap.
earlier = [np.ones(1 << 20, np.uint8) for _ in range({freed_mib})]
kept = earlier[::20] + earlier[-1:]
del earlier

run, samples = runner.Run(runner.Options(600, threads=1, {judged_by}=0)), itertools.count(1)

def leak_and_take_a_sample(*_):
    kept.extend(np.ones(1 << 20, np.uint8) for _ in range({leak_mib}))
    if next(samples) == 30:
        run._stop.set()
    return True

actions.ACTIONS = {{lambda p, x: None: 1}}
timeline.Timeline.is_due = leak_and_take_a_sample
print(json.dumps([fault["message"] for fault in run.watch()["faults"]]))
"""

FREEING_THREADS = """
import os, threading
import numpy as np
from tensact.testing.stress import leaks, runner

def allocate():
    together.wait(20)
    for _ in range(3):
        np.ones(2 << 20)
    together.wait(20)

assert runner.stress(runner.Options(seconds=0.01, threads=0, memory_ops={memory_ops}))["ok"]
before, together = leaks.private_bytes(os.getpid()), threading.Barrier(8)
threads = [threading.Thread(target=allocate) for _ in range(8)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
leaks.trim_heap()
print((leaks.private_bytes(os.getpid()) - before) >> 20)
"""


def printed_by(program, **values):
    command = [sys.executable, "-c", program.format(**values)]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    return json.loads(subprocess.check_output(command, env=env, timeout=90))


@pytest.mark.parametrize(("freed_mib", "judged_by"), [(0, "memory_seconds"), (200, "memory_ops")])
def test_steady_growth_is_caught_whatever_was_freed_before_the_run(freed_mib, judged_by):
    (message,) = printed_by(LEAKING_RUN, freed_mib=freed_mib, leak_mib=4, judged_by=judged_by)
    assert "the memory of the app grew steadily" in message


def test_the_same_run_without_its_leak_is_clean():
    assert printed_by(LEAKING_RUN, freed_mib=200, leak_mib=0, judged_by="memory_ops") == []


def test_after_a_long_run_threads_heaps_keep_no_freed_arrays():
    assert printed_by(FREEING_THREADS, memory_ops=0) < 8


def test_a_short_run_leaves_the_allocator_alone():
    assert printed_by(FREEING_THREADS, memory_ops=500_000) > 8
