"""What test_elementwise.py leaves out for these ops: operators, large sizes and own back ends."""

import contextlib
import itertools
import operator
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from op_samples import assert_same, refused

import tensact as ta
from tensact.backends.cpu.conversion import COMPILED_FROM
from tensact.testing.conformance.elementwise_oracle import ARITY, expected, is_defined
from tensact.testing.conformance.elementwise_trials import edge_operands
from tensact.testing.conformance.samples import ARITHMETIC, BOOL, COMPLEXES, FLOATS, sample

COMPOSED = ["floor", "ceil", "trunc", "rint", "isnan", "isinf", "isfinite"]
LARGE = COMPILED_FROM + 37


@pytest.fixture
def cpu(rt):
    return rt.spawn("cpu").session()


def test_operators_and_ufuncs_promote_as_in_numpy(cpu):
    names = ["and_", "or_", "xor", "lshift", "rshift"]
    functions = [*(getattr(operator, name) for name in names), np.left_shift, np.bitwise_and]
    for function, left, right in itertools.product(functions, ["?", "i1", "u4"], ["?", "u1", "i8"]):
        a, b = sample(9, left), (sample(9, right, 1) % 9).astype(right)
        x, y = cpu.tensor(a), cpu.tensor(b)
        assert_same(function(x, y), function(a, b))
        assert_same(function(3, y), function(3, b))
        assert_same(~x, ~a)
    x = before = cpu.tensor([1, -2], "int16")
    x <<= 4
    x |= 1
    assert_same(before, np.array([17, -31], np.int16))


def test_uint64_and_a_signed_integer_share_no_dtype(cpu):
    with refused(ta.DTypeMismatch, "bitwise_and", "uint64", "int8"):
        cpu.ones(2, "uint64") & cpu.ones(2, "int8")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_copysign_sets_the_sign_of_nan(s, dtype):
    x, signs = s.tensor(np.full(2, np.nan, dtype)), s.tensor(np.array([-0.0, 0.0], dtype))
    assert s.signbit(s.copysign(x, signs)).get().tolist() == [True, False]


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_every_16_bit_float_in_a_large_tensor(cpu, dtype):
    a = np.arange(LARGE).astype(np.uint16).view(dtype)
    x = cpu.tensor(a)
    for name in [*COMPOSED, "signbit", "copysign"]:
        due = getattr(np, name)(*[a.astype("f"), a[::-1].astype("f")][: ARITY[name]])
        result = getattr(cpu, name)(*[x, x[::-1]][: ARITY[name]])
        assert_same(result, due if due.dtype == BOOL else due.astype(dtype), name)
    assert_same(cpu.copysign(x, x[::-1], out=x), due.astype(dtype))
    assert_same(cpu.rint(cpu.full(LARGE, -7, "int8")), np.full(LARGE, -7, np.float16))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "float64", "complex64"])
def test_a_large_masked_write(cpu, dtype):
    views = [lambda m: m, lambda m: m[::-1, ::2], lambda m: m.T[1:]]
    for view, share in itertools.product(views, [0, 0.01, 0.5, 1]):
        a = sample((523, 517), dtype)
        mask, whole = np.random.default_rng(1).random(view(a).shape) < share, cpu.tensor(a)
        cpu.where(cpu.tensor(mask), True, view(whole), out=view(whole))
        view(a)[mask] = True
        assert_same(whole, a, share)


def test_a_masked_write_whose_operands_broadcast_or_overlap(cpu):
    a = sample((523, 517), "float32")
    x = cpu.tensor(a)
    for mask in (sample((523, 1), BOOL), sample(517, BOOL)):
        a = np.where(mask, a[3, 3], a)
        assert_same(cpu.where(cpu.tensor(mask), x[3:4, 3], x, out=x), a)
    flags = sample(LARGE, BOOL)
    y = cpu.tensor(flags)
    assert_same(cpu.where(y[:-1], False, y[1:], out=y[1:]), flags[1:] & ~flags[:-1])
    assert not cpu.where(y, False, y, out=y).get().any()


@pytest.mark.traces_memory
def test_a_large_masked_write_needs_no_temporary(cpu):
    x, mask = cpu.ones(1 << 20), cpu.tensor(sample(1 << 20, BOOL))
    cpu.where(mask, 2, x, out=x).get()  # It compiles.
    tracemalloc.start()
    try:
        cpu.where(mask, 3, x, out=x)
        cpu.sync()
        assert tracemalloc.get_traced_memory()[1] < x.size / 4
    finally:
        tracemalloc.stop()


class WithoutTheseOps(ta.BackendSession):
    """Its values say nothing of their dtype."""

    def __init__(self):
        names = """add subtract multiply floor_divide negative abs real imag where less greater
            equal not_equal logical_and logical_or logical_xor logical_not astype"""
        for name in names.split():
            setattr(self, name, self._wrapped(getattr(np, name)))

    def _wrapped(self, function):
        def method(*operands, dtype=None):
            arrays = [getattr(x, "array", x) for x in operands]
            with np.errstate(all="ignore"):
                return self.upload(function(*arrays, *([] if dtype is None else [dtype])))

        return method

    def upload(self, array):
        return SimpleNamespace(array=np.array(array))

    def download(self, x):
        return x.array.copy()


class Older(ta.Backend):
    def scope(self):
        return contextlib.nullcontext(WithoutTheseOps())


def test_a_back_end_gets_them_from_its_other_ops(rt):
    s = rt.spawn(Older()).session()
    cases = [*itertools.product(COMPOSED, set(ARITHMETIC) - {FLOATS[1]})]
    cases += [(f"bitwise_{name}", BOOL) for name in ("and", "or", "xor", "invert")]
    for name, dtype in cases:
        if is_defined(name, dtype):
            arrays = [sample(9, dtype) * 3] if dtype in COMPLEXES else edge_operands(name, dtype)
            result = getattr(s, name)(*map(s.tensor, arrays)).get()
            assert expected(name, *arrays).mismatch(result) is None, (name, dtype)
    assert_same(s.floor(np.float32(2.5)), np.array(2, np.float32))
    with pytest.raises(ta.Unsupported, match="bitwise_and"):
        (s.tensor([1, 2]) & 2).get()
