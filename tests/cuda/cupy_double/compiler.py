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


# For a kernel's source, a source that holds it among others, and all their names.
_batches = {}


def compile_together(code, sources):
    """The first use of one of these sources, given by name, compiles `code`, which has them all."""
    batch = code, tuple(sources)
    _batches.update({(hash(source), name): batch for name, source in sources.items()})


@functools.cache
def _library(code, names):
    exports = "".join(f"SHIM_EXPORT({name})\n" for name in names)
    return _build(f'{(HERE / "shim.h").read_text()}\n#line 1 "kernel"\n{code}\n{exports}', KERNEL)


class HostKernel:
    def __init__(self, code, name):
        self._library = _library(*_batches.get((hash(code), name), (code, (name,))))
        sizes = (ctypes.c_int * 4096)()
        self.parameter_sizes = sizes[: self._library[f"{name}_parameter_sizes"](sizes)]
        self._state = ctypes.c_int.in_dll(self._library, "shim")
        self._thread = self._library[f"{name}_thread"]
        self._run_grid = _fibres().run_grid

    def run(self, blocks, threads, values):
        """Gives what went wrong, if anything did."""
        parameters = (ctypes.c_char_p * len(values))(*values)
        state = ctypes.byref(self._state)
        with _running:
            fault = self._run_grid(self._thread, state, parameters, blocks, threads)
        return FAULTS.get(fault)


load = functools.cache(HostKernel)
