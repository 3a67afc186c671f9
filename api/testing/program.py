"""A random program's state: each tensor beside its NumPy twin, and the results to check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensact.actors.session import Session
from tensact.actors.tensor import Tensor
from tensact.actors.waiting import Future

T = TypeVar("T")
Array = NDArray[Any]


@dataclass(eq=False)
class Variable:
    name: str
    tensor: Tensor
    # A view's twin is a view too. A frozen storage's twins are all read-only.
    twin: Array


@dataclass(frozen=True)
class Check:
    """A result on its way. With no bound, it must match bit for bit, NaN payloads aside."""

    label: str
    future: Future[Any]
    expected: Array
    bound: Any = None

    def mismatch(self, result: Any) -> str | None:
        got, want = np.asarray(result), self.expected
        if got.shape != want.shape or got.dtype != want.dtype:
            return f"{self.label} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        if self.bound is not None:
            right = np.abs(got.astype(np.complex128) - want) <= self.bound
        else:
            same = (got == want) & (np.signbit(got) == np.signbit(want))
            right = same | (np.isnan(got) & np.isnan(want))
        if right.all():
            return None
        at = tuple(int(i) for i in np.argwhere(~right)[0])
        return f"{self.label} at {at} is {got[at]!r}, but NumPy gives {want[at]!r}"


class Program:
    """Its seed alone decides its steps, whatever else runs on the sessions."""

    def __init__(self, seed: Sequence[int], sessions: Sequence[Session]) -> None:
        self.seed = list(seed)
        self.rng = np.random.default_rng(self.seed)
        self.sessions = sessions
        self.variables: list[Variable] = []
        self.lines: list[str] = []
        self.checks: list[Check] = []

    def choose(self, options: Sequence[T]) -> T:
        return options[int(self.rng.integers(len(options)))]

    def define(self, text: str, tensor: Tensor, twin: Any, *, view: bool = False) -> Variable:
        twin = twin if view else np.array(twin, order="C")
        variable = Variable(f"v{len(self.variables)}", tensor, twin)
        self.variables.append(variable)
        self.lines.append(f"{variable.name} = {text}")
        return variable

    def upload(self, session: Session, shape: tuple[int, ...], dtype: Any) -> Variable:
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            data = np.asarray(self.rng.uniform(-2, 2, shape)).astype(dtype)
        else:
            data = np.asarray(self.rng.integers(-100, 100, shape)).astype(dtype)
        text = f"{session.name}.tensor(random {dtype}{shape})"
        variable = self.define(text, session.tensor(data), data)
        data[...] = 0  # The runtime must have taken its copy by now.
        return variable

    def partner(self, x: Variable, fits: Callable[[Array], bool] | None = None) -> Variable:
        """A variable of x's shape and session: often an alias of x, else a new one."""
        session = x.tensor.session
        found = [
            v
            for v in self.variables
            if v.tensor.session is session
            and v.twin.shape == x.twin.shape
            and (fits is None or fits(v.twin))
        ]
        if found and self.rng.random() < 0.7:
            return self.choose(found)
        return self.upload(session, x.twin.shape, x.twin.dtype)

    def expect(self, label: str, future: Future[Any], expected: Any, bound: Any = None) -> None:
        self.lines.append(f"check {label}")
        self.checks.append(Check(label, future, np.array(expected), bound))
