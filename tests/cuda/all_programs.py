"""The kernels of single ops, found by binding each op for each dtype."""

import contextlib
import re
from collections import defaultdict
from unittest import mock

import tensact as ta
from tensact.backends.cuda import formulas, kernels, loop_sources, scatter, single_ops, sparse
from tensact.backends.cuda.prelude import PRELUDE
from tensact.tensors import dtypes, ops
from tensact.tensors.plan import Plan
from tensact.tensors.spec import WEAK_SPECS, spec_of

DTYPES = [dtypes.by_name(name) for name in dtypes.ALL_NAMES]
NUMBER = WEAK_SPECS[int]
_DTYPE_IN_NAME = re.compile("_(" + "|".join(dtypes.ALL_NAMES) + ")")


def arity(op):
    return 3 if op is ops.CLIP else op.arity


def requests(op, first, second):
    """The attributes and operands of each form of `op`, for two dtypes."""
    x, y, inner = spec_of((3, 3), first), spec_of((3, 3), second), (((1,), (0,)), ((), ()))
    match op:
        case ops.ZEROS | ops.ONES:
            return [(((3,), first), ())]
        case ops.FULL:
            return [(((3,), first), (NUMBER,))]
        case ops.ASTYPE:
            return [((second,), (x,))]
        case ops.SUM | ops.PROD:
            return [((None, dtype, False), (x,)) for dtype in (None, second)]
        case _ if op in formulas.REDUCTIONS:
            return [((None, False), (x,))]
        case ops.AXPBY:
            return [((), (NUMBER, x, spec_of((), first), y))]
        case ops.GET_ELEMENT:
            return [((), (x, NUMBER))]
        case ops.SET_ELEMENT:
            return [((), (x, NUMBER, spec_of((), second)))]
        case ops.COPY | ops.NORM_SQUARED:
            return [((), (x,))]
        case ops.MATMUL:
            return [((), (x, y)), ((), (spec_of((3,), first), spec_of((3,), second)))]
        case ops.DOT_GENERAL:
            return [((inner, True, True, alpha, 0), (x, y)) for alpha in (0, 1)]
        case ops.GELU:
            return [((form,), (x,)) for form in ("none", "tanh")]
        case ops.WHERE:
            return [((), (spec_of((3, 3), dtypes.BOOL), x, y))]
    count = arity(op)
    return [((), (x, *[other] * (count - 1))) for other in (y, NUMBER)[: min(count, 2)]]


def native_ops():
    """Those with a CUDA kernel of ours. Library calls and composites use these ops' kernels."""
    others = {op for op in ops.OPS.values() if op.library or op.ufunc or op.composite}
    others -= {*formulas.ELEMENTWISE, ops.GELU, ops.MATMUL}
    return set(ops.OPS.values()) - others - {ops.UPLOAD, ops.ARANGE}


def _writers(plans):
    """Those of the loops that binding these plans makes."""
    found = []

    def record(*arguments):
        found.append(loop_sources.writer_for(*arguments))
        return found[-1]

    single_ops.copier.cache_clear()
    with mock.patch.object(single_ops, "writer_for", record):
        for plan in plans:
            if not formulas.is_left_to_cupy(plan.op, plan.dtype):
                kernels.bind(plan)
    return set(found)


def all_programs(mixes=(), casts=()):
    """By name: each op on one dtype and on each pair of dtypes in `mixes`, and those casts."""
    plans = []
    for op in native_ops():
        before = len(plans)
        pairs = [*zip(DTYPES, DTYPES, strict=True), *mixes, *(casts if op is ops.ASTYPE else ())]
        for attributes, operands in {form for pair in pairs for form in requests(op, *pair)}:
            with contextlib.suppress(ta.TensactError):
                plans.append(Plan(op, attributes, False, *operands))
        assert plans[before:], f"requests() has no valid form of {op.name}"
    summed = set(dtypes.ALL_NAMES) - {*dtypes.HALVES, *dtypes.FLOAT8S}
    found = [scatter.ordered_sum(name) for name in summed]
    found += [sparse.row_sums(name, index) for name in summed for index in ("int32", "int64")]
    for writer in _writers(plans):
        found += [writer.program(None), writer.program(4)]
        if writer.closing:
            found.append(writer.closing.over_totals().program(4))
    by_name = {program.name: program for program in sorted(found, key=lambda p: p.name)}
    assert len(by_name) == len({program.body for program in found})
    return by_name


def batches(programs):
    """Grouped by dtype. Such kernels share most of their code, so they compile faster together."""
    groups = defaultdict(list)
    for program in programs.values():
        dtype = _DTYPE_IN_NAME.search(program.name)
        groups[dtype and dtype[1]].append(program)
    return list(groups.values())


def joined(programs):
    """One source for them all. Each has a `visit` of its own."""
    return PRELUDE + "".join(f"namespace in_{p.name} {{{p.body}}}\n" for p in programs)
