"""rms_norm as two generated loops, which store nothing but each row's mean square."""

from functools import cache

from tensact.backends.cuda.allocation import empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.formulas import OVER_ROOT
from tensact.backends.cuda.single_ops import SingleOp
from tensact.tensors import ops
from tensact.tensors.dtypes import Number, working_dtype
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.spec import WEAK_SPECS, spec_of


def bind_rms_norm(plan: Plan) -> OpFunction:
    if not plan.result.size:
        return lambda x, weight: empty(plan.result)
    (spec, declared), (eps,), real = plan.inputs, plan.attributes, working_dtype(plan.dtype)
    means, number = spec_of((*spec.shape[:-1], 1), real), WEAK_SPECS[int]
    reduce = ops.MEAN, spec.shape, (len(spec.shape) - 1,)
    mean_square = SingleOp(ops.MULTIPLY, (spec, spec), real, means, reduce=reduce).new

    @cache
    def scaling(is_array: bool) -> SingleOp:
        """A graph gives a number as an array."""
        weight = spec_of((), real) if is_array and declared.is_number else declared
        return SingleOp(OVER_ROOT, (spec, means, number, weight), real, plan.result)

    def rms_norm(x: DeviceArray, weight: DeviceArray | Number) -> DeviceArray:
        return scaling(isinstance(weight, DeviceArray)).new(x, mean_square(x, x), eps, weight)

    return rms_norm
