"""Rules of the composite ops of neural networks. Each keeps the shape and dtype of x."""

from tensact.tensors.arguments import normalize_axes
from tensact.tensors.dtypes import KINDS
from tensact.tensors.errors import (
    DTypeMismatch,
    InvalidArgument,
    ShapeMismatch,
    Unsupported,
)
from tensact.tensors.rules.basics import (
    Outcome,
    Specs,
    require_arithmetic,
    require_fitting_scalar,
    require_tensors,
)
from tensact.tensors.spec import Spec


def _floats(op: str, x: Spec) -> Outcome:
    require_tensors(op, x)
    require_arithmetic(op, x.dtype)
    if KINDS[x.dtype] != "f":
        raise Unsupported(f"{op}: takes real float dtypes, not {x.dtype}")
    return Outcome(x.shape, x.dtype)


def softmax(op: str, specs: Specs, axis: int) -> Outcome:
    normalize_axes(op, (axis,), specs[0].shape)
    return _floats(op, specs[0])


def layer_norm(op: str, specs: Specs, eps: float) -> Outcome:
    x, *terms = specs
    outcome = _floats(op, x)
    if not x.shape:
        raise ShapeMismatch(f"{op}: shape () has no last axis")
    if not eps >= 0:
        raise InvalidArgument(f"{op}: eps must not be negative, but is {eps}")
    for name, term in zip(("weight", "bias"), terms, strict=True):
        if term.is_number:
            require_fitting_scalar(op, name, term, x.dtype)
        elif term.shape != x.shape[-1:]:
            raise ShapeMismatch(f"{op}: {name} has shape {term.shape}, but x has {x.shape}")
        elif term.dtype != x.dtype:
            raise DTypeMismatch(f"{op}: {name} is {term.dtype}, but x is {x.dtype}")
    return outcome


def gelu(op: str, specs: Specs, approximate: str) -> Outcome:
    if approximate not in ("none", "tanh"):
        raise InvalidArgument(f"{op}: approximate is 'none' or 'tanh', not {approximate!r}")
    return _floats(op, specs[0])
