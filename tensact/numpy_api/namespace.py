"""`s.xp`: NumPy's names and the Array API's, with every array that they make on one session."""

import functools
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from types import MethodType, ModuleType
from typing import Any

import numpy as np

from tensact.numpy_api import on_the_caller, routines, standard
from tensact.numpy_api.creation import as_tensor
from tensact.numpy_api.dispatch import FORMS, call_function, name_of, plain_forms
from tensact.numpy_api.random import Random
from tensact.numpy_api.ufuncs import REFUSALS, call_ufunc, method_name
from tensact.sender import BaseSession, BaseTensor, sender_of, session_of
from tensact.tensors import dtypes, ops
from tensact.tensors.errors import AxisOutOfRange, DTypeMismatch, Unsupported
from tensact.tensors.host import Handle, first_of
from tensact.tensors.routines.definition import parameters_of
from tensact.tensors.routines.probes import has_static_shapes
from tensact.tensors.routines.templates import is_supported
from tensact.tensors.trees import map_leaves

_MODULES = ("fft", "lib", "lib.stride_tricks", "linalg", "emath")
_DISPATCHED = type(np.sum)
_SEQUENCES = (tuple, list)
# Their first argument is no array, or else is for them to convert.
_TAKE_THEIR_OWN = {f"numpy.{name}" for name in on_the_caller.FORMS} | {
    f"numpy.{name}"
    for name in """
    allclose apply_along_axis apply_over_axes block column_stack concatenate copyto dstack einsum
    fill_diagonal geomspace histogramdd hstack isclose ix_ lexsort linalg.multi_dot linspace
    logspace place put put_along_axis putmask ravel_multi_index select stack vstack
    """.split()  # noqa: SIM905
}


def _session_of(arguments: Iterable[Any], default: BaseSession[Any]) -> BaseSession[Any]:
    for argument in arguments:
        if isinstance(argument, BaseTensor):
            return sender_of(argument).session()
        if isinstance(argument, _SEQUENCES) and (x := first_of((Handle,), argument)) is not None:
            return sender_of(x).session() if isinstance(x, BaseTensor) else default
    return default


def _uploaded(s: BaseSession[Any], outcome: Any) -> Any:
    def uploaded(x: Any) -> Any:
        return s.tensor(x) if type(x) is np.ndarray and is_supported(x.dtype) else x

    return map_leaves(uploaded, outcome)


def _on_session(default: BaseSession[Any], function: Any) -> Callable[..., Any]:
    name, takes_arrays = name_of(function), isinstance(function, _DISPATCHED)
    converts_first = takes_arrays and name not in _TAKE_THEIR_OWN
    takes_lists = not converts_first
    gives_indices, forms = name.endswith("_indices_from"), plain_forms(name)
    first = next((parameter.name for parameter in parameters_of(function)), "")

    @functools.wraps(function, updated=())
    def on_session(*args: Any, **kwargs: Any) -> Any:
        leading = args[0] if args else None
        if takes_lists and type(leading) in _SEQUENCES and leading:
            leading = leading[0]
        if isinstance(leading, BaseTensor) and not gives_indices:  # Nothing needs converting.
            s = session_of(leading)
            if not kwargs and (count := len(args)) in forms:
                try:  # A call with `*` takes several times as long.
                    if count == 1:
                        return forms[1](s, args[0])
                    if count == 3:
                        return forms[3](s, args[0], args[1], args[2])
                    return forms[2](s, args[0], args[1])
                except (*REFUSALS, AxisOutOfRange):
                    pass
            return call_function(s, function, args, kwargs)
        s = _session_of((*args, *kwargs.values()), default)
        if converts_first and not args and first in kwargs:
            args = (kwargs.pop(first),)
        if converts_first and args and not isinstance(args[0], BaseTensor):
            try:
                args = (as_tensor(s, args[0]), *args[1:])
            except DTypeMismatch:  # Strings and objects, which no tensor can hold, stay NumPy's.
                if first_of((Handle,), [*args, *kwargs.values()]) is not None:
                    raise
                return _uploaded(s, function(*args, **kwargs))
        outcome = call_function(s, function, args, kwargs)
        return _uploaded(s, outcome) if gives_indices else outcome

    @functools.wraps(function, updated=())
    def on_caller(*args: Any, **kwargs: Any) -> Any:
        """For the rest, such as `loadtxt` and `triu_indices`, which take no array."""
        if first_of((Handle,), [*args, *kwargs.values()]) is None or function is np.iterable:
            return _uploaded(default, function(*args, **kwargs))
        return routines.call_and_wait(_session_of(args, default), name, args, kwargs)

    return on_session if takes_arrays or name in FORMS or has_static_shapes(name) else on_caller


def _concatenate_on(default: BaseSession[Any]) -> Callable[..., Any]:
    """The session's own tensors are joined with no search for their session, and no conversion."""
    general, sender = _on_session(default, np.concatenate), sender_of(default)
    apply, tensor_type, op = sender.apply, sender.tensor_type, ops.CONCAT

    @functools.wraps(np.concatenate, updated=())
    def concatenate(arrays: Any, axis: Any = 0, out: Any = None, **options: Any) -> Any:
        if out is None and not options and type(axis) is int and type(arrays) in _SEQUENCES:
            for x in arrays:
                if type(x) is not tensor_type:
                    break
            else:
                try:
                    return apply(op, arrays, (axis,))
                except REFUSALS:  # Among them is a tensor of another session.
                    pass
        return general(arrays, axis, out, **options)

    return concatenate


def _through_numpy(
    default: BaseSession[Any], function: Any, first: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """NumPy sorts out the arguments of a ufunc or its method, and calls the Tensor among them."""
    s = _session_of((first, *args, *kwargs.values()), default)
    is_call = isinstance(function, np.ufunc) and any(isinstance(x, BaseTensor) for x in args)
    keeps_first = is_call or function.__name__ == "at"  # A number stays weak.
    return function(first if keeps_first else as_tensor(s, first), *args, **kwargs)


def _ufunc_on_session(default: BaseSession[Any], ufunc: np.ufunc) -> Callable[..., Any]:
    """One of NumPy's ufuncs, whose results are on a session even if no operand is.

    It is a bound method, which is quicker to call than an object and stays unbound in a class.
    """
    name, more = method_name(ufunc), ufunc.nin - 1
    method: Any = name and getattr(default, name)
    apply, op = sender_of(default).apply, ops.OPS.get(name or "")

    def call(s: BaseSession[Any], first: Any, /, *rest: Any, **kwargs: Any) -> Any:
        if kwargs or len(rest) != more:
            return _through_numpy(s, ufunc, first, *rest, **kwargs)
        if op is not None:
            try:  # The method of an op with one operand does no more than this.
                return method(first, *rest) if rest else apply(op, (first,))
            except REFUSALS:  # Among them is a tensor of another session.
                pass
        operands = (first, *rest)
        return call_ufunc(_session_of(operands, s), ufunc, "__call__", operands, {})

    call.__name__ = call.__qualname__ = ufunc.__name__
    call.__doc__ = ufunc.__doc__
    for member in (x for x in dir(ufunc) if not x.startswith("_")):
        value = getattr(ufunc, member)
        is_method = member in ("accumulate", "at", "outer", "reduce", "reduceat")
        setattr(call, member, partial(_through_numpy, default, value) if is_method else value)
    return MethodType(call, default)


class Joiner:
    """`r_`, `c_`, `mgrid` or `ogrid`."""

    def __init__(self, session: BaseSession[Any], name: str) -> None:
        self._session, self._name = session, name

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if first_of((Handle,), items) is None or self._name.endswith("grid"):
            return _uploaded(self._session, getattr(np, self._name)[key])
        if any(isinstance(item, str) for item in items):
            raise Unsupported(f"{self._name}: a string directive takes no Tensor; use concatenate")
        s = _session_of(items, self._session)
        parts = [np.r_[x] if isinstance(x, slice) else x for x in items]
        parts = [x if type(x) in dtypes.PYTHON_DTYPES else as_tensor(s, x) for x in parts]
        dtype = np.result_type(*parts)
        join = np.column_stack if self._name == "c_" else np.concatenate
        return join([np.atleast_1d(as_tensor(s, x, dtype)) for x in parts])


class Namespace(ModuleType):
    """It keeps its session open, and makes each name when it is first asked for."""

    __array_api_version__ = standard.VERSION

    def __init__(self, session: BaseSession[Any], tensor_type: type, path: str = "") -> None:
        super().__init__(f"tensact.xp.{path}".rstrip("."), "NumPy's names, on a Tensact session.")
        self._session, self._tensor_type, self._path = session, tensor_type, path
        self._numpy = functools.reduce(getattr, filter(None, path.split(".")), np)

    def __repr__(self) -> str:
        return f"<{self.__name__} on {self._session!r}>"

    def __dir__(self) -> list[str]:
        added = ["__array_api_version__", "__array_namespace_info__", "top_k", *dtypes.ALL_NAMES]
        public = (name for name in dir(self._numpy) if not name.startswith("_"))
        return sorted({*getattr(self._numpy, "__all__", public), *([] if self._path else added)})

    def __getattr__(self, name: str) -> Any:
        member = self._member(name, f"{self._path}.{name}".lstrip("."))
        setattr(self, name, member)
        return member

    def _member(self, name: str, path: str) -> Any:
        s = self._session
        if (own := standard.FUNCTIONS.get(path)) is not None:
            bound = partial(own, s)
            vars(bound).update(__name__=name, __doc__=own.__doc__)
            return bound
        if path in _MODULES:
            return Namespace(s, self._tensor_type, path)
        if path in dtypes.FROM_ML_DTYPES:
            return dtypes.by_name(path).type
        if path in ("c_", "mgrid", "ogrid", "r_"):
            return Joiner(s, path)
        if path == "random":
            return Random(s)
        if path == "ndarray":
            return self._tensor_type
        if path == "top_k":
            return lambda x, k, /, **options: (x := as_tensor(s, x)).session.top_k(x, k, **options)
        if name.startswith("_") or not hasattr(self._numpy, name):
            raise AttributeError(f"{self.__name__} has no attribute {name!r}")
        member = getattr(self._numpy, name)
        if member is np.concatenate:
            return _concatenate_on(s)
        if isinstance(member, np.ufunc):
            return _ufunc_on_session(s, member)
        is_function = isinstance(member, _DISPATCHED) or inspect.isroutine(member)
        return _on_session(s, member) if is_function else member
