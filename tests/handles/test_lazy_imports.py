"""Heavy dependencies load on first need."""

import gc
import subprocess
import sys

PROGRAM = """
import sys, tensact as ta
HEAVY = {"asyncio", "cupy", "ml_dtypes", "llvmlite", "ray", "rich", "tensact.stats"}
HEAVY |= {"prometheus_client"}
with ta.Runtime() as rt:
    x = rt.spawn("cpu").session().ones(16)
    print((x + x).sum().item(), sorted(HEAVY & set(sys.modules)))
    print(x.astype("bfloat16").get().dtype, sorted(HEAVY & set(sys.modules)))
"""


def test_a_small_program_imports_only_what_it_uses():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True, timeout=60)
    assert printed.splitlines() == ["32.0 []", "bfloat16 ['ml_dtypes']"]


def test_a_worker_collects_garbage_once_it_has_started(rt):
    session = rt.spawn("cpu", placement="process").session()
    assert session.submit(lambda _: gc.isenabled()).result(20)
