"""Runs the recordings that a session is sent, and stops their loops when it has to."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.actors.core.log_relay import log_error
from tensact.actors.core.scheduling import scheduling
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import RunProgram
from tensact.backends.execution.executor import Executor
from tensact.backends.fusion.settings import NEVER, FusionSettings
from tensact.backends.programs.runner import Compiling, Runner
from tensact.tensors.errors import Cancelled
from tensact.tensors.failure import Failure, Upstream
from tensact.tensors.spec import spec_of
from tensact.tensors.storage import claim_all, new_storage

# Closing finishes queued work, but a loop may never end. So all of them together get this long.
CLOSING_GRACE_SECONDS = 1.0
_ARRAY = np.ndarray  # Each use of `np.` is slow.


def compiling_under(fusion: FusionSettings) -> Compiling:
    if fusion.min_bytes == NEVER:
        return Compiling.NEVER
    if fusion.eager:
        return Compiling.AT_ONCE
    # A simulation must not depend on a real thread.
    return Compiling.NEVER if scheduling.is_simulated else Compiling.IN_BACKGROUND


class Programs:
    def __init__(self, mailbox: Mailbox, executor: Executor, flush: Callable[[], None]) -> None:
        self._mailbox, self._executor, self._flush = mailbox, executor, flush
        self._runner = Runner(executor, compiling_under(mailbox.fusion))
        # The seconds that loops have taken since closing began, and when this one was last timed.
        self._overtime = 0.0
        self._timed_at: float | None = None

    def run(self, message: RunProgram) -> None:
        program, inputs = message.program, message.inputs
        for x in inputs:
            if type(x) is _ARRAY:
                inputs = list(map(self._uploaded, inputs))
                break
        if not program.has_loop:
            self._runner.run(program, inputs, message.numbers, message.targets)
            return
        self._flush()  # It may take long.
        self._timed_at = None
        check = partial(self._check, message)
        try:
            self._runner.run(program, inputs, message.numbers, message.targets, check)
        finally:  # Once it has ended, even by failing, it is too late to cancel.
            is_cancelled = not claim_all(message.targets)
        if is_cancelled:
            raise Upstream(message.cancellation())

    def _uploaded(self, array: Any) -> Any:
        if type(array) is not _ARRAY:
            return array
        storage = new_storage(spec_of(array.shape, array.dtype))
        self._executor.receive(array, storage)
        return storage

    def _check(self, message: RunProgram) -> None:
        mailbox = self._mailbox
        if mailbox.dead is not None:
            raise Upstream(mailbox.dead)
        if message.is_cancelled:
            raise Upstream(message.cancellation())
        if mailbox.is_winding_down:
            now = time.monotonic()
            self._overtime += now - (self._timed_at or now)
            self._timed_at = now
            if self._overtime > CLOSING_GRACE_SECONDS:
                text = f"a while_loop in {message.name!r} was stopped, since {mailbox.name} closed"
                log_error(text, error := Cancelled(text))
                raise Upstream(Failure(error, seen=True))
