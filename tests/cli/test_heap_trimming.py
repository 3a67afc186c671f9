"""What the tester measures as a process's memory leaves out what has been freed."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import os, threading
import numpy as np
from tensact.testing import leaks, stress

def allocate():
    together.wait(20)
    for _ in range(3):
        np.ones(2 << 20)
    together.wait(20)

stress._LONG_RUN_SECONDS = 0
assert stress.stress(stress.Options(seconds=0.01, threads=0))["ok"]
before, together = leaks.private_bytes(os.getpid()), threading.Barrier(8)
threads = [threading.Thread(target=allocate) for _ in range(8)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
leaks.trim_heap()
print((leaks.private_bytes(os.getpid()) - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_after_a_long_run_threads_heaps_keep_no_freed_arrays():
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM], timeout=60)) < 8
