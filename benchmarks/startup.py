"""From a new interpreter to a first result, beside one that only imports NumPy."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from harness import Figure, listing, medians

PROGRAMS = {
    "Tensact": """
import tensact as ta
with ta.Runtime() as rt:
    x = rt.spawn("cpu").session().ones(16)
    print((x + x).get().sum())
""",
    "NumPy": "import numpy as np; x = np.ones(16); print((x + x).sum())",
}


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as bytecode:
        # Both run from cached bytecode, as installed packages do; the warm-up round writes it.
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        contenders = {
            name: partial(subprocess.check_output, [sys.executable, "-c", code], env=environment)
            for name, code in PROGRAMS.items()
        }
        times = medians(contenders, lambda output: float(output) == 32, rounds=11)
    extra = times["Tensact"] - times["NumPy"]
    yield Figure(
        "Import, spawn, first result: time over NumPy's", listing(times), extra, "≤", 0.15, " s"
    )
