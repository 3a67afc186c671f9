"""The CSR ops on the CPU, as generated code.

A small product never waits for the compiler. Until its code is ready it runs as the op's library
call, which gives the same bits.
"""

import ctypes
import math
import struct
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from tensact.backends.cpu.conversion import convert
from tensact.backends.cpu.generator.background import compile_later
from tensact.backends.cpu.generator.code_cache import SparseForm, address_of, code_for, compiled
from tensact.backends.cpu.library import NumpyLibrary
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.plan import OpFunction, Plan

# A product's work is its entries and rows, times the columns of x.
# Below this it keeps the GIL, because getting that back can take longer than the product.
_RELEASES_GIL_FROM = 1 << 15
_WAITS_FOR_COMPILER_FROM = 1 << 18
# A program that makes fewer small products of a form than this never compiles it.
_COMPILES_AFTER_CALLS = 8
# The running sums of so many columns fit the registers.
_TILE_BYTES, _MAX_LANES = 256, 32

_HOLDING_GIL = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)
_pack = struct.Struct("=10q").pack


_library_calls: Counter[SparseForm] = Counter()


def product_form(plan: Plan) -> SparseForm:
    dtype, width = dtypes.working_dtype(plan.dtype), math.prod(plan.result.shape[1:])
    most = min(max(width, 1), _MAX_LANES, _TILE_BYTES // dtype.itemsize)
    name = "transposed_product" if plan.attributes[1] else "product"
    return SparseForm(name, dtype, plan.inputs[1].dtype, 1 << most.bit_length() - 1)


def _note_library_call(form: SparseForm) -> None:
    _library_calls[form] += 1
    if _library_calls[form] % _COMPILES_AFTER_CALLS == 0:
        compile_later(partial(code_for, form))


def _compact(
    arrays: tuple[HostArray, ...], wanted: tuple[DType, ...], threads: ThreadPolicy
) -> tuple[HostArray, ...]:
    return tuple(
        x if x.dtype == dtype and x.flags.c_contiguous else convert(x, dtype, threads)
        for x, dtype in zip(arrays, wanted, strict=True)
    )


class _Product:
    def __init__(self, plan: Plan, threads: ThreadPolicy) -> None:
        self._plan, self._threads, self._form = plan, threads, product_form(plan)
        data, indices, indptr, _ = plan.inputs
        self._rows, width = indptr.size - 1, math.prod(plan.result.shape[1:])
        self._sizes = data.size, plan.attributes[0], width
        self._work = (data.size + self._rows) * width
        self._dtypes = self._form.dtype, indices.dtype, indices.dtype, self._form.dtype
        self._needs_conversion = self._dtypes != tuple(spec.dtype for spec in plan.inputs)
        self._is_transposed = plan.attributes[1]
        self._new = np.zeros if self._is_transposed else np.empty
        self._library_call = NumpyLibrary(threads, plan.result.size).bind(plan)
        self._function: Callable[[bytes], int] | None = None

    def run(self, *operands: HostArray) -> HostArray:
        if self._function is None and not self._load_code():
            _note_library_call(self._form)
            return self._library_call(*operands)  # type: ignore[no-any-return]
        data, indices, indptr, x = operands
        if self._needs_conversion or not (
            x.flags.c_contiguous
            and data.flags.c_contiguous
            and indices.flags.c_contiguous
            and indptr.flags.c_contiguous
        ):
            operands = _compact(operands, self._dtypes, self._threads)
        if self._work < _WAITS_FOR_COMPILER_FROM:
            result = self._over_rows(operands, 0, self._rows)
        elif self._is_transposed:
            result = self._split_transposed(operands)
        else:
            result = self._split(operands)
        dtype = self._plan.dtype
        return result if dtype == self._form.dtype else convert(result, dtype, self._threads)

    def _load_code(self) -> bool:
        if self._work < _WAITS_FOR_COMPILER_FROM and self._form not in compiled:
            return False
        self._code = code_for(self._form)  # Its function is valid only while this is held.
        function = self._code.function
        is_brief = self._work < _RELEASES_GIL_FROM
        self._function = ctypes.cast(function, _HOLDING_GIL) if is_brief else function
        return True

    def _over_rows(
        self, operands: tuple[HostArray, ...], first: int, last: int, out: HostArray | None = None
    ) -> HostArray:
        assert self._function is not None
        if out is None:
            out = self._new(self._plan.result.shape, self._form.dtype)
        self._function(
            _pack(*map(address_of, operands), address_of(out), *self._sizes, first, last)
        )
        return out

    def _row_at(self, indptr: HostArray, done: int, whole: int) -> int:
        """The row before which that share of the work lies. Rows may differ widely in length."""
        if done in (0, whole):
            return self._rows if done else 0
        wanted = done * (self._sizes[0] + self._rows) // whole
        return bisect_left(range(self._rows), wanted, key=lambda row: int(indptr[row]) + row)

    def _split(self, operands: tuple[HostArray, ...]) -> HostArray:
        result = np.empty(self._plan.result.shape, self._form.dtype)

        # `part` holds the arrays, so they live on if Ctrl-C interrupts the caller.
        def part(start: int, stop: int) -> None:
            first, last = (self._row_at(operands[2], at, self._work) for at in (start, stop))
            self._over_rows(operands, first, last, result)

        self._threads.split(self._work, part)
        return result

    def _split_transposed(self, operands: tuple[HostArray, ...]) -> HostArray:
        """Each part has a result of its own, so it must hold enough entries to pay for that."""
        count, columns, _ = self._sizes
        pieces = max(1, count // (4 * columns))

        def part(start: int, stop: int) -> HostArray | None:
            shares = [at * pieces // self._work for at in (start, stop)]
            if shares[0] == shares[1]:
                return None
            first, last = (self._row_at(operands[2], share, pieces) for share in shares)
            return self._over_rows(operands, first, last)

        total, *others = (x for x in self._threads.split(self._work, part) if x is not None)
        for other in others:
            total += other
        return total


def _bind_product(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    if not plan.result.size:
        return lambda *operands: np.empty(plan.result.shape, plan.dtype)
    return _Product(plan, threads).run


def _bind_to_dense(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    (data, indices, indptr), (columns, diagonal) = plan.inputs, plan.attributes
    if data.size < _WAITS_FOR_COMPILER_FROM or not plan.result.size:
        return NumpyLibrary(threads, plan.result.size).bind(plan)
    dtype = dtypes.working_dtype(plan.dtype)
    form = SparseForm("whole" if diagonal is None else "diagonal", dtype, indices.dtype)
    first = max(0, -(diagonal or 0))
    sizes = data.size, columns, diagonal or 0, first, first + plan.result.shape[0]

    def to_dense(*operands: HostArray) -> HostArray:
        operands = _compact(operands, (dtype, indices.dtype, indptr.dtype), threads)
        out = np.zeros(plan.result.shape, dtype)
        code = code_for(form)
        code.function(_pack(*map(address_of, operands), 0, address_of(out), *sizes))
        return out if dtype == plan.dtype else convert(out, plan.dtype, threads)

    return to_dense


BINDERS = {ops.CSR_MATMUL: _bind_product, ops.CSR_TO_DENSE: _bind_to_dense}
