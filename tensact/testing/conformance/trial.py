"""One call of an op with what it must give, and the code that tries it on a back end."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tensact.backends.interface.session import BackendSession, call_plan
from tensact.tensors import arguments, ops
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import Unsupported
from tensact.tensors.ops.definition import Attributes
from tensact.tensors.plan import Plan, plan_for
from tensact.tensors.spec import spec_of
from tensact.testing.conformance.expected import Expected, exactly, first, spelled
from tensact.testing.conformance.layouts import Placed, compact
from tensact.testing.conformance.samples import BOOL

Several: TypeAlias = Callable[..., Sequence[Expected]]


class Departure(Exception):
    """What the back end did wrong."""


class Trial:
    """The arguments of an op's method. With `expected=None`, the op must fail.

    For an op with several results, `expected` takes them all and gives what each must be.
    """

    def __init__(
        self, expected: Expected | Several | None, /, *given: Any, **keywords: Any
    ) -> None:
        self.expected = expected
        self.given = [_placed(x) for x in given]
        self.keywords = {name: _placed(x) for name, x in keywords.items()}

    def describe(self, name: str) -> str:
        keywords = [f"{key}={_described(x)}" for key, x in self.keywords.items()]
        return f"{name}({', '.join([*map(_described, self.given), *keywords])})"


Trials: TypeAlias = Callable[[DType], Iterator[Trial]]


def _placed(x: Any) -> Any:
    if isinstance(x, list):
        return [_placed(each) for each in x]
    return compact(x) if isinstance(x, np.ndarray) else x


def _described(x: Any) -> str:
    if isinstance(x, list):
        return f"[{', '.join(map(_described, x))}]"
    if isinstance(x, Placed):
        return f"{spelled(x.values)} {x.name}".rstrip()
    return str(x) if isinstance(x, np.dtype) else repr(x)


class _Planned(Exception):
    """Carries the plan and the operands that a Session would queue for a call."""


class _Planner(BackendSession):
    def _apply(
        self, op: ops.Op, operands: Sequence[Any], attributes: Attributes = (), out: Any = None
    ) -> NoReturn:
        given = list(operands) if out is None else [*operands, out]
        pairs = [arguments.as_scalar(op.name, x) or (spec_of(x.shape, x.dtype), x) for x in given]
        plan = plan_for(op, attributes, out is not None, *(spec for spec, _ in pairs))
        values = [value for _, value in pairs]
        plan.convert_scalars(values)
        raise _Planned(plan, values)


class Staging:
    """Operands in a back end's storage. Those that lie in one array are uploaded once."""

    def __init__(self, session: BackendSession, operands: Sequence[Any]) -> None:
        self._session = session
        self._placed = [x for x in operands if isinstance(x, Placed)]
        wholes = {id(x.whole): x.whole for x in self._placed}
        self._uploads = {key: session.upload(whole.copy()) for key, whole in wholes.items()}

    def value(self, x: Any) -> Any:
        if not isinstance(x, Placed):
            return x
        upload = self._uploads[id(x.whole)]
        return upload if x.view is None else self._session.view(upload, *x.window())

    def download(self, x: Placed) -> HostArray:
        whole = download(self._session, self._uploads[id(x.whole)])
        if (whole.shape, whole.dtype) != (x.whole.shape, x.whole.dtype):
            raise Departure(f"an upload of {spelled(x.whole)} came back as {spelled(whole)}")
        return whole

    def require_unchanged(self, destination: Placed | None) -> None:
        for x in {id(x.whole): x for x in self._placed}.values():
            now = np.array(self.download(x))
            is_written = destination is not None and destination.whole is x.whole
            if destination is not None and is_written:
                destination.within(now)[...] = destination.values
            if change := exactly(x.whole).mismatch(now):
                what = "wrote outside its destination" if is_written else "changed an operand"
                raise Departure(f"{what}, {_described(x)}: in its storage, {change}")

    def is_aliased_by(self, result: Any, values: HostArray) -> bool:
        """Overwrites the operands, so this comes last."""
        if isinstance(result, np.ndarray):
            arrays = [x for x in self._uploads.values() if isinstance(x, np.ndarray)]
            return any(np.shares_memory(result, x) for x in arrays)
        for x in self._placed:
            with contextlib.suppress(Exception):  # `assign` has a case of its own.
                other = self._session.upload(different(x.whole))
                self._session.assign(self._uploads[id(x.whole)], other)
        return bool(exactly(values).wrong(download(self._session, result)).any())


def different(array: HostArray) -> HostArray:
    """An array like this one, with another value in every element."""
    return np.asarray(~array if array.dtype == BOOL else array != 1).astype(array.dtype)


def download(session: BackendSession, x: Any) -> HostArray:
    if x is None:
        raise Departure("gave None")
    return np.asarray(session.download(x))


def run_trial(session: BackendSession, name: str, trial: Trial) -> None:
    """Raises `Departure`, or whatever the back end does."""
    try:
        getattr(_Planner(), name)(*trial.given, **trial.keywords)
    except _Planned as planned:
        plan, operands = planned.args
    staging = Staging(session, operands)
    values = [staging.value(x) for x in operands]
    if trial.expected is None:
        _require_failure(session, plan, values)
        return
    result = call_plan(session, plan, values)
    given = result if plan.has_several else [result]
    # The runtime takes NumPy's scalars as rank 0.
    results = [np.asarray(x) if isinstance(x, np.generic) else x for x in given]
    destination = None if plan.destination is None else operands[plan.destination]
    if destination is None:
        actuals = [np.array(download(session, x)) for x in results]
    else:
        actuals = [destination.within(staging.download(destination))]
    dues = trial.expected(*actuals) if callable(trial.expected) else [trial.expected]
    for due, actual in zip(dues, actuals, strict=True):
        if mismatch := due.mismatch(actual):
            raise Departure(mismatch + _inputs(plan, operands, due, actual))
    staging.require_unchanged(destination)
    for result, actual in zip(results, actuals, strict=True) if destination is None else ():
        _require_row_major(session, result, actual)
        if staging.is_aliased_by(result, actual):
            raise Departure("the result shares memory with an operand")


def _require_failure(session: BackendSession, plan: Plan, values: list[Any]) -> None:
    try:
        result = session.download(call_plan(session, plan, values))
    except Unsupported:
        raise
    except Exception:
        return
    raise Departure(f"gave {_shown(np.asarray(result))} where it must raise")


def _require_row_major(session: BackendSession, result: Any, values: HostArray) -> None:
    """Views assume that a result is row-major. The runtime itself makes NumPy arrays so."""
    if isinstance(result, np.ndarray) or values.ndim < 2 or not values.size:
        return
    with contextlib.suppress(Unsupported):
        flat = download(session, session.view(result, (values.size,), (1,), 0))
        if mismatch := exactly(values.ravel()).mismatch(flat):
            raise Departure(f"the result is not row-major: in a flat view of it, {mismatch}")


def _inputs(plan: Plan, operands: list[Any], expected: Expected, actual: HostArray) -> str:
    inputs = [x.values if isinstance(x, Placed) else np.asarray(x) for x in operands]
    is_elementwise = plan.op.kind is ops.Kind.ELEMENTWISE
    if is_elementwise and spelled(actual) == spelled(expected.values):
        at = first(expected.wrong(actual))
        elements = [np.broadcast_to(x, actual.shape)[at] for x in inputs[: len(plan.inputs)]]
        return f", from {', '.join(map(str, elements))}"
    return "".join(f"\n    operand {at}: {_shown(x)}" for at, x in enumerate(inputs))


def _shown(array: HostArray) -> str:
    return " ".join(np.array2string(array, threshold=24, edgeitems=2, separator=", ").split())
