"""Keeps the tester's own errors out of the log, where they would look like findings."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tensact.actors.core.unseen_errors import NEVER_SEEN, forget_all_unseen


@contextmanager
def planted_errors_unlogged() -> Iterator[None]:
    """The tester plants errors, and leaves some of them unread on purpose."""
    logger = logging.getLogger("tensact")

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(NEVER_SEEN)

    logger.addFilter(is_news)
    try:
        yield
    finally:
        forget_all_unseen()
        logger.removeFilter(is_news)
