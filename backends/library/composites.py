"""Runs an op by its composite, which calls a back-end session's other ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.errors import Unsupported
from tensact.tensors.ops import Operations
from tensact.tensors.ops.definition import Attributes
from tensact.tensors.plan import plan_for
from tensact.tensors.spec import Spec, spec_of


def compose(s: Operations[Any], op: ops.Op, operands: Sequence[Any], attributes: Attributes) -> Any:
    try:
        return _compose(s, op, operands, attributes)
    except Unsupported as error:
        if str(error).startswith(f"{op.name}:"):
            raise
        raise Unsupported(f"{op.name}: its default needs {error}") from error


def _compose(
    s: Operations[Any], op: ops.Op, operands: Sequence[Any], attributes: Attributes
) -> Any:
    assert op.composite is not None
    composition, specs = op.composite, [_described(op.name, x) for x in operands]
    if None in specs:
        return composition(s, *operands, *attributes)
    plan = plan_for(op, attributes, False, *specs)
    values, working = list(operands), dtypes.working_dtype(plan.dtype)
    plan.convert_scalars(values)
    if not plan.result.size:  # An empty axis has no maximum.
        return s.astype(values[0], dtype=plan.dtype)
    if working == plan.dtype:
        return composition(s, *values, *attributes)
    pairs = zip(values, plan.operands, strict=True)
    wide = [x if spec.is_number else s.astype(x, dtype=working) for x, spec in pairs]
    return s.astype(composition(s, *wide, *attributes), dtype=plan.dtype)


def _described(what: str, x: Any) -> Spec | None:
    """The operand's spec, or None for a back end's value that has no shape and NumPy dtype."""
    if scalar := arguments.as_scalar(what, x):
        return scalar[0]
    if hasattr(x, "shape") and isinstance(getattr(x, "dtype", None), np.dtype):
        return spec_of(tuple(x.shape), dtypes.resolve_dtype(what, x.dtype))
    return None
