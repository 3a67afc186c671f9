"""What the built-in back-end sessions share: a direct call is checked by its op's rule."""

import abc
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tensact.backends.interface.session import BackendSession, delegate_of
from tensact.backends.library.composites import compose_plan
from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.contraction import ContractionCache
from tensact.tensors.errors import (
    IndexOutOfRange,
    InvalidArgument,
    RuntimeStateError,
    Unsupported,
    as_tensact_error,
)
from tensact.tensors.layout import Layout, check_window, row_major
from tensact.tensors.ops.definition import Attributes
from tensact.tensors.plan import OpFunction, Plan, check_destination, overlap_error, plan_for
from tensact.tensors.spec import Spec, spec_of

_MAX_BOUND_PLANS = 4096


class KernelSession(BackendSession, abc.ABC):
    """A session that computes by binding each plan to a native kernel or a library call."""

    _array_type: type

    def __init__(self) -> None:
        super().__init__()
        self.contractions = ContractionCache()
        self._bound: dict[Plan, OpFunction] = {}

    def bind(self, plan: Plan) -> OpFunction:
        function = self._bound.get(plan) or self._bind_new(plan)
        if function is None:
            return partial(compose_plan, self, plan)
        if len(self._bound) >= _MAX_BOUND_PLANS:
            self._bound.clear()
        self._bound[plan] = function
        return function

    @abc.abstractmethod
    def _bind_new(self, plan: Plan) -> OpFunction | None:
        """None if the op has only a composite here."""

    @abc.abstractmethod
    def _locate(self, x: Any) -> tuple[Any, Layout]:
        """The compact storage that `x` lies in, and where."""

    @abc.abstractmethod
    def _overlaps(self, x: Any, compact: Any) -> bool: ...

    @abc.abstractmethod
    def _is_writable(self, x: Any) -> bool: ...

    @abc.abstractmethod
    def _window(self, x: Any, layout: Layout) -> Any:
        """The view of the compact `x` under a layout that lies within it."""

    def view(self, x: Any, /, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        self._reach("view", x)
        layout = Layout(
            arguments.integers("view", "each dimension", shape),
            arguments.integers("view", "each stride", strides),
            arguments.integer("view", "offset", offset),
        )
        check_window(self._locate(x)[1], layout)
        return self._window(x, layout if layout.size else row_major(layout.shape))

    def _reach(self, what: str, x: Any) -> Spec:
        """The spec of `x`, which must be in this session's kind of storage."""
        if not isinstance(x, self._array_type):
            raise RuntimeStateError(
                f"{what}: {type(self).__name__} cannot reach the storage of a "
                f"{type(x).__module__}.{type(x).__name__}; upload its values first"
            )
        array: Any = x
        return spec_of(array.shape, dtypes.resolve_dtype(what, array.dtype))

    def _apply(
        self, op: ops.Op, operands: Sequence[Any], attributes: Attributes = (), out: Any = None
    ) -> Any:
        values = list(operands) if out is None else [*operands, out]
        specs = []
        for index, value in enumerate(values):
            is_array = isinstance(value, self._array_type)
            scalar = None if is_array else arguments.as_scalar(op.name, value)
            spec, values[index] = scalar or (self._reach(op.name, value), value)
            specs.append(spec)
        plan = plan_for(op, attributes, out is not None, *specs)
        plan.convert_scalars(values)
        self._check(plan, values)
        try:
            # Ops give IEEE results with no warning, whatever NumPy settings the caller has.
            with np.errstate(all="ignore"):
                result = self.bind(plan)(*values)
        except Exception as error:
            raise as_tensact_error(op.name, error) from error
        return result if plan.destination is None else values[plan.destination]

    def _require_valid(self, op: ops.Op, operands: Sequence[Any]) -> None:
        specs = [
            (arguments.as_scalar(op.name, x) or [self._reach(op.name, x)])[0] for x in operands
        ]
        plan_for(op, (), False, *specs)

    def _check(self, plan: Plan, values: list[Any]) -> None:
        op = plan.op
        if op.position is not None:
            position = arguments.integer(op.name, "position", values[op.position])
            if plan.operands[0].is_number or not 0 <= position < plan.operands[0].size:
                raise IndexOutOfRange(f"{op.name}: {plan.operands[0]} has no position {position}")
        if plan.destination is None:
            return
        destination = values[plan.destination]
        if plan.operands[plan.destination].is_number or not self._is_writable(destination):
            raise InvalidArgument(f"{op.name}: the destination is read-only")
        layout = self._locate(destination)[1]
        check_destination(op.name, layout, compact=op.disjoint is not None)
        if op.disjoint is not None and self._overlaps(values[op.disjoint], destination):
            raise overlap_error(op, self._locate(values[op.disjoint])[1], layout)

    def _view(self, op: ops.ViewOp, x: Any, argument: Any) -> Any:
        spec = self._reach(op.name, x)
        base, own = self._locate(x)
        layout = op.rule(own, argument)
        if layout is None:
            return self._view(op, self.astype(x, spec.dtype), argument)
        return self.view(base, *layout)


class NativeToken:
    """What `native_session()` gives. Only this package looks inside."""

    __slots__ = ("_session",)

    def __init__(self, session: KernelSession) -> None:
        self._session = session


S = TypeVar("S", bound=KernelSession)


def native_of(source: object, kind: type[S]) -> S | None:
    """The built-in session of that kind behind a token, or behind a session's token."""
    token = source.native_session() if isinstance(source, BackendSession) else source
    if isinstance(token, NativeToken) and isinstance(token._session, kind):
        return token._session
    return None


def kernel_session_of(session: BackendSession | None) -> KernelSession | None:
    """The built-in session that a session is, wraps or has the token of."""
    while session is not None and not isinstance(session, KernelSession):
        session = native_of(session, KernelSession) or delegate_of(session)  # type: ignore[type-abstract]
    return session


def require_native(what: str, source: object, kind: type[S]) -> S:
    native = native_of(source, kind)
    if native is None:
        raise Unsupported(f"{what}: {type(source).__name__} is no token of a {kind.__name__}")
    return native
