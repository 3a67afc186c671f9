"""Runs a `Loop` as generated machine code: one call outside the GIL for each thread's part."""

import ctypes
import math
import struct
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensact.backends.cpu.generator import code_cache
from tensact.backends.cpu.generator.background import compile_later
from tensact.backends.cpu.generator.code_cache import address_of, code_for
from tensact.backends.cpu.generator.loop_rules import (
    JOINS,
    length_of,
    require_supported,
    total_dtype,
)
from tensact.backends.cpu.generator.loop_walk import cursors_of, plan_walk
from tensact.backends.cpu.slabs import outlasts_waking, slab_axis
from tensact.backends.loops.array_checks import ArrayLayout
from tensact.backends.loops.expression import Lookup, Loop, LoopCall, Reduce, Scalar
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import ops
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import KINDS, DType, HostArray
from tensact.tensors.errors import InvalidArgument, Unsupported
from tensact.tensors.spec import Shape

if TYPE_CHECKING:
    from tensact.backends.cpu.generator.machine_code import MachineCode

_MAX_LAUNCHES = 1024
# On so many elements, NumPy's passes and temporaries cost about as much as a compile.
WAITS_FROM = 1 << 21

_PACKED_AS = {"b": "q", "i": "q", "u": "Q", "f": "d", "c": "dd"}


class Launch:
    """What calls with the same loop, shape and strides have in common.

    The code takes 8-byte words: each cursor's start, each axis's length and strides, the tile, the
    number of terms, each `Lookup`'s table, and each `Scalar`'s value.
    """

    def __init__(self, loop: Loop, shape: Shape, layouts: tuple[ArrayLayout, ...]) -> None:
        require_supported(loop)
        self.form, self._axes, tile = plan_walk(loop, shape, layouts)
        self._cursors, self._size = cursors_of(loop), math.prod(shape)
        self._code: Callable[[], MachineCode | None] = lambda: None  # Weak, so it can be freed.
        self._terms = math.prod(length for length, _ in self._axes[self.form.kept :])
        self._geometry = [n for length, strides in self._axes for n in (length, *strides)]
        self._geometry += [tile, self._terms]
        self._tables = [step.array for step in loop.steps if isinstance(step, Lookup)]
        self._scalars = [(s.slot, s.dtype) for s in loop.steps if isinstance(s, Scalar)]
        self._result = [loop.reduction.array] if loop.reduction else []
        self._written = [store.array for store in loop.stores] + self._result
        words = len(self.form.paces) + len(self._geometry) + len(self._tables)
        numbers = "".join(_PACKED_AS[KINDS[dtype]] for _, dtype in self._scalars)
        self._pack = struct.Struct(f"={words}q{numbers}").pack
        lengths = tuple(length for length, _ in self._axes)
        self._cut = slab_axis(lengths, range(self.form.kept or len(lengths)))
        # A step takes about as long as moving one byte for each element.
        moved = sum(math.prod(own) * dtype.itemsize for own, _, dtype in layouts)
        self.is_split = outlasts_waking(moved + self._size * length_of(loop))

    def words(self, arrays: Sequence[Any], scalar: Callable[[int, DType], list[Any]]) -> list[Any]:
        """The words of one call for all of it, with whatever stands for its arrays and scalars."""
        cursors = [*(arrays[slot] for slot in self._cursors.arrays), *[0] * len(self._cursors.axes)]
        words = [*cursors, *(arrays[slot] for slot in self._result), *self._geometry]
        words += [arrays[slot] for slot in self._tables]
        return words + [word for each in self._scalars for word in scalar(*each)]

    def run(self, call: LoopCall, threads: ThreadPolicy) -> int | None:
        for slot in self._written:
            if not call.arrays[slot].flags.writeable:
                raise InvalidArgument(f"run_loop: array {slot} is read-only")
        if not self._size:
            return None
        code, loop = code_for(self.form, self._code()), call.loop
        self._code = weakref.ref(code)
        length = self._axes[self._cut].length
        each = self._size // length

        # `part` holds the arrays through `call`, so they live on if Ctrl-C interrupts the caller.
        def part(start: int, stop: int) -> tuple[int, Any] | None:
            first, last = start // each, stop // each
            return self._run_part(code, call, first, last) if first < last else None

        if self.is_split:
            parts = [outcome for outcome in threads.split(self._size, part) if outcome]
        else:
            parts = [self._run_part(code, call, 0, length)]
        if loop.reduction and not self.form.kept:
            totals = b"".join([total for _, total in parts])
            self._finish(loop.reduction, totals, call.arrays[loop.reduction.array])
        if not loop.checks:
            return None
        failed = min(check for check, _ in parts)
        return failed if failed < len(loop.checks) else None

    def _run_part(
        self, code: "MachineCode", call: LoopCall, first: int, last: int
    ) -> tuple[int, Any]:
        """The first check that failed, or else their number, and the part's running total."""
        arrays, reduction, total = call.arrays, call.loop.reduction, None
        words = [address_of(arrays[slot]) for slot in self._cursors.arrays]
        words += [0] * len(self._cursors.axes)
        if reduction and self.form.kept:
            words.append(address_of(arrays[reduction.array]))
        elif reduction:
            total = (ctypes.c_char * total_dtype(reduction).itemsize)()
            words.append(ctypes.addressof(total))
        if first:
            strides = self._axes[self._cut].strides
            words = [start + first * stride for start, stride in zip(words, strides, strict=True)]
        length_at = len(words) + self._cut * (len(words) + 1)
        words += self._geometry
        words[length_at] = last - first
        words += [address_of(arrays[slot]) for slot in self._tables]
        for slot, dtype in self._scalars:
            number: Any = call.scalars[slot]
            kind = KINDS[dtype]
            if kind == "c":
                words += [number.real, number.imag]
            else:
                words.append(number if kind == "f" else int(number))
        return code.function(self._pack(*words)), total

    def _finish(self, reduction: Reduce, packed: bytes, out: HostArray) -> None:
        totals = np.frombuffer(packed, total_dtype(reduction))
        if len(totals) > 1:
            join: np.ufunc = getattr(np, JOINS[reduction.op].name)
            totals = join.reduce(totals, dtype=totals.dtype, keepdims=True)
        if reduction.op is ops.MEAN:
            totals = totals / self._terms
        out[...] = (convert(totals, out.dtype) if out.itemsize == 2 else totals)[0]


launch_of = lru_cache(_MAX_LAUNCHES)(Launch)


def _launch_for(call: LoopCall) -> Launch:
    layouts = tuple([(array.shape, array.strides, array.dtype) for array in call.arrays])
    return launch_of(call.loop, call.shape, layouts)


def run_loop(call: LoopCall, threads: ThreadPolicy) -> int | None:
    return _launch_for(call).run(call, threads)


def run_if_ready(call: LoopCall, threads: ThreadPolicy) -> bool:
    """For a loop whose bits NumPy can give too. False if the caller should use NumPy this time."""
    launch = _launch_for(call)
    if math.prod(call.shape) < WAITS_FROM and launch.form not in code_cache.compiled:
        compile_later(partial(code_for, launch.form))
        return False
    launch.run(call, threads)
    return True


def compile_in_background(call: LoopCall) -> bool:
    """False if no such loop can be generated."""
    try:
        compile_later(partial(code_for, _launch_for(call).form))
    except Unsupported:
        return False
    return True


def has_compiled(call: LoopCall) -> bool:
    try:
        return _launch_for(call).form in code_cache.compiled
    except Unsupported:
        return False
