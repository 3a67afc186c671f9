"""The process's compiled functions. llvmlite is imported only when the first is compiled."""

import ctypes
import itertools
import struct
import threading
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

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
    # That of rms_norm's weight, unless it is a number.
    weight: DType | None = None


class SparseForm(NamedTuple):
    """The same, for a function of sparse_code.py."""

    name: str
    dtype: DType
    index_dtype: DType
    lanes: int = 1


class TapeForm(NamedTuple):
    """A function of tape_code.py."""

    name: str


class ScanForm(NamedTuple):
    """A function of scan_code.py."""

    name: str
    dtype: DType


class NormalForm(NamedTuple):
    """The function of normal_code.py."""

    name: str


class CrewForm(NamedTuple):
    """A function of crew_code.py."""

    name: str


class ProductForm(NamedTuple):
    """A function of product_code.py. A bias or a scale with no dtype is a number."""

    x: DType
    weight: DType
    out: DType
    bias: DType | None
    scale: DType | None
    is_column_major: bool
    # Whether the first four rows of x leave the weights that they widen for the rest.
    keeps_widened: bool


class AttentionForm(NamedTuple):
    """A function of attention_code.py. Lengths with no dtype are a number."""

    q: DType
    k: DType
    v: DType
    out: DType
    lengths: DType | None
    features: int
    value_features: int
    # The queries in one item.
    rows: int
    looks_ahead: bool


class PickForm(NamedTuple):
    """A function of pick_code.py. An index with no dtype is a number."""

    indices: tuple[DType | None, ...]
    loops: int
    writes: bool


AnyForm: TypeAlias = (
    Form
    | RowForm
    | SparseForm
    | TapeForm
    | ScanForm
    | NormalForm
    | CrewForm
    | ProductForm
    | AttentionForm
    | PickForm
)

# `compiled` is read without a lock. Changes take one, on a thread that Ctrl-C cannot reach.
compiled: dict[AnyForm, "MachineCode"] = {}
_compile_lock = threading.Lock()
_uses = itertools.count()
# Indexed by an object's address in words, this gives the word that follows its header.
_PAST_HEADERS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


def address_of(array: HostArray) -> int:
    """`array.ctypes.data`, in a tenth of the time. NumPy's C ABI puts it first in the object."""
    return _PAST_HEADERS[id(array) >> 3]  # type: ignore[no-any-return]


def double_bits(number: float) -> int:
    """The word that passes a number to compiled code."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


def code_for(form: AnyForm, known: "MachineCode | None" = None) -> "MachineCode":
    """A caller that has the code already passes it as `known`, which saves hashing the form."""
    code = known or compiled.get(form) or uninterrupted(between_forks, _compile, form)
    code.last_use = next(_uses)
    return code


def _compile(form: AnyForm) -> "MachineCode":
    from tensact.backends.cpu.generator.machine_code import MachineCode

    with _compile_lock:  # Sessions that want the same loop compile it once.
        if code := compiled.get(form):
            return code
        code = MachineCode(_written(form))
        code.last_use = next(_uses)
        if len(compiled) >= MAX_COMPILED_LOOPS:
            del compiled[min(compiled.items(), key=lambda entry: entry[1].last_use)[0]]
        compiled[form] = code
    return code


def _written(form: AnyForm) -> Any:
    from tensact.backends.cpu.generator import (
        attention_code,
        crew_code,
        loop_code,
        normal_code,
        pick_code,
        product_code,
        row_code,
        scan_code,
        sparse_code,
        tape_code,
    )

    if isinstance(form, Form):
        return loop_code.write_loop(form)
    if isinstance(form, RowForm):
        return row_code.write_rows(form)
    if isinstance(form, SparseForm):
        return sparse_code.write_sparse(*form)
    if isinstance(form, ScanForm):
        return scan_code.write_scan(form)
    if isinstance(form, NormalForm):
        return normal_code.write_normals()
    if isinstance(form, CrewForm):
        return crew_code.write_crew_function(form.name)
    if isinstance(form, ProductForm):
        return product_code.write_product(form)
    if isinstance(form, AttentionForm):
        return attention_code.write_attention(form)
    if isinstance(form, PickForm):
        return pick_code.write_pick(form)
    return tape_code.write_tape_function(*form)
