"""Builds loops on sample arrays, and compares their results."""

import ml_dtypes
import numpy as np

from tensact.backends.loops.expression import Apply, Load, Loop, LoopCall, Reduce, Scalar, Store
from tensact.tensors import dtypes
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import BOOL, KINDS


class Case:
    """Builds a loop on host arrays, which may be views, and runs it on a session's copies."""

    def __init__(self, shape):
        self.shape, self.steps, self.arrays, self.scalars = shape, [], [], []
        self.stores, self.checks, self.reduction = [], [], None

    def step(self, step):
        self.steps.append(step)
        return len(self.steps) - 1

    def slot(self, array):
        for slot, known in enumerate(self.arrays):
            if known is array:
                return slot
        self.arrays.append(array)
        return len(self.arrays) - 1

    def load(self, array):
        return self.step(Load(self.slot(array), array.dtype))

    def scalar(self, value, dtype):
        self.scalars.append(value)
        return self.step(Scalar(len(self.scalars) - 1, dtype))

    def apply(self, op, *operands, dtype=None):
        return self.step(Apply(op, operands, dtype or self.steps[operands[-1]].dtype))

    def store(self, value, out=None):
        out = np.zeros(self.shape, self.steps[value].dtype) if out is None else out
        self.stores.append(Store(self.slot(out), value))
        return out

    def reduce(self, op, value, axes, dtype, keepdims=False):
        shape = [
            1 if at in axes else n for at, n in enumerate(self.shape) if keepdims or at not in axes
        ]
        out = np.zeros(shape, dtype)
        self.reduction = Reduce(self.slot(out), op, value, axes, dtype)
        return out

    def call(self, arrays=None):
        loop = Loop(tuple(self.steps), tuple(self.stores), self.reduction, tuple(self.checks))
        return LoopCall(loop, self.shape, arrays or self.arrays, self.scalars)

    def run(self, session):
        owners = {id(_owner(x)): _owner(x) for x in self.arrays}
        copies = {key: session.upload(owner) for key, owner in owners.items()}
        views = [session.view(copies[id(_owner(x))], *_layout(x)) for x in self.arrays]
        failed = session.run_loop(self.call(views))
        for key, owner in owners.items():
            owner[...] = session.download(copies[key])
        return failed


def _owner(x):
    return x if x.base is None else x.base


def _layout(x):
    offset = (x.ctypes.data - _owner(x).ctypes.data) // x.itemsize if x.size else 0
    return x.shape, [stride // x.itemsize for stride in x.strides], offset


def edges(dtype):
    if KINDS[dtype] == "b":
        return np.array([False, True])
    if KINDS[dtype] in "iu":
        low, high = dtypes.integer_range(dtype)
        near = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 100, high - 1, high]
        return np.array([n for n in near if n >= low], dtype)
    if KINDS[dtype] == "c":
        parts = [0.0, 1.0, -2.5, 1e-9, 3e9]
        return np.array([complex(a, b) for a in parts for b in parts[:4]], dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, float(info.smallest_subnormal), 0.1, 0.5, 1, 2, 3, 7.5, float(info.max), np.inf]
    return convert(np.array([*sizes, *[-n for n in sizes], -0.0, np.nan]), dtype)


def randoms(dtype, shape, seed=0):
    rng = np.random.default_rng(seed)
    if KINDS[dtype] in "biu":
        low, high = (0, 1) if dtype == BOOL else dtypes.integer_range(dtype)
        return rng.integers(low, high, shape, dtype, endpoint=True)
    values = 3 * rng.standard_normal((2, *shape))
    return convert(values[0] + 1j * values[1] if KINDS[dtype] == "c" else values[0], dtype)


def pairs(dtype):
    """Every pair of edges, amid random values: the length is odd, so a row has a tail."""
    x, y = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))
    rest = 201 - x.size % 2
    return [np.concatenate([randoms(dtype, (rest,), seed), z]) for seed, z in enumerate((x, y))]


def assert_same(got, expected, what, epsilons=0, zeros_signed=True):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
    kind = KINDS[got.dtype]
    if kind in "biu":
        np.testing.assert_array_equal(got, expected, what)
        return
    info = ml_dtypes.finfo(got.dtype)
    with np.errstate(invalid="ignore"):
        got, expected = (x.astype(complex if kind == "c" else float) for x in (got, expected))
    tolerances = epsilons * float(info.eps), epsilons * float(info.smallest_subnormal)
    np.testing.assert_allclose(got, expected, *tolerances, err_msg=what)
    if zeros_signed and kind == "f":
        zeros = (got == 0) & (expected == 0)
        np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros]), what)
