"""A small back end of one's own, held to the conformance suite.

pytest examples/test_own_backend.py -rs    # one test a case; what it lacks is skipped
python examples/test_own_backend.py        # the whole account at once; it needs pytest too
"""

from contextlib import nullcontext

import numpy as np
import pytest

import tensact as ta
from tensact.testing import BACKEND_CASES, ConformanceError, check_backend


class FloatSession(ta.BackendSession):
    """A few ops on NumPy arrays. Whatever it does not override raises `Unsupported`."""

    def upload(self, array, /):
        if array.dtype not in (np.float32, np.float64):
            raise ta.Unsupported(f"upload: only float32 and float64, not {array.dtype}")
        return np.array(array, order="C")

    def download(self, x, /):
        return np.array(x)

    def add(self, x1, x2, /, *, out=None):
        return np.add(x1, x2, out=out)

    def maximum(self, x1, x2, /, *, out=None):
        return np.maximum(x1, x2, out=out)

    def matmul(self, x1, x2, /):
        return np.matmul(x1, x2)

    def sum(self, x, /, axis=None, *, dtype=None, keepdims=False):
        if dtype is not None:
            raise ta.Unsupported("sum: no dtype=")
        return np.sum(x, axis, keepdims=keepdims)


class FloatBackend(ta.Backend):
    def scope(self):
        return nullcontext(FloatSession())


@pytest.mark.parametrize("case", BACKEND_CASES)
def test_conformance(case):
    report = check_backend(FloatBackend(), case, dtypes=["float32", "float64"])
    if not report.passed:
        pytest.skip(report.lacking[case][0])


def test_a_slip_is_caught():
    class DropsNan(FloatSession):
        def maximum(self, x1, x2, /, *, out=None):
            return np.fmax(x1, x2, out=out)

    with pytest.raises(ConformanceError, match=r"maximum\(float32.* where nan is due"):
        check_backend(DropsNan(), "maximum")


def test_it_serves_a_runtime():
    with ta.Runtime() as rt:
        s = rt.spawn(FloatBackend()).session()
        x = s.tensor(np.eye(2))
        assert (x @ x + x).sum().item() == 4


if __name__ == "__main__":
    print(check_backend(FloatBackend(), dtypes=["float32", "float64"]))
