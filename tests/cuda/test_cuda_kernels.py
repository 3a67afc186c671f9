"""The CUDA kernels against NumPy: in the CuPy double, and on a real GPU where there is one."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tensact.backends.cuda import kernels, launch
from tensact.backends.cuda.allocation import as_cupy
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.provider import cupy
from tensact.tensors import dtypes, ops
from tensact.tensors.layout import Layout, row_major
from tensact.tensors.plan import Plan
from tensact.tensors.spec import WEAK_SPECS, spec_of

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
INEXACT = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


@pytest.fixture(autouse=True)
def _provider(cuda):
    """NumPy's answers overflow on purpose."""
    with np.errstate(all="ignore"):
        yield


def upload(array):
    raw = cupy().asarray(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return DeviceArray(raw.data, dtypes.resolve_dtype("test", array.dtype), row_major(array.shape))


def download(array):
    return as_cupy(array).get().view(array.dtype)


def viewed(base, view):
    """The same view of `base` on the host and on the device, and the device's whole array."""
    part, whole = view(base), upload(base)
    offset = (part.ctypes.data - base.ctypes.data) // base.itemsize
    layout = Layout(part.shape, tuple(step // base.itemsize for step in part.strides), offset)
    return part, DeviceArray(whole.memory, whole.dtype, layout), whole


def run(op, *operands, attributes=(), out=None):
    values = [*operands] if out is None else [*operands, out]
    specs = [WEAK_SPECS.get(type(x)) or spec_of(x.shape, x.dtype) for x in values]
    plan = Plan(op, attributes, out is not None, *specs)
    plan.convert_scalars(values)
    result = kernels.bind(plan)(*values)
    if plan.destination is not None:
        return download(values[plan.destination])
    assert result.layout == row_major(plan.result.shape)
    return download(result)


def astype(array, name):
    return run(ops.ASTYPE, upload(array), attributes=(dtypes.by_name(name),))


def whole_numbers(shape, name, seed=0):
    """Small enough that sums of them are exact in any order."""
    real, imag = np.random.default_rng(seed).integers(-3, 4, (2, *np.atleast_1d(shape)))
    return (real + 1j * imag if "complex" in name else real).astype(dtypes.by_name(name))


def random_bits(size, name, seed=0):
    dtype = dtypes.by_name(name)
    return np.random.default_rng(seed).integers(0, 256, size * dtype.itemsize, np.uint8).view(dtype)


def wide(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def assert_same(actual, expected, note=""):
    """Equal in shape, dtype, value and the sign of zero. Any NaN equals any other."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    if expected.dtype.kind not in "biuc":
        actual, expected = wide(actual), wide(expected)
        zeros = expected == 0
        assert np.array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros])), note
    np.testing.assert_array_equal(actual, expected, err_msg=str(note))


@pytest.mark.parametrize("name", ["int8", "uint16", "int64", *INEXACT[:4]])
def test_real_arithmetic_on_random_bits_is_exact(name):
    a, b = random_bits(5003, name), random_bits(5003, name, 1)
    for op in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.DIVIDE):
        assert_same(run(op, upload(a), upload(b)), getattr(np, op.name)(a, b), op.name)
    for op in (ops.NEGATIVE, ops.SQRT):
        assert_same(run(op, upload(a)), getattr(np, op.name)(a), op.name)


@pytest.mark.parametrize("name", NARROW)
def test_every_narrow_float_widens_exactly_and_is_copied_bit_for_bit(name):
    dtype = dtypes.by_name(name)
    values = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    assert_same(astype(values, "float32"), values.astype(np.float32))
    assert astype(values, name).tobytes() == values.tobytes()


@pytest.mark.parametrize("name", NARROW)
def test_narrowing_rounds_as_ml_dtypes_does(name):
    # Every sign, exponent and leading fraction, with each kind of tail.
    heads = np.arange(1 << 13, dtype=np.uint32)[:, None] << 19
    tails = np.uint32([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x8000, 0x8001, 0x18000, 0x7FFFF])
    values = (heads | tails).view(np.float32)
    clipped = np.clip(values, -448, 448) if name == "float8_e4m3fn" else values
    assert_same(astype(values, name), clipped.astype(dtypes.by_name(name)))


def test_float32_subnormals_survive():
    tiny = np.float32([1e-45, -3e-42, 1e-39, 0])
    assert_same(astype(tiny, "float64"), wide(tiny))
    assert_same(astype(wide(tiny), "float32"), tiny)
    assert_same(astype(tiny, "bool"), tiny != 0)
    assert_same(run(ops.MULTIPLY, upload(tiny), 3.0), tiny * 3)


@pytest.mark.parametrize("name", ["complex64", "complex128"])
def test_complex_roots_and_quotients_at_the_edges(name):
    info = np.finfo(name)
    sizes = [
        0.0,
        float(info.smallest_subnormal),
        float(info.tiny),
        0.3,
        4.0,
        float(info.max),
        np.inf,
    ]
    parts = [*sizes, *(-size for size in sizes), np.nan]
    z = np.array([complex(*pair) for pair in itertools.product(parts, repeat=2)], name)
    actual, expected = run(ops.SQRT, upload(z)), np.sqrt(z)
    tolerance = {"rtol": 4 * info.eps, "atol": info.smallest_subnormal}
    np.testing.assert_allclose(actual.real, expected.real, **tolerance)
    signed = ~np.isnan(z.imag)  # C leaves the other sign open.
    np.testing.assert_allclose(actual.imag[signed], expected.imag[signed], **tolerance)
    for scale in (1, float(info.max) / 16, float(info.tiny) * 16):
        a, b = (whole_numbers(99, name, seed) * scale for seed in (0, 1))
        np.testing.assert_allclose(run(ops.DIVIDE, upload(a), upload(b)), a / b, rtol=8 * info.eps)


@pytest.mark.parametrize("name", ["uint8", "float16", "float32", "complex128"])
def test_any_start_and_length_writes_only_its_own_elements(name):
    a = whole_numbers(4200, name)
    for read, written, size in itertools.product([0, 1, 16], [0, 3, 16], [1, 15, 17, 4099]):
        expected = whole_numbers(4200, name, 1)
        part, x, _ = viewed(a, lambda m, start=read, n=size: m[start : start + n])
        target, out, whole = viewed(expected, lambda m, start=written, n=size: m[start : start + n])
        run(ops.ADD, x, out, out=out)
        target += part
        assert_same(download(whole), expected, (read, written, size))


VIEWS = [
    lambda m: m,
    lambda m: m.transpose(2, 0, 1),
    lambda m: m[::-1, :, ::-1],
    lambda m: m[:, ::-1].transpose(1, 0, 2),
    lambda m: np.broadcast_to(m[3, :, 2:3], m.shape),
    lambda m: m[4, 5, 6, ...],
]


def test_every_pair_of_layouts_into_every_layout():
    a, b = whole_numbers((9, 9, 9), "float32"), whole_numbers((9, 9, 9), "int16", 1)
    for left, right, written in itertools.product(VIEWS[:5], VIEWS, VIEWS[:4]):
        (p, x, _), (q, y, _) = viewed(a, left), viewed(b, right)
        assert_same(run(ops.SUBTRACT, x, y, out=viewed(a, written)[1]), p - q)


def test_rank_32():
    shape = (2, 1, 1) * 10 + (3, 2)
    a = np.arange(6 << 10).reshape(shape)
    part, x, _ = viewed(a, lambda m: m.T)
    assert_same(run(ops.NEGATIVE, x), -part)
    axes = tuple(range(0, 32, 2))
    assert_same(run(ops.SUM, x, attributes=(axes, None, False)), part.sum(axes))
    assert_same(run(ops.GET_ELEMENT, x, 4321), part.flat[4321])


def test_indices_and_strides_beyond_32_bits():
    locate = """extern "C" __global__ void locate(int64* out, int64 index, Walk<1, 2> walk) {
        int64 at[1] = {};
        advance(at, walk, index);
        if (THREAD == 0) *out = at[0];
    }"""
    out, index = upload(np.int64([0])), 2**41 + 2**34 + 12345
    walk = launch.walk_argument([(1000, (-(2**40),)), (2**33 + 1, (3,))], 2)
    launch.Program("locate", locate).launch((1,), (np.uint64(out.address), np.int64(index), walk))
    row, column = divmod(index, 2**33 + 1)
    assert download(out) == [3 * column - row * 2**40]


def test_overlap_across_blocks_gives_the_result_of_reading_first():
    a = np.arange(6000.0)
    keys = [np.s_[:3000], np.s_[2:3002], np.s_[2999:5999], np.s_[::2], np.s_[3500:500:-1]]
    for written, read in itertools.product(keys, [*keys, np.s_[7:8]]):
        expected = a.copy()
        target, out, whole = viewed(expected, lambda m, key=written: m[key])
        layout = viewed(a, lambda m, key=read: m[key])[1].layout
        run(ops.ASSIGN, out, DeviceArray(whole.memory, whole.dtype, layout))
        target[...] = a[read]
        assert_same(download(whole), expected, (written, read))


def test_a_grid_that_is_too_small_loops(monkeypatch):
    monkeypatch.setattr(launch, "MAX_BLOCKS", 2)
    a = whole_numbers((3001, 3), "float32")
    part, x, _ = viewed(a, lambda m: m[::-1])
    assert_same(run(ops.NEGATIVE, upload(a)), -a)
    assert_same(run(ops.NEGATIVE, x), -part)
    assert_same(run(ops.SUM, x, attributes=((1,), None, False)), part.sum(1))
    assert_same(run(ops.ARANGE, attributes=(5, -4000, -3, dtypes.INT64)), np.arange(5, -4000, -3))


@pytest.mark.parametrize("name", ["int8", "bfloat16", "float32", "complex128"])
def test_sums_with_few_large_and_many_small_outputs(name):
    shapes = [(40001,), (2, 9001), (9001, 2), (3000, 5), (70, 300), (6, 700, 7)]
    for shape, view in itertools.product(shapes, [lambda m: m, lambda m: m[::-1].T]):
        part, x, _ = viewed(whole_numbers(shape, name), view)
        for axis in [None, (0,), (-1,), *([(0, 2), (1,)] if len(shape) == 3 else [])]:
            expected = wide(part).sum(axis).astype("int64" if name == "int8" else part.dtype)
            assert_same(run(ops.SUM, x, attributes=(axis, None, False)), expected, (shape, axis))


@pytest.mark.parametrize("name", INEXACT)
def test_vdot_and_norm_squared_at_any_start_and_stride(name):
    a, b = whole_numbers(70001, name), whole_numbers(70001, name, 1)
    for key in [np.s_[:], np.s_[1:], np.s_[::-3], np.s_[8:1031], np.s_[:1], np.s_[:0]]:
        (p, x, _), (q, y, _) = (viewed(m, lambda m, key=key: m[key]) for m in (a, b))
        assert_same(run(ops.VDOT, x, y), np.vdot(wide(p), wide(q)).astype(a.dtype), key)
        expected = np.vdot(wide(p), wide(p)).real.astype(a.real.dtype)
        assert_same(run(ops.NORM_SQUARED, x), expected, key)


def test_totals_stay_in_double_between_blocks():
    a = np.ones(50000, np.float32)
    a[[0, -1]] = 2.0**40, -(2.0**40)
    for view in (lambda m: m, lambda m: m[::-1]):
        assert_same(run(ops.VDOT, viewed(a, view)[1], upload(np.ones_like(a))), np.float32(49998))


@pytest.mark.parametrize("name", INEXACT[:4])
def test_axpby_rounds_each_product_and_reads_scalars_in_y_first(name):
    dtype = dtypes.by_name(name)
    a, b = np.random.default_rng(0).standard_normal((2, 5003)).astype(dtype)
    working = np.float32 if ml_dtypes.finfo(dtype).bits == 16 else dtype
    for view in (lambda m: m, lambda m: m[::-1]):
        (part, x, _), y = viewed(a, view), upload(b)
        alpha, beta = (DeviceArray(y.memory, dtype, Layout((), (), at)) for at in (0, 2500))
        p, q = part.astype(working), b.astype(working)
        assert_same(run(ops.AXPBY, alpha, x, beta, y), (q[0] * p + q[2500] * q).astype(dtype))


@pytest.mark.parametrize("name", ["bool", "int8", "uint64", "float16", "complex64"])
def test_matmul_of_views_and_batches(name):
    shapes = [
        ((33, 70), (70, 21)),
        ((9001,), (9001,)),
        ((3, 1, 4, 9), (2, 9, 5)),
        ((9,), (2, 9, 5)),
    ]
    flips = [lambda m: m, lambda m: m[::-1], lambda m: m.T]
    for (left, right), view in itertools.product(shapes, flips):
        order = -1 if view is flips[2] else 1
        p, x, _ = viewed(whole_numbers(left[::order], name), view)
        q, y, _ = viewed(whole_numbers(right[::order], name, 1), view)
        expected = (wide(p) @ wide(q)).astype(name) if name in INEXACT else p @ q
        assert_same(run(ops.MATMUL, x, y), expected, (left, right))


class TestWhatIsLaunched:
    @pytest.fixture(autouse=True)
    def _provider(self, double):
        """Only the double can count."""

    def test_new_sizes_strides_and_values_compile_nothing(self, double, monkeypatch):
        built, build = [], double.cupy.RawKernel
        monkeypatch.setattr(double.cupy, "RawKernel", lambda *a: built.append(a[1]) or build(*a))
        for size, step in itertools.product([5, 64, 1000], [1, 2, -3]):
            part, x, _ = viewed(np.arange(3000.0), lambda m, n=size, by=step: m[::by][:n])
            assert_same(run(ops.ADD, x, size / 7), part + size / 7)
        assert built == [f"add_float64_number_float64_{form}" for form in ("packed", "strided")]

    @pytest.mark.parametrize(("step", "layout"), [(1, "packed"), (2, "strided")])
    def test_vector_ops_take_one_pass_and_no_large_temporary(self, double, step, layout):
        x = viewed(np.ones(100_000 * step, np.float32), lambda m: m[::step])[1]
        y, alpha = upload(np.ones(100_000, np.float32)), upload(np.array(2, np.float32))
        plans = [(ops.AXPBY, (alpha, x, alpha, y)), (ops.VDOT, (x, y)), (ops.NORM_SQUARED, (x,))]
        double.drain()
        double.capacity = double.used_bytes() + 8192
        double.launches.clear()
        double.host_syncs.clear()
        results = [
            kernels.bind(Plan(op, (), False, *(spec_of(v.shape, v.dtype) for v in values)))(*values)
            for op, values in plans
        ]
        assert not double.host_syncs
        counts = {"axpby": 5, "sum_vdot": 3, "norm_squared": 2}  # Of operands, and the result.
        passes = {f"{name}{'_float32' * count}_{layout}": 1 for name, count in counts.items()}
        assert double.launches == {**passes, "finish_sum_float64_float32_strided": 2}
        assert [download(result) for result in results[1:]] == [400_000, 100_000]

    @pytest.mark.parametrize("name", ["float32", "complex128"])
    @pytest.mark.parametrize("step", [1, 2])
    @pytest.mark.parametrize(
        ("left", "right"),
        [((-1,), (-1,)), ((1, -1), (-1, 1)), ((1, 1, -1), (-1,)), ((1, 1, -1), (1, -1, 1))],
    )
    def test_a_product_with_one_output_stores_no_terms(self, double, left, right, step, name):
        p, x, _ = viewed(whole_numbers((9001 * step,), name), lambda m: m[::step].reshape(left))
        q, y, _ = viewed(whole_numbers((9001,), name, 1), lambda m: m.reshape(right))
        double.drain()
        double.capacity = double.used_bytes() + 8192
        assert_same(run(ops.MATMUL, x, y), p @ q)
