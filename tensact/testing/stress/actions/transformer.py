"""Actions that send a transformer's ops, plainly or as a recording's call.

The conformance suite says what they must give.
"""

from typing import Any

import numpy as np

from tensact.testing.stress.program import Program, Variable

# Attention's oracle works one query at a time.
_MAX_QUERY_ELEMENTS = 256
# Far enough from overflow, and from scores so large that their error bound says nothing.
_LIMIT = 10


def _operand(p: Program, x: Variable, shape: tuple[int, ...], *dtypes: Any) -> Any:
    """A new variable beside x, or a NumPy array, as it must be if other actions lack its dtype."""
    dtype = np.dtype(p.choose([x.twin.dtype, *dtypes]))
    if dtype.char in "efd" and p.rng.random() < 0.7:
        return p.upload(x.session, shape, dtype)
    return p.noise(shape, dtype)


def _send(p: Program, name: str, x: Variable, operands: dict[str, Any], **attributes: Any) -> None:
    """`operands` follow x, and come by position up to the first that the op takes by keyword."""
    from tensact.testing.conformance.transformer_oracle import ORACLES

    given = [x, *operands.values()]
    keywords = [key for key in operands if key in ("scale", "lengths")]

    def apply(op: Any, *values: Any) -> Any:
        split = len(values) - len(keywords)
        return op(*values[:split], **dict(zip(keywords, values[split:], strict=True)), **attributes)

    twins = [each.twin if isinstance(each, Variable) else each for each in given]
    sent = [each.tensor if isinstance(each, Variable) else each for each in given]
    op, label = getattr(x.session, name), name
    if p.rng.random() < 0.4:
        # Every operand is an input, so the call must use none of these zeros.
        examples = [_zero_like(twin) for twin in twins]
        tensor = x.session.record(lambda *values: apply(op, *values), *examples)(*sent)
        label = f"recorded({name})"
    else:
        tensor = apply(op, *sent)
    shown = [f"{key}={_shown(each)}" for key, each in (operands | attributes).items()]
    reads = [each for each in given if isinstance(each, Variable)]
    due = apply(ORACLES[name], *twins)
    p.expect_close(f"{label}({', '.join([str(x), *shown])})", tensor, due, *reads)


def _zero_like(twin: Any) -> Any:
    if isinstance(twin, np.ndarray):
        return np.zeros(twin.shape, twin.dtype)
    return None if twin is None else type(twin)()


def _shown(x: Any) -> str:
    if not isinstance(x, np.ndarray):
        return str(x)
    return str(x.tolist()) if x.dtype.kind == "i" else f"random {x.dtype}{x.shape}"


def linear(p: Program, x: Variable) -> None:
    from tensact.testing.conformance.samples import BFLOAT16, E4M3, E5M2

    if not x.twin.ndim:
        return
    x, outputs = p.tame(x), p.choose([1, 3, 5])
    weight = _operand(p, x, (outputs, x.twin.shape[-1]), "float16", BFLOAT16, E4M3, E5M2)
    bias = _operand(p, x, (outputs,)) if p.rng.random() < 0.5 else p.choose([None, 0.5])
    scale = _operand(p, x, (outputs, 1)) if p.rng.random() < 0.5 else p.choose([None, 0.25])
    _send(p, "linear", x, {"weight": weight, "bias": bias, "scale": scale})


def attention(p: Program, x: Variable) -> None:
    if not 0 < x.twin.size <= _MAX_QUERY_ELEMENTS:
        return
    if x.twin.ndim < 3:
        x = p.upload(x.session, (2, 2, *(1, 1, *x.twin.shape)[-2:]), x.twin.dtype)
    x, positions = p.tame(x, _LIMIT), p.rng.randint(1, 6)
    *batch, heads, _, features = x.twin.shape
    groups = p.choose([1, heads])
    k, v = (_operand(p, x, (*batch, groups, positions, n), "float16") for n in (features, 3))
    counts = np.abs(p.noise(tuple(batch), "int32")) % (positions + 3) - 1
    lengths: Any = p.choose([None, p.rng.randint(-1, positions + 1), np.array(counts)])
    if isinstance(lengths, np.ndarray) and p.rng.random() < 0.5:
        lengths = p.constant(x.session, lengths)
    _send(p, "attention", x, {"k": k, "v": v, "lengths": lengths}, causal=p.rng.random() < 0.5)


def rms_norm(p: Program, x: Variable) -> None:
    if x.twin.ndim:
        x, is_vector = p.tame(x), p.rng.random() < 0.5
        weight = _operand(p, x, x.twin.shape[-1:], "float16") if is_vector else p.choose([None, 2])
        _send(p, "rms_norm", x, {"weight": weight})


def silu(p: Program, x: Variable) -> None:
    _send(p, "silu", x if x.twin.dtype.kind == "f" else p.tame(x), {})


ACTIONS = {linear: 1, attention: 1, rms_norm: 1, silu: 1}
