"""Holds tensors to the conformance suite's oracles, and to other comparisons."""

from contextlib import contextmanager

import numpy as np
import pytest

from tensact.testing.conformance.elementwise_oracle import expected
from tensact.testing.conformance.expected import exactly
from tensact.testing.conformance.reduction_oracle import reduced
from tensact.testing.conformance.samples import ARITHMETIC, BFLOAT16, wide

# Those whose promotion NumPy itself defines.
STANDARD = [dtype for dtype in ARITHMETIC if dtype != BFLOAT16]


def _assert_holds(tensor, due, note):
    actual = tensor.get(timeout=30)
    assert type(actual) is np.ndarray
    assert (tensor.shape, tensor.dtype) == (actual.shape, actual.dtype), note
    assert due.mismatch(actual) is None, note


def assert_same(tensor, values, note=""):
    """Equal in shape, dtype, value and the sign of zero. Any NaN equals any other."""
    _assert_holds(tensor, exactly(values), note)


def assert_result(tensor, name, *operands):
    """`tensor` holds what the elementwise op gives for these arrays and numbers."""
    note = (name, *(getattr(x, "dtype", x) for x in operands), tensor.shape)
    _assert_holds(tensor, expected(name, *operands), note)


def assert_reduced(tensor, name, a, axis=None, keepdims=False):
    _assert_holds(tensor, reduced(name, a, axis, keepdims), (name, a.dtype, a.shape, axis))


def assert_within(tensor, exact, dtype, bound, note=""):
    actual = tensor.get(timeout=30)
    assert tensor.shape == actual.shape == np.shape(exact), note
    assert tensor.dtype == actual.dtype == dtype, note
    assert np.all(np.abs(wide(actual) - exact) <= bound), (note, actual, exact)


@contextmanager
def refused(error, *named):
    """The block raises `error`, and its message holds each of `named`."""
    with pytest.raises(error) as caught:
        yield
    for part in named:
        assert str(part) in str(caught.value)


def is_double(request):
    """Whether `s` is on CUDA's double, where each op and dtype costs a run of the compiler."""
    return request.node.callspec.params.get("s") == "cuda-double"
