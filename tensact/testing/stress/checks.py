"""Compares what a result settled with to what NumPy and the model of failure say."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensact.testing.stress.causes import Origin

Array = NDArray[Any]


@dataclass(frozen=True)
class Check:
    """A result on its way. An array must match bit for bit, NaN payloads aside."""

    label: str
    future: Future[Any]
    origin: Origin
    expected: Any  # An array, or the conformance suite's `Expected`.

    def complaint(self) -> str | None:
        """What is wrong with it, once it has settled and its origin is resolved."""
        error, origin = self.future.exception(), self.origin
        if error is None and not origin.must_fail:
            return self._mismatch(np.asarray(self.future.result()))
        if error is not None and any(cause.explains(error) for cause in origin.causes):
            return None
        due = " or ".join(sorted(map(str, origin.causes)))
        if error is None:
            return f"{self.label} has a value, but should have failed with {due}"
        reason = f"only {due} is in its past" if due else "no fault touched it"
        return f"{self.label} failed with {type(error).__name__}: {error}; but {reason}"

    def _mismatch(self, got: Array) -> str | None:
        due = self.expected
        if isinstance(due, np.ndarray):
            if (got.shape, got.dtype, got.tobytes()) == (due.shape, due.dtype, due.tobytes()):
                return None
            from tensact.testing.conformance.expected import exactly

            due = exactly(due)
        mismatch: str | None = due.mismatch(got)
        return mismatch and f"{self.label}: {mismatch}"


def is_tame(twin: Array, limit: float = 1e12) -> bool:
    """Whether it is single or double precision, and far enough from overflow for error bounds."""
    return twin.dtype.char in "fd" and bool((np.abs(twin) < limit).all())
