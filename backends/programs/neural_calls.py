"""Native calls for the steps of neural networks: products with weights, attention and norms."""

from collections.abc import Callable, Sequence

from tensact.backends.cpu import attention, contraction, neural, weights
from tensact.backends.cpu.crew import Job
from tensact.backends.cpu.generator.code_cache import CrewForm, code_for, double_bits
from tensact.backends.loops.array_checks import ArrayLayout
from tensact.backends.programs.call_words import MAX_WORK, Address, NativeCall, Word, word_of
from tensact.backends.programs.pieces import Source, Window
from tensact.tensors import dtypes, ops
from tensact.tensors.contraction import product_of
from tensact.tensors.dtypes import DType
from tensact.tensors.layout import Layout, reshaped, row_major
from tensact.tensors.plan import Plan
from tensact.tensors.spec import Shape


def _in_bytes(layout: Layout, dtype: DType) -> ArrayLayout:
    return layout.shape, tuple(stride * dtype.itemsize for stride in layout.strides), dtype


def _arranged(source: Source, shape: Shape, dtype: DType) -> ArrayLayout | None:
    """None for a number, and for a window that only a copy could give this shape."""
    layout = reshaped(source.layout, shape) if isinstance(source, Window) else None
    return None if layout is None else _in_bytes(layout, dtype)


def _shared(job: Job | None, operands: Sequence[Word]) -> NativeCall | None:
    if job is None:
        return None
    code = code_for(job.form)
    words = [Address.CREW, job.helpers, code.address, job.items, *operands, *job.geometry]
    leader = code_for(CrewForm("leader"))
    return NativeCall(leader, words, job=code, helpers=job.helpers, work=job.work)


def _linear(plan: Plan, sources: list[Source], result: Window) -> NativeCall | None:
    outputs, inputs = plan.inputs[1].shape
    rows, specs = plan.result.size // outputs, plan.inputs
    shapes = (1, rows, inputs), (1, outputs, inputs), (specs[2].size,), (specs[3].size,)
    x, w, bias, scale = map(_arranged, sources, shapes, (spec.dtype for spec in specs))
    out = _in_bytes(row_major((1, rows, outputs)), plan.result.dtype)
    if x is None or w is None:
        return None
    operands = [*sources[:2], result, *sources[2:]]
    return _shared(weights.product_job(x, w, out, bias, scale), list(map(word_of, operands)))


def _contraction(plan: Plan, sources: list[Source], result: Window) -> NativeCall | None:
    numbers, *options = plan.attributes or (None, 0, 0, 1, 0)
    side = contraction.weight_side(plan)
    if side is None or options[2:] != [1, 0]:
        return None
    x, y = (source.layout for source in sources)  # type: ignore[union-attr]
    left, right, shape, _ = product_of(numbers, x.shape, x.strides, y.shape, y.strides)
    if left.needs_copy or right.needs_copy or len(shape) > 3:
        return None
    matrices = []
    for (own, strides), spec in zip(
        (left[1:3], right[1:3], row_major(shape)[:2]), (*plan.inputs, plan.result), strict=True
    ):
        batch_stride = strides[0] if own[:-2] > (1,) else 0
        stack = Layout((*(shape[:-2] or (1,)), *own[-2:]), (batch_stride, *strides[-2:]), 0)
        matrices.append(_in_bytes(stack, spec.dtype))
    a, b, out = matrices
    arrays = (a, _turned(b), out) if side else (_turned(b), a, _turned(out))
    operands = [word_of(sources[1 - side]), word_of(sources[side]), result]
    return _shared(weights.product_job(*arrays, None, None), [*operands, *weights.NO_TERMS])


def _turned(stack: ArrayLayout) -> ArrayLayout:
    (batch, rows, columns), (deep, down, across), dtype = stack
    return (batch, columns, rows), (deep, across, down), dtype


def _attention(plan: Plan, sources: list[Source], result: Window) -> NativeCall | None:
    if not attention.has_native_form(plan):
        return None
    operands, arrays = [*sources[:3], result], []
    batch = attention.batch_of(plan)
    for source, spec in zip(operands, (*plan.inputs[:3], plan.result), strict=True):
        array = _arranged(source, (batch, *spec.shape[-3:]), spec.dtype)
        if array is None or array[1][-1] != spec.dtype.itemsize:
            return None
        arrays.append(array)
    spec = plan.inputs[3]
    lengths = _arranged(sources[3], (batch,) if spec.shape else (), spec.dtype)
    if lengths is None and not spec.is_number:
        return None
    job = attention.attention_job(plan, *arrays, lengths)
    return _shared(job, list(map(word_of, (*operands, sources[3]))))


def _over_rows(plan: Plan, sources: list[Source], result: Window) -> NativeCall | None:
    (x, *terms), size, dtype = plan.inputs, plan.result.size, plan.result.dtype
    if size > MAX_WORK or not x.dtype == dtype == dtypes.working_dtype(dtype):
        return None
    if not all(source.layout.is_compact for source in sources if isinstance(source, Window)):
        return None
    if plan.op is ops.SOFTMAX and plan.attributes[0] not in (-1, len(x.shape) - 1):
        return None
    is_rms = plan.op is ops.RMS_NORM
    if not all(term.shape or (is_rms and term.is_number) for term in terms):
        return None
    name = "softmax_rows" if plan.op is ops.SOFTMAX else plan.op.name
    form = neural.row_form(
        name, dtype, x.shape[-1], terms[0].dtype if is_rms and terms[0].shape else None
    )
    eps = [double_bits(plan.attributes[0])] if terms else []
    words = [*map(word_of, (sources[0], result, *sources[1:])), size, x.shape[-1], *eps]
    return NativeCall(code_for(form), words)


CALLS: dict[ops.Op, Callable[[Plan, list[Source], Window], NativeCall | None]] = {
    ops.LINEAR: _linear,
    ops.MATMUL: _contraction,
    ops.DOT_GENERAL: _contraction,
    ops.ATTENTION: _attention,
    **dict.fromkeys((ops.RMS_NORM, ops.LAYER_NORM, ops.SOFTMAX), _over_rows),
}
