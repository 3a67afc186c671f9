"""Search some sentences by meaning, with the vectors of a running embedding_service.py.

python examples/embedding_search.py ["a question" ...] [--documents FILE] [--url URL]
"""

import argparse
import asyncio
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import httpx2
import numpy as np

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


async def embed_all(service: httpx2.AsyncClient, texts: Sequence[str], clients: int) -> np.ndarray:
    """Each client sends its next text once it has an answer."""
    work, vectors = enumerate(texts), {}

    async def client() -> None:
        for number, text in work:
            response = await service.post("/embed", json={"text": text})
            vectors[number] = response.raise_for_status().json()["vector"]

    await asyncio.gather(*(client() for _ in range(clients)))
    return np.array([vectors[number] for number in range(len(texts))])


async def search(service: httpx2.AsyncClient, args: argparse.Namespace) -> None:
    documents = await embed_all(service, args.documents, args.clients)
    queries = await embed_all(service, args.queries, args.clients)
    for query, similarities in zip(args.queries, queries @ documents.T, strict=True):
        print(query)
        for index in np.argsort(-similarities)[:2]:
            print(f"  {similarities[index]:5.2f}  {args.documents[index]}")
        print()


async def show_throughput(service: httpx2.AsyncClient, clients: int) -> None:
    for count, repeats in [(1, 4), (clients, 4 + clients // 2)]:
        texts = DOCUMENTS * repeats
        await embed_all(service, texts[:count], count)  # A kernel's first use may compile it.
        start = time.perf_counter()
        await embed_all(service, texts, count)
        rate = len(texts) / (time.perf_counter() - start)
        print(f"{count} at a time: {rate:,.0f} sentences a second")


async def run(args: argparse.Namespace) -> None:
    limits = httpx2.Limits(max_connections=args.clients, max_keepalive_connections=args.clients)
    async with httpx2.AsyncClient(base_url=args.url, limits=limits, timeout=60) as service:
        await search(service, args)
        await show_throughput(service, args.clients)


def read_documents(path: str) -> list[str]:
    try:
        lines = [line.strip() for line in Path(path).read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"{path} cannot be read: {error}") from None
    if not any(lines):
        raise argparse.ArgumentTypeError(f"{path} has no text")
    return [line for line in lines if line]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("queries", nargs="*", metavar="QUERY", default=QUERIES, help="what to search for")
    add("--documents", type=read_documents, default=DOCUMENTS, metavar="FILE", help="one a line")
    add("--url", default="http://127.0.0.1:8000", help="the service (default %(default)s)")
    add("--clients", type=int, default=64, help="how many send at once (default 64)")
    args = parser.parse_args(argv)
    if not 1 <= args.clients <= 256:
        parser.error(f"--clients must be from 1 to 256, not {args.clients}")
    try:
        asyncio.run(run(args))
    except httpx2.HTTPStatusError as error:
        print(f"error: {error.response.status_code} {error.response.text}", file=sys.stderr)
        return 1
    except (httpx2.RequestError, httpx2.InvalidURL) as error:
        print(f"error: is embedding_service.py running at {args.url}? {error!r}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
