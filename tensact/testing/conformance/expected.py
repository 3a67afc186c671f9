"""What a result must be, and where an actual one departs from that."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensact.tensors.dtypes import DType, HostArray
from tensact.testing.conformance.samples import COMPLEXES, INEXACT, epsilon, tiny, wide


@dataclass(frozen=True)
class Expected:
    """An element is right if it equals that of `values`, or is within `bound` of `exact`.

    Any NaN equals any other.
    """

    values: HostArray
    exact: Any = None
    bound: Any = 0
    signed_zeros: bool = True

    def wrong(self, actual: HostArray) -> HostArray:
        """Which elements of an array of the right shape and dtype are wrong."""
        if actual.dtype.kind in "biu":
            return np.asarray(actual != self.values)
        is_complex = actual.dtype in COMPLEXES
        with np.errstate(all="ignore"):
            actual, values = wide(actual), wide(self.values)
            good = _same(actual.real, values.real) & _same(actual.imag, values.imag)
            if self.exact is not None:
                good |= np.isfinite(self.exact) & (np.abs(actual - self.exact) <= self.bound)
            if self.signed_zeros and not is_complex:
                zeros = (values if self.exact is None else self.exact) == 0
                good &= ~zeros | (np.signbit(actual) == np.signbit(values))
        return np.asarray(~good)

    def mismatch(self, actual: object) -> str | None:
        """In words, how `actual` is wrong."""
        if not isinstance(actual, np.ndarray):
            return f"the download is a {type(actual).__name__}, not a NumPy array"
        if (actual.shape, actual.dtype) != (self.values.shape, self.values.dtype):
            return f"gave {spelled(actual)} where {spelled(self.values)} is due"
        wrong = self.wrong(actual)
        if not wrong.any():
            return None
        at = first(wrong)
        return (
            f"element {list(at)} is {actual[at]!s} where {self.values[at]!s} is due "
            f"({wrong.sum()} of {wrong.size} are wrong)"
        )


def exactly(values: Any) -> Expected:
    return Expected(np.asarray(values))


def summed(exact: Any, dtype: DType, count: int, magnitude: Any) -> Expected:
    """A sum of `count` terms, whose magnitudes add up to `magnitude`, in any order."""
    exact = np.asarray(exact)
    if dtype not in INEXACT:
        return Expected(exact.astype(dtype))
    # 16-bit floats are carried in float32, so only their last rounding is that coarse.
    carried = min(epsilon(dtype), epsilon(np.float32)) * (2 if dtype in COMPLEXES else 1)
    bound = (count * carried + epsilon(dtype)) * magnitude
    bound = np.where(np.isfinite(bound), bound, 0) + tiny(dtype)
    return Expected(exact.astype(dtype), exact, bound, signed_zeros=False)


def first(mask: HostArray) -> tuple[int, ...]:
    return tuple(map(int, np.argwhere(mask)[0]))


def spelled(array: HostArray) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _same(a: HostArray, b: HostArray) -> Any:
    return (a == b) | (np.isnan(a) & np.isnan(b))
