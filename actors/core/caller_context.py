"""Runs a user's function as `asyncio.to_thread` would: with the caller's context variables."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

R = TypeVar("R")


class CallerContext:
    """The context variables of the thread that makes it, as they stand at that moment."""

    __slots__ = ("_variables",)

    def __init__(self) -> None:
        self._variables = contextvars.copy_context()

    def numpy_errors(self) -> dict[str, Any]:
        """What `np.errstate` says in this context."""
        context = self._variables.copy()  # A context can be entered by one thread at a time.
        return {**context.run(np.geterr), "call": context.run(np.geterrcall)}

    def run(self, fn: Callable[..., R], /, *arguments: Any) -> R:
        """Variables that a back end's scope has set stay visible, and none that `fn` sets lasts."""
        return contextvars.copy_context().run(self._overlay, fn, *arguments)

    def _overlay(self, fn: Callable[..., R], /, *arguments: Any) -> R:
        for variable, value in self._variables.items():
            variable.set(value)
        # A session ignores floating-point errors, which a caller with NumPy's defaults does not.
        return with_numpy_errors(self.numpy_errors(), fn, *arguments)


def with_numpy_errors(handling: dict[str, Any], fn: Callable[..., R], /, *arguments: Any) -> R:
    with np.errstate(**handling):
        return fn(*arguments)
