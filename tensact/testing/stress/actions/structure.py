"""Actions that move elements, by position or by index, into a new tensor."""

import numpy as np

from tensact.testing.stress.program import Program, Variable

# Actions that give more elements than they read leave larger tensors alone.
_MAX_GROWING = 512


def copy(p: Program, x: Variable) -> None:
    p.define(f"{x}.copy()", x.tensor.copy(), x.twin, x)


def triangle(p: Program, x: Variable) -> None:
    if x.twin.ndim >= 2:
        name, k = p.choose(["tril", "triu", "diagonal"]), p.rng.randint(-1, 1)
        if name == "diagonal":
            tensor, twin = x.session.diagonal(x.tensor, offset=k), np.diagonal(x.twin, k, -2, -1)
        else:
            tensor, twin = getattr(x.session, name)(x.tensor, k), getattr(np, name)(x.twin, k)
        p.define(f"{name}({x}, {k})", tensor, twin, x)


def embed_diagonal(p: Program, x: Variable) -> None:
    if x.twin.ndim and x.twin.size * x.twin.shape[-1] <= _MAX_GROWING:
        twin = np.where(np.eye(x.twin.shape[-1], dtype=bool), x.twin[..., None], 0)
        p.define(f"embed_diagonal({x})", x.session.embed_diagonal(x.tensor), twin, x)


def join(p: Program, x: Variable) -> None:
    if x.twin.size <= _MAX_GROWING:
        name, y = p.choose(["concat", "stack"]) if x.twin.ndim else "stack", p.partner(x)
        axis = p.rng.randrange(x.twin.ndim + (name == "stack"))
        tensor = getattr(x.session, name)([x.tensor, y.tensor], axis)
        twin = getattr(np, name)([x.twin, y.twin], axis=axis)
        p.define(f"{name}([{x}, {y}], {axis})", tensor, twin, x, y)


def pad(p: Program, x: Variable) -> None:
    if x.twin.ndim and x.twin.size <= _MAX_GROWING:
        low, high = ([p.rng.randrange(3) for _ in x.twin.shape] for _ in range(2))
        twin = np.pad(x.twin, list(zip(low, high, strict=True)), constant_values=4)
        p.define(
            f"pad({x}, {low}, {high}, 4)", x.session.pad(x.tensor, low, high, value=4), twin, x
        )


def take(p: Program, x: Variable) -> None:
    if x.twin.ndim and x.twin.size:
        axis = p.rng.randrange(x.twin.ndim)
        n = x.twin.shape[axis]
        at = p.constant(x.session, np.array([p.rng.randrange(-n, n) for _ in range(3)]))
        tensor = x.session.take(x.tensor, at.tensor, axis)
        p.define(f"take({x}, {at}, {axis})", tensor, np.take(x.twin, at.twin, axis), x, at)


def gather(p: Program, x: Variable) -> None:
    if x.twin.ndim and x.twin.size:
        n, *rest = x.twin.shape
        rows = [p.rng.randint(-1, n) for _ in range(3)]
        tensor = x.session.gather(
            x.tensor,
            np.array(rows)[:, None],
            offset_dims=range(1, x.twin.ndim),
            collapsed_slice_dims=0,
            start_index_map=0,
            slice_sizes=(1, *rest),
        )
        p.define(f"gather({x}, rows {rows})", tensor, x.twin[np.clip(rows, 0, n - 1)], x)


def scatter_add(p: Program, x: Variable) -> None:
    if not x.twin.ndim or not x.twin.size:
        return
    if x.twin.dtype.kind == "f":  # Integer sums are exact in any order.
        x = p.upload(x.session, x.twin.shape, "int32")
    n, *rest = x.twin.shape
    rows = [p.rng.randint(0, n) for _ in range(3)]
    updates = p.upload(x.session, (3, *rest), x.twin.dtype)
    tensor = x.session.scatter_add(
        x.tensor,
        np.array(rows)[:, None],
        updates.tensor,
        update_window_dims=range(1, x.twin.ndim),
        inserted_window_dims=0,
        scatter_dims_to_operand_dims=0,
    )
    twin = np.concatenate([x.twin, x.twin[:1]])  # The extra row takes what falls outside.
    np.add.at(twin, rows, updates.twin)
    p.define(f"scatter_add({x}, rows {rows}, {updates})", tensor, twin[:n], x, updates)


def block(p: Program, x: Variable) -> None:
    if not x.twin.ndim:
        return
    sizes = tuple(p.rng.randint(min(n, 1), n) for n in x.twin.shape)
    starts = [p.rng.randint(-1, n) for n in x.twin.shape]
    clamped = np.clip(starts, 0, np.subtract(x.twin.shape, sizes))
    key = tuple(slice(at, at + size) for at, size in zip(clamped, sizes, strict=True))
    if p.rng.random() < 0.5:
        tensor = x.session.dynamic_slice(x.tensor, starts, sizes)
        p.define(f"dynamic_slice({x}, {starts}, {sizes})", tensor, x.twin[key], x)
    else:
        update, twin = p.upload(x.session, sizes, x.twin.dtype), x.twin.copy()
        twin[key] = update.twin
        tensor = x.session.dynamic_update_slice(x.tensor, update.tensor, starts)
        p.define(f"dynamic_update_slice({x}, {update}, {starts})", tensor, twin, x, update)


ACTIONS = {
    copy: 1, triangle: 3, embed_diagonal: 1, join: 2, pad: 1, take: 1, gather: 1, scatter_add: 1,
    block: 2,
}  # fmt: skip
