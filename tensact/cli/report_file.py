"""The file that `--report` names: tried before the run, and written after it."""

import argparse
import errno
import os
import tempfile
from pathlib import Path

from tensact.backends.system.atomic_write import replacing, require_replaceable
from tensact.backends.system.paths import path_argument
from tensact.cli.output import note, reason
from tensact.tensors.errors import TensactError


def writable(text: str) -> Path:
    """Tried now, so that a long run is not lost. A file that exists is kept until the run ends."""
    try:
        path = path_argument("--report", text).absolute()
        if path.is_file():
            path.open("a").close()
        else:
            require_replaceable("--report", path)
    except (OSError, TensactError) as error:
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: {reason(error)}") from None
    return path


def write_report(path: Path, html: str) -> bool:
    """A path can go bad during a run. The page then goes to the folder for temporary files."""
    content = html.encode("utf-8", "replace")
    try:
        _overwrite(path, content)
        return True
    except (OSError, TensactError) as error:
        note(f"error: cannot write {path}: {reason(error)}")
    try:
        spare = Path(tempfile.gettempdir(), f"tensact-stress-{os.urandom(8).hex()}.html")
        _overwrite(spare, content)
        note(f"the report is in {spare}")
    except OSError as error:
        note(f"error: cannot write it to a temporary file either: {reason(error)}")
    return False


def _overwrite(path: Path, content: bytes) -> None:
    try:
        with replacing("--report", path) as stream:
            stream.write(content)
    except OSError as error:
        # A file in a read-only folder, or one that is mounted by itself, cannot be replaced.
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY):
            raise
        path.write_bytes(content)
