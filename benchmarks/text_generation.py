"""The text generation example on SmolLM2, through its hosted actor, beside its peers."""

import asyncio
import importlib
import math
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import llama_cpp_peer
import numpy as np
from harness import Figure, listing, require, take_turns
from scipy.special import log_softmax

import tensact as ta

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "examples"))
example, model_folder = map(importlib.import_module, ("text_generator", "model_folder"))
Config = importlib.import_module("llama_checkpoint").Config

THREADS, TOKENS, LONG_PROMPT, STREAM_TOKENS = 2, 64, 256, 128
# The least speed of each dtype of weights, against transformers' in float32.
TARGETS = {"float32": 1, "bfloat16": 1.6, "float8": 2}
TOPICS = ("tides", "bread", "chess", "glass", "bees", "rain", "maps", "clocks")
QUESTIONS = [f"Write a long essay about {topic}." for topic in TOPICS]
PEER, NO_PEER = "transformers", "torch and transformers are not both installed"

# Gives so many greedy tokens after a prompt, each as soon as it is known.
Generate = Callable[[list[int], int], Iterable[int]]
# Each token, and when it arrived.
Answer = list[tuple[int, float]]


def hosted_tokens(model: ta.ActorHandle, prompt: list[int], count: int) -> Iterator[int]:
    for piece in model.complete(prompt, max_tokens=count, ignore_eos=True):
        yield from piece.tokens


def transformers_model(folder: Path) -> Generate:
    """A plain loop over its cache, which does less for each token than its `generate`."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(THREADS)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()

    @torch.inference_mode()
    def generate(prompt: list[int], count: int) -> Iterator[int]:
        ids, cache = torch.tensor([prompt]), transformers.DynamicCache()
        for _ in range(count):
            # The cache goes by position, since its keyword differs between releases.
            ids = model(ids, None, None, cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)
            yield ids.item()

    return generate


def settle() -> None:
    """Waits while the last contender's threads spin, or a compiler works, in this process."""
    for _ in range(600):
        start = time.process_time()
        time.sleep(0.05)
        if time.process_time() - start < 0.005:
            return


def timed(generate: Generate, prompt: list[int], count: int) -> tuple[list[int], list[float]]:
    """The tokens, and the seconds until each."""
    settle()
    start, tokens, times = time.perf_counter(), [], []
    for token in generate(prompt, count):
        tokens.append(token)
        times.append(time.perf_counter() - start)
    return tokens, times


def expected_tokens(
    contenders: dict[str, Generate], prompt: list[int], count: int
) -> dict[str, list[int]]:
    """The checkpoint is bfloat16, so only float8 may differ. It must agree with itself."""
    exact = list(contenders.get(PEER, contenders["float32"])(prompt, count))
    return dict.fromkeys(contenders, exact) | {"float8": list(contenders["float8"](prompt, count))}


def decoding_figures(
    contenders: dict[str, Generate], prompt: list[int], gguf_files: dict[str, Path]
) -> Iterator[Figure]:
    expected = expected_tokens(contenders, prompt, TOKENS)

    def seconds_a_token(name: str) -> float:
        tokens, times = timed(contenders[name], prompt, TOKENS)
        require(tokens == expected[name], f"{name} gave {tokens}, not {expected[name]}")
        return (times[-1] - times[0]) / (TOKENS - 1)

    def llama_cpp_seconds(path: Path) -> float:
        settle()
        return llama_cpp_peer.seconds_a_token(path, len(prompt), TOKENS, THREADS)

    samplers = {name: partial(seconds_a_token, name) for name in contenders}
    samplers |= {name: partial(llama_cpp_seconds, path) for name, path in gguf_files.items()}
    times = take_turns(samplers, rounds=5)

    def figure(dtype: str, peer: str, target: float | None, why_absent: str | None) -> Figure:
        work = f"SmolLM2 in {dtype}: tokens a second against {peer}"
        if peer not in times:
            return Figure(
                work, f"{listing({dtype: times[dtype]})}; {why_absent}", None, "≥", target
            )
        detail = listing({"Tensact": times[dtype], peer: times[peer]})
        return Figure(work, f"{detail}, for each token", times[peer] / times[dtype], "≥", target)

    for dtype, target in TARGETS.items():
        yield figure(dtype, PEER, target, NO_PEER)
    yield figure("float8", "llama.cpp Q8_0", 1, llama_cpp_peer.why_absent())
    yield figure("float32", "llama.cpp F32", None, llama_cpp_peer.why_absent())


def prompt_figures(contenders: dict[str, Generate], prompt: list[int]) -> Iterator[Figure]:
    expected = expected_tokens(contenders, prompt, 1)

    def seconds(name: str) -> float:
        tokens, times = timed(contenders[name], prompt, 1)
        require(tokens == expected[name], f"{name} gave {tokens}, not {expected[name]}")
        return times[0]

    times = take_turns({name: partial(seconds, name) for name in contenders}, rounds=7)
    for dtype in TARGETS:
        work = f"SmolLM2 in {dtype}, a prompt of {len(prompt)} tokens: time against {PEER}"
        if PEER in times:
            detail = listing({"Tensact": times[dtype], PEER: times[PEER]})
            yield Figure(work, detail, times[dtype] / times[PEER], "≤", 1.2)
        else:
            yield Figure(work, f"{listing({dtype: times[dtype]})}; {NO_PEER}", None, "≤", 1.2)


async def stream_all(model: ta.ActorHandle, questions: list[str]) -> list[Answer]:
    async def client(question: str) -> Answer:
        stream = model.chat(question, max_tokens=STREAM_TOKENS, ignore_eos=True)
        return [(token, time.perf_counter()) async for piece in stream for token in piece.tokens]

    return await asyncio.gather(*map(client, questions))


async def stream_all_noting_lag(model: ta.ActorHandle, lags: list[float]) -> list[Answer]:
    answers = asyncio.create_task(stream_all(model, QUESTIONS))
    while not answers.done():
        due = time.perf_counter() + 0.005
        await asyncio.sleep(0.005)
        lags.append(time.perf_counter() - due)
    return answers.result()


def seconds_a_token_while_all_run(answers: list[Answer]) -> float:
    """From the last stream's first token to the first stream's last."""
    start, stop = max(answer[0][1] for answer in answers), min(answer[-1][1] for answer in answers)
    return (stop - start) / sum(start < at <= stop for answer in answers for _, at in answer)


def stream_figures(dtype: str, model: ta.ActorHandle) -> Iterator[Figure]:
    lags: list[float] = []
    first_answers = set()
    with_prompts: dict[str, list[float]] = {"one": [], "eight": []}

    def seconds_a_token(name: str) -> float:
        settle()
        start = time.perf_counter()
        answers = asyncio.run(
            stream_all(model, QUESTIONS[:1])
            if name == "one"
            else stream_all_noting_lag(model, lags)
        )
        with_prompts[name].append((time.perf_counter() - start) / (len(answers) * STREAM_TOKENS))
        first_answers.add(tuple(token for token, _ in answers[0]))
        require(len(first_answers) == 1, "an answer depends on the others in its batch")
        require({len(answer) for answer in answers} == {STREAM_TOKENS}, "an answer is cut short")
        return seconds_a_token_while_all_run(answers)

    times = take_turns({x: partial(seconds_a_token, x) for x in with_prompts}, rounds=5, warm_ups=0)
    whole = {name: statistics.median(each) for name, each in with_prompts.items()}
    work = f"SmolLM2 in {dtype}, eight streams"
    overall = whole["one"] / whole["eight"]
    detail = f"{listing(times)}, for each token; {overall:.2f}× with the prompts' time"
    speed = times["one"] / times["eight"]
    yield Figure(f"{work}: tokens a second against one's", detail, speed, "≥", 3)
    lag = float(np.percentile(lags, 99)) * 1e3
    yield Figure(f"{work}: event-loop lag p99", f"{len(lags)} sleeps of 5 ms", lag, "≤", 10, " ms")


def prose() -> str:
    """The paragraphs of some of these docs, without their code, tables and lists."""
    pages = ("guarantees", "hosting", "recordings", "checkpoints", "placement", "fusion")
    text = "\n".join((ROOT / "docs" / f"{page}.md").read_text("utf-8") for page in pages)
    paragraphs = re.sub(r"(?s)```.*?```", "", text).split("\n\n")
    return "\n\n".join(" ".join(each.split()) for each in paragraphs if each[:1].isalpha())


def perplexity(device: ta.Device, folder: Path, dtype: str, passages: np.ndarray) -> float:
    losses = []
    with device.session() as s:
        model = example.Llama(s, folder, dtype, context=passages.shape[1])
        for passage in passages:
            positions = np.arange(len(passage) - 1)
            logits = model.logits(model.states(passage[None, :-1], positions[None])[0]).get()
            losses.append(-log_softmax(logits, axis=1)[positions, passage[1:]])
    return math.exp(np.mean(losses))


def perplexity_figure(device: ta.Device, folder: Path, tokens: list[int]) -> Figure:
    passages = np.reshape(tokens[: 4 * 512], (4, 512))
    exact, small = (perplexity(device, folder, x, passages) for x in ("float32", "float8"))
    detail = f"float32 {exact:.2f}, float8 {small:.2f}, on {passages.size} tokens of the docs"
    change = 100 * (small / exact - 1)
    return Figure("SmolLM2 in float8: change in perplexity", detail, change, "≤", None, "%")


def write_gguf_files(folder: Path, model: ta.ActorHandle, scratch: Path) -> dict[str, Path]:
    if llama_cpp_peer.why_absent():
        return {}
    config, prompt = Config.read(folder), "The three primary colors are"
    files = {
        f"llama.cpp {kind}": llama_cpp_peer.write_gguf(folder, config, kind, scratch / kind)
        for kind in llama_cpp_peer.KINDS
    }
    ours = prompt + "".join(piece.text for piece in model.complete(prompt, max_tokens=8))
    theirs = llama_cpp_peer.greedy_text(files["llama.cpp F32"], prompt, 8)
    require(theirs == ours.strip(), f"llama.cpp gave {theirs!r}, not {ours!r}")
    return files


def figures() -> Iterator[Figure]:
    try:
        folder = model_folder.find_model(example.MODEL)
    except model_folder.ModelError as error:
        yield Figure("SmolLM2", str(error), None, "≥", 1)
        return
    tokenizer = example.ChatTokenizer(folder, context=1 << 16)
    question = tokenizer.encode_chat([{"role": "user", "content": QUESTIONS[0]}])
    text = tokenizer.encode(prose())
    with ta.Runtime(blas_threads=THREADS) as rt, tempfile.TemporaryDirectory() as scratch:
        device = rt.spawn("cpu", threads=THREADS)
        load = partial(example.TextGenerator, folder=folder)
        models = {dtype: device.host(partial(load, weights=dtype)) for dtype in TARGETS}
        contenders = {dtype: partial(hosted_tokens, model) for dtype, model in models.items()}
        if find_spec("torch") and find_spec("transformers"):
            contenders[PEER] = transformers_model(folder)
        gguf_files = write_gguf_files(folder, models["float32"], Path(scratch))
        yield from decoding_figures(contenders, question, gguf_files)
        yield from prompt_figures(contenders, text[:LONG_PROMPT])
        for dtype in TARGETS:
            yield from stream_figures(dtype, models[dtype])
        yield perplexity_figure(device, folder, text)
