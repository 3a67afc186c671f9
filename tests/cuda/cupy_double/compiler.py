"""Compiles CUDA source for the host with g++, and keeps the objects on disk."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / ".pytest_cache" / "cupy_double"
HAS_COMPILER = shutil.which("g++") is not None
COMMON = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-U_FORTIFY_SOURCE", "-Wl,-Bsymbolic")
# Linking no library halves the time. The interpreter has the C library loaded already.
KERNEL = ("-O0", "-nostdlib", "-ffp-contract=off", "-fno-exceptions", "-fsanitize=alignment")
FAULTS = {1: "made a misaligned access", 2: "has a barrier that some threads do not reach"}

_running = threading.Lock()  # The fibres and shared arrays are static.


def _build(source, flags):
    target = CACHE / f"{hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:24]}.so"
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            built = Path(folder, target.name)
            command = ["g++", *COMMON, *flags, "-x", "c++", "-", "-o", built]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            if done.returncode:
                raise RuntimeError(f"g++ refused the kernel:\n{done.stderr}")
            os.replace(built, target)
    return ctypes.CDLL(str(target))


@functools.cache
def _fibres():
    return _build((HERE / "fibres.cpp").read_text(), ("-O1",))


class HostKernel:
    def __init__(self, code, name):
        source = f'{(HERE / "shim.h").read_text()}\n#line 1 "kernel"\n{code}\nSHIM_EXPORT({name})\n'
        self._library = _build(source, KERNEL)
        sizes = (ctypes.c_int * 256)()
        self.parameter_sizes = sizes[: self._library.shim_parameter_sizes(sizes)]
        self._state = ctypes.c_int.in_dll(self._library, "shim")
        self._run_grid = _fibres().run_grid

    def run(self, blocks, threads, values):
        """Gives what went wrong, if anything did."""
        parameters = (ctypes.c_char_p * len(values))(*values)
        state = ctypes.byref(self._state)
        with _running:
            fault = self._run_grid(self._library.shim_thread, state, parameters, blocks, threads)
        return FAULTS.get(fault)


load = functools.cache(HostKernel)
