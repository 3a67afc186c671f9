"""A random program's state: each tensor beside its NumPy twin, and the results to check."""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensact.session import Session
from tensact.tensor import Tensor
from tensact.tensors.dtypes import NAMES
from tensact.tensors.errors import Overloaded, TensactError
from tensact.testing.stress.causes import ENDINGS, Cause, Damage, Origin, resolve
from tensact.testing.stress.checks import Array, Check, is_tame
from tensact.testing.stress.journal import Host
from tensact.testing.stress.visits import Visit

T = TypeVar("T")

LARGE_SHARE = 0.01
# On a busy machine, a slow oracle would take long enough over a large tensor to pass for a hang.
# This is still enough for the compiled forms.
LARGEST_FOR_ORACLE = 16, 512
# Uploads are cut from this, which is quicker than seeding a generator for each action.
_NOISE = np.random.default_rng(0).uniform(-2, 2, 1 << 14)


@dataclass(eq=False)
class Cell:
    """Stands for a storage: the op that made it, and the last that wrote it."""

    size: int
    first: Origin
    last: Origin


@dataclass(eq=False)
class Variable:
    name: str
    tensor: Tensor
    # A view's twin is a view too. A frozen storage's twins are all read-only.
    twin: Array
    cell: Cell
    # Identifies it, and stays the same when other actions are dropped from the program.
    key: int

    @property
    def session(self) -> Session:
        return self.tensor.session

    def __str__(self) -> str:
        return self.name


# What an op reads: a variable, or an op whose result has no name.
Read: TypeAlias = Variable | Origin


def _origins_of(reads: Sequence[Read]) -> list[Origin]:
    return [read.cell.last if isinstance(read, Variable) else read for read in reads]


class Program:
    """What the actions sent so far have made. Each method that takes a tensor is called once its op
    has been sent, so that a refused op leaves the twins and the model as they were.
    """

    def __init__(
        self,
        sessions: Sequence[Session],
        damage: Damage | None = None,
        large_share: float = LARGE_SHARE,
        hosts: Sequence[Host] = (),
    ) -> None:
        self.sessions = list(sessions)
        self.hosts = hosts
        self.visits: dict[Host, Visit] = {}
        self.large_share = large_share
        self.variables: list[Variable] = []
        self.lines: list[str] = []
        self.checks: list[Check] = []
        # The faults that its actions planted or met, by kind.
        self.faults: Counter[str] = Counter()
        self.action_seed = 0
        self.rng = random.Random(0)
        self._damage = damage or Damage()
        self._origins: list[Origin] = []
        self._touched: list[Session] = []
        self._complaints: list[str] = []

    def begin_action(self, seed: int) -> None:
        self.action_seed = seed
        self.rng.seed(seed)
        self._touched = []

    def attempt(self, action: Callable[["Program", Variable], None], x: Any) -> None:
        """Run an action, which ends early if a session that it uses refuses an op."""
        if x is not None:
            self._touched.append(x.session)
        try:
            action(self, x)
        except TensactError as error:
            self.lines.append(f"# {action.__name__} was refused: {type(error).__name__}: {error}")
            if not self.is_refusal(error):
                self.complain(f"{action.__name__} raised {type(error).__name__}: {error}")
            elif isinstance(error, Overloaded):
                self.faults["overloaded_send"] += 1

    def is_refusal(self, error: BaseException) -> bool:
        """Whether a session that this action uses may raise that at a call."""
        return any(c.explains(error) for s in self._touched for c in self._damage.refusals(s))

    def choose(self, options: Sequence[T]) -> T:
        return options[int(self.rng.random() * len(options))]

    def touch(self, session: Session) -> None:
        """The action sends to this session too, which may refuse it."""
        self._touched.append(session)

    def choose_session(self) -> Session:
        self._touched.append(self.choose(self.sessions))
        return self._touched[-1]

    def choose_variable(self, among: Sequence[Variable]) -> Variable:
        """The choice stands when other candidates go, so that a program can be shrunk."""
        salt = self.rng.getrandbits(30)
        return max(among, key=lambda variable: hash((variable.key, salt)))

    def origin(self, session: Session, *reads: Read, planted: Cause | None = None) -> Origin:
        self._origins.append(Origin(session, _origins_of(reads), planted))
        return self._origins[-1]

    def define(
        self, text: str, tensor: Tensor, twin: Any, *reads: Read, planted: Cause | None = None
    ) -> Variable:
        """A new storage, computed from `reads`."""
        origin = self.origin(tensor.session, *reads, planted=planted)
        return self.define_by(text, tensor, twin, origin)

    def define_by(self, text: str, tensor: Tensor, twin: Any, origin: Origin) -> Variable:
        """A new storage, from an op that may make or write others too."""
        return self._add(text, tensor, np.array(twin, order="C"), Cell(tensor.size, origin, origin))

    def define_view(self, text: str, tensor: Tensor, twin: Array, base: Variable) -> Variable:
        return self._add(text, tensor, twin, base.cell)

    def _add(self, text: str, tensor: Tensor, twin: Array, cell: Cell) -> Variable:
        variable = Variable(f"v{len(self.lines)}", tensor, twin, cell, self.rng.getrandbits(60))
        self.variables.append(variable)
        self.lines.append(f"{variable} = {text}")
        return variable

    def write(self, text: str, x: Variable, *reads: Read, overwrites: bool = False) -> None:
        """An in-place op on x. One that `overwrites` does not read what x held."""
        cell = x.cell
        aliased = any(isinstance(read, Variable) and read.cell is cell for read in reads)
        replaces = overwrites and x.twin.size == cell.size and not aliased
        cell.last = Origin(
            x.session, _origins_of(reads), None, cell.last, replaces, allocates=False
        )
        self._origins.append(cell.last)
        self.lines.append(text)

    def noise(self, shape: tuple[int, ...], dtype: Any) -> Array:
        size, start = math.prod(shape), self.rng.randrange(_NOISE.size // 2)
        run = _NOISE[start : start + size]
        data = (run if run.size == size else np.resize(run, size)).reshape(shape)
        kind = np.dtype(dtype).kind
        if kind in "iu":
            data = (data * 50).astype(np.int64)
        return np.array(data > 0 if kind == "b" else data).astype(dtype)

    def upload(self, session: Session, shape: tuple[int, ...], dtype: Any) -> Variable:
        return self.constant(session, self.noise(shape, dtype), "random ")

    def constant(self, session: Session, data: Array, adjective: str = "") -> Variable:
        what = f"{adjective}{NAMES[data.dtype]}{data.shape}" if adjective else data.tolist()
        variable = self.define(f"{session.name}.tensor({what})", session.tensor(data), data)
        data[...] = 0  # The runtime must have taken its copy by now.
        return variable

    def partner(self, x: Variable, same_dtype: bool = False) -> Variable:
        """A variable of x's shape and session: often an alias of x, else a new one."""
        found = [
            v
            for v in self.variables
            if v.session is x.session
            and v.twin.shape == x.twin.shape
            and (not same_dtype or v.twin.dtype == x.twin.dtype)
        ]
        if self.rng.random() < 0.7:
            return self.choose_variable(found)
        return self.upload(x.session, x.twin.shape, x.twin.dtype)

    def tame(self, x: Variable, limit: float = 1e12) -> Variable:
        """x if its values suit an error bound, or else a new variable of its shape that does."""
        if is_tame(x.twin, limit):
            return x
        return self.upload(x.session, x.twin.shape, self.choose(["float32", "float64"]))

    def expect(self, label: str, future: Future[Any], origin: Origin, expected: Any) -> None:
        self.lines.append(f"check {label}")
        is_loose = hasattr(expected, "mismatch")
        self.checks.append(
            Check(label, future, origin, expected if is_loose else np.array(expected))
        )

    def expect_close(self, label: str, tensor: Tensor, due: Any, *reads: Variable) -> None:
        """An inexact result is checked but never reused, so that twins stay exact."""
        self.expect(label, tensor.fetch(), self.origin(tensor.session, *reads), due)

    def complain(self, message: str) -> None:
        self._complaints.append(message)

    def verdict(self) -> str | None:
        """The first thing that is wrong. Call it once every check's future is done."""
        for check in self.checks:
            error = check.future.exception()
            if error is not None and type(error) not in ENDINGS:
                # Its op failed, so all that read it must have, whether or not it had to.
                check.origin.must_fail = True
        for visit in self.visits.values():
            visit.allow_losses()
        resolve(self._origins, self._damage)
        with np.errstate(all="ignore"):
            found = [*self._complaints, *filter(None, map(Check.complaint, self.checks))]
        found += [
            f"{x} was fetched, but is not done" for x in self.variables if not x.tensor.done()
        ]
        return found[0] if found else None
