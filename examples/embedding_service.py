"""Serve a sentence encoder to many asyncio clients, and search some sentences by meaning.

python examples/embedding_service.py ["a question" ...] [--documents FILE] [--model FOLDER]
"""

import argparse
import asyncio
import contextlib
import importlib
import os
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np
from sentence_encoder import Config, Encoder, ModelError

import tensact as ta

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["*config.json", "tokenizer.json", "model*.safetensors", "*.safetensors.index.json"]
DOCUMENTS = [
    "Knead the dough, then leave it somewhere warm until it has doubled.",
    "The night train to Vienna leaves from platform four.",
    "A flat tyre is easier to mend once the wheel is off.",
    "Tomatoes want full sun and a deep watering twice a week.",
    "The central bank raised interest rates again.",
    "Our cat sleeps on the radiator all winter.",
    "Two threads that each wait for the other's lock will never finish.",
    "Jupiter's largest moons can be seen through binoculars.",
]
QUERIES = ["How do I bake bread?", "My program hangs", "What is in the sky tonight?"]

Tokenize = Callable[[list[str]], list[list[int]]]


class EmbeddingService:
    """Each session has a batcher, and all share one copy of the weights."""

    def __init__(self, batchers: Sequence[ta.Batcher]) -> None:
        self._unanswered = dict.fromkeys(batchers, 0)

    async def embed(self, text: str, timeout: float | None = 60) -> np.ndarray:
        """A unit vector. Raises TimeoutError when it is late, and ta.Overloaded when full."""
        batcher = min(self._unanswered, key=self._unanswered.__getitem__)
        future = batcher.submit(text, timeout=timeout)
        self._unanswered[batcher] += 1
        try:
            return await future
        finally:
            future.cancel()  # If our client has gone, its sentence need not be computed.
            self._unanswered[batcher] -= 1

    async def embed_all(self, texts: Sequence[str], clients: int) -> np.ndarray:
        """Each client sends its next text once it has an answer."""
        work, vectors = enumerate(texts), {}

        async def client() -> None:
            for number, text in work:
                vectors[number] = await self.embed(text)

        await asyncio.gather(*(client() for _ in range(clients)))
        return np.array([vectors[number] for number in range(len(texts))])


@contextlib.asynccontextmanager
async def serve(
    device: ta.Device, folder: Path, tokenize: Tokenize, sessions: int = 1, max_batch_size: int = 32
) -> AsyncIterator[EmbeddingService]:
    def batcher_for(encoder: Encoder) -> ta.Batcher:
        # Tokenizing happens in the batch, on the batcher's thread and not the event loop's.
        return ta.Batcher(
            encoder.session, lambda texts: encoder(tokenize(texts)), max_batch_size=max_batch_size
        )

    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        opened = [await enter(await device.asession()) for _ in range(sessions)]
        first = await asyncio.to_thread(Encoder.load, opened[0], folder)
        others = [await asyncio.to_thread(first.shared_with, session) for session in opened[1:]]
        for session in opened:
            await session.async_sync()
        yield EmbeddingService([await enter(batcher_for(each)) for each in (first, *others)])


def require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ModelError(f"{error}; install it with: pip install 'tensact[examples]'") from None


def find_model(model: str) -> Path:
    """A local folder, or the cached download of a model on Hugging Face."""
    if Path(model).is_dir():
        return Path(model)
    if model.startswith((".", "~")) or Path(model).is_absolute() or Path(model).exists():
        raise ModelError(f"{model} is not a folder")
    hub = require("huggingface_hub")
    try:
        return Path(hub.snapshot_download(model, allow_patterns=FILES))
    except Exception as error:  # Its own errors, and those of whichever HTTP client it uses.
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{model} is not a folder, and could not be fetched from Hugging Face ({reason}); "
            "give a downloaded copy with --model FOLDER"
        ) from None


def load_tokenizer(folder: Path) -> Tokenize:
    """Texts longer than the model takes are cut short."""
    max_tokens, path = Config.read(folder).max_tokens, folder / "tokenizer.json"
    tokenizers = require("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # It raises nothing narrower.
        raise ModelError(f"{path} cannot be read: {error}") from None
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens)
    return lambda texts: [encoding.ids for encoding in tokenizer.encode_batch(texts)]


def read_documents(path: str) -> list[str]:
    try:
        lines = [line.strip() for line in Path(path).read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"{path} cannot be read: {error}") from None
    if not any(lines):
        raise argparse.ArgumentTypeError(f"{path} has no text")
    return [line for line in lines if line]


def join_ray() -> None:
    """Tensact uses the Ray that its app has joined: the one at RAY_ADDRESS, or on this machine."""
    import ray

    if not ray.is_initialized():
        ray.init(address="auto")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("queries", nargs="*", metavar="QUERY", default=QUERIES, help="what to search for")
    add("--documents", type=read_documents, default=DOCUMENTS, metavar="FILE", help="one a line")
    add("--model", default=MODEL, help=f"a folder or a name on Hugging Face (default {MODEL})")
    add("--device", default="cpu", help="cpu (default), cuda:N or auto")
    add(
        "--placement",
        choices=("thread", "process", "ray"),
        default="thread",
        help="where the device runs (default thread); ray joins a running cluster",
    )
    add("--sessions", type=int, default=2, help="how many share the weights (default 2)")
    add("--clients", type=int, default=64, help="how many send at once (default 64)")
    args = parser.parse_args(argv)
    for flag, most in [("sessions", 64), ("clients", 1024)]:
        if not 1 <= getattr(args, flag) <= most:
            parser.error(f"--{flag} must be from 1 to {most}, not {getattr(args, flag)}")
    return args


async def search(service: EmbeddingService, args: argparse.Namespace) -> None:
    documents = await service.embed_all(args.documents, args.clients)
    queries = await service.embed_all(args.queries, args.clients)
    for query, similarities in zip(args.queries, queries @ documents.T, strict=True):
        print(f"\n{query}")
        for index in np.argsort(-similarities)[:2]:
            print(f"  {similarities[index]:5.2f}  {args.documents[index]}")


async def show_throughput(service: EmbeddingService, clients: int) -> None:
    print()
    for count, repeats in [(1, 4), (clients, 4 + clients // 2)]:
        texts = DOCUMENTS * repeats
        await service.embed_all(texts[:count], count)  # A kernel's first use may compile it.
        start = time.perf_counter()
        await service.embed_all(texts, count)
        rate = len(texts) / (time.perf_counter() - start)
        print(f"{count} at a time: {rate:,.0f} sentences a second")


async def run(args: argparse.Namespace, folder: Path, tokenize: Tokenize) -> None:
    # Sessions that each have their own cores do better than sessions that compete for all.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = max(1, (cores or 1) // args.sessions)
    async with ta.Runtime(blas_threads=threads) as rt:
        device = await rt.aspawn(args.device, placement=args.placement, threads=threads)
        async with serve(device, folder, tokenize, args.sessions) as service:
            print(f"{args.model} on {device.name} ({args.placement}), sessions: {args.sessions}")
            await search(service, args)
            await show_throughput(service, args.clients)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    try:
        folder = find_model(args.model)
        tokenize = load_tokenizer(folder)
        if args.placement == "ray":
            join_ray()
        asyncio.run(run(args, folder, tokenize))
    except (ModelError, ta.TensactError, ImportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
