"""Random programs give the same values recorded as they do in NumPy, line by line."""

import random

import numpy as np
import pytest

SHAPE = (4, 6)
VIEWS = [
    "{}[1:]", "{}[:-1]", "{}[::-1]", "{}[:, ::2]", "{}[:, 1::2]", "{}.T", "{}[0]", "{}[-1]",
    "{}[..., None]", "{}[None]", "{}[..., 0]", "{}[:2]",
]  # fmt: skip
MAKERS = [
    "{a} + {b}", "{a} * {b}", "{a} - k * {b}", "xp.maximum({a}, {b})", "-{a}", "{a}.copy()",
    "xp.where({a} > {b}, {a}, 1.0)", "abs({a}) % 7", "xp.roll({a}, 1, 0)", "xp.roll({a}, -2, -1)",
    "xp.concatenate([{a}, {b}])", "xp.stack([{a}, {b}], -1)", "{a}.sum(0)", "{a}.max(-1)",
    "{a}.sum(keepdims=True)", "{a} @ {b}.T", "xp.zeros_like({a})", "xp.full_like({a}, k + 1)",
    "{a}.astype('int32').astype(float)", "xp.sort({a})", "xp.cumsum({a}, 0)", "{a}[[0, -1]]",
    "{a} + {a}.flat[1]", "{a} * xp.vdot({b}, {b})", "xp.hypot({a}, 0 * {a})", "{a}.flatten()",
    "{a} + np.arange({a}.shape[-1])",
]  # fmt: skip
WRITES = [
    "{a}[...] = {b}", "{a} += {b}", "{a} *= -1", "{a}[{a} > 2] = k", "{a}.flat[0] = 3",
    "xp.subtract({a}, {b}, out={a})", "{a}[[0]] = 2", "{a}[...] = {a} * 2 + {b}",
]  # fmt: skip


def program(rng):
    """Lines that NumPy accepts. The values are whole numbers, so any order of sums is exact."""
    scope = {"xp": np, "np": np, "k": 2.0} | {f"v{n}": np.ones(SHAPE) for n in range(3)}
    names, lines = ["v0", "v1", "v2"], []
    while len(lines) < 24:
        a, b = (rng.choice(names[-4:] if rng.random() < 0.6 else names) for _ in "ab")
        kind, new = rng.random(), f"v{len(names)}"
        if kind < 0.25:
            line = f"{new} = {rng.choice(VIEWS).format(a)}"
        elif kind < 0.75:
            line = f"{new} = ({rng.choice(MAKERS).format(a=a, b=b)})" + " % 9" * (
                rng.random() < 0.5
            )
        else:
            line = rng.choice(WRITES).format(a=a, b=b)
        try:
            exec(line, scope)
        except (ValueError, IndexError):
            continue
        if kind < 0.75 and not (isinstance(scope[new], np.ndarray) and 1 < scope[new].size < 500):
            continue
        names += [new] * (kind < 0.75)
        lines.append(line)
    return "\n".join(lines), rng.sample(names, 3)


def arguments(rng, upload):
    """Two arguments, compact or not, that may overlap; and all that a write could reach."""
    values = np.random.default_rng(rng.getrandbits(32))
    big, other = (upload(values.integers(-3, 4, (12, 12)).astype(float)) for _ in range(2))
    choices = [
        lambda x: x[:4, :6].copy(),
        lambda x: x[:2].reshape(SHAPE),
        lambda x: x[1:3].reshape(SHAPE),
        lambda x: x[:4, :6],
        lambda x: x[:6, 2:6].T,
        lambda x: x[::3, ::-2],
    ]
    first = rng.choice(choices)(big)
    second = first if rng.random() < 0.15 else rng.choice(choices)(rng.choice([big, other]))
    return [first, second], [big, other]


def check(s, seed):
    source, returned = program(random.Random(seed))

    def function_on(xp, closed):
        def function(v0, v1, k):
            scope = {"xp": xp, "np": np, "k": k, "v0": v0, "v1": v1, "v2": closed}
            exec(source, scope)
            return [scope[name] for name in returned]

        return function

    closed = np.arange(24.0).reshape(SHAPE) % 5
    on_session = s.tensor(closed)
    recorded = s.record(function_on(s.xp, on_session), s.ones(SHAPE), s.ones(SHAPE), 2.0)
    for call in range(3):
        ours, our_bases = arguments(random.Random(seed + call), s.tensor)
        theirs, their_bases = arguments(random.Random(seed + call), np.array)
        due = [*function_on(np, closed)(*theirs, call - 1.0), *theirs, *their_bases, closed]
        got = [*recorded(*ours, call - 1.0), *ours, *our_bases, on_session]
        for at, (x, expected) in enumerate(zip(got, due, strict=True)):
            note = f"seed {seed}, call {call}, value {at}, returning {returned}:\n{source}"
            np.testing.assert_allclose(x.get(), expected, rtol=1e-12, err_msg=note)


def test_on_every_back_end(s):
    for seed in range(6):
        check(s, seed)


@pytest.mark.parametrize("part", range(2))
def test_as_native_code(native, part):
    for seed in range(100 + part, 140, 2):
        check(native, seed)
