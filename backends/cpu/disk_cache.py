"""Keeps compiled loops on disk. A damaged file or a failing disk costs only a compile."""

import hashlib
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

_DIGEST_BYTES = hashlib.sha256().digest_size


class _CheckedFiles:
    """One file for each signature, which begins with a digest of the rest and of its `origin`.

    Numba's own files have no checksum, so damaged machine code would be run. Their index can also
    name another signature's code, if a write fails or two processes race.
    """

    def __init__(self, stem: Path, origin: object) -> None:
        self._stem = stem
        self._origin = repr(origin).encode()

    def load(self, key: object) -> Any:
        content = self._path(key).read_bytes()
        digest, pickled = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest != self._digest(pickled):
            return None
        saved_key, code = pickle.loads(pickled)
        return code if saved_key == key else None

    def save(self, key: object, code: object) -> None:
        pickled = serialize.dumps((key, code))
        self._path(key).write_bytes(self._digest(pickled) + pickled)

    def _path(self, key: object) -> Path:
        return Path(f"{self._stem}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc")

    def _digest(self, pickled: bytes) -> bytes:
        return hashlib.sha256(self._origin + pickled).digest()


class LoopCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba chooses the folder. A loop that cannot be loaded is compiled, and saved over it."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        origin = numba.__version__, self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(Path(self.cache_path, self._impl.filename_base), origin)

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(Exception):
            return super().load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)
