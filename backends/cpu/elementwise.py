"""The elementwise and analytic ops on NumPy arrays. Every new result is compact."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from typing import Any, TypeAlias

import numpy as np

from tensact.backends.cpu.conversion import COMPILED_FROM, convert, convert_into
from tensact.backends.cpu.single_loops import is_same_view
from tensact.backends.cpu.slabs import outlasts_waking, over_slabs, slab_axis
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import dtypes, ops
from tensact.tensors.aliasing import COPIED_UP_TO, KEEPS_GIL_UP_TO, needs_copy_before
from tensact.tensors.dtypes import KINDS, NAMES, DType, HostArray
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.spec import Spec

# Called like a ufunc: the inputs, then `out`, which it returns. `out` may be one of the inputs.
Formula: TypeAlias = Callable[..., Any]

# From this many elements, the `_long_` formulas win, though they take longer to start.
_LONG = 1 << 12
_ARRAY = np.ndarray
# NumPy deprecates their positional `out`.
_NAME_OUT = (ops.MAXIMUM, ops.MINIMUM)


def _copy(x: HostArray, out: HostArray) -> HostArray:
    out[...] = x
    return out


def _real(x: HostArray, out: HostArray) -> HostArray:
    return _copy(x.real, out)


def _imag(x: HostArray, out: HostArray) -> HostArray:
    return _copy(x.imag, out)


def _rsqrt(x: HostArray, out: HostArray) -> Any:
    return np.divide(1, np.sqrt(x, out), out)


def _complex_log1p(z: HostArray, out: HostArray) -> HostArray:
    """NumPy's own adds the 1 first, which loses a small real part."""
    x, y = z.real, z.imag
    near, far = 0.5 * np.log1p(x * (2 + x) + y * y), np.log(np.hypot(1 + x, y))
    out.real, out.imag = np.where(np.abs(z) < 0.5, near, far), np.arctan2(y, 1 + x)
    return out


def _signed_pow(base: HostArray, exponent: HostArray, out: HostArray) -> Any:
    negative = exponent < 0  # NumPy refuses these.
    if not np.count_nonzero(negative):
        return np.power(base, exponent, out)
    survives = ~negative | (np.abs(base) == 1)
    return np.multiply(np.power(base, np.where(negative, exponent & 1, exponent)), survives, out)


def _real_pow(base: HostArray, exponent: HostArray, out: HostArray) -> Any:
    # NumPy takes a repeated 0.5 for a square root, which differs from pow at -0 and -infinity.
    if exponent.ndim == 0 and float(exponent) != 0.5:
        return np.power(base, exponent, out)
    if exponent.size == out.size > 1 and all(exponent.strides):
        return np.power(base, exponent, out)
    differs = (base == 0) | (base == -np.inf)
    if np.count_nonzero(differs):
        base = np.where(differs & (exponent == 0.5), np.abs(base), base)
    return np.power(base, exponent, out)


def _complex_pow(base: HostArray, exponent: HostArray, out: HostArray) -> Any:
    # The logarithm's error is multiplied by the exponent, so single precision is too little.
    return np.power(base, exponent, out, dtype=np.complex128)


def _short_clip(x: HostArray, low: HostArray, high: HostArray, out: HostArray) -> Any:
    return np.minimum(np.maximum(x, low), high, out=out)


def _long_clip(x: HostArray, low: HostArray, high: HostArray, out: HostArray) -> Any:
    return x.clip(low, high, out)


def _short_where(condition: HostArray, x: HostArray, y: HostArray, out: HostArray) -> HostArray:
    return _copy(np.where(condition, x, y), out)


def _long_where(condition: HostArray, x: HostArray, y: HostArray, out: HostArray) -> HostArray:
    """y ^ (x ^ y) * condition on the bits. np.where branches, and so stalls on an uneven mask."""
    bits = f"u{out.itemsize}"
    x, y, target = x.view(bits), y.view(bits), out.view(bits)
    is_read_later = np.may_share_memory(out, y) or np.may_share_memory(out, condition)
    scratch = np.empty_like(target) if is_read_later else target
    difference = np.bitwise_xor(x, y, scratch if max(x.size, y.size) == out.size else None)
    np.bitwise_xor(np.multiply(difference, condition, scratch), y, target)
    return out


_POWERS: dict[str, Formula] = {"i": _signed_pow, "u": np.power, "f": _real_pow, "c": _complex_pow}
_FOR_EVERY_KIND: dict[ops.Op, Formula] = {ops.REAL: _real, ops.IMAG: _imag, ops.RSQRT: _rsqrt}


def _formula(plan: Plan) -> Formula:
    op, kind, is_long = plan.op, KINDS[plan.dtype], plan.result.size >= _LONG
    if op is ops.POW:
        return _POWERS[kind]
    if op is ops.CONJ:
        return np.conjugate if kind == "c" else _copy
    if op is ops.LOG1P:
        return _complex_log1p if kind == "c" else np.log1p
    if op is ops.CLIP:
        # NumPy's one-pass loop is vectorised only for bounds of one element.
        has_plain_bounds = plan.inputs[1].size == plan.inputs[2].size == 1
        is_large = plan.result.size >= COMPILED_FROM
        return _long_clip if is_large or (is_long and has_plain_bounds) else _short_clip
    if op is ops.WHERE:
        return _long_where if is_long and plan.dtype.itemsize <= 8 else _short_where
    return _FOR_EVERY_KIND[op] if op.ufunc is None else getattr(np, op.ufunc)


def _working_dtype(plan: Plan) -> DType:
    """16-bit floats are computed in float32, for which NumPy also releases the GIL."""
    if plan.op is ops.WHERE:
        return plan.dtype
    is_small = plan.result.size < COMPILED_FROM
    if is_small and plan.op.is_exact:
        return plan.dtype
    return dtypes.working_dtype(plan.dtype)


def _apart(x: Any, out: HostArray) -> Any:
    """`x`, or a copy if writing `out` could change an element of it that is yet to be read."""
    if x is out or type(x) is not np.ndarray or not needs_copy_before(x, out):
        return x
    return x if x.size > KEEPS_GIL_UP_TO and is_same_view(x, out) else x.copy()


def _loader(spec: Spec, dtype: DType, threads: ThreadPolicy) -> Callable[[Any], HostArray]:
    if spec.is_number:
        return lambda number: np.array(number, dtype)
    if spec.dtype == dtype:
        return np.asarray
    if spec.size < COMPILED_FROM:  # Promotion never narrows, so NumPy's cast is the right one.
        return lambda x: x.astype(dtype)
    return partial(convert, dtype=dtype, threads=threads)


def _gains_from_threads(plan: Plan) -> bool:
    if plan.op.is_costly or KINDS[plan.dtype] == "c":
        return True
    return outlasts_waking(sum(x.nbytes for x in (*plan.inputs, plan.result)))


def in_slabs(formula: Formula, plan: Plan, threads: ThreadPolicy) -> Formula:
    shape, size = plan.result.shape, plan.result.size
    axis = slab_axis(shape, range(len(shape)))
    from_end = axis - len(shape)

    def cut(x: HostArray, slab: tuple[slice, ...]) -> HostArray:
        is_broadcast = np.ndim(x) < -from_end or x.shape[from_end] == 1
        return x if is_broadcast else x[slab[len(shape) - x.ndim :]]

    def split(*arrays: HostArray) -> HostArray:
        over_slabs(
            threads, size, shape, axis, lambda slab: formula(*[cut(x, slab) for x in arrays])
        )
        return arrays[-1]

    return split


def _bind_direct(formula: Formula, plan: Plan) -> OpFunction:
    """For operands that the formula takes as they are. This is the path of most small ops."""
    shape, dtype, empty = plan.result.shape, plan.result.dtype, np.empty
    if len(plan.inputs) == 1:
        if plan.has_out:
            return lambda x, out: formula(_apart(x, out), out)
        return lambda x: formula(x, empty(shape, dtype))
    if not plan.has_out:
        return lambda x, y: formula(x, y, empty(shape, dtype))

    def into_out(x: Any, y: Any, out: HostArray) -> None:
        # Arrays that own their memory cannot partly overlap, which saves two calls of `_apart`.
        if out.base is getattr(x, "base", None) is getattr(y, "base", None) is None:
            formula(x, y, out)
        else:
            formula(x if x is out else _apart(x, out), _apart(y, out), out)

    def into_short_out(x: Any, y: Any, out: HostArray) -> None:
        x = x if x is out or type(x) is not _ARRAY else x.copy()
        formula(x, y if type(y) is not _ARRAY else y.copy(), out)

    return into_short_out if plan.result.size <= COPIED_UP_TO else into_out


def _bind_bare(ufunc: np.ufunc, plan: Plan) -> OpFunction:
    """Lets NumPy make the result, which is quicker. Only `order` keeps a matrix row-major."""
    is_vector = len(plan.result.shape) == 1
    if ufunc.nin == 1:
        return ufunc if is_vector else lambda x: ufunc(x, order="C")
    if not any(spec.is_number for spec in plan.inputs):
        return ufunc if is_vector else lambda x, y: ufunc(x, y, order="C")
    number = np.empty((), plan.dtype)  # NumPy takes longer to convert a number than to add it.

    def number_first(x: Any, y: HostArray) -> Any:
        number[()] = x
        return ufunc(number, y) if is_vector else ufunc(number, y, order="C")

    def number_last(x: HostArray, y: Any) -> Any:
        number[()] = y
        return ufunc(x, number) if is_vector else ufunc(x, number, order="C")

    return number_first if plan.inputs[0].is_number else number_last


# Each use of `np.` is slow, and so is the search for `__array_function__`.
_asarray = np.asarray
_where: OpFunction = inspect.unwrap(np.where)


def _bind_bare_where(plan: Plan) -> OpFunction:
    if len(plan.result.shape) == 1:
        return _where
    return lambda condition, x, y: _asarray(_where(condition, x, y), order="C")


def _out_by_keyword(ufunc: Formula) -> Formula:
    return lambda x, y, out, **options: ufunc(x, y, out=out, **options)


def _are_as_wanted(inputs: Sequence[Spec], dtype: DType, takes_numbers: bool) -> bool:
    """Whether there is an array, every array has `dtype`, and any number can be left to NumPy."""
    has_array = False
    for x in inputs:
        if not x.is_number:
            has_array = True
            if x.dtype != dtype:
                return False
        # NumPy gives a Python number the arrays' dtype, but ml_dtypes widens for one.
        elif not takes_numbers or NAMES[dtype] in dtypes.FROM_ML_DTYPES:
            return False
    return has_array


def _bind_small(plan: Plan, formula: Formula) -> OpFunction | None:
    """For a plan that is computed in its own dtype. None if an operand must be converted."""
    if plan.op is ops.WHERE:
        is_bare = formula is _short_where and not plan.has_out
        takes_them = is_bare and _are_as_wanted(plan.inputs[1:], plan.dtype, True)
        return _bind_bare_where(plan) if takes_them else None
    is_ufunc = type(formula) is np.ufunc
    if len(plan.inputs) > 2 or not _are_as_wanted(plan.inputs, plan.dtype, is_ufunc):
        return None
    if type(formula) is np.ufunc and plan.result.shape and not plan.has_out:
        return _bind_bare(formula, plan)
    return _bind_direct(_out_by_keyword(formula) if plan.op in _NAME_OUT else formula, plan)


def bind(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    formula, working = _formula(plan), _working_dtype(plan)
    is_large = plan.result.size >= COMPILED_FROM
    if not is_large and working == plan.dtype and (small := _bind_small(plan, formula)):
        return small
    shape, dtype, has_out = plan.result.shape, plan.result.dtype, plan.has_out
    computed = working if dtype == plan.dtype else dtype
    is_ufunc = isinstance(formula, np.ufunc)
    wanted = [working] * len(plan.inputs)
    if plan.op is ops.WHERE:
        wanted[0] = dtypes.BOOL
    if plan.op in _NAME_OUT:
        formula = _out_by_keyword(formula)
    if is_large and is_ufunc:  # A ufunc casts in small buffers, which saves a full-size temporary.
        formula = partial(formula, signature=(*wanted, computed), casting="unsafe")
        wanted = [
            working if x.is_number or NAMES[x.dtype] in dtypes.HALVES else x.dtype
            for x in plan.inputs
        ]
    if is_large and threads.threads > 1 and _gains_from_threads(plan):
        formula = in_slabs(formula, plan, threads)
    loaders = [_loader(x, to, threads) for x, to in zip(plan.inputs, wanted, strict=True)]
    narrow: Formula = partial(convert_into, threads=threads) if is_large else _copy

    def kernel(*operands: Any) -> HostArray:
        inputs = map(call, loaders, operands)
        out: HostArray = operands[-1] if has_out else np.empty(shape, dtype)
        if computed != dtype:
            narrow(formula(*inputs, np.empty(shape, computed)), out)
        elif has_out:
            formula(*[_apart(x, out) for x in inputs], out)
        else:
            formula(*inputs, out)
        return out

    return kernel
