"""Runs an op by its composite, which calls a back-end session's other ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.errors import Unsupported
from tensact.tensors.layout import row_major
from tensact.tensors.ops.backend_values import shape_of
from tensact.tensors.ops.definition import Attributes
from tensact.tensors.plan import Plan, plan_for
from tensact.tensors.spec import Spec, spec_of

# Without their operands' dtypes, these would give the wrong dtype or compute in 16 bits.
_NEED_SPECS = (ops.LINEAR, ops.ATTENTION, ops.RMS_NORM, ops.SILU)
# The views that composites take.
REARRANGEMENTS = (ops.VIEW_OPS["reshape"], ops.VIEW_OPS["permute_dims"])


def compose(s: Any, op: ops.Op, operands: Sequence[Any], attributes: Attributes, out: Any) -> Any:
    """For a user's back end, whose values may say nothing of their shape or dtype."""
    assert op.composite is not None
    specs = [_described(op.name, x) for x in operands]
    try:
        if op in _NEED_SPECS:
            pairs = zip(specs, operands, strict=True)
            specs = [spec or _described(op.name, s.download(x)) for spec, x in pairs]
        if None in specs:
            result = op.composite(s, *operands, *attributes)
        else:
            plan, values = plan_for(op, attributes, False, *specs), list(operands)
            plan.convert_scalars(values)
            result = compose_plan(s, plan, *values)
        return result if out is None else s.assign(out, result)
    except Unsupported as error:
        if str(error).startswith(f"{op.name}:"):
            raise
        raise Unsupported(f"{op.name}: its default needs {error}") from error


def compose_plan(s: Any, plan: Plan, *operands: Any) -> Any:
    """With `s` and `plan` given, this is the plan's `OpFunction`."""
    op, working = plan.op, dtypes.working_dtype(plan.dtype)
    assert op.composite is not None
    if not plan.has_several and not plan.result.size and plan.inputs[0].shape == plan.result.shape:
        return s.astype(operands[0], dtype=plan.result.dtype)  # An empty axis has no maximum.
    values = [
        x
        if spec.is_number or spec.dtype == working or at in op.indices
        else s.astype(x, dtype=working)
        for at, (x, spec) in enumerate(zip(operands, plan.inputs, strict=False))
    ]
    outcome = op.composite(s, *values, *plan.attributes)
    results = [
        x if working == plan.dtype and not _is_half(spec) else s.astype(x, dtype=spec.dtype)
        for x, spec in zip(outcome if plan.has_several else [outcome], plan.results, strict=True)
    ]
    if plan.has_out:
        return s.assign(operands[-1], results[0])
    return results if plan.has_several else results[0]


def rearranged(s: Any, op: ops.ViewOp, x: Any, argument: Any) -> Any:
    """One of `REARRANGEMENTS`. A user's back end lacks them, since a Tensor's arrive as `view`."""
    if isinstance(x, np.ndarray):
        return getattr(np, op.name)(x, argument)
    layout = op.rule(row_major(shape_of(s, x)), argument)
    assert layout is not None
    return s.view(s.copy(x), *layout)  # `view` needs compact storage, which x may not be.


def _is_half(spec: Spec) -> bool:
    return dtypes.NAMES[spec.dtype] in dtypes.HALVES


def _described(what: str, x: Any) -> Spec | None:
    """The operand's spec, or None for a back end's value that has no shape and NumPy dtype."""
    if scalar := arguments.as_scalar(what, x):
        return scalar[0]
    if hasattr(x, "shape") and isinstance(getattr(x, "dtype", None), np.dtype):
        return spec_of(tuple(x.shape), dtypes.resolve_dtype(what, x.dtype))
    return None
