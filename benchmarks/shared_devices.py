"""Several app processes on one named device: their memory, and their batches. Linux only."""

import contextlib
import multiprocessing
import os
import re
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import shared_apps
from embedding import agrees, example, model_folder, numpy_model
from harness import Figure, duration, listing, require, take_turns

import tensact as ta

MODEL_MIB = shared_apps.ROWS * shared_apps.COLUMNS * 4 / 2**20
CLIENTS = 64
MEMORY = f"Four apps and one model of {MODEL_MIB:.0f} MiB"
SERVICE = f"{CLIENTS} clients over two apps"
SENTENCES = [
    "Knead the dough, then leave it somewhere warm until it has doubled.",
    "The night train to Vienna leaves from platform four.",
    "A flat tyre is easier to mend once the wheel is off.",
    "Tomatoes want full sun and a deep watering twice a week.",
    "The central bank raised interest rates again.",
    "Our cat sleeps on the radiator all winter.",
    "Two threads that each wait for the other's lock will never finish.",
    "Jupiter's largest moons can be seen through binoculars.",
    "How do I bake bread?",
    "My program hangs",
    "What is in the sky tonight?",
]


@contextlib.contextmanager
def apps(count: int) -> Iterator[list[Executor]]:
    """Each is a new interpreter, which starts with its first task."""
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(count)]


def mib(kind: str, *pids: int) -> float:
    """The sum of Pss, which splits each shared page among its processes, or of Rss."""
    reports = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(map(int, re.findall(rf"^{kind}: +(\d+) kB", reports, re.M))) / 1024


def memory_figures() -> Iterator[Figure]:
    device, (rows, columns) = f"memory-{os.getpid()}", shared_apps.factors()
    rng = np.random.default_rng(0)

    def use_model(app: Executor) -> int:
        app.submit(shared_apps.host, device, "large", shared_apps.LargeModel).result()
        for x in rng.integers(4, size=(5, len(columns))).astype("f4"):
            scores = app.submit(shared_apps.score, "large", x).result()
            require(np.array_equal(scores, rows * (columns @ x)), "the scores are wrong")
        return app.submit(os.getpid).result()

    with apps(4) as (first, *further):
        pair = first.submit(shared_apps.attach, device).result(), first.submit(os.getpid).result()
        empty = mib("Pss", *pair)
        use_model(first)
        with_one = mib("Pss", *pair)
        pids = list(map(use_model, further))
        with_four, pair_now = mib("Pss", *pair, *pids), mib("Pss", *pair)
        largest = max(mib("Rss", pid) for pid in pids)
    detail = (
        f"PSS of the worker and the first app {pair_now:.0f} MiB, {empty:.0f} MiB with no model"
    )
    yield Figure(f"{MEMORY}: copies", detail, (pair_now - empty) / MODEL_MIB, "≤", 1.1, "")
    detail = (
        f"PSS of the worker and all apps {with_four:.0f} MiB, {with_one:.0f} MiB with one app; "
        f"an app's RSS is {largest:.0f} MiB"
    )
    each = (with_four - with_one) / len(further)
    yield Figure(f"{MEMORY}: each further app", detail, each, "≤", 80, " MiB")


class OneAtATime(example.Embedder):
    @ta.batched(max_batch_size=1)
    def embed(self, texts: list[str]) -> list[Any]:
        return super().embed(texts)


def service_figures(folder: Path) -> Iterator[Figure]:
    """Both models have the same device, apps and clients; one never batches."""
    device, plain = f"service-{os.getpid()}", numpy_model(folder)
    tokens = example.load_tokenizer(folder)(SENTENCES)
    expected = np.concatenate([plain(np.array([ids])) for ids in tokens])
    shares = np.random.default_rng(0).integers(len(SENTENCES), size=(2, 4 * CLIENTS))
    models = {"batched": example.Embedder, "one at a time": OneAtATime}
    loads: dict[str, list[list[shared_apps.Load]]] = {name: [] for name in models}

    def sample(name: str) -> float:
        start = time.perf_counter()
        running = [
            app.submit(shared_apps.embed_all, name, [SENTENCES[n] for n in share], CLIENTS // 2)
            for app, share in zip(both, shares, strict=True)
        ]
        results = [each.result() for each in running]
        seconds = time.perf_counter() - start
        vectors = np.array([[each.vector for each in load.embeddings] for load in results])
        require(agrees(vectors, expected[shares]), f"{name} gave wrong vectors")
        loads[name].append(results)
        return seconds / shares.size

    with apps(2) as both:
        for app in both:
            for name, model in models.items():
                app.submit(shared_apps.host, device, name, partial(model, folder=folder)).result()
        times = take_turns({name: partial(sample, name) for name in models}, rounds=3)
    first, second = zip(*loads["batched"][1:], strict=True)  # Without the warm-up.
    ours, theirs = ({x.batch for load in app for x in load.embeddings} for app in (first, second))
    mixed = f"{len(ours & theirs)} of {len(ours | theirs)} batches held texts of both apps"
    gain, detail = (
        times["one at a time"] / times["batched"],
        f"{listing(times)} a sentence; {mixed}",
    )
    yield Figure(f"{SERVICE}: throughput of batching", detail, gain, "≥", 3)
    lags = [lag for load in first + second for lag in load.lags]
    spread = f"median {duration(float(np.median(lags)))}, worst {duration(max(lags))}"
    p99 = float(np.percentile(lags, 99))
    yield Figure(f"{SERVICE}: event-loop lag, p99", spread, p99 * 1e3, "≤", 10, " ms")


def figures() -> Iterator[Figure]:
    yield from memory_figures()
    try:
        folder = model_folder.find_model(example.MODEL)
        model_folder.require("tokenizers")
    except model_folder.ModelError as error:
        yield Figure(SERVICE, str(error), None, "≥", 3)
        return
    yield from service_figures(folder)
