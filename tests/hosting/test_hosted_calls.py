"""A hosted object's methods run in order on an actor of their own, wherever the device is."""

import asyncio
import concurrent.futures
import copy
import gc
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pykka
import pytest

import tensact as ta

PATIENCE = 20


def test_calls_run_in_order_beside_the_device(device, placement, notebook):
    book = device.host(notebook)
    assert isinstance(book, ta.ActorHandle)
    assert pykka.get_all([book.note(n) for n in range(300)], timeout=PATIENCE) == [*range(1, 301)]
    assert book.notes.result(PATIENCE) == [*range(300)]
    pid, thread = book.run(lambda: (os.getpid(), threading.current_thread().name)).result(PATIENCE)
    assert (pid, thread) == (device.pid, f"tensact-{device.name}/actor-0")
    assert (pid == os.getpid()) == (placement == "thread")
    assert book.run(dict, a=1, self_=2).result(PATIENCE) == {"a": 1, "self_": 2}


def test_each_thread_keeps_its_own_order(device, notebook):
    book = device.host(notebook)

    def write(who):
        return [
            book.note((who, n)).result(PATIENCE) if n % 3 else book.note((who, n))
            for n in range(99)
        ]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    notes = book.notes.result(PATIENCE)
    assert [[n for who, n in notes if who == each] for each in range(4)] == [[*range(99)]] * 4


def test_a_method_sends_ops_and_waits_for_them(device, session):
    class Scaler:
        def __init__(self, s):
            self.s, self.weights = s, s.arange(3.0)

        def scale(self, x):
            assert x.session is self.s
            return {"scaled": x * self.weights, "total": (x * self.weights).sum().item()}

    scaler, x = device.host(Scaler), session.full(3, 2.0)
    answer = scaler.scale(x)
    x += 100
    result = answer.result(PATIENCE)
    assert type(result["scaled"]) is np.ndarray
    assert (result["scaled"].tolist(), result["total"]) == ([0, 2, 4], 6)


def test_a_failed_tensor_fails_only_its_call(device, session, notebook):
    book = device.host(notebook)
    bad = session.take(session.ones(2), session.tensor([5]))
    failed, later = book.echo([bad]), book.note("later")
    assert isinstance(failed.exception(PATIENCE), IndexError)
    assert later.result(PATIENCE) == 1


@pytest.mark.parametrize("size", [0, 5, 5000, 1 << 18, 9 << 18])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"deep": [x]}], ids=["bare", "nested"])
def test_arguments_and_results_are_values(device, notebook, size, wrap):
    def inner(value):
        return value["deep"][0] if isinstance(value, dict) else value

    book, array = device.host(notebook), np.arange(2 * size, dtype="f4")[::2]
    book.note(wrap(array))
    array[...] = -1
    for _ in range(2):
        kept = inner(book.notes.result(PATIENCE)[0])
        np.testing.assert_array_equal(kept, np.arange(2 * size, dtype="f4")[::2], strict=True)
        kept[...] = -2
    np.testing.assert_array_equal(inner(book.echo(wrap(array)).result(PATIENCE)), array)


def test_every_kind_of_value_comes_back_as_it_went(device, notebook):
    import ml_dtypes

    book = device.host(notebook)
    plain = [None, True, -(1 << 80), 1.5, 2j, "a\udc80", b"b" * 100_000, (1, [2]), {3: {4}}]
    for value in [*plain, np.float32(2), plain]:
        got = book.echo(value).result(PATIENCE)
        assert (type(got), got) == (type(value), value)
    arrays = [np.array(2.5), np.array(["a", "bc"]), np.arange(3, dtype=">i4"), np.eye(2, 3).T]
    for array in [*arrays, np.ones(3, ml_dtypes.bfloat16), np.ma.masked_equal([1, 2], 2)]:
        got = book.echo(array).result(PATIENCE)
        assert (type(got), got.shape, got.tolist()) == (type(array), array.shape, array.tolist())
        assert got.dtype.name == array.dtype.name


def test_pytorch_tensors_travel_as_themselves(local, notebook):
    torch = pytest.importorskip("torch")
    module = local.device.host(lambda s: torch.nn.Linear(3, 2, bias=False))
    weight = module.weight.result(PATIENCE)
    for x in (torch.ones(3), torch.ones(20_000, 3, requires_grad=True)):
        got = module(x).result(PATIENCE)
        assert not got.requires_grad
        torch.testing.assert_close(got, x.detach() @ weight.detach().T)
    halves = torch.arange(4, dtype=torch.bfloat16)
    assert torch.equal(local.device.host(notebook).echo(halves).result(PATIENCE), halves)


def test_what_cannot_be_copied_fails_that_call(device, notebook):
    book = device.host(notebook)
    with pytest.raises(ta.InvalidArgument, match="echo: an argument cannot be copied"):
        book.echo(threading.Lock())
    with pytest.raises(ta.InvalidArgument, match="the result of run cannot be copied"):
        book.run(lambda: threading.Lock()).result(PATIENCE)
    assert book.note(1).result(PATIENCE) == 1


def test_an_exception_fails_only_its_call(device, notebook):
    def leave():
        raise SystemExit(3)

    book = device.host(notebook)
    futures = [book.note(1), book.run(int, "x"), book.run(leave), book.note(2)]
    assert isinstance(futures[1].exception(PATIENCE), ValueError)
    assert isinstance(futures[2].exception(PATIENCE), ta.BackendError)
    assert futures[3].result(PATIENCE) == 2


def test_an_error_that_nobody_reads_is_logged(device, notebook, caplog, eventually):
    book = device.host(notebook)
    book.run(int, "never read")
    book.note(1).result(PATIENCE)
    eventually(lambda: gc.collect() >= 0 and "never read" in caplog.text)
    assert caplog.records[0].levelno == logging.ERROR


def test_a_factory_that_fails_raises_and_leaves_nothing(rt, device):
    with pytest.raises(ZeroDivisionError):
        device.host(lambda s: 1 / 0)
    with pytest.raises(IndexError):
        device.host(lambda s: [s.take(s.ones(2), s.tensor([5]))])
    with pytest.raises(ta.InvalidArgument, match="try host"):
        device.host([])
    assert device.host(lambda s: [1]).pop().result(PATIENCE) == 1


def test_attributes_are_read_and_set_in_order(device):
    class Settings:
        rate = 1

        @property
        def double(self):
            return 2 * self.rate

        def learn(self):
            self.learned = True

    settings = device.host(lambda s: Settings())
    settings.rate = 4
    assert settings.double.result(PATIENCE) == 8
    assert not hasattr(settings, "learned")
    settings.learn().result(PATIENCE)
    assert settings.learned.result(PATIENCE) is True
    assert not callable(settings)
    assert {"close", "double", "learn"} <= set(dir(settings))
    assert copy.deepcopy([settings])[0] is settings


def test_a_waiting_call_can_be_cancelled_and_a_full_actor_refuses(device, notebook, gate):
    book = device.host(notebook, max_pending=3, max_pending_bytes=1 << 20)
    running = book.run(gate.pass_through)
    gate.reached()
    first = book.note(np.zeros(100_000))
    with pytest.raises(ta.Overloaded, match="max_pending_bytes"):
        book.note(np.zeros(100_000))
    book.note("second")
    with pytest.raises(ta.Overloaded, match="max_pending=3"):
        book.note("refused")
    assert (running.cancel(), first.cancel()) == (False, True)
    last = book.note("last")
    gate.open()
    assert last.result(PATIENCE) == 2
    assert book.notes.result(PATIENCE) == ["second", "last"]


def test_coroutines_on_both_sides(device):
    class Waiter:
        async def twice(self, x):
            await asyncio.sleep(0)
            return 2 * x

        async def letters(self):
            for letter in "ab":
                yield letter

    async def main():
        async with await device.ahost(lambda s: Waiter()) as waiter:
            doubled = await asyncio.gather(*(waiter.twice(n) for n in range(50)))
            return doubled, [letter async for letter in waiter.letters()]

    assert asyncio.run(main()) == ([*range(0, 100, 2)], ["a", "b"])


def test_a_name_builds_the_object_once(device, notebook):
    with ThreadPoolExecutor(4) as pool:
        books = list(pool.map(lambda _: device.host(notebook, name="diary"), range(4)))
    assert [book.note(0).result(PATIENCE) for book in books] == [1, 2, 3, 4]
    books[0].close()
    assert device.host(notebook, name="diary").note(0).result(PATIENCE) == 1


@pytest.mark.parametrize("ending", ["handle", "device", "runtime", "drop", "stop_all"])
def test_every_ending_finishes_the_calls_and_closes_the_object(rt, device, gate, tmp_path, ending):
    path = str(tmp_path / "closed")

    class Slow:
        def __init__(self, s):
            self.s = s

        def work(self, hold):
            hold()
            return self.s.ones(2).sum()

        def close(self):
            open(path, "w").close()

    slow = device.host(Slow)
    futures = [slow.work(gate.pass_through), *(slow.work(int) for _ in range(5))]
    gate.reached()
    endings = {"handle": slow.close, "device": device.close, "runtime": rt.close, "drop": int}
    end = endings.get(ending, pykka.ActorRegistry.stop_all)
    del slow, endings
    with ThreadPoolExecutor(1) as pool:
        ended = pool.submit(end)
        gate.open()
        ended.result(PATIENCE)
    assert [future.result(PATIENCE) for future in futures] == [2] * 6
    rt.close(PATIENCE)
    assert os.path.exists(path)


def test_closing_with_a_timeout_fails_what_is_left(device, notebook, gate):
    book = device.host(notebook)
    running, waiting = book.run(gate.pass_through), book.note(1)
    gate.reached()
    with pytest.raises(TimeoutError, match="still had work"):
        book.close(0.01)
    gate.open()
    for future in (running, waiting):
        assert isinstance(future.exception(PATIENCE), ta.RuntimeStateError)
    with pytest.raises(ta.RuntimeStateError, match="closed"):
        book.note(2)


def test_a_wait_that_could_never_end_raises(rt):
    device, handles = rt.spawn(), {}

    class Asker:
        def ask(self, *names):
            return handles[names[0]].ask(*names[1:]).result() if names else "end"

        def do(self, action):
            return actions[action]()

        def one(self):
            yield 1

    actions = {
        "wait": lambda: concurrent.futures.wait([handles["a"].ask()]),
        "stream": lambda: list(handles["a"].one()),
        "close": lambda: handles["a"].close(),
        "close the device": device.close,
        "close the runtime": rt.close,
    }
    handles.update({name: device.host(lambda s: Asker()) for name in "abc"})
    assert handles["a"].ask("b", "c").result(PATIENCE) == "end"
    for future in [
        handles["a"].ask("a"),
        handles["a"].ask("b", "c", "a"),
        *map(handles["a"].do, actions),
    ]:
        assert isinstance(future.exception(PATIENCE), ta.SessionEntryError)


def test_a_handle_works_in_a_users_own_pykka_actor(device, notebook):
    class Clerk(pykka.ThreadingActor):
        book = None

        def on_receive(self, message):
            self.book = message["book"]
            return self.book.note("asked").get(timeout=PATIENCE)

    clerk = Clerk.start()
    try:
        assert clerk.ask({"book": device.host(notebook)}, timeout=PATIENCE) == 1
        assert clerk.proxy().book.get(timeout=PATIENCE).note(2).result(PATIENCE) == 2
    finally:
        clerk.stop()


def test_statistics_show_each_actor(rt, device, notebook):
    book = device.host(notebook, name="diary")
    book.note(1).result(PATIENCE)
    book.run(int, "x").exception(PATIENCE)
    (stats,) = rt.stats().devices[0].actors
    assert (stats.name, stats.ready) == (f"{device.name}/diary", True)
    assert (stats.pending_calls, stats.completed_calls, stats.failed_calls) == (0, 1, 1)
    assert stats.latency["note"].samples == 1


def test_an_array_that_no_frame_holds_is_writable_and_compact_too(device, notebook):
    words = np.array([["a", "b"], ["c", "d"]]).T
    words.flags.writeable = False
    echoed = device.host(notebook).echo(words).result(PATIENCE)
    assert echoed.flags.carray
    assert echoed.tolist() == [["a", "c"], ["b", "d"]]


def test_a_future_or_a_generator_as_a_result_is_refused_by_name(device):
    class Hasty:
        def __init__(self, s):
            self.s = s

        def future(self):
            return self.s.ones(3).fetch()

        def generator(self):
            return (n for n in range(3))

    hasty = device.host(Hasty)
    with pytest.raises(ta.InvalidArgument, match="holds a future; wait"):
        hasty.future().result(PATIENCE)
    with pytest.raises(ta.InvalidArgument, match="only a method that yields"):
        hasty.generator().result(PATIENCE)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork:RuntimeWarning")
def test_a_large_result_is_private_across_later_calls_forks_and_closing(rt):
    size = 3 << 20
    device = rt.spawn(placement="process")
    filled = device.host(lambda s: lambda value: np.full(size, value))
    held, dropped = filled(1.0).result(PATIENCE), filled(2.0).result(PATIENCE)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        held[:] = -1
        os.read(reader, 1)
        os._exit(0 if (dropped == 2).all() else 1)
    del dropped
    for value in range(3, 9):
        assert (filled(float(value)).result(PATIENCE) == value).all()
    os.write(writer, b"!")
    os.close(reader), os.close(writer)
    assert os.waitpid(child, 0)[1] == 0
    device.close()
    assert (held == 1).all()
