"""The work that every runtime is given, and how it is timed and checked."""

import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from harness import require

SMALL = 16
CALL_BYTES = 4096


def operands() -> tuple[np.ndarray, np.ndarray]:
    return np.arange(float(SMALL)), np.arange(1.0, SMALL + 1)


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(array)


def writable(array: np.ndarray) -> np.ndarray:
    """Copy only what arrives read-only."""
    return array if array.flags.writeable else array.copy()


def timed(run: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run(*arguments)
    return time.perf_counter() - start, result


def time_echoes(echoes: Callable[..., list[np.ndarray]], arrays: list[np.ndarray]) -> float:
    seconds, results = timed(echoes, arrays)
    sent = list(map(checksum, arrays))
    for array, result in zip(arrays, results, strict=True):
        require(np.array_equal(result, array), "an array came back changed")
        result.fill(-1)
    require(list(map(checksum, arrays)) == sent, "a result is not private")
    return seconds / len(arrays)


class Resident:
    """The body of every peer's actor. Its operands stay with it, as tensors do with a session."""

    def __init__(self) -> None:
        self.x, self.y = operands()
        self.total = self.x
        self.held: np.ndarray | None = None

    def add(self) -> np.ndarray:
        return self.x + self.y

    def echo(self, array: np.ndarray) -> np.ndarray:
        return array

    def step(self) -> None:
        self.total = self.total + self.y

    def finish(self) -> np.ndarray:
        total, self.total = self.total, self.x
        return total

    def store(self, array: np.ndarray | None) -> None:
        self.held = array

    def load(self) -> np.ndarray | None:
        return self.held

    def held_checksum(self) -> int:
        return checksum(self.held)


class Contender:
    """A started runtime. Each `time_` method takes one sample, checks it and gives its seconds.

    A peer supplies `call` and `close`, and overrides whatever it has a faster way to do.
    """

    _payload: np.ndarray | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        """Run a method of the `Resident` in another process, and wait for its result."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def round_trips(self, count: int) -> list[np.ndarray]:
        return [self.call("add") for _ in range(count)]

    def echoes(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Send each array to the actor and back, once the last one has returned."""
        return [writable(self.call("echo", array)) for array in arrays]

    def chain(self, count: int) -> np.ndarray:
        raise NotImplementedError

    def store(self, array: np.ndarray | None) -> None:
        self.call("store", array)

    def load(self) -> np.ndarray:
        return writable(self.call("load"))

    def held_checksum(self) -> int:
        return self.call("held_checksum")

    def time_round_trip(self, count: int) -> float:
        seconds, results = timed(self.round_trips, count)
        x, y = operands()
        require(np.array_equal(results, np.tile(x + y, (count, 1))), "a sum is wrong")
        return seconds / count

    def time_call(self, count: int) -> float:
        return time_echoes(self.echoes, self._new_rows(count))

    def time_large_call(self, size: int) -> float:
        return time_echoes(self.echoes, [self._new_payload(size)])

    def time_chain(self, count: int) -> float:
        seconds, result = timed(self.chain, count)
        x, y = operands()
        require(np.array_equal(result, x + count * y), f"the chain gave {result!r}")
        return seconds / count

    def time_upload(self, size: int) -> float:
        payload = self._new_payload(size)
        seconds, _ = timed(self.store, payload)
        require(self.held_checksum() == checksum(payload), "the upload arrived changed")
        self.store(None)
        return seconds

    def time_download(self, size: int) -> float:
        payload = self._new_payload(size)
        self.store(payload)
        seconds, result = timed(self.load)
        require(np.array_equal(result, payload), "the download arrived changed")
        result.fill(0)
        require(self.held_checksum() == checksum(payload), "the download is not private")
        self.store(None)
        return seconds

    def _new_rows(self, count: int) -> list[np.ndarray]:
        return [row.copy() for row in self._new_payload(count * CALL_BYTES).reshape(count, -1)]

    def _new_payload(self, size: int) -> np.ndarray:
        """The same warm memory with new values, so that a stale buffer cannot pass the check."""
        if self._payload is None or self._payload.nbytes != size:
            self._payload = np.arange(size // 8, dtype=np.float64)
        self._payload += 1
        return self._payload
