"""CuPy's array functions and methods, computed by NumPy in the current stream's order.

A call first runs on placeholders, which shows the shapes of its results and which of them are
views. The real work is then queued like a kernel. What the installed CuPy would refuse is refused:
a name, keyword or ufunc dtype that it lacks, and a NumPy array as an operand.
"""

import functools
import inspect
import operator
from importlib.util import find_spec

import numpy as np

from cupy_double.launching import launch

if find_spec("cupy"):
    import cupy as real
    from cupy_calls import signature
else:
    real = None  # Only Linux has it. Elsewhere the double takes whatever NumPy does.

# These read values on the host. So do those whose docstring in CuPy warns of it.
WAITING = {"argwhere", "flatnonzero", "nonzero", "unique", "unravel_index", "item", "tolist"}
WAITING |= {"__bool__", "__int__", "__float__", "__complex__"}
WAITING |= {"unique_all", "unique_counts", "unique_inverse", "unique_values", "polyfit", "lstsq"}
WAITING |= {"compress", "delete", "extract", "setdiff1d", "trim_zeros", "union1d"}
# These look at no element.
ABOUT_ARRAYS = {"can_cast", "iscomplexobj", "may_share_memory", "ndim", "result_type", "shape"}
TAKE_HOST_ARRAYS = {"array", "take", "__getitem__", "__setitem__"}
FACTORIZATIONS = {"cholesky", "eig", "eigvals", "inv", "solve"}
# How many leading arguments CuPy takes only as its own arrays.
DEVICE_ARGUMENTS = {"choose": 2, "convolve": 2, "correlate": 2, "digitize": 2, "interp": 3}
DEVICE_ARGUMENTS |= {"isin": 2, "lexsort": 1, "polyval": 1, "searchsorted": 2, "solve": 2}
# The ufunc behind each operator. The first group also has reflected and in-place forms.
ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}
ARITHMETIC |= {"floordiv": "floor_divide", "mod": "remainder", "pow": "power"}
ARITHMETIC |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
ARITHMETIC |= {"lshift": "left_shift", "rshift": "right_shift"}
OTHERS = {"eq": "equal", "ne": "not_equal", "lt": "less", "gt": "greater", "le": "less_equal"}
OTHERS |= {"ge": "greater_equal", "neg": "negative", "abs": "absolute", "invert": "invert"}


def member(machine, path, name):
    """What `cupy.<path>.<name>` is on the double."""
    path = (*path, name)
    if path == ("fft", "config"):
        return machine.settings.fft_config
    theirs = real and functools.reduce(getattr, path, real)
    ours = functools.reduce(getattr, path, np)
    if inspect.ismodule(ours):
        return _Module(machine, path)
    if inspect.isclass(ours) or not callable(ours):
        return ours
    return Function(machine, name, ours, theirs)


class _Module:
    def __init__(self, machine, path):
        self._member = functools.partial(member, machine, path)

    def __getattr__(self, name):
        return self._member(name)


class Function:
    """A ufunc has no methods here, so that nothing relies on CuPy's: see ufunc_methods.py."""

    def __init__(self, machine, name, ours, theirs):
        self._machine, self._name, self._ours, self._theirs = machine, name, ours, theirs

    def __call__(self, *args, **kwargs):
        if self._theirs:
            _require_accepted(self._theirs, args, kwargs)
        function = self._ours
        _require_arrays(self._name, args)
        if "fft" in self._name and not self._name.endswith(("freq", "shift")):
            plans, key = self._machine.settings.fft_plans, (self._name, args[0].shape)
            plans[key] = plans.get(key) or self._machine.cupy.cuda.alloc(args[0].nbytes)
        if self._name in FACTORIZATIONS:
            raises = self._machine.settings.linalg == "raise"
            function = functools.partial(_factorized, function, raises)
            return call(self._machine, self._name, function, args, kwargs, waits=raises)
        if isinstance(function, np.ufunc):
            if len(args) > function.nin:
                *args, kwargs["out"] = args
            function = functools.partial(_flushing, function)
        elif self._name in ("cumsum", "cumprod", "sum", "prod"):
            function = functools.partial(_flushing, function)
        waits = "synchronize" in (self._theirs.__doc__ or "")
        if self._name == "ix_" or (self._name == "where" and len(args) == 3):
            waits = False  # Only their forms that look for true elements do.
        return call(self._machine, self._name, function, args, kwargs, waits)


def _require_arrays(name, args):
    for x in args[: DEVICE_ARGUMENTS.get(name, 0)]:
        if not isinstance(x, NumpyMethods):
            raise AttributeError(f"{name}: {type(x).__name__!r} object has no attribute 'ndim'")
    if name == "solve" and args[1].ndim > 1 and args[0].shape[:-1] != args[1].shape[:-1]:
        raise ValueError("a must have (..., M, M) shape and b must have (..., M, K)")
    if name == "interp" and not args[0].flags.c_contiguous:
        raise NotImplementedError("Non-C-contiguous x is currently not supported")


def _factorized(function, raises, *args, **kwargs):
    """A failure gives NaN unless `cupyx.errstate` says otherwise. Eigenvalues are complex."""
    try:
        outcome = function(*args, **kwargs)
    except np.linalg.LinAlgError:
        if raises:
            raise
        return np.full_like(args[-1], np.nan)
    if function in (np.linalg.eig, np.linalg.eigvals):
        return _replaced(outcome, np.ndarray, lambda x: x + 0j)
    return outcome


def _require_accepted(theirs, args, kwargs):
    if not isinstance(theirs, real.ufunc):
        _signature(theirs).bind(*args, **kwargs)
        return
    if unknown := kwargs.keys() - {"out", "dtype", "casting"}:
        raise TypeError(f"Wrong arguments {unknown}")
    given = [x.dtype for x in args[: theirs.nin] if hasattr(x, "dtype")]
    loops = [loop.partition("->")[0] for loop in theirs.types if "E" not in loop]  # bfloat16
    if not any(all(any(np.can_cast(x, y) for y in loop) for x in given) for loop in loops):
        raise TypeError(f"Wrong type ({given}) of arguments for {theirs.name}")


@functools.cache
def _signature(theirs):
    try:
        return signature(theirs)
    except ValueError:  # Compiled without one.
        return inspect.signature(lambda *args, **kwargs: 0)


def _flushing(function, *args, **kwargs):
    """CuPy compiles with -ftz=true."""

    def flushed(x):
        if isinstance(x, np.ndarray) and x.dtype == np.float32:
            return np.where(np.abs(x) < np.finfo(x.dtype).tiny, x * 0, x)
        return x

    return function(*map(flushed, args), **kwargs)


def _replaced(tree, kind, replace):
    """`tree`, with each `kind` among its nested lists, tuples and dicts replaced."""
    if isinstance(tree, kind):
        return replace(tree)
    if isinstance(tree, dict):
        return {key: _replaced(value, kind, replace) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        parts = [_replaced(value, kind, replace) for value in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    return tree


def _leaves(tree, kind):
    found = []
    _replaced(tree, kind, found.append)
    return found


def _placeholder(array, name):
    """Zeros under the array's own strides. A factorization gets identity matrices."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    ends = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    before, after = -sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
    memory = np.zeros(before + after + array.itemsize, np.uint8)
    zeros = np.ndarray(array.shape, array.dtype, memory, before, array.strides)
    if hasattr(np.linalg, name) and not hasattr(np, name) and array.ndim > 1:
        return zeros + np.eye(*array.shape[-2:], dtype=array.dtype)
    return zeros


def call(machine, name, function, args, kwargs, waits=False):
    """NumPy's `function`, on device arrays."""
    if name not in TAKE_HOST_ARRAYS and _leaves((args, kwargs), np.ndarray):
        raise TypeError(f"{name}: Unsupported type <class 'numpy.ndarray'>")
    arrays = _leaves((args, kwargs), NumpyMethods)
    late_args, late_kwargs = _replaced((args, kwargs), NumpyMethods, lambda x: x._view())
    if name in ABOUT_ARRAYS:
        return function(*late_args, **late_kwargs)
    waits = waits or name in WAITING
    if waits:
        machine.cupy.cuda.get_current_stream().synchronize()
    stand_ins = {id(x): x._view().copy() if waits else _placeholder(x, name) for x in arrays}
    args, kwargs = _replaced((args, kwargs), NumpyMethods, lambda x: stand_ins[id(x)])
    with np.errstate(all="ignore"):
        outcome = function(*args, **kwargs)
    targets = []  # For each result, the memory that the queued work fills, or None for a view.

    def on_device(value):
        for array in arrays:
            stand_in = stand_ins[id(array)]
            if value is stand_in or np.may_share_memory(value, stand_in):
                targets.append(None)
                return array if value is stand_in else _view_of(array, stand_in, value, name)
        value = np.empty_like(value)  # In the order that NumPy chose, which need not be C's.
        made = machine.cupy.ndarray(value.shape, value.dtype)
        made.strides = value.strides if value.size else made.strides
        targets.append(made._view())
        return made

    def run():
        try:
            with np.errstate(all="ignore"):
                values = _leaves(function(*late_args, **late_kwargs), np.ndarray | np.generic)
            for target, value in zip(targets, values, strict=True):
                if target is not None:
                    np.copyto(target, value, "no")
        except Exception as error:  # CuPy would have gone on, with an index wrapped, say.
            return f"failed in NumPy: {error!r}"
        return None

    results = _replaced(outcome, np.ndarray | np.generic, on_device)
    writes = outcome is None or kwargs.get("out") is not None
    if writes or any(target is not None for target in targets):
        used = [*arrays, *_leaves(results, NumpyMethods)]
        launch(machine, name, run, [x.data.ptr for x in used if x.size])
    return results


def _view_of(array, stand_in, value, name):
    memory = array.data + (value.ctypes.data - stand_in.ctypes.data)
    view = type(array)(value.shape, value.dtype, memory, value.strides)
    view.base = None if name == "as_strided" else array
    return view


def _checked_key(key):
    """And whether it holds a mask, whose true elements CuPy counts on the host."""
    key = key if isinstance(key, tuple) else (key,)
    for part in _leaves(key, slice):
        np.int64([bound or 0 for bound in (part.start, part.stop, part.step)])  # May overflow.
    has_mask = any(x.dtype == bool for x in _leaves(key, NumpyMethods))
    return key if any(part is ... for part in key) else (*key, ...), has_mask


class NumpyMethods:
    """The methods and operators of `cupy.ndarray`."""

    __array_ufunc__ = None  # A NumPy scalar leaves the operator to the array.
    __hash__ = None

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        theirs, ours = real and getattr(real.ndarray, name), getattr(np.ndarray, name)
        if not callable(ours):
            return self._call(name, operator.attrgetter(name))

        def method(*args, **kwargs):
            if theirs:
                _signature(theirs).bind(*args, **kwargs)
            return self._call(name, ours, *args, **kwargs)

        return method

    def _call(self, name, function, *args, **kwargs):
        return call(self._machine, name, function, (self, *args), kwargs)

    def ravel(self):
        return self.reshape(-1)  # CuPy's may give a strided view, where NumPy's copies.

    def __getitem__(self, key):
        key, waits = _checked_key(key)
        return call(self._machine, "__getitem__", operator.getitem, (self, key), {}, waits)

    def __setitem__(self, key, value):
        key, waits = _checked_key(key)
        call(self._machine, "__setitem__", operator.setitem, (self, key, value), {}, waits)

    def __len__(self):
        return len(self._view())

    def __iter__(self):
        return (self[at] for at in range(len(self)))

    def __matmul__(self, other):
        return self._machine.cupy.matmul(self, other)


def _add_operators():
    def define(name, ufunc, arrange=lambda *operands: operands):
        def method(self, *other):
            return getattr(self._machine.cupy, ufunc)(*arrange(self, *other))

        setattr(NumpyMethods, f"__{name}__", method)

    for name, ufunc in (ARITHMETIC | OTHERS).items():
        define(name, ufunc)
    for name, ufunc in ARITHMETIC.items():
        define(f"r{name}", ufunc, lambda x, y: (y, x))
        define(f"i{name}", ufunc, lambda x, y: (x, y, x))
    for kind in (bool, int, float, complex):
        name = f"__{kind.__name__}__"
        setattr(NumpyMethods, name, functools.partialmethod(NumpyMethods._call, name, kind))


_add_operators()
