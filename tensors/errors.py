"""The kinds of error that Tensact raises, apart from the built-in TimeoutError."""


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
