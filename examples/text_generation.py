"""Stream a language model's answers to several asyncio clients, from one hosted actor.

python examples/text_generation.py [PROMPT ...] [--model FOLDER] [--weights float8]
"""

import argparse
import asyncio
import os
import sys
import time
from collections.abc import AsyncIterable
from functools import partial

from llama_checkpoint import WEIGHT_DTYPES
from model_folder import ModelError, find_model
from text_generator import MODEL, Piece, TextGenerator

import tensact as ta

PROMPTS = ["Why is the sky blue?", "Write a haiku about rain.", "How do I boil an egg?"]
REQUEST_OPTIONS = ("max_tokens", "temperature", "top_k", "top_p", "seed")


async def show(
    prompt: str, stream: AsyncIterable[Piece], earlier: asyncio.Task | None
) -> int | None:
    """One client. It prints once the one before it has; its answer is computed meanwhile.

    Gives the count of its tokens, or None if it was refused.
    """
    if earlier:
        await earlier
    print(f"> {prompt}", flush=True)
    count = 0
    try:
        async for piece in stream:
            print(piece.text, end="", flush=True)
            count += len(piece.tokens)
    except (ValueError, ta.TensactError) as error:
        print(f"error: {error}", file=sys.stderr)
        return None
    print("\n")
    return count


async def run(args: argparse.Namespace) -> int:
    folder = find_model(args.model).resolve()
    slots = min(len(args.prompts), 8) if args.slots is None else args.slots
    load = partial(
        TextGenerator, folder=folder, weights=args.weights, slots=slots, context=args.context
    )
    options = {name: getattr(args, name) for name in REQUEST_OPTIONS}
    async with ta.Runtime(blas_threads=args.threads) as rt:
        device = await rt.aspawn(args.device, placement=args.placement, threads=args.threads)
        model = await device.ahost(load, name="model")
        ask = model.complete if args.complete else model.chat
        start, clients = time.perf_counter(), []
        for prompt in args.prompts:
            earlier = clients[-1] if clients else None
            clients.append(asyncio.create_task(show(prompt, ask(prompt, **options), earlier)))
        counts = await asyncio.gather(*clients)
        tokens, seconds = sum(filter(None, counts)), time.perf_counter() - start
    print(f"{tokens} tokens in {seconds:.2f} s, {tokens / seconds:.0f} a second", file=sys.stderr)
    return int(None in counts)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("prompts", nargs="*", default=PROMPTS, metavar="PROMPT", help="one for each client")
    add("--model", default=MODEL, help="a folder, or a name on Hugging Face (default %(default)s)")
    add("--weights", choices=WEIGHT_DTYPES, help="default: as the checkpoint stores them")
    add("--complete", action="store_true", help="go on with each prompt, with no chat template")
    add("--max-tokens", type=int, default=256, help="in each answer (default %(default)s)")
    add("--temperature", type=float, default=0.0, help="default 0, which is greedy")
    add("--top-k", type=int, default=0, help="draw from so many tokens (default 0, for all)")
    add("--top-p", type=float, default=1.0, help="draw from this share of them (default 1)")
    add("--seed", type=int, help="for repeatable draws")
    add("--slots", type=int, help="answers computed together (default: one a prompt, up to 8)")
    add("--context", type=int, help="tokens in a prompt and its answer (default 2048)")
    add("--device", default="cpu", help="cpu (default), cuda:N or auto")
    add("--placement", choices=("thread", "process"), default="thread", help="default thread")
    add("--threads", type=int, help="default: every core")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    try:
        return asyncio.run(run(parse(argv)))
    except (ModelError, ValueError, ta.TensactError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As with `| head`. Python would flush to the pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


if __name__ == "__main__":
    sys.exit(main())
