"""The process's compiled functions. llvmlite is imported only when the first is compiled."""

import ctypes
import itertools
import threading
from typing import TYPE_CHECKING, NamedTuple

from tensact.backends.cpu.generator.loop_walk import Form
from tensact.backends.system.forks import between_forks
from tensact.backends.system.interrupts import uninterrupted
from tensact.tensors.dtypes import DType, HostArray

if TYPE_CHECKING:
    from tensact.backends.cpu.generator.machine_code import MachineCode

# The process keeps the most recently used. Dropping one frees its code.
MAX_COMPILED_LOOPS = 256


class RowForm(NamedTuple):
    """A function of row_code.py, and all that its code depends on."""

    name: str
    dtype: DType
    lanes: int


# `compiled` is read without a lock. Changes take one, on a thread that Ctrl-C cannot reach.
compiled: dict[Form | RowForm, "MachineCode"] = {}
_compile_lock = threading.Lock()
_uses = itertools.count()


def address_of(array: HostArray) -> int:
    """`array.ctypes.data`, in a tenth of the time. NumPy's C ABI puts it first in the object."""
    return ctypes.c_ssize_t.from_address(id(array) + object.__basicsize__).value


def code_for(form: Form | RowForm, known: "MachineCode | None" = None) -> "MachineCode":
    """A caller that has the code already passes it as `known`, which saves hashing the form."""
    code = known or compiled.get(form) or uninterrupted(between_forks, _compile, form)
    code.last_use = next(_uses)
    return code


def _compile(form: Form | RowForm) -> "MachineCode":
    from tensact.backends.cpu.generator.loop_code import write_loop
    from tensact.backends.cpu.generator.machine_code import MachineCode
    from tensact.backends.cpu.generator.row_code import write_rows

    with _compile_lock:  # Sessions that want the same loop compile it once.
        if code := compiled.get(form):
            return code
        code = MachineCode(write_loop(form) if isinstance(form, Form) else write_rows(form))
        code.last_use = next(_uses)
        if len(compiled) >= MAX_COMPILED_LOOPS:
            del compiled[min(compiled.items(), key=lambda entry: entry[1].last_use)[0]]
        compiled[form] = code
    return code
