"""Paths that a user gives, and the errors that name them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensact.tensors.errors import BackendError, InvalidArgument, TensactError


class MissingFile(InvalidArgument, FileNotFoundError):
    """An InvalidArgument that can be caught as a FileNotFoundError."""


class FileFailure(BackendError, OSError):
    """The system refused to read or write. It can be caught as an OSError, and has its errno."""


def path_argument(what: str, path: Any) -> Path:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise InvalidArgument(f"{what}: expected a path, not {type(path).__name__}") from None
    if not text or "\0" in text or not _is_encodable(text):
        raise InvalidArgument(f"{what}: {text!r} is not a path")
    found = Path(os.path.expanduser(text))
    if text.endswith(("/", os.sep)) and not os.path.isdir(found):  # Path drops the separator.
        raise MissingFile(f"{what}: {text}: there is no such folder")
    return found


def _is_encodable(text: str) -> bool:
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return False
    return True


@contextlib.contextmanager
def naming_errors(what: str, path: Path) -> Iterator[None]:
    """Raises the system's errors as ours."""
    try:
        yield
    except OSError as error:
        if isinstance(error, TensactError) or error.errno is None:
            raise
        message = f"{what}: {path}: {error.strerror}"
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            raise MissingFile(message) from error
        failure = FileFailure(message)
        failure.errno = error.errno
        raise failure from error
