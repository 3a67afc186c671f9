"""BackendSession: the synchronous surface that a session actor drives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensact.backends.library.composites import REARRANGEMENTS, compose, rearranged
from tensact.backends.loops.expression import LoopCall
from tensact.tensors import ops
from tensact.tensors.dtypes import KINDS, HostArray, working_dtype
from tensact.tensors.errors import Unsupported
from tensact.tensors.ops import Operations
from tensact.tensors.ops.bitwise import logical_if_bool
from tensact.tensors.ops.definition import Attributes
from tensact.tensors.plan import Plan
from tensact.tensors.spec import WEAK_SPECS, Role
from tensact.tensors.storage import strided_view


class BackendSession(Operations[Any]):
    """Subclass this and override the ops that you provide. The rest raise `Unsupported`.

    Given a `delegate`, the ops that you do not override go to it instead, which makes a wrapper.
    softmax, layer_norm, rms_norm, gelu, silu, linear and attention do neither: by default they
    are composed from your other ops.
    So are floor, ceil, trunc, rint, isnan, isinf and isfinite, where there is no delegate.
    Operands are positional; every other argument is passed by its keyword. The exceptions are
    full's `shape`, which is positional, and pad's `value`, linear's `scale`, attention's `lengths`
    and the `start_indices` of the dynamic slices, which are keywords.
    """

    _delegate: "BackendSession | None" = None

    def __init__(self, delegate: "BackendSession | None" = None) -> None:
        self._delegate = delegate

    def native_session(self) -> object | None:
        """A token that lets the runtime call a built-in session's native kernels directly.

        It is None for a wrapper too, so that no fast path bypasses an op that it overrides.
        """
        return None

    def upload(self, array: HostArray, /) -> Any:
        """A copy of a NumPy array in this back end's storage."""
        return self._fallback("upload").upload(array)

    def download(self, x: Any, /) -> HostArray:
        """A new NumPy array with the values of `x`."""
        return self._fallback("download").download(x)

    def view(self, x: Any, /, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        """The elements of the compact `x` at these strides and offset, counted in elements.

        This is how every view of a Tensor reaches a back end. The default serves NumPy arrays.
        """
        if self._delegate is None and isinstance(x, np.ndarray):
            return strided_view(x, tuple(shape), tuple(strides), offset)
        return self._fallback("view").view(x, shape, strides, offset)

    def assign(self, destination: Any, value: Any, /) -> Any:
        """Broadcast and convert `value` into `destination`, as if through a temporary."""
        return self._apply(ops.ASSIGN, (destination, value))

    def get_element(self, x: Any, position: int, /) -> Any:
        """A rank-0 copy of the element at a row-major position."""
        return self._apply(ops.GET_ELEMENT, (x, position))

    def set_element(self, destination: Any, position: int, value: Any, /) -> Any:
        """Write the element at a row-major position."""
        return self._apply(ops.SET_ELEMENT, (destination, position, value))

    def run_loop(self, call: LoopCall, /) -> int | None:
        """Run a fused loop in one pass, and give the first of its checks that failed.

        `call` is opaque: pass it to a built-in session, or decline by raising `Unsupported`, as
        this default does, and each of its ops arrives through its own method instead. A wrapper
        declines too, so that no loop bypasses an op that it overrides.
        """
        raise Unsupported(f"run_loop: {type(self).__name__} does not provide it")

    def _apply(
        self, op: ops.Op, operands: Sequence[Any], attributes: Attributes = (), out: Any = None
    ) -> Any:
        if op.composite is not None and op.ufunc is None:
            return compose(self, op, operands, attributes, out)
        if op.composite is not None and self._delegate is None:
            if len(operands) == 1 and np.isscalar(operands[0]):  # It must keep its dtype.
                operands = [self.upload(np.asarray(operands[0]))]
            return compose(self, op, operands, attributes, out)
        return call_op(self._fallback(op.name), op, operands, attributes, out)

    def _view(self, op: ops.ViewOp, x: Any, argument: Any) -> Any:
        if self._delegate is None and op in REARRANGEMENTS:
            try:
                return rearranged(self, op, x, argument)
            except Unsupported as error:
                lack = f"{type(self).__name__} does not provide it, and its default needs {error}"
                raise Unsupported(f"{op.name}: {lack}") from error
        if op is ops.SLICE:  # It has no method of its own.
            return self._fallback(op.name)._view(op, x, argument)
        return getattr(self._fallback(op.name), op.name)(x, argument)

    def _listed_indices(self, indices: HostArray) -> Any:
        return self.upload(indices)

    def _fallback(self, capability: str) -> "BackendSession":
        if self._delegate is None:
            raise Unsupported(f"{capability}: {type(self).__name__} does not provide it")
        return self._delegate


def delegate_of(session: BackendSession) -> BackendSession | None:
    return session._delegate


def call_plan(session: BackendSession, plan: Plan, values: list[Any]) -> Any:
    """Run a plan through the session's own method. Scalars among `values` are converted already."""
    for index, _ in plan.scalars:
        # The method plans the op again, so each scalar must promote as the original did.
        if plan.operands[index].role is Role.SCALAR and _computes_wider(plan):
            continue  # As a float32 it would widen the result, and in 16 bits it would be rounded.
        if plan.operands[index].role is Role.SCALAR or _makes_floats_of_integers(plan):
            values[index] = plan.dtype.type(values[index])
        elif plan.operands[index] is WEAK_SPECS[bool]:
            values[index] = bool(values[index])  # As 1, it would promote differently.
    inputs, out = (values[:-1], values[-1]) if plan.has_out else (values, None)
    return call_op(session, logical_if_bool(plan.op, plan.dtype), inputs, plan.attributes, out)


def _computes_wider(plan: Plan) -> bool:
    """Whether its operands are converted to float32 for a 16-bit result."""
    return plan.dtype != plan.result.dtype and plan.dtype == working_dtype(plan.result.dtype)


def _makes_floats_of_integers(plan: Plan) -> bool:
    return KINDS[plan.dtype] == "f" and all(KINDS[spec.dtype] in "biu" for spec in plan.operands)


def call_op(
    session: BackendSession, op: ops.Op, operands: Sequence[Any], attributes: Attributes, out: Any
) -> Any:
    """Run an op through the session's own method, so that an override sees it."""
    keywords = dict(zip(op.attributes, attributes, strict=True))
    if op is ops.FULL:  # The Array API puts its shape before its operand.
        operands = (keywords.pop("shape"), *operands)
    if op.listed_from is not None:
        operands = (*operands[: op.listed_from], list(operands[op.listed_from :]))
    if op.last_keyword is not None:
        *operands, keywords[op.last_keyword] = operands
    if out is not None:
        keywords["out"] = out
    return getattr(session, op.name)(*operands, **keywords)
