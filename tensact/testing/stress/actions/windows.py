"""Actions that rank, convolve and pool. The conformance suite says what they must give."""

from typing import Literal

from tensact.testing.stress.program import Program, Variable

# The oracles work one element at a time.
_MAX_ELEMENTS = 512
_MODES: list[Literal["largest", "smallest"]] = ["largest", "smallest"]


def top_k(p: Program, x: Variable) -> None:
    from tensact.testing.conformance import window_oracle as oracle

    if x.twin.ndim and x.twin.size <= _MAX_ELEMENTS and x.twin.dtype.kind != "c":
        axis, mode = p.rng.randrange(x.twin.ndim), p.choose(_MODES)
        k, part = p.rng.randint(0, x.twin.shape[axis]), p.rng.randrange(2)
        tensor = x.session.top_k(x.tensor, k, axis=axis, mode=mode)[part]
        due = oracle.top_k(x.twin, k, axis, mode)[part]
        p.expect_close(f"top_k({x}, {k}, axis={axis}, mode={mode!r})[{part}]", tensor, due, x)


def slide(p: Program, x: Variable) -> None:
    from tensact.testing.conformance import window_oracle as oracle

    if not 0 < x.twin.size <= _MAX_ELEMENTS:
        return
    if x.twin.ndim < 3:
        x = p.upload(x.session, (1, 2, *(x.twin.shape or (1,))), x.twin.dtype)
    x, name, stride = p.tame(x), p.choose(["conv", "max_pool", "avg_pool"]), p.rng.randint(1, 2)
    axes, reads = [(2, stride, 1, 1, 1)] * (x.twin.ndim - 2), [x]
    if name == "conv":
        weight = p.upload(x.session, (2, x.twin.shape[1], *[2] * len(axes)), x.twin.dtype)
        bias = p.upload(x.session, (2,), x.twin.dtype)
        reads += [weight, bias]
        due = oracle.conv(x.twin, weight.twin, bias.twin, axes)
    elif name == "max_pool":
        due = oracle.max_pool(x.twin, axes)
    else:
        due = oracle.avg_pool(x.twin, axes, True)
    keywords = {"stride": stride, "padding": 1} | ({} if name == "conv" else {"window": 2})
    tensor = getattr(x.session, name)(*(read.tensor for read in reads), **keywords)
    p.expect_close(f"{name}({', '.join(map(str, reads))}, **{keywords})", tensor, due, *reads)


ACTIONS = {top_k: 1, slide: 2}
