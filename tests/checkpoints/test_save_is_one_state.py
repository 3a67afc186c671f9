"""A save writes every tensor as it stood when the save began, and holds little beside them."""

import asyncio
import threading
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

import tensact as ta
from tensact import checkpoint_save
from tensact.backends.checkpoints import draft

PATIENCE = 20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(checkpoint_save, "_PIECE_BYTES", 1 << 18)


@pytest.mark.usefixtures("small_pieces")
def test_training_may_go_on_during_asave(s, path):
    other = s.device.session()
    start = {f"w{n}": np.arange(n * 9000.0).reshape(-1, 3) for n in range(6)}
    state = {name: (s, other)[n % 2].tensor(x) for n, (name, x) in enumerate(start.items())}
    state["w5"], start["w5"] = state["w5"].T, start["w5"].T
    state["step"], start["step"] = np.zeros(1), np.zeros(1)

    async def main():
        saved = asyncio.create_task(ta.asave(path, state))
        await asyncio.sleep(0)
        while not saved.done():
            for value in state.values():
                value += 1
            await s.async_sync()
        await saved

    asyncio.run(main())
    other.close()
    assert state["step"] > 0
    np.testing.assert_equal(load_file(path), start)


def test_an_older_asave_does_not_overwrite_a_newer_save(local, path):
    async def main():
        older = asyncio.create_task(ta.asave(path, {"step": local.full(1, 1)}))
        await asyncio.sleep(0)
        ta.save(path, {"step": local.full(1, 2)})
        await older

    asyncio.run(main())
    assert (load_file(path), list(path.parent.iterdir())) == ({"step": 2}, [path])


def test_no_other_threads_op_comes_between_the_reads_of_a_save(rt, path):
    sessions = [rt.spawn("cpu").session(max_pending_ops=64) for _ in range(2)]
    state = {f"w{n}": sessions[n % 2].zeros(1) for n in range(40)}
    stop = threading.Event()

    def train():
        while not stop.is_set():
            for value in state.values():
                value += 1

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        for _ in range(5):
            ta.save(path, state)
            saved = load_file(path)
            steps = [saved[name].item() for name in state]
            # The trainer may be halfway through one step.
            assert steps == sorted(steps, reverse=True)
            assert steps[0] - steps[-1] <= 1
    finally:
        stop.set()
        trainer.join(PATIENCE)


@pytest.mark.traces_memory
@pytest.mark.usefixtures("small_pieces")
def test_a_save_holds_only_a_few_pieces(rt, session, path):
    state = {"large": session.ones(1 << 20), **{str(n): session.ones(1 << 14) for n in range(64)}}
    ta.save(path, {"warm": state["0"]})
    tracemalloc.start()
    try:
        ta.save(path, state)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 << 20
    # Snapshots from a local worker lie in shared segments, which tracemalloc does not see.
    assert sum(map(len, rt._supervisor.pool.segments)) < 2 << 20


@pytest.mark.usefixtures("small_pieces")
def test_a_gpu_downloads_no_further_ahead_than_the_file_is_written(rt, cuda, path, monkeypatch):
    from tensact.backends.cuda.stream import SessionStream

    ahead, most, download, write = [], [], SessionStream.download, draft.Draft.write

    def counted_download(*arguments):
        ahead.append(None)
        most.append(len(ahead))
        return download(*arguments)

    def counted_write(*arguments):
        write(*arguments)
        ahead.pop()

    x = rt.spawn(cuda).session().ones(1 << 19)
    monkeypatch.setattr(SessionStream, "download", counted_download)
    monkeypatch.setattr(draft.Draft, "write", counted_write)
    ta.save(path, {"x": x})
    assert (len(most), max(most)) == (16, 1)
    np.testing.assert_array_equal(load_file(path)["x"], np.ones(1 << 19))


def test_a_full_disk_under_a_session_fails_the_save_alone(session, path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(draft, "as_bytes", full)
    with pytest.raises(OSError, match="No space") as caught:
        ta.save(path, {"x": session.ones(2)})
    assert caught.value.errno == 28
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, b"old")]
    session.sync()
