"""`xp.random`: NumPy's generators, each with its state on a session, where it draws in order."""

import copy
import json
import operator
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np

from tensact.numpy_api import routines
from tensact.numpy_api.creation import as_tensor
from tensact.numpy_api.writes import into_out
from tensact.recordings.recorder import recorder_of, unrecorded
from tensact.sender import BaseSession, BaseTensor, ref_of, sender_of
from tensact.tensors import arguments, dtypes
from tensact.tensors.dtypes import DType
from tensact.tensors.errors import InvalidArgument, ShapeMismatch, as_numpy_error
from tensact.tensors.input_numbers import example_of
from tensact.tensors.layout import broadcasts_to
from tensact.tensors.ops.checks import broadcast_shapes
from tensact.tensors.routines.templates import is_supported
from tensact.tensors.spec import Shape
from tensact.tensors.storage import Ref
from tensact.tensors.trees import map_leaves

# The distributions whose parameters broadcast, by the number of those that come before `size`.
_BY_PARAMETERS = (
    "random random_sample standard_cauchy standard_exponential standard_normal",
    "chisquare exponential geometric logseries pareto poisson power rayleigh standard_gamma "
    "standard_t weibull zipf",
    "beta binomial f gamma gumbel integers laplace logistic lognormal negative_binomial "
    "noncentral_chisquare normal randint uniform vonmises wald",
    "hypergeometric noncentral_f triangular",
)
_PARAMETERS = {name: count for count, names in enumerate(_BY_PARAMETERS) for name in names.split()}
_WHOLE_NUMBERS = {"binomial", "geometric", "hypergeometric", "integers", "logseries", "poisson"}
_WHOLE_NUMBERS |= {"negative_binomial", "randint", "zipf"}


@cache
def _rehearser(kind: str) -> Any:
    """Draws once on the caller's thread, so that NumPy refuses wrong arguments at the call."""
    return getattr(np.random, kind)(np.random.PCG64(0))


def _shape_of(size: Any) -> Shape:
    return () if size is None else arguments.shape_argument("size", size)


class Generator:
    """Has the methods of NumPy's `Generator` or `RandomState`, and gives Tensors."""

    def __init__(self, session: BaseSession[Any], seeded: Any, state: Ref | None = None) -> None:
        """It continues from the state of `seeded`, unless that is on the session already."""
        self._session, self._seeded = session, seeded
        if state is None:
            is_legacy = isinstance(seeded, np.random.RandomState)
            fields = seeded.get_state(legacy=False) if is_legacy else seeded.bit_generator.state
            text = json.dumps(fields, default=np.ndarray.tolist)
            kind = "RandomState" if is_legacy else "Generator"
            state = ref_of(
                routines.send(session, "tensact.random.new", (), dtypes.BOOL, kind, text)
            )
        self._state = sender_of(session).handle(state)

    def __repr__(self) -> str:
        return f"<{type(self._seeded).__name__} on {self._session!r}>"

    def __deepcopy__(self, memo: Any) -> "Generator":
        return Generator(self._session, self.get())

    def get(self) -> Any:
        """Wait for a NumPy generator that continues from where this one stands."""
        return routines.call_and_wait(self._session, "tensact.random.copy", (self._state,), {})

    def spawn(self, n_children: int) -> list["Generator"]:
        return [Generator(self._session, child) for child in self._seeded.spawn(n_children)]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not callable(getattr(self._seeded, name)):
            raise AttributeError(f"{self!r} has no {name}; get() gives NumPy's own generator")
        return partial(self._distribution if name in _PARAMETERS else self._draw_and_wait, name)

    def _draw(self, shape: Shape, dtype: DType, name: str, /, *args: Any, **kwargs: Any) -> Any:
        s, state = self._session, self._state
        return routines.send(s, "tensact.random.draw", shape, dtype, state, name, *args, **kwargs)

    def _draw_and_wait(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        out, given = kwargs.pop("out", None), (self._state, name, *args)
        drawn = routines.call_and_wait(self._session, "tensact.random.draw", given, kwargs)
        return into_out(name, drawn, out)

    def _rehearse(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(_rehearser(type(self._seeded).__name__), name)(*args, **kwargs)
        except Exception as error:
            raise as_numpy_error(name, error) from None

    def _distribution(self, name: str, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        count, s = _PARAMETERS[name], self._session
        later = ("size", "dtype", "endpoint" if name == "integers" else "method")
        kwargs |= dict(zip(later, args[count:], strict=False))
        size = kwargs.pop("size", None) if out is None else kwargs.pop("size", out.shape)
        args, kwargs = map(partial(_as_operands, s), (args[:count], kwargs))
        shapes = [x.shape for x in (*args, *kwargs.values()) if isinstance(x, BaseTensor)]
        common = broadcast_shapes(name, (), *shapes)
        shape = common if size is None else _shape_of(size)
        if not broadcasts_to(common, shape):
            raise ShapeMismatch(f"{name}: parameters of shape {common} do not fit size {shape}")
        if not shapes:
            args_now, kwargs_now = map_leaves(example_of, (args, kwargs))
            self._rehearse(name, *args_now, size=1, **kwargs_now)
        default = dtypes.INT64 if name in _WHOLE_NUMBERS else dtypes.FLOAT64
        dtype = arguments.dtype_argument(name, kwargs.get("dtype"), default)
        size = None if size is None else shape
        return into_out(name, self._draw(shape, dtype, name, *args, size=size, **kwargs), out)

    def rand(self, *shape: int) -> Any:
        return self.random_sample(shape or None)

    def randn(self, *shape: int) -> Any:
        return self.standard_normal(shape or None)

    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None, **options: Any) -> Any:
        mean, cov = as_tensor(self._session, mean), as_tensor(self._session, cov)
        if mean.ndim != 1 or cov.shape != mean.shape * 2:
            raise ShapeMismatch(f"multivariate_normal: shapes {mean.shape} and {cov.shape} differ")
        given = mean, cov, _shape_of(size)
        shape = given[2] + mean.shape
        return self._draw(shape, dtypes.FLOAT64, "multivariate_normal", *given, **options)

    def choice(
        self,
        a: Any,
        size: Any = None,
        replace: bool = True,
        p: Any = None,
        axis: int = 0,
        **options: Any,
    ) -> Any:
        pool = self._population(a) if np.iterable(a) else None
        count = operator.index(a) if pool is None else pool.shape[axis]
        shape, p = _shape_of(size), None if p is None else as_tensor(self._session, p)
        if np.prod(shape) > (count if not replace or count <= 0 else np.inf):
            raise InvalidArgument(f"choice: {count} items are too few for a sample of size {shape}")
        if p is not None and p.shape != (count,):
            raise ShapeMismatch(f"choice: p has shape {p.shape}, but there are {count} items")
        given = count, None if size is None else shape, bool(replace), p
        picks = self._draw(shape, dtypes.INT64, "choice", *given, **options)
        return picks if pool is None else _taken(pool, picks, axis)

    def permutation(self, x: Any, axis: int = 0) -> Any:
        if not np.iterable(x):
            count = max(operator.index(x), 0)
            return self._draw((count,), dtypes.INT64, "permutation", count)
        pool = self._population(x)
        return _taken(pool, self.permutation(pool.shape[axis]), axis)

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """In place. A list or a NumPy array has to wait for the order."""
        if isinstance(x, BaseTensor | np.ndarray):
            x[...] = _taken(x, self.permutation(x.shape[axis]), axis)  # type: ignore[index]
        else:
            x[:] = [x[at] for at in self.permutation(len(x)).tolist()]

    def _population(self, items: Any) -> Any:
        """As a Tensor; or, for strings and objects, as a NumPy array."""
        if isinstance(items, BaseTensor) or (len(items) and isinstance(items[0], BaseTensor)):
            return as_tensor(self._session, items)
        array = np.asarray(items)
        return self._session.tensor(array) if is_supported(array.dtype) else array


def _as_operands(s: BaseSession[Any], values: Any) -> Any:
    if isinstance(values, dict):
        return dict(zip(values, _as_operands(s, values.values()), strict=True))
    return [as_tensor(s, x) if isinstance(x, list | tuple | np.ndarray) else x for x in values]


def _taken(pool: Any, picks: Any, axis: int) -> Any:
    return np.take(pool, picks if isinstance(pool, BaseTensor) else picks.get(), axis)


# The state behind each session's `xp.random.rand`. As a Tensor it would keep the session open.
_shared_states: weakref.WeakKeyDictionary[BaseSession[Any], Ref] = weakref.WeakKeyDictionary()


class _Kind:
    """Stands for NumPy's class `Generator` or `RandomState`: in calls, `isinstance` and unions."""

    def __init__(self, session: BaseSession[Any], kind: type) -> None:
        self._session, self._kind = session, kind

    def __call__(self, *args: Any, **kwargs: Any) -> Generator:
        args = map_leaves(lambda x: np.asarray(x)[()] if isinstance(x, BaseTensor) else x, args)
        is_unseeded = all(x is None for x in (*args, *kwargs.values()))
        return _started(self._session, self._kind(*args, **kwargs), is_unseeded)

    def __instancecheck__(self, x: object) -> bool:
        return isinstance(_seeded_of(x) if isinstance(x, Generator) else x, self._kind)

    def __or__(self, other: Any) -> Any:
        return Generator | (Generator if isinstance(other, _Kind) else other)

    __ror__ = __or__


class Random:
    """Stands for the module `numpy.random`."""

    def __init__(self, session: BaseSession[Any]) -> None:
        self._session = session
        self.Generator = _Kind(session, np.random.Generator)
        self.RandomState = _Kind(session, np.random.RandomState)

    def default_rng(self, seed: Any = None) -> "Generator":
        """A generator with NumPy's stream for `seed`. One of NumPy's own is copied."""
        if isinstance(seed, Generator):
            return seed
        seed = seed.get().tolist() if isinstance(seed, BaseTensor) else seed  # type: ignore[attr-defined]
        seeded = np.random.default_rng(seed)
        return _started(self._session, seeded, seed is None, is_shared=type(seed) is not int)

    def seed(self, seed: Any = None) -> None:
        """Seed this session's `rand`, `randn`, `normal` and the like."""
        if recorder_of(sender_of(self._session).mailbox):
            raise InvalidArgument(
                "a function that is being recorded cannot call random.seed; do that before the call"
            )
        _shared_states[self._session] = _state_of(self.RandomState(seed))

    def __getattr__(self, name: str) -> Any:
        member = getattr(np.random, name)
        name = "random_sample" if name in ("ranf", "sample") else name
        if not hasattr(np.random.RandomState, name) or name.startswith("_"):
            return member

        def draw(*args: Any, **kwargs: Any) -> Any:
            s = self._session
            state = _shared_states.get(s) or _shared_states.setdefault(
                s, _state_of(self.RandomState())
            )
            generator = Generator(s, _rehearser("RandomState"), state)
            return getattr(generator, name)(*args, **kwargs)

        return draw


def _started(
    session: BaseSession[Any], seeded: Any, is_unseeded: bool, is_shared: bool = True
) -> Generator:
    """A recording starts a seeded generator again at each call, but must never repeat another."""
    with unrecorded() if is_unseeded else nullcontext():
        return Generator(session, copy.deepcopy(seeded) if is_shared else seeded)


def _seeded_of(generator: Any) -> Any:
    return generator._seeded


def _state_of(generator: Any) -> Ref:
    return ref_of(generator._state)
