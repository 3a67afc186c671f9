"""The ops that move blocks of elements."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cuda import lookup_sources
from tensact.backends.cuda.allocation import empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.elementwise import copier
from tensact.backends.cuda.launch import walk_over
from tensact.tensors import ops, windows
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.spec import WEAK_SPECS, spec_of


def _by_moves(plan: Plan) -> Kernel:
    spec, count = plan.result, 1 if plan.op is ops.PAD else len(plan.inputs)
    blank: Kernel = partial(empty, spec)
    if plan.op is ops.PAD:
        blank = copier(plan.inputs[1], spec).new
    elif windows.needs_fill(plan):
        blank = partial(copier(WEAK_SPECS[int], spec).new, 0)

    def assemble(*operands: Any) -> DeviceArray:
        out: DeviceArray = blank(*operands[count:])
        for at, source, target in windows.moves(plan, [x.layout for x in operands[:count]]):
            part = operands[at].under(source)
            copy = copier(spec_of(part.shape, part.dtype), spec_of(part.shape, spec.dtype))
            copy.into(out.under(target), (part,))
        return out

    return assemble


def _triangle(plan: Plan) -> Kernel:
    spec, (rows, columns) = plan.result, plan.result.shape[-2:]
    k = min(max(plan.attributes[0], -rows), columns)
    band = (-rows, k) if plan.op is ops.TRIL else (k, columns)
    bounds = tuple(map(np.int64, (rows, columns, *band)))
    program = lookup_sources.band(lookup_sources.carrier(spec.dtype))

    def triangle(x: DeviceArray) -> DeviceArray:
        out, walk = empty(spec), walk_over(spec.shape, x.layout.strides)
        program.launch_over(spec.size, np.uint64(out.address), np.uint64(x.address), *bounds, walk)
        return out

    return triangle


BINDERS: dict[ops.Op, Callable[[Plan], Kernel]] = {
    **dict.fromkeys((ops.DIAGONAL, ops.EMBED_DIAGONAL, ops.CONCAT, ops.STACK, ops.PAD), _by_moves),
    **dict.fromkeys((ops.TRIL, ops.TRIU), _triangle),
}
