"""Actions that call a hosted journal. Without one, they do nothing."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import wraps
from typing import Any

import numpy as np

from tensact.actors.hosting.messages import STREAM_WINDOW
from tensact.tensors.errors import DeviceLost
from tensact.testing.stress.actions.creation import DTYPES
from tensact.testing.stress.causes import Cause, Origin, PlantedError, loss_of, planted_text
from tensact.testing.stress.journal import unique_number
from tensact.testing.stress.program import Program, Variable
from tensact.testing.stress.visits import DuePage, OpenStream, Visit

# In elements. The large ones lie beside a packet's body, or in a shared segment.
SMALL_SIZES = (0, 1, 7, 512)
LARGE_SIZES = (5_000, 40_000, 300_000)
_LATE = Cause(TimeoutError, "no answer within")


def _visiting(
    action: Callable[[Program, Variable, Visit], None],
) -> Callable[[Program, Variable], None]:
    @wraps(action)
    def visit_one(p: Program, x: Variable) -> None:
        if p.hosts:
            host = p.choose(p.hosts)
            action(p, x, p.visits.get(host) or p.visits.setdefault(host, Visit(host)))

    return visit_one


def _size(p: Program) -> int:
    return p.choose(LARGE_SIZES if p.rng.random() < 25 * p.large_share else SMALL_SIZES)


def _origin(p: Program, visit: Visit, *reads: Variable) -> Origin:
    """Call it before the call is made. One that takes no Tensor has no session in its past."""
    origin = p.origin(reads[0].session, *reads) if reads else Origin(p.sessions[0])
    origin.allocates = False
    visit.calls.append((origin, visit.losses_over()))
    return origin


def _doomed(p: Program, visit: Visit) -> tuple[Origin, str]:
    origin, text = _origin(p, visit), planted_text(p.action_seed)
    origin.must_fail = True
    origin.causes.add(Cause(PlantedError, text))
    return origin, text


def _write(
    p: Program, visit: Visit, *reads: Variable, pause: float = 0, cancels: bool = False
) -> Future[Any]:
    entry, origin = len(p.lines), _origin(p, visit, *reads)
    label = f"{visit.host.name}.write({', '.join(map(str, (entry, *reads)))})"
    options = {"pause": pause} if pause else {}
    call: Future[Any] = visit.host.handle.write(
        visit.page, entry, *(each.tensor for each in reads), **options
    )
    if cancels and call.cancel():
        p.lines.append(f"{label}.cancel()  # True")
        p.faults["cancelled_call"] += 1
    else:
        visit.writes.append((entry, call))
        p.expect(label, call, origin, DuePage(visit))
    return call


@_visiting
def write(p: Program, x: Variable, visit: Visit) -> None:
    """A call that waits for its Tensor must not be overtaken."""
    for _ in range(p.rng.randint(1, 4)):
        _write(p, visit, *[x] * (p.rng.random() < 0.3))


@_visiting
def call_and_wait(p: Program, x: Variable, visit: Visit) -> None:
    """While the actor is idle, the caller writes each call and reads its answer itself."""
    for _ in range(p.rng.randint(2, 8)):
        _write(p, visit).exception()


@_visiting
def pass_array(p: Program, x: Variable, visit: Visit) -> None:
    data, origin = p.noise((_size(p),), p.choose(DTYPES)), _origin(p, visit)
    call = visit.host.handle.reverse(p.choose([data, {"array": data}]))
    p.expect(f"{visit.host.name}.reverse({data.dtype}{data.shape})", call, origin, data[::-1])
    data[...] = 1  # The call must have taken its copy by now.


@_visiting
def pass_tensors(p: Program, x: Variable, visit: Visit) -> None:
    y = p.choose_variable(p.variables)
    origin = _origin(p, visit, y, x)
    call = visit.host.handle.copy_last(y.tensor, x.tensor)
    p.expect(f"{visit.host.name}.copy_last({y}, {x})", call, origin, x.twin)


def _read(p: Program, visit: Visit, timeout: float | None = None) -> Future[Any]:
    origin = _origin(p, visit)
    if timeout is not None:
        origin.causes.add(_LATE)
    call: Future[Any] = visit.host.handle.read(visit.page, timeout=timeout)
    p.expect(f"{visit.host.name}.read({timeout=})", call, origin, DuePage(visit))
    return call


@_visiting
def batch(p: Program, x: Variable, visit: Visit) -> None:
    for _ in range(p.rng.randint(1, 5)):
        if p.rng.random() < 0.4:
            _read(p, visit)
            continue
        row, origin = p.noise((3,), "float64"), _origin(p, visit)
        p.expect(f"{visit.host.name}.negate(random)", visit.host.handle.negate(row), origin, -row)


@_visiting
def call_between_requests(p: Program, x: Variable, visit: Visit) -> None:
    """Behind a slow call the three queue together, and the last must not join the first's batch."""
    _write(p, visit, pause=0.002)
    _read(p, visit)
    _write(p, visit)
    _read(p, visit)


def _open_stream(p: Program, visit: Visit, error: str | None) -> OpenStream:
    key, length, size = unique_number(), p.choose([0, 1, 3, 9, 20]), _size(p)
    label, losses_before = f"s{len(p.lines)}", visit.losses_over()
    p.lines.append(f"{label} = {visit.host.name}.count({length}, {size}, {error!r})")
    items = visit.host.handle.count(key, length, size, error)
    visit.streams.append(OpenStream(label, items, key, length, size, error, losses_before))
    return visit.streams[-1]


def _take(p: Program, visit: Visit, stream: OpenStream, count: int) -> None:
    p.lines.append(f"take {count} from {stream.label}")
    try:
        for _ in range(count):
            item, number = next(stream.items), stream.taken
            if number >= stream.length or not np.array_equal(item, np.full(stream.size, number)):
                p.complain(f"item {number} of {stream.label} is {item}")
            stream.taken += 1
        return
    except StopIteration:
        is_due, ending = stream.taken == stream.length and stream.error is None, "ended"
    except PlantedError as error:
        is_due = stream.taken == stream.length and str(error) == stream.error
        ending = f"raised {error!r}"
    except DeviceLost as error:
        was_lost = visit.host.losses > stream.losses_before
        is_due = was_lost and loss_of(visit.host.device).explains(error)
        ending = f"raised {error!r}"
    visit.streams.remove(stream)
    if not is_due:
        p.complain(f"{stream.label} {ending} after {stream.taken} of {stream.length} items")


@_visiting
def stream(p: Program, x: Variable, visit: Visit) -> None:
    """It stays open while the program goes on, and must not run far ahead."""
    is_new = not visit.streams or p.rng.random() < 0.4
    chosen = _open_stream(p, visit, None) if is_new else p.choose(visit.streams)
    _take(p, visit, chosen, p.rng.randrange(7))
    origin, most = _origin(p, visit), chosen.taken + STREAM_WINDOW
    call = visit.host.handle.has_given_at_most(chosen.key, most)
    p.expect(f"{chosen.label} has given at most {most} items", call, origin, True)
    call.exception()  # Before more items are taken.


def leave(p: Program) -> None:
    """End a program's visits. Each stream is read to its end, closed or dropped."""
    for visit in p.visits.values():
        for each in list(visit.streams):
            ending = p.choose(["read", "read", "close", "drop"])
            if ending == "read":
                _take(p, visit, each, each.length + 1)
                continue
            p.lines.append(f"{ending} {each.label}")
            if ending == "close":
                each.items.close()
        visit.streams.clear()
        origin = _origin(p, visit)
        call = visit.host.handle.tear_out(visit.page)
        p.expect(f"{visit.host.name}.tear_out()", call, origin, DuePage(visit))


@_visiting
def cancel_call(p: Program, x: Variable, visit: Visit) -> None:
    """Behind a slow call it is likely to be still queued. The page shows whether it ran."""
    if p.rng.random() < 0.5:
        _write(p, visit, pause=0.002)
    _write(p, visit, *[x] * (p.rng.random() < 0.3), cancels=True)


@_visiting
def failing_call(p: Program, x: Variable, visit: Visit) -> None:
    origin, text = _doomed(p, visit)
    p.expect(f"{visit.host.name}.fail()", visit.host.handle.fail(text), origin, 0)
    p.faults["failing_call"] += 1


@_visiting
def failing_stream(p: Program, x: Variable, visit: Visit) -> None:
    opened = _open_stream(p, visit, planted_text(p.action_seed))
    _take(p, visit, opened, opened.length + 1)
    p.faults["failing_stream"] += 1


@_visiting
def bad_request(p: Program, x: Variable, visit: Visit) -> None:
    """The requests on either side of it must not notice."""
    _read(p, visit)
    origin, text = _doomed(p, visit)
    p.expect(f"{visit.host.name}.read(bad)", visit.host.handle.read(text), origin, 0)
    _read(p, visit)
    p.faults["bad_request"] += 1


@_visiting
def late_request(p: Program, x: Variable, visit: Visit) -> None:
    call = _read(p, visit, timeout=p.choose([0.0, 0.0005, 0.002]))
    _read(p, visit)
    p.faults["late_request"] += isinstance(call.exception(), TimeoutError)


ACTIONS = {
    write: 4, call_and_wait: 1, pass_array: 3, pass_tensors: 2, batch: 2, stream: 3,
    call_between_requests: 1,
}  # fmt: skip
FAULT_ACTIONS = {
    cancel_call: 3, failing_call: 1, failing_stream: 1, bad_request: 1, late_request: 1,
}  # fmt: skip
