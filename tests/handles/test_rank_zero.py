"""Rank-0 tensors are scalars or arrays. Each expression runs on NumPy too, which is the oracle."""

import itertools
import operator

import numpy as np
import pytest

import tensact as ta
from tensact import collectives

# `v` is a vector, `m` a matrix, `one` has shape (1,), and `at` is an index of rank 0.
FROM_ARRAYS = """
    v.sum(); v.mean(); v.max(); v.min(); v.argmax(); m.sum((0, 1)); v.sum(0); np.prod(v)
    np.any(v); np.all(v); np.argmin(m); np.add.reduce(v); v @ v; np.dot(v, v); np.vdot(v, v)
    np.matmul(v, v); v[1]; m[1, 0]; m[1][0]; next(iter(v)); v[1, ...]; m[..., 1, 0]; v[at]
    v[at, ...]; m[at, 1]; m[at, ..., 1]; v[np.array(1)]; v[np.array(1), ...]; np.take(v, 1)
    np.take(v, at); one.reshape(()); np.squeeze(one)
"""
FROM_RANK_ZERO = """
    z; z[()]; z[...]; z[None]; z.T; z.reshape(()); z.reshape(1); z.reshape(1, 1)[0]; z.copy()
    z.astype("float32"); np.astype(z, z.dtype); np.copy(z); np.reshape(z, ()); np.ravel(z)
    np.squeeze(z); np.transpose(z); np.flip(z); np.expand_dims(z, 0); np.expand_dims(z, ())
    np.where(z > 0, z, z); np.clip(z, 0, 9); np.clip(z, None, 9); np.real(z.copy()); np.conj(z)
    np.imag(z * np.array(1j)); np.zeros_like(z); np.full_like(z, 2); +z; -z; abs(z); z + z
    2 * z; z ** 2; z > 1; np.positive(z); np.sqrt(z); np.isinf(z); np.isfinite(z); np.dot(z, z)
    z.sum(); z.sum(keepdims=True); np.take(z, 0); np.add(z, 1, out=np.zeros_like(z))
"""
OPERATORS = [
    getattr(operator, f"i{name}")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
]


def expressions(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def variables(make):
    v, m = make(np.array([1.0, 2.0, 4.0])), make(np.array([[1.0, 2.0], [3.0, 4.0]]))
    return {"v": v, "m": m, "one": make(np.array([5.0])), "at": make(np.array(1))}


def is_in_place(before, after):
    return after is before and not isinstance(after, np.bool_)  # NumPy has only two of those.


def after_update(make, source, expression):
    """Whether `+=` kept the object, and then every value that it might have changed."""
    names = variables(make)
    names["z"] = eval(source, {"np": np}, names)
    before = after = eval(expression, {"np": np}, names)
    after += True
    values = [np.asarray(x) for x in (before, after, *names.values())]
    return is_in_place(before, after), [(x.dtype, x.tolist()) for x in values]


def test_every_way_to_a_result_of_rank_0(local):
    cases = [(source, "z") for source in expressions(FROM_ARRAYS)]
    sources = ["v.sum()", "v[1, ...]", "one.reshape(()).copy()", "v.sum()[...]"]
    for case in [*cases, *itertools.product(sources, expressions(FROM_RANK_ZERO))]:
        assert after_update(local.tensor, *case) == after_update(np.array, *case), case


@pytest.mark.parametrize("update", OPERATORS)
@pytest.mark.parametrize("key", [0, (0, ...)], ids=["scalar", "array"])
def test_every_augmented_operator(local, update, key):
    def outcome(make, value, other):
        before = make(np.array([value]))[key]
        try:
            after = update(before, other)
        except (TypeError, ValueError):
            return "refused"
        return is_in_place(before, after), before.item(), after.dtype, np.asarray(after).tolist()

    is_bitwise = update in OPERATORS[-3:]
    values = [True, False] if is_bitwise else [16, np.float32(16)]
    others = [True, np.array([True, False])] if is_bitwise else [2, 0.25, np.array([1.0, 2.0])]
    for case in itertools.product(values, others):
        assert outcome(local.tensor, *case) == outcome(np.array, *case), case


def test_an_element_is_updated_through_its_index(s):
    def updated(x, y):
        x[0] += 2
        x[1] /= 2
        x[2] *= y[0]
        y[0] += x[0]
        return np.asarray(x).tolist(), np.asarray(y).tolist()

    x, y = np.array([1, 7, 3]), np.array([1.5], "float32")
    assert updated(s.tensor(x), s.tensor(y)) == updated(x, y)


def test_a_running_total_keeps_its_history(s):
    def history(x):
        total, totals = x[0].sum(), []
        for row in x:
            total += row.sum()
            totals.append(total)
        return [float(each) for each in totals]

    x = np.arange(12.0).reshape(4, 3)
    assert history(s.tensor(x)) == history(x)


def rebinds(x):
    return operator.iadd(x, 1) is not x


def test_transfers_and_collectives_keep_the_kind(local, session):
    for x, is_scalar in [(local.ones(2).sum(), True), (local.full((), 2.0), False)]:
        moved = [x.to(session), x.to(session, "float32"), x.to(local)]
        moved += collectives.broadcast(x, [local, session]) + collectives.all_reduce(
            [x, x.to(session)]
        )
        assert [each.item() for each in moved] == [2, 2, 2, 2, 2, 4, 4]
        assert [rebinds(each) for each in moved] == [is_scalar] * 7
    assert rebinds(local.ones(2).sum().freeze().to(local.device.session()))


def test_what_is_created_is_an_array_and_what_a_kernel_computes_a_scalar(local, tmp_path):
    ta.save(tmp_path / "a.safetensors", {"a": local.ones(2).sum()})
    created = [local.tensor(1), local.tensor(np.float32(1)), local.zeros(()), local.ones(())]
    assert not any(map(rebinds, [*created, local.load(tmp_path / "a.safetensors")["a"]]))
    assert rebinds(local.call("relu", local.ones(())))


def test_a_view_kernel_copies_a_scalar(local):
    @ta.view_kernel
    def as_vector(x: ta.InputTensor):
        return x.reshape(1)

    for x, expected in [(local.ones(1).sum(), 1), (local.ones(()), 2)]:
        vector = local.call(as_vector, x)
        vector += 1
        assert (x.item(), vector.item()) == (expected, 2)


def test_a_scalar_is_written_on_request(session):
    s = session
    for write in [
        lambda x: s.add(x, 3, out=x),
        lambda x: np.sum(s.ones(5), out=x),
        lambda x: s.axpby(3.0, s.ones(()), 1.0, x),
        lambda x: ta.copy(np.array(5.0), x),
        lambda x: s.submit(lambda _, array: array.fill(5), x, writes=x),
        lambda x: s.call("relu", s.full((), 5.0), out=x),
        *(lambda x, key=key: operator.setitem(x, key, 5) for key in [(), ..., None, (..., None)]),
    ]:
        total = s.ones(2).sum()
        write(total)
        assert total.item() == 5
