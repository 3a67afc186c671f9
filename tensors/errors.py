"""The kinds of error that Tensact raises, apart from the built-in TimeoutError."""

import re

import numpy as np


class TensactError(Exception):
    """The base of all Tensact errors."""


class ValidationError(TensactError, ValueError):
    """The request or its data is wrong. Nothing was queued or changed."""


class ShapeMismatch(ValidationError):
    """Shapes do not fit each other or the op."""


class DTypeMismatch(ValidationError):
    """Dtypes do not fit each other or the op."""


class InvalidArgument(ValidationError):
    """An argument is wrong in some way other than its shape or dtype."""


class IndexOutOfRange(InvalidArgument, IndexError):
    """An InvalidArgument that code written for NumPy can catch as an IndexError."""


class AxisOutOfRange(InvalidArgument, np.exceptions.AxisError):
    """An InvalidArgument that code written for NumPy can catch as an AxisError."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # NumPy's needs attributes that a copy does not have.


class NumberOutOfRange(InvalidArgument, OverflowError):
    """An InvalidArgument that code written for NumPy can catch as an OverflowError."""


class WrongType(DTypeMismatch, TypeError):
    """A DTypeMismatch that code written for NumPy can catch as a TypeError."""


class LinAlgError(InvalidArgument, np.linalg.LinAlgError):
    """A matrix is singular, or a factorization failed. It is NumPy's LinAlgError too."""


class FrameError(ValidationError):
    """A frame is truncated, corrupt or over a limit."""


class Unsupported(TensactError):
    """The back end lacks the op or the dtype."""


class RuntimeStateError(TensactError):
    """The session, device or storage is closed or out of reach."""


class SessionEntryError(RuntimeStateError):
    """A scope refused entry, or an actor's thread was asked to wait."""


class DeviceLost(RuntimeStateError):
    """The device died, and its sessions and tensors with it."""


class Overloaded(RuntimeStateError):
    """The session is full, and was opened with on_full="raise"."""


class OutOfMemory(RuntimeStateError):
    """There is no memory for the op's result."""


class Cancelled(RuntimeStateError):
    """The op, or one that it depends on, was cancelled."""


class BackendError(TensactError):
    """A provider or a user's code failed. `__cause__` holds its error and traceback."""


# Each of NumPy's kinds of error, the narrower first, and ours that is one too.
_TWINS: dict[type[Exception], type[TensactError]] = {
    np.linalg.LinAlgError: LinAlgError,
    np.exceptions.AxisError: AxisOutOfRange,
    IndexError: IndexOutOfRange,
    OverflowError: NumberOutOfRange,
    TypeError: WrongType,
    ValueError: InvalidArgument,
}


def as_numpy_error(what: str, error: Exception) -> TensactError:
    """Classify an exception that NumPy raised, so that either library's `except` catches it."""
    kind = next((ours for theirs, ours in _TWINS.items() if isinstance(error, theirs)), None)
    if kind is None or isinstance(error, TensactError):
        return as_tensact_error(what, error)
    if kind is InvalidArgument and re.search("shape|dimension|broadcast", str(error)):
        kind = ShapeMismatch
    return kind(f"{what}: {error}")


def as_tensact_error(what: str, error: BaseException) -> TensactError:
    """Classify an exception that was raised while `what` ran."""
    if isinstance(error, TensactError):
        return error
    kind = OutOfMemory if isinstance(error, MemoryError) else BackendError
    try:
        message = str(error)
    except Exception:
        message = "its message cannot be printed"
    wrapped = kind(f"{what}: {type(error).__name__}: {message}")
    wrapped.__cause__ = error
    return wrapped
