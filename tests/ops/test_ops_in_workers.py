"""Each elementwise op and reduction, with its scalars and options, reaches every placement."""

import itertools

from op_samples import assert_reduced, assert_result

from tensact.testing.conformance.elementwise_oracle import ARITY, is_defined
from tensact.testing.conformance.reduction_oracle import PICKING, REDUCTIONS
from tensact.testing.conformance.samples import BFLOAT16, BOOL, COMPLEXES, INTEGERS, sample


def test_every_op_on_a_few_dtypes(session):
    dtypes = [INTEGERS[0], BFLOAT16, COMPLEXES[0]]
    for name, dtype in itertools.product(ARITY, dtypes):
        if is_defined(name, dtype):
            first = sample((2, 3), BOOL if name == "where" else dtype)
            operands = [first, 3, sample(3, dtype, 1)][: ARITY[name]]
            given = session.tensor(first), *operands[1:]
            result = getattr(session, name)(*given)
            out = getattr(session, name)(*given, out=session.zeros((2, 3), result.dtype))
            assert_result(result, name, *operands)
            assert_result(out, name, *operands)
    for name, dtype in itertools.product(REDUCTIONS, dtypes):
        if name not in PICKING or dtype not in COMPLEXES:
            a = sample((2, 3, 4), dtype)
            result = getattr(session, name)(session.tensor(a), (2, 0), keepdims=True)
            assert_reduced(result, name, a, (2, 0), keepdims=True)
