"""linear, attention, rms_norm and silu through sessions, recordings and users' back ends."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from op_samples import assert_same, is_double, refused

import tensact as ta
from tensact.testing import check_backend
from tensact.testing.conformance import transformer_oracle as oracle
from tensact.testing.conformance.samples import BFLOAT16, E4M3, E5M2, sample

NAMES = ("linear", "attention", "rms_norm", "silu")
X, WEIGHT, BIAS = (
    sample(shape, "float32", at) for at, shape in enumerate([(2, 3, 8), (5, 8), (5,)])
)
SCALES = sample((5, 1), "float32", 3)
Q, K, V = (
    sample(shape, "float32", at)
    for at, shape in enumerate([(2, 4, 3, 8), (2, 2, 6, 8), (2, 2, 6, 5)])
)


def assert_due(tensor, due):
    actual = tensor.get(timeout=30)
    assert (tensor.shape, tensor.dtype) == (actual.shape, actual.dtype)
    assert due.mismatch(actual) is None


def check(s, name, *given, **keywords):
    """The op on tensors of these arrays gives what the oracle does."""

    def loaded(x):
        return s.tensor(x) if isinstance(x, np.ndarray) else x

    result = getattr(s, name)(*map(loaded, given), **{k: loaded(x) for k, x in keywords.items()})
    assert_due(result, oracle.ORACLES[name](*given, **keywords))


def check_each_op(s):
    half = X.astype(BFLOAT16)
    check(s, "linear", X, WEIGHT.astype(E4M3), BIAS, scale=SCALES)
    check(s, "linear", half, WEIGHT.astype(BFLOAT16), BFLOAT16.type(2), scale=np.float32(0.3))
    check(s, "attention", Q, K, V, causal=True, lengths=np.array([2, 2**64 - 1], np.uint64))
    check(s, "attention", Q, K.astype(BFLOAT16), V, lengths=2**70, scale=0.5)
    check(s, "rms_norm", half, WEIGHT[0], eps=0.5)
    check(s, "silu", half)


def check_a_recorded_step(s):
    """Decodes three positions into a cache full of NaN, with every number an input."""

    def step(q, k, v, at, gain):
        keys[...] = s.dynamic_update_slice(keys, k, (0, 0, at, 0))
        values[...] = s.dynamic_update_slice(values, v, (0, 0, at, 0))
        return (
            s.attention(q, keys, values, causal=True, lengths=at + 1),
            s.linear(q, weight, gain, scale=gain * 2),
            s.rms_norm(q, gain),
            s.silu(q),
        )

    keys, values = (s.full(x.shape, np.nan, dtype="float32") for x in (K, V))
    weight = s.tensor(WEIGHT.astype(E4M3))
    recorded = s.record(step, *(x[:, :, :1] for x in (Q, K, V)), 5, 9.0)
    for at, gain in enumerate([0.1, -2.0, 3]):
        q, k, v = (x[:, :, at : at + 1] for x in (Q, K, V))
        dues = [
            oracle.attention(q, K[:, :, : at + 1], V[:, :, : at + 1]),
            oracle.linear(q, WEIGHT.astype(E4M3), gain, scale=gain * 2),
            oracle.rms_norm(q, gain),
            oracle.silu(q),
        ]
        for result, due in zip(recorded(q, k, v, at, gain), dues, strict=True):
            assert_due(result, due)


def test_every_back_end_and_placement(s, request):
    if not is_double(request):  # There the conformance suite has run each op by itself.
        check_each_op(s)
    check_a_recorded_step(s)


def test_the_oracles_give_what_can_be_worked_out_by_hand():
    def same(due, values):
        np.testing.assert_allclose(due.values, values, 1e-14)

    x, weight = np.array([1.0, 2.0]), np.array([[3.0, 4.0], [5.0, 6.0]])
    same(oracle.linear(x, weight, x, scale=np.array([[2.0], [10.0]])), [23, 172])
    same(oracle.rms_norm(np.array([1.0, 7.0]), x, eps=75), [0.1, 1.4])
    same(oracle.silu(np.log([3, 1 / 3])), np.log(3) * np.array([0.75, -0.25]))
    # Equal scores give the mean of the values that a query sees. Heads 0 and 1 share their keys.
    q, k, v = np.zeros((4, 2, 1)), np.ones((2, 4, 1)), np.arange(8.0).reshape(2, 4, 1)
    means = np.array([[0.5, 1], [0.5, 1], [4.5, 5], [4.5, 5]])
    same(oracle.attention(q, k, v, causal=True, lengths=3), means[..., None])
    k = np.log([1.0, 3.0]).reshape(1, 2, 1) * np.ones(4) / 2
    same(oracle.attention(np.ones((1, 1, 4)), k, v[:1, :2]), [[[0.75]]])


def test_lengths_as_inputs_of_a_recording(session):
    def attend(lengths):
        return session.attention(Q, K, V, causal=True, lengths=lengths)

    for example, *others in [
        (1, 4, -3, 2**70, -(2**70), 2),
        (np.uint64(1), np.uint64(2**64 - 1), np.uint64(3)),
        (np.zeros(2, np.int8), np.array([-128, 127], np.int8), np.array([5, 2], np.int8)),
    ]:
        recorded = session.record(attend, example)
        for lengths in others:
            assert_due(recorded(lengths), oracle.attention(Q, K, V, causal=True, lengths=lengths))


def test_lengths_that_a_loop_counts(local):
    def body(state):
        return state[0] + 1, local.attention(Q, K, V, lengths=state[0])

    start = 0, local.zeros((2, 4, 3, 5), "float32")
    _, last = local.while_loop(lambda state: state[0] < 5, body, start)
    assert_due(last, oracle.attention(Q, K, V, lengths=4))


@pytest.mark.parametrize("per", ["tensor", "row"])
def test_linear_takes_the_scales_of_load_and_quantize(local, tmp_path, per):
    ta.save(tmp_path / "layer.safetensors", {"weight": local.tensor(WEIGHT / 1000)})
    loaded = local.load(tmp_path / "layer.safetensors", quantize=per)
    for weight, scale in loaded.values(), ta.quantize(local.tensor(WEIGHT / 1000), per=per):
        for x in X, X.astype("float16"):
            result = local.linear(x, weight, scale=scale)
            assert_due(result, oracle.linear(x, weight.get(), scale=scale.get()))
        error = local.linear(X, weight, scale=scale).get() * 1000 - X @ WEIGHT.T
        assert (np.abs(error) <= np.abs(X) @ np.abs(WEIGHT.T) / 16).all()


def test_numpy_arrays_lists_and_scalars_promote_as_in_numpy(local):
    x, wide = local.tensor(X), WEIGHT.astype("float64")
    assert_due(local.linear(x, wide), oracle.linear(X, wide))
    assert_due(local.linear(x, WEIGHT, BIAS.tolist()), oracle.linear(X, WEIGHT, BIAS.astype(float)))
    assert_due(local.rms_norm(x, np.float64(2)), oracle.rms_norm(X, np.float64(2)))
    assert_due(local.attention(Q, K, V, lengths=[4, 1]), oracle.attention(Q, K, V, lengths=[4, 1]))
    assert local.linear(x, WEIGHT, scale=SCALES.astype("float64")).dtype == np.float32
    assert local.linear(x, WEIGHT, np.int64(1)).dtype == np.float64
    due = oracle.attention(Q, K, V, causal=True, lengths=2, scale=0.5)
    numbers = {"causal": np.True_, "lengths": np.int8(2), "scale": np.float32(0.5)}
    assert_due(local.attention(Q, K, V, **numbers), due)


def test_empty_axes_and_the_ends_of_silu(local):
    assert_same(local.linear(X[0, :, :0], WEIGHT[:, :0], BIAS), np.tile(BIAS, (3, 1)))
    assert_same(local.attention(Q, K[:, :, :0], V[:, :, :0]), np.zeros((2, 4, 3, 5), "float32"))
    ends = np.array([-np.inf, -0.0, 0.0, np.inf, np.nan])
    assert_same(local.silu(local.tensor(ends)), [-0.0, -0.0, 0.0, np.inf, np.nan])


def test_each_refusal_names_its_cause(local):
    linear, attention = partial(local.linear, X, WEIGHT), partial(local.attention, Q, K, V)
    q, k, v = Q[0], K[0], V[0]
    refusals = {
        ta.ShapeMismatch: [
            ("(outputs, inputs)", lambda: local.linear(X, WEIGHT[0])),
            ("takes 5 inputs", lambda: local.linear(X, WEIGHT.T)),
            ("x has shape ()", lambda: local.linear(local.ones(()), WEIGHT)),
            ("bias has shape (5, 1)", lambda: linear(SCALES)),
            ("each row in shape (5, 1)", lambda: linear(scale=BIAS)),
            ("scale has shape (4, 1)", lambda: linear(scale=SCALES[:4])),
            ("(..., heads, positions, features)", lambda: local.attention(q[0], k[0], v[0])),
            ("(..., heads, positions, features)", lambda: local.attention(Q, k, v)),
            ("share the batch axes", lambda: local.attention(Q[:1], K, V)),
            ("q and k the features", lambda: local.attention(q[..., :4], k, v)),
            ("heads and positions", lambda: local.attention(q, k, v[:, :2])),
            ("needs a head", lambda: local.attention(q, k[:0], v[:0])),
            ("and a feature", lambda: local.attention(q[..., :0], k[..., :0], v)),
            ("multiple of k's", lambda: local.attention(q[:3], k, v)),
            ("batch axes are (2,)", lambda: attention(lengths=[1, 2, 3])),
            ("no last axis", lambda: local.rms_norm(local.ones(()))),
            ("weight has shape (5,)", lambda: local.rms_norm(X, BIAS)),
        ],
        ta.Unsupported: [
            ("not int8", lambda: local.linear(X, WEIGHT.astype("int8"))),
            ("is for storage", lambda: local.linear(X.astype(E4M3), WEIGHT)),
            ("is for storage", lambda: linear(scale=SCALES.astype(E5M2))),
            ("not int64", lambda: linear(np.arange(5))),
            ("complex128", lambda: linear(scale=1j)),
            ("is for storage", lambda: local.attention(Q, K.astype(E4M3), V)),
            ("not int64", lambda: local.rms_norm(X, np.arange(8))),
            ("complex128", lambda: local.rms_norm(X, 1j)),
            ("not int64", lambda: local.silu(local.arange(3))),
        ],
        ta.DTypeMismatch: [
            ("lengths must be integers, not bool", lambda: attention(lengths=True)),
            ("lengths must be integers, not bool", lambda: attention(lengths=np.ones(2, bool))),
            ("lengths must be integers, not float64", lambda: attention(lengths=2.0)),
        ],
        ta.InvalidArgument: [
            ("takes a tensor", lambda: local.linear(X, 2.0)),
            ("not str", lambda: linear("bias")),
            ("out of range", lambda: linear(scale=10**400)),
            ("scale must be finite", lambda: attention(scale=np.nan)),
            ("scale must be a number", lambda: attention(scale=local.ones(()))),
            ("causal must be a bool", lambda: attention(causal="yes")),
            ("changes with each call", lambda: local.record(lambda k: attention(scale=k), 1.0)),
            ("eps must not be negative", lambda: local.rms_norm(X, eps=-1)),
            ("takes a tensor", lambda: local.silu(1.0)),
        ],
    }
    for error, requests in refusals.items():
        for words, request in requests:
            with refused(error, words):
                request()
    local.sync()  # None of them was queued.


class Scoped(ta.Backend):
    def __init__(self, make):
        self.make = make

    @contextmanager
    def scope(self):
        with ta.CpuBackend().scope() as cpu:
            yield self.make(cpu)


class Opaque:
    """A back end's value that tells neither its shape nor its dtype."""

    def __init__(self, array):
        self.array = array


class Shaped(Opaque):
    """Like a PyTorch tensor, whose dtype is not NumPy's."""

    dtype = "its own"
    shape = property(lambda self: self.array.shape)


class Primitives(ta.BackendSession):
    """No delegate, and only the ops that docs/backends.md says the defaults call."""

    PROVIDED = (
        "upload astype copy view matmul add subtract multiply divide negative exp sqrt "
        "minimum maximum less greater where max sum mean"
    )

    def __init__(self, cpu, wrap):
        def call(name, *given, **keywords):
            arrays = [x.array if isinstance(x, Opaque) else x for x in given]
            result = getattr(cpu, name)(*arrays, **keywords)
            return result if name == "download" else wrap(result)

        for name in [*self.PROVIDED.split(), "download"]:
            setattr(self, name, partial(call, name))


@pytest.mark.parametrize("wrap", [np.asarray, Shaped, Opaque])
def test_a_users_back_end_gets_the_defaults_from_its_other_ops(rt, wrap):
    backend = Scoped(partial(Primitives, wrap=wrap))
    check_each_op(rt.spawn(backend).session())
    report = check_backend(backend, *NAMES, dtypes=["float16"])
    assert (report.passed, report.lacking) == (NAMES, {})


def test_a_wrapper_gets_the_defaults_in_a_recording_too(rt):
    s = rt.spawn(Scoped(ta.BackendSession)).session()
    check_each_op(s)
    check_a_recorded_step(s)


def test_a_default_names_what_it_lacks():
    with refused(ta.Unsupported, "linear: its default needs matmul: BackendSession"):
        ta.BackendSession().linear(X, WEIGHT)


def test_an_override_gets_its_arguments_as_its_signature_shows(rt):
    calls = []

    class Noting(ta.BackendSession):
        def linear(self, x, weight, /, bias=None, *, scale=None):
            calls.append((weight.dtype, bias, scale))
            return super().linear(x, weight, bias, scale=scale)

        def attention(self, q, k, v, /, *, causal=False, lengths=None, scale=None):
            calls.append((causal, lengths, scale))
            return super().attention(q, k, v, causal=causal, lengths=lengths, scale=scale)

        def rms_norm(self, x, /, weight=None, *, eps=1e-5):
            calls.append((weight, eps))
            return super().rms_norm(x, weight, eps=eps)

        def silu(self, x, /):
            calls.append(x.dtype)
            return super().silu(x)

    s = rt.spawn(Scoped(Noting)).session()
    check(s, "linear", X, WEIGHT.astype(E4M3), 0.5, scale=3)
    check(s, "linear", X, WEIGHT)
    check(s, "attention", Q, K, V, causal=True, lengths=4, scale=0.25)
    check(s, "attention", Q, K, V)
    check(s, "rms_norm", X, eps=0.5)
    check(s, "silu", X.astype(BFLOAT16))
    s.record(lambda n: s.attention(Q, K, V, lengths=n), 1)(2).get(timeout=30)
    assert calls == [
        (E4M3, 0.5, 3),
        (np.float32, 0, 1),
        (True, 4, 0.25),
        (False, 2**62, None),
        (1, 0.5),
        BFLOAT16,
        (False, 2, None),
    ]
