"""The elementwise ops on the bits of integers and bools."""

from functools import partial

from tensact.tensors.dtypes import BOOL, KINDS, DType
from tensact.tensors.errors import Unsupported
from tensact.tensors.ops import elementwise_rules as rules
from tensact.tensors.ops.checks import Outcome, Specs
from tensact.tensors.ops.definition import OPS, Dispatch, Kind, Op, T, Value

_LOGICAL = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "bitwise_invert": "logical_not",
}


def logical_if_bool(op: Op, dtype: DType) -> Op:
    """The logical op that a bitwise op means when it computes in bool, or else `op`."""
    return OPS[_LOGICAL[op.name]] if op.name in _LOGICAL and dtype == BOOL else op


def _bits(op: str, specs: Specs) -> Outcome:
    outcome = rules.arithmetic(op, specs)
    if KINDS[outcome.dtype] in "biu":
        return outcome
    if all(KINDS[spec.dtype] in "iu" for spec in specs):
        rules.refuse_mixed_signs(op, specs)
    raise Unsupported(
        f"{op}: takes bool and integers, not {outcome.dtype}; comparisons beside & | ^ need "
        "parentheses"
    )


def _shift(op: str, specs: Specs) -> Outcome:
    _bits(op, specs)
    return rules.power(op, specs)


_fusible = partial(Op, kind=Kind.ELEMENTWISE, fusible=True)


class Bitwise(Dispatch[T]):
    @_fusible(_bits, ufunc="bitwise_and")
    def bitwise_and(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 & x2."""
        return self._binary(OPS["bitwise_and"], x1, x2, out)

    @_fusible(_bits, ufunc="bitwise_or")
    def bitwise_or(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 | x2."""
        return self._binary(OPS["bitwise_or"], x1, x2, out)

    @_fusible(_bits, ufunc="bitwise_xor")
    def bitwise_xor(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 ^ x2."""
        return self._binary(OPS["bitwise_xor"], x1, x2, out)

    @_fusible(_bits, ufunc="invert")
    def bitwise_invert(self, x: T | Value, /, *, out: T | None = None) -> T:
        """~x."""
        return self._apply(OPS["bitwise_invert"], (x,), (), out)

    @_fusible(_shift, ufunc="left_shift")
    def bitwise_left_shift(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 << x2. A count that is negative, or at least the dtype's width, gives 0."""
        return self._binary(OPS["bitwise_left_shift"], x1, x2, out)

    @_fusible(_shift, ufunc="right_shift")
    def bitwise_right_shift(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 >> x2. A count that is negative, or at least the width, gives 0, or -1 if x1 < 0."""
        return self._binary(OPS["bitwise_right_shift"], x1, x2, out)
