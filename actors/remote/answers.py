"""A worker's replies. Each becomes one packet to the app."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensact.actors.core import pickles
from tensact.actors.core.address import Address
from tensact.actors.remote import pickling, wire
from tensact.actors.session.mailbox import Mailbox
from tensact.backends.cpu.conversion import convert, convert_into
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.policy import Held
from tensact.tensors.rank_zero import ScalarSpec
from tensact.tensors.storage import Storage

SendPacket: TypeAlias = Callable[[bytes, Sequence[HostArray]], None]


class Trouble(NamedTuple):
    """The part of an answer that is there only when something has failed."""

    # This request's failure, and any exception of the user's to raise in its place.
    failure: Any
    raised: Any
    # Failures on the session since the last answer.
    news: Sequence[Any]
    # Why the session, or the whole device, is dead.
    session_death: Any
    device_death: Any


class Outbox:
    """Sends one session's answers, each as (session, request, value, state, trouble)."""

    def __init__(
        self, send: SendPacket, number: int, mailbox: Mailbox | None, device: Address
    ) -> None:
        self._send = send
        self._number = number
        self._mailbox = mailbox
        self._device = device

    def answer(
        self,
        request: int,
        value: Any,
        attachments: list[HostArray],
        failure: Failure | None = None,
        raised: BaseException | None = None,
    ) -> None:
        mailbox, trouble = self._mailbox, None
        news = [] if mailbox is None else mailbox.unseen.take()
        if failure is not None or news:
            for each in news:
                each.silence()  # The app logs it, if nobody sees it there.

            def described(failure: Failure | None) -> Any:
                return failure and pickling.describe_failure(failure, attachments)

            trouble = Trouble(
                described(failure),
                None if raised is None else pickling.describe_exception(raised, attachments),
                [described(each) for each in news],
                described(None if mailbox is None else mailbox.dead),
                described(self._device.dead),
            )
        state = None if mailbox is None else (mailbox.gpu, mailbox.tally.counts(), _failed(mailbox))
        self._send(wire.pack((self._number, request, value, state, trouble)), attachments)


def _failed(mailbox: Mailbox) -> list[int]:
    """The app counts a storage's bytes from when it sends the op, until it hears of a failure."""
    ledger = mailbox.memory.failed
    return [x.number for x in ledger.holders() if x.failure] if ledger.entries else []


class Answer:
    """A Reply whose caller is in the app. The app takes the first answer to each request."""

    def __init__(self, outbox: Outbox, request: int) -> None:
        self._outbox = outbox
        self._request = request

    def begin(self) -> bool:
        return True

    def settle(self, value: Any) -> None:
        attachments: list[HostArray] = []
        try:
            described = self._describe(value, attachments)
        except Exception as error:
            self.fail(Failure(as_tensact_error("answer", error)))
        else:
            self._outbox.answer(self._request, described, attachments)

    def fail(self, failure: Failure, error: BaseException | None = None) -> None:
        self._outbox.answer(self._request, None, [], failure, error)

    def _describe(self, value: Any, attachments: list[HostArray]) -> Any:
        return value


class HeldAnswer(Answer):
    def _describe(self, value: Held, attachments: list[HostArray]) -> Any:
        return value[1:]


class ArrayAnswer(Answer):
    """Gives a snapshot in `dtype`: into memory that the app has staged, or as an attachment."""

    def __init__(self, outbox: Outbox, request: int, dtype: DType, into: HostArray | None) -> None:
        self._outbox, self._request, self._dtype, self._into = outbox, request, dtype, into

    def _describe(self, value: HostArray, attachments: list[HostArray]) -> Any:
        if self._into is None:
            value = value if value.dtype == self._dtype else convert(value, self._dtype)
            is_small = value.nbytes <= wire.MAX_IN_BODY
            return value.tobytes() if is_small else wire.attach(attachments, value)
        if value is not self._into:
            convert_into(value, self._into)
        return None


class ResultAnswer(Answer):
    """Gives what a user's function returned."""

    def __init__(self, outbox: Outbox, request: int, name: str) -> None:
        super().__init__(outbox, request)
        self._name = name

    def _describe(self, value: Any, attachments: list[HostArray]) -> Any:
        return wire.attach(attachments, pickles.dumps(f"submit({self._name}): the result", value))


class ProducedAnswer(Answer):
    """Gives what a routine returned, and describes the storages that stay in the worker."""

    def __init__(
        self, outbox: Outbox, request: int, name: str, number: Callable[[Storage], int]
    ) -> None:
        super().__init__(outbox, request)
        self._name = name
        self._number = number

    def _describe(self, value: tuple[Any, list[Storage]], attachments: list[HostArray]) -> Any:
        slots, storages = value
        place = wire.attach(attachments, pickles.dumps(f"{self._name}: the result", slots))
        return place, [
            (self._number(x), x.spec.shape, x.spec.dtype, type(x.spec) is ScalarSpec)
            for x in storages
        ]
