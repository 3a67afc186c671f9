"""Every kernel that the back end can generate, found by binding each op for each dtype."""

import contextlib
import itertools
import re
from collections import defaultdict
from unittest import mock

import tensact as ta
from tensact.backends.cuda import elementwise, formulas, kernels, launch, scatter, sources
from tensact.tensors import dtypes, ops
from tensact.tensors.plan import Plan
from tensact.tensors.spec import WEAK_SPECS, spec_of

NUMBER = WEAK_SPECS[int]
_DTYPE_IN_NAME = re.compile("_(" + "|".join(dtypes.ALL_NAMES) + ")")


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
    count = len(formulas.ELEMENTWISE[op].operands) if op in formulas.ELEMENTWISE else 2
    return [((), (x, *[other] * (count - 1))) for other in (y, NUMBER)[: min(count, 2)]]


def native_ops():
    """Those with a CUDA kernel of ours. Library calls and composites use these ops' kernels."""
    others = {op for op in ops.OPS.values() if op.library or op.ufunc or op.composite}
    others -= {*formulas.ELEMENTWISE, ops.MATMUL}
    return set(ops.OPS.values()) - others - {ops.UPLOAD, ops.ARANGE}


def _forget_programs():
    for module in (sources, scatter, elementwise):
        for generator in vars(module).values():
            if hasattr(generator, "cache_clear"):
                generator.cache_clear()


def all_programs(mixing_dtypes):
    """By name. Binding a plan generates the kernels for all its layouts."""
    found, every = [], [dtypes.by_name(name) for name in dtypes.ALL_NAMES]
    pairs = list(
        itertools.product(every, repeat=2) if mixing_dtypes else zip(every, every, strict=True)
    )

    def record(name, body):
        found.append(launch.Program(name, body))
        return found[-1]

    _forget_programs()
    with mock.patch.object(sources, "Program", record):
        for name in set(dtypes.ALL_NAMES) - {*dtypes.HALVES, *dtypes.FLOAT8S}:
            scatter.ordered_sum(name)
        for op in native_ops():
            plans = []
            for attributes, operands in {form for pair in pairs for form in requests(op, *pair)}:
                with contextlib.suppress(ta.TensactError):
                    plans.append(Plan(op, attributes, False, *operands))
            assert plans, f"requests() has no valid form of {op.name}"
            for plan in plans:
                kernels.bind(plan)
    by_name = {program.name: program for program in sorted(found, key=lambda p: p.name)}
    assert len(by_name) == len(found)
    return by_name


def batches(programs):
    """Grouped by dtype. Such kernels share most of their code, so they compile faster together."""
    groups = defaultdict(list)
    for program in programs.values():
        dtype = _DTYPE_IN_NAME.search(program.name)
        groups[dtype and dtype[1]].append(program)
    return list(groups.values())
