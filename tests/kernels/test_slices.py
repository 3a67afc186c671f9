"""What a kernel may do with its slices and their hooks, and what it may not."""

import gc
import traceback

import numpy as np
import pytest

import tensact as ta
from tensact.backends.kernels import invocation
from tensact.backends.loops.traced import apply_plan
from tensact.tensors import ops
from tensact.tensors.plan import plan_for
from tensact.tensors.spec import WEAK_SPECS

GRID = np.arange(1, 21, dtype=np.float32).reshape(4, 5)


def run(session, body, data=GRID, **options):
    def kernel(out: ta.OutputTensor, x: ta.InputTensor):
        body(out, x)

    x = data if isinstance(data, ta.Tensor) else session.tensor(data)
    return session.call(kernel, x, **options).get(60)


def run_fused(session, body):
    def kernel(out: ta.FusedOutputTensor, x: ta.FusedInputTensor):
        body(out, x)

    return session.call(kernel, session.tensor(GRID)).get(60)


class Padded:
    def __init__(self, x):
        self.x = x

    def load(self, index):
        return np.where(index[0] >= 0, self.x[index], 0)


class Mirrored:
    def __init__(self, out):
        self.out = out

    def store(self, index, value):
        self.out[index[0], 4 - index[1]] = value


class Doubled:
    def compute(self, index, value):
        return 2 * value


class Column:
    def compute(self, index):
        return index[1]


def test_a_slice_describes_its_argument(local):
    seen = []

    def body(out, x):
        seen.extend([x.shape, x.strides, x.dim_size(-1), x.size, x.bytecount(), x.io_spec])
        seen.extend([x.runtime_spec, x.static_spec, ta.trace_slice_arg("a", x), out.io_spec.io])

    run(local, body, local.tensor(GRID).T)
    assert seen == [
        *((5, 4), (1, 5), 4, 20, 80, ta.Input),
        *(ta.RuntimeTensorSpec("float32", (5, 4)), ta.StaticTensorSpec(np.float32, 2)),
        *("a=5x4xfloat32", ta.IO.Output),
    ]


def check_elements_runs_and_parts(session):
    def body(out, x):
        out[0, 0] = x[3, 4] + 1
        out.store((1, 1), x.load((2, 0), 3) * 2)
        out[2] = x[0, ::-1]
        out[3, 3:] = 7
        ta.foreach(lambda i: out.store((3, i), [sum(x.load((i, 0), 5))]), out[3, :2])

    expected = [[21, 0, 0, 0, 0], [0, 22, 24, 26, 0], [5, 4, 3, 2, 1], [15, 40, 0, 7, 7]]
    np.testing.assert_array_equal(run(session, body), expected)


def test_elements_runs_and_parts(rt):
    for backend in ("cpu", ta.ListBackend()):
        check_elements_runs_and_parts(rt.spawn(backend).session())


def test_cuda_slices_give_cupy_views(cuda, rt):
    import cupy

    session, seen = rt.spawn(cuda).session(), []
    check_elements_runs_and_parts(session)

    def body(out, x):
        seen.append((isinstance(x.raw, cupy.ndarray), x.raw.shape, x.raw.strides))
        seen.append(x.raw.data.ptr - x[1:].raw.data.ptr)
        assert out.raw.shape == (5, 4)

    assert not run(session, body, session.tensor(GRID).T).any()
    assert seen == [(True, (5, 4), (4, 20)), -4]


def test_what_is_left_unwritten_is_zero(local, monkeypatch):
    allocate = invocation._allocate

    def dirty(executor, storage):
        allocate(executor, storage)
        storage.data.fill(99)

    monkeypatch.setattr(invocation, "_allocate", dirty)
    for key in [np.s_[1:-1, 1:-1], np.s_[:0], np.s_[::2], np.s_[2], np.s_[2:0:-1], np.s_[3:, 2:]]:
        expected = np.zeros_like(GRID)
        expected[key] = 1
        result = run(local, lambda out, x, key=key: ta.foreach(lambda i: 1, out[key]))
        np.testing.assert_array_equal(result, expected)

    def swallows_an_error(out, x):
        with pytest.raises(IndexError):
            ta.foreach(lambda r, c: x[r, x[r, c].astype(int)], out)

    for body in (swallows_an_error, lambda out, x: None, lambda out, x: out.raw):
        assert not run(local, body).any()
    kept = run(local, lambda out, x: out.store((0, 0), [5]), out=local.ones((1, 2)))
    np.testing.assert_array_equal(kept, [[5, 1]])


def test_io_specs_are_enforced(local):
    for body, error, message in [
        (lambda out, x: x.__setitem__((0, 0), 1), ta.InvalidArgument, "'x' is an input"),
        (lambda out, x: x[1:].store((0, 0), [1]), ta.InvalidArgument, "'x' is an input"),
        (lambda out, x: ta.foreach(lambda i: 0, x), ta.InvalidArgument, "'x' is an input"),
        (lambda out, x: out[0, 0], ta.InvalidArgument, "'out' is an output"),
        (lambda out, x: out.load((0, 0), 2), ta.InvalidArgument, "'out' is an output"),
        (lambda out, x: ta.foreach(lambda i: out[i], out), ta.InvalidArgument, "'out' is an out"),
        (lambda out, x: x.load((0, 3), 3), IndexError, "index 5 on axis 1 .* 'x'"),
        (lambda out, x: out.store((4, 0), [1]), IndexError, "index 4 on axis 0 .* 'out'"),
        (lambda out, x: x[-1, 0], IndexError, "index -1 on axis 0 .* 'x'"),
        (lambda out, x: np.sum(x), ta.InvalidArgument, "'x' is no array"),
        (lambda out, x: x.with_fusion(Column()), ta.InvalidArgument, "'x' takes no fusion"),
        (lambda out, x: x.raw.fill(0), ta.BackendError, "x=4x5xfloat32.*read-only"),
    ]:
        with pytest.raises(error, match=f"kernel 'kernel'.*{message}"):
            run(local, body)
    local.sync()


def test_nothing_that_a_kernel_keeps_reaches_a_tensor(local):
    kept = []

    def kernel(out: ta.OutputTensor, x: ta.InputTensor):
        np.matmul(x.raw, np.eye(5, dtype=np.float32), out=out.raw)
        ta.foreach(lambda i: kept.append(x[i]) or 0, out[:0])
        kept.extend([x, out.raw])

    result = local.call(kernel, local.tensor(GRID))
    local.sync()
    value, x, raw = kept
    raw[:] = 0
    np.testing.assert_array_equal(result.get(), GRID)
    for use in (lambda: x[0, 0], lambda: x.raw, lambda: x.shape, lambda: x[1:]):
        with pytest.raises(ta.RuntimeStateError, match="argument 'x' of kernel 'kernel'"):
            use()
    with pytest.raises(ta.InvalidArgument, match="kept from another foreach"):
        run(local, lambda out, x: ta.foreach(lambda i: value, out))


def test_calls_free_their_tensors_without_the_collector(local, eventually):
    kept = []
    gc.disable()
    try:
        run(local, lambda out, x: kept.extend([out, x]) or ta.foreach(lambda i: x[i], out[1:]))
        with pytest.raises(IndexError) as caught:
            run(local, lambda out, x: ta.foreach(lambda r, c: x[r, c + 1], out))
        traceback.clear_frames(caught.tb)  # The caller's frames hold handles.
        eventually(lambda: not local._mailbox.memory.own.nbytes)
    finally:
        gc.enable()


def test_races_are_refused(local):
    def twice(out, x):
        ta.foreach(lambda i: x[i] + 1, out)
        ta.foreach(lambda i: x[i] + 1, out)

    for body, message in [
        (lambda out, x: ta.foreach(lambda r, c: x[3 - r, c], out), "'out' is written and, as 'x'"),
        (lambda out, x: ta.foreach(lambda r, c: x[r, (c + 1) % 5], out), "'out' is written"),
        (lambda out, x: ta.foreach(lambda i: out.__setitem__((0, 0), x[i]), out), "more than one"),
        (lambda out, x: x.raw, "'x' is the same tensor as 'out'"),
        (twice, "'x' is read after"),
    ]:
        same = local.tensor(GRID)
        with pytest.raises(ta.InvalidArgument, match=f"kernel 'kernel': .*{message}"):
            run(local, body, same, out=same)

    def add_one(out, x):
        ta.foreach(lambda i: x[i] + 1, out)

    t = local.tensor(GRID)
    with pytest.raises(ta.InvalidArgument, match="'out' is written and overlaps argument 'x'"):
        run(local, add_one, t[1:], out=t[:-1])
    np.testing.assert_array_equal(run(local, add_one, t, out=t), GRID + 1)
    np.testing.assert_array_equal(
        run(local, add_one, t[:, :4:2], out=t[:, 1::2]), GRID[:, :4:2] + 2
    )


def test_a_mutable_input_reads_its_own_element_or_ones_that_are_not_written(local):
    def red_black(x: ta.MutableInputTensor):
        ta.foreach(lambda i: x[2 * i] + x[2 * i + 1] + x[2 * i + 2], x[1:-1:2])

    def shift(x: ta.DynamicTensor):
        ta.foreach(lambda i: x[i + 1], x[:-1])

    def write_then_read(x: ta.MutableInputTensor):
        def body(i):
            x[i] = x[i] + 1
            return x[i] * 2

        ta.foreach(body, x)

    x = local.arange(5)
    assert local.call(red_black, x) is x
    assert x.get().tolist() == [0, 3, 2, 9, 4]
    assert local.call(write_then_read, x).get().tolist() == [2, 8, 6, 20, 10]
    with pytest.raises(ta.InvalidArgument, match="'shift': argument 'x' is written and read"):
        local.call(shift, x).get()


def test_hooks(local):
    def copy(source, out):
        ta.foreach(lambda i: source[i], out)

    def shifted(out, x):
        padded = x.with_fusion(Padded(x))
        ta.foreach(lambda r, c: padded[r - 1, c], out)

    def outside_foreach(out, x):
        out.with_fusion(Doubled()).store((1, 0), x.with_fusion(Column()).load((0, 0), 5))

    columns = np.broadcast_to(np.arange(5), (4, 5))
    for body, expected in [
        (lambda out, x: copy(x, out), GRID),
        (shifted, np.pad(GRID, ((1, 0), (0, 0)))[:-1]),
        (lambda out, x: copy(x, out.with_fusion(Mirrored(out))), GRID[:, ::-1]),
        (lambda out, x: copy(x, out.with_fusion(Doubled())), 2 * GRID),
        (lambda out, x: copy(x.with_fusion(Column()), out), columns),
        (lambda out, x: copy(x, out.with_fusion(Column())), columns),
        (lambda out, x: ta.foreach(Column(), out), columns),
        (outside_foreach, 2 * columns * (np.arange(4) == 1)[:, None]),
    ]:
        np.testing.assert_array_equal(run_fused(local, body), expected)
    for body, message in [
        (lambda out, x: x.with_fusion(Doubled()), "'x' is a FusedInput, which takes no Compute"),
        (lambda out, x: out.with_fusion(Doubled()).with_fusion(Doubled()), "'out' has a fusion"),
        (lambda out, x: x.with_fusion(len), "exactly one of load, store and compute"),
        (lambda out, x: x.raw, "'x' is fused"),
    ]:
        with pytest.raises(ta.InvalidArgument, match=message):
            run_fused(local, body)

    def declared(out: ta.FusedOutputTensor[ta.StaticTensorSpec(fusion=Doubled())]):
        ta.foreach(lambda i: i, out)

    assert local.call(declared, out=local.zeros(3)).get().tolist() == [0, 2, 4]


def test_folds_stand_in_for_storage(local, monkeypatch):
    """The kernel reads `row + 1` in place of x, and its output is stored with 1 added."""
    row, run_kernel = local.tensor(GRID[0]), invocation.run_kernel
    plus = plan_for(ops.ADD, (), False, row._ref.spec, WEAK_SPECS[float])

    def folding(executor, call):
        target = call.refs[0]
        folds = {
            0: lambda value, read, write: write(target, apply_plan(plus, [value, 1.0])),
            1: lambda read: apply_plan(plus, [read(row._ref), 1.0]),
        }
        run_kernel(executor, call, folds, [target])

    monkeypatch.setattr("tensact.backends.kernels.invocation.run_kernel", folding)
    result = run_fused(local, lambda out, x: ta.foreach(lambda i: x[1:, ::-1][i], out[:3]))
    np.testing.assert_array_equal(result, [*[GRID[0, ::-1] + 2] * 3, [1] * 5])
