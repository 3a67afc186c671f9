"""Random programs give the same with fusion on, with it off, and in NumPy."""

import random
import re

import numpy as np
import pytest

import tensact as ta

SHAPE = ROWS, COLUMNS = 6, 40
STEPS = 16
# Each is exact, so that values can be compared bit for bit however long the chain.
FORMULAS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a - b,
    lambda xp, a, b: a * b,
    lambda xp, a, b: a * 3 - b,
    lambda xp, a, b: a / (xp.abs(b) + 0.5),
    lambda xp, a, b: xp.maximum(a, b),
    lambda xp, a, b: xp.where(a < b, a, -b),
    lambda xp, a, b: xp.sqrt(xp.abs(a) * 0.25),
    lambda xp, a, b: (a > b).astype(np.int32) + 1,
    lambda xp, a, b: (a + 1).astype(np.float32),
    lambda xp, a, b: a.astype(np.float64) * np.float32(0.1),
    lambda xp, a, b: a + np.arange(COLUMNS, dtype=np.float32),
]
VIEWS = [
    lambda a: a[::-1],
    lambda a: a[..., ::-1],
    lambda a: a[:1] if a.ndim == 2 else a,
    lambda a: a[..., :1],
    lambda a: a[...],
]
REDUCTIONS = [
    lambda a: a.sum(),
    lambda a: a.max(-1),
    lambda a: a.min(0),
    lambda a: a.mean(-1, keepdims=True),
]


class Program:
    """Makes the same choices from a seed, whether `xp` is a session or NumPy."""

    def __init__(self, xp, seed, has_trouble):
        self.xp, self.random, self.has_trouble = xp, random.Random(seed), has_trouble
        rng = np.random.default_rng(seed)
        kinds = [(SHAPE, "f4"), (SHAPE, "f4"), (SHAPE, "f8"), (SHAPE, "i4"), ((COLUMNS,), "f4")]
        make = np.array if xp is np else xp.tensor
        self.pool = [make((4 * rng.standard_normal(shape)).astype(to)) for shape, to in kinds]
        self.totals = []

    def run(self):
        steps = [self.compute] * 6 + [self.update] * 3 + [self.view, self.reduce, self.drop]
        for _ in range(STEPS):
            self.random.choice(steps + [self.trouble] * self.has_trouble)()

    def pick(self):
        """Mostly the newest, so that chains form."""
        return self.pool[-1] if self.random.random() < 0.5 else self.random.choice(self.pool)

    def compute(self):
        result = self.random.choice(FORMULAS)(self.xp, self.pick(), self.pick())
        if self.random.random() < 0.6 and len(self.pool) > 3:
            self.pool.pop()
        self.pool.append(result)

    def update(self):
        target, value, how = self.pick(), self.pick(), self.random.randrange(4)
        if (
            np.broadcast_shapes(target.shape, value.shape) != target.shape
            or target.dtype.kind != "f"
        ):
            return
        if how == 0:
            target += value.astype(target.dtype) * 2
        elif how == 1:
            target[...] = value * value
        elif (value.dtype, value.shape) == (target.dtype, target.shape):
            self.xp.multiply(value, target if how == 2 else 0.5, out=target)

    def view(self):
        self.pool.append(self.random.choice(VIEWS)(self.pick()))

    def reduce(self):
        self.totals.append(self.random.choice(REDUCTIONS)(self.xp.abs(self.pick()) + 1))

    def drop(self):
        if len(self.pool) > 3:
            self.pool.pop(self.random.randrange(len(self.pool)))

    def trouble(self):
        if self.random.random() < 0.6:
            cancelled = self.pick() + 1
            assert cancelled.cancel()
            self.pool.append(cancelled if self.random.random() < 0.5 else cancelled * 2)
        else:
            target = self.pick()
            self.xp.submit(_spoil, target, writes=[target])


def _spoil(*_):
    raise ArithmeticError("spoilt")


def _outcome(wait):
    try:
        return wait()
    except ta.TensactError as error:
        return type(error), re.sub(r"session-\d+", "session", str(error))


def _observe(device, queued, counts, seed, has_trouble=False, **options):
    """Each kept tensor's value or error, what `sync` raises, the statistics, and the ops fused."""
    with device.session(**options) as s:
        program = Program(s, seed, has_trouble)
        with queued(s):
            program.run()
        synced = _outcome(s.sync)
        assert all(x.done() for x in program.pool + program.totals)
        values = [[_outcome(x.get) for x in kept] for kept in (program.pool, program.totals)]
        stats = counts(s)
        same = stats.completed_ops, stats.pending_bytes, stats.strided_picks, stats.list_picks
        return values, synced, same, stats.fused_ops


def _assert_same(got, expected, seed):
    for tolerance, ours, theirs in zip((0, 1e-5), got, expected, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            if isinstance(a, tuple) or isinstance(b, tuple):
                assert a == b, seed
            else:
                np.testing.assert_allclose(a, b, tolerance, err_msg=f"seed {seed}", strict=True)


def _compare(devices, placement, queued, counts, seeds, **options):
    """Gives the ops that were fused, and each seed's values."""
    fused, results = 0, {}
    for seed in seeds:
        on, off = (
            _observe(devices(mode, placement), queued, counts, seed, **options)
            for mode in ("eager", "off")
        )
        _assert_same(on[0], off[0], seed)
        assert on[1:3] == off[1:3], seed
        assert off[3] == 0
        fused, results[seed] = fused + on[3], on[0]
    return fused, results


def _errors(results):
    return {x[0] for kept in results.values() for x in kept[0] if isinstance(x, tuple)}


def test_values_are_numpys(devices, placement, queued, counts):
    seeds = {"thread": range(30), "process": range(30, 38), "ray": range(38, 40)}[placement]
    fused, results = _compare(devices, placement, queued, counts, seeds)
    for seed, values in results.items():
        model = Program(np, seed, False)
        with np.errstate(all="ignore"):
            model.run()
        _assert_same(values, [model.pool, model.totals], seed)
    assert fused > 8 * len(seeds)


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_failures_and_cancellations_spread_alike(devices, placement, queued, counts):
    seeds = range(100, 125 if placement == "thread" else 110)
    fused, results = _compare(devices, placement, queued, counts, seeds, has_trouble=True)
    assert _errors(results) == {ta.Cancelled, ta.BackendError}
    assert fused > 4 * len(seeds)


def test_a_memory_limit_fails_the_same_ops(devices, queued, counts):
    fused, errors = 0, set()
    for limit in (7000, 10_000, 14_000):
        more, results = _compare(devices, "thread", queued, counts, range(12), memory_limit=limit)
        fused, errors = fused + more, errors | _errors(results)
    assert errors == {ta.OutOfMemory}
    assert fused > 100
