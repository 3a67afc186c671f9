"""The work that an app sends to the shared device. Each round checks its results, or raises."""

import asyncio
from typing import Any

import numpy as np

from tensact.device import Device
from tensact.tensor import Tensor
from tensact.tensors.errors import DeviceLost
from tensact.testing.stress.causes import PlantedError
from tensact.testing.stress.journal import unique_number

# What each app keeps on the device, so that a dead app's leftovers would show.
BALLAST_BYTES = 16 << 20
# In elements. The last needs a shared segment.
_SIZES = (1, 7, 512, 5_000, 40_000)


class WrongResult(Exception):
    pass


def _require(what: str, got: Any, due: Any) -> None:
    if not np.array_equal(got, due):
        raise WrongResult(f"{what} gave {got}, but {due} is due")


class Loads:
    """Each public method is one thread's round, and gives how many results it has checked."""

    def __init__(self, device: Device, journal: Any) -> None:
        self._device, self._journal = device, journal
        self._ballast: Tensor | None = None
        self._mark = float(unique_number() % 1000)

    def ops(self, rng: np.random.Generator) -> int:
        with self._device.session() as s:
            for size in rng.choice(_SIZES, 6):
                x, y = rng.random((2, size))
                _require("(x + y).get()", (s.tensor(x) + s.tensor(y)).get(), x + y)
        ballast, self._ballast = self._ballast, None  # A loss takes it.
        if ballast is None:
            ballast = self._device.session().full(BALLAST_BYTES // 8, self._mark)
        _require("a tensor that it kept", ballast[-3:].get(), [self._mark] * 3)
        self._ballast = ballast
        return 7

    def calls(self, rng: np.random.Generator) -> int:
        journal, page, size = self._journal, unique_number(), rng.choice(_SIZES)
        pages = [journal.write(page, entry).result() for entry in range(4)]
        pages.append(journal.tear_out(page).result())
        if len({each[0] for each in pages}) > 1:
            raise DeviceLost("the object was replaced between two calls")
        for count, got in zip((1, 2, 3, 4, 4), pages, strict=True):
            _require("a page", got[1:], np.arange(count))
        array = rng.random(size)
        _require("reverse", journal.reverse(array).result(), array[::-1])
        with journal.count(unique_number(), 1000, size, None) as stream:
            for number in range(10):
                _require("a stream", next(stream), np.full(size, number))
        return 16

    def batches(self, rng: np.random.Generator) -> int:
        return asyncio.run(self._batches(rng))

    async def _batches(self, rng: np.random.Generator) -> int:
        """Its requests share their batches with other apps', and so does the bad one."""
        journal, rows, text = self._journal, rng.random((6, 3)), f"planted {unique_number()}"
        requests = [*map(journal.negate, rows), journal.read(0), journal.read(text)]
        answers: list[Any] = await asyncio.gather(*requests, return_exceptions=True)
        *negated, page, refusal = answers
        for answer in answers:
            if isinstance(answer, BaseException) and str(answer) != text:
                raise answer
        _require("negate", negated, -rows)
        _require("the length of an empty page", np.shape(page), (1,))
        _require("a bad request", repr(refusal), repr(PlantedError(text)))
        return len(answers)
