import asyncio
import json
import os
import subprocess
import sys
from functools import partial

import pytest

pytest.importorskip("huggingface_hub")
pytest.importorskip("jinja2")
pytest.importorskip("tokenizers")

import small_llama
import text_generation
from llama_checkpoint import WEIGHT_DTYPES
from llama_model import Llama
from running_batch import Request, RunningBatch
from small_llama import BEGIN, CONFIG, TURN, WEIGHTS, expected_tokens, rounded, text_of
from text_generator import TextGenerator
from token_sampling import Sampling

import tensact as ta
from tensact.backends.fusion.settings import FusionSettings
from tensact.runtime import set_fusion

CONTEXT = CONFIG["max_position_embeddings"]
PROMPTS = [[BEGIN, *text] for text in (b"one", b"a longer second", b"3", b"fourth", b"and five")]


@pytest.fixture
def folder(tmp_path):
    return small_llama.save(tmp_path)


def host(rt, folder, placement="thread", **options):
    return rt.spawn("cpu", placement=placement).host(
        partial(TextGenerator, folder=folder, **options)
    )


def tokens_of(pieces):
    return [token for piece in pieces for token in piece.tokens]


def submit(batch, prompt, count):
    batch.add(request := Request(prompt, count, Sampling(), frozenset()))
    return request


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES)
def test_greedy_tokens_match_the_reference_to_the_end_of_the_cache(rt, folder, dtype):
    model = host(rt, folder, weights=dtype, slots=1, context=40, prompt_chunk=5)
    pieces = list(model.complete(PROMPTS[1], ignore_eos=True))
    wanted = expected_tokens(PROMPTS[1], 40 - len(PROMPTS[1]), rounded(WEIGHTS, dtype))
    assert tokens_of(pieces) == wanted
    assert "".join(piece.text for piece in pieces) == text_of(wanted)
    assert [piece.ending for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]


@pytest.mark.parametrize("where", ["thread", "process"])
def test_more_clients_than_slots_each_get_the_tokens_that_they_would_alone(rt, folder, where):
    model = host(rt, folder, where, slots=3, prompt_chunk=6)
    settings = [
        {},
        {"temperature": 0.8, "seed": 1},
        {"temperature": 1.2, "top_k": 7, "seed": 2},
        {},
        {"temperature": 1.0, "top_p": 0.7, "seed": 3},
    ]
    requests = list(zip(PROMPTS, [9, 25, 14, 1, 20], settings, strict=True))

    async def client(prompt, count, sampling):
        stream = model.complete(prompt, max_tokens=count, ignore_eos=True, **sampling)
        return tokens_of([piece async for piece in stream])

    async def clients():
        return await asyncio.gather(*(client(*request) for request in requests))

    wanted = [expected_tokens(prompt, count, **sampling) for prompt, count, sampling in requests]
    assert asyncio.run(clients()) == wanted


def test_compiled_steps_match_the_reference(rt, folder):
    set_fusion(rt, FusionSettings(eager=True))  # Or these few steps might all run op by op.
    model, sampling = host(rt, folder, weights="float8", slots=2), {"temperature": 1, "top_p": 0.8}
    greedy = model.complete(PROMPTS[0], max_tokens=30, ignore_eos=True)
    sampled = model.complete(PROMPTS[1], max_tokens=12, ignore_eos=True, seed=4, **sampling)
    weights = rounded(WEIGHTS, "float8")
    assert tokens_of(sampled) == expected_tokens(PROMPTS[1], 12, weights, seed=4, **sampling)
    assert tokens_of(greedy) == expected_tokens(PROMPTS[0], 30, weights)


def test_requests_join_and_leave_a_running_batch_with_no_new_recording(local, folder, monkeypatch):
    batch = RunningBatch(Llama(local, folder, slots=3), prompt_chunk=4)
    monkeypatch.delattr(ta.Session, "record")
    first, second = submit(batch, PROMPTS[0], 30), submit(batch, PROMPTS[2], 30)
    for _ in range(3):
        batch.step()
    long, dropped, last = (submit(batch, PROMPTS[at], 12) for at in (1, 3, 4))
    for _ in range(2):
        batch.step()
    # The others go on while a long prompt is read, a chunk at a time.
    assert (len(first.tokens), len(second.tokens), long.cached, long.tokens) == (5, 4, 8, [])
    batch.remove(first)
    batch.remove(dropped)
    for _ in range(26):
        batch.step()
    assert (batch.running, list(batch.waiting)) == ([], [])
    for request, count in [(first, 5), (second, 30), (long, 12), (dropped, 0), (last, 12)]:
        assert request.tokens == expected_tokens(request.prompt, count)


def test_a_failed_step_fails_those_in_the_cache_and_the_rest_go_on(local, folder):
    batch = RunningBatch(Llama(local, folder, slots=1))
    broken, later = submit(batch, PROMPTS[0], 9), submit(batch, PROMPTS[1], 3)
    batch.step()
    broken.tokens[-1] = 10_000  # The session finds this out only as it runs the step.
    for _ in range(4):
        batch.step()
    assert isinstance(broken.error, IndexError)
    assert later.tokens == expected_tokens(PROMPTS[1], 3)


def test_streams_share_their_steps_and_each_turn_gives_one_token(local, folder):
    generator = TextGenerator(local, folder, slots=2)
    streams = [generator.complete(p, max_tokens=10, ignore_eos=True) for p in PROMPTS[:4]]
    rounds = [[len(next(stream).tokens) for stream in streams] for _ in range(5)]
    assert rounds == [[1, 0, 0, 0]] + [[1, 1, 0, 0]] * 4
    assert generator.counts() == {"running": 2, "waiting": 2, "steps": 5}


def test_a_client_that_leaves_frees_its_slot(rt, folder):
    model = host(rt, folder, slots=1)
    with model.complete(PROMPTS[0], ignore_eos=True) as stream:
        next(stream)
        assert model.counts().result()["running"] == 1
    assert tokens_of(model.complete(PROMPTS[1], max_tokens=3)) == expected_tokens(PROMPTS[1], 3)
    counts = model.counts().result()
    assert counts["running"] == 0
    assert counts["steps"] < 20  # The first answer would have taken 92.


def test_a_client_that_does_not_read_stalls_nobody_and_loses_nothing(rt, folder):
    model = host(rt, folder, slots=1)
    slow, quick = (model.complete(p, max_tokens=30, ignore_eos=True) for p in PROMPTS[:2])
    assert tokens_of(quick) == expected_tokens(PROMPTS[1], 30)
    assert tokens_of(slow) == expected_tokens(PROMPTS[0], 30)


def test_an_answer_ends_before_any_of_the_stop_tokens(rt, folder):
    wanted = expected_tokens([BEGIN, *b"u:hi", TURN, *b"a:"], 6)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [999, wanted[-1]]}))
    pieces = list(host(rt, folder, slots=1).chat("hi"))
    assert (tokens_of(pieces), pieces[-1].ending) == (wanted[:5], "stop")


def test_bad_requests_fail_alone(rt, folder):
    model = host(rt, folder, slots=2)
    good = model.complete(PROMPTS[0], max_tokens=40, ignore_eos=True)
    for stream, text in [
        (model.chat(""), "the prompt is empty"),
        (model.chat([]), "the prompt is empty"),
        (model.complete(""), "the prompt is empty"),
        (model.complete([]), "the prompt is empty"),
        (model.chat(None), "a chat is a list of dicts"),
        (model.chat([{"role": "user"}]), "a chat is a list of dicts"),
        (model.chat([{"role": "tool", "content": "x"}]), "refuses these messages: no tools"),
        (model.chat("\ud800"), "surrogates not allowed"),
        (model.complete([1] * CONTEXT), "has 96 tokens, but the cache holds 96"),
        (model.chat("x" * 100), "has 106 tokens, but the cache holds 96"),
        (model.complete("x" * 10**6), "has 1000000 characters"),
        (model.complete([1, 259]), "from 0 to 258, not 259"),
        (model.complete([-1]), "from 0 to 258, not -1"),
        (model.complete(b"hi"), "a str or a list of token ids, not bytes"),
        (model.complete(None), "a str or a list of token ids, not NoneType"),
        (model.complete([1.5]), "from 0 to 258, not 1.5"),
        *(
            (model.chat("hi", **{name: value}), f"{name} must be")
            for name, values in {
                "temperature": [-1, float("nan"), float("inf"), 10**400, "1"],
                "top_p": [0, 1.1, float("nan"), None],
                "top_k": [-1, 2.5],
                "seed": [-1, "a"],
                "max_tokens": [0, 1.5],
            }.items()
            for value in values
        ),
    ]:
        with pytest.raises(ValueError, match=text):
            next(stream)
    assert tokens_of(good) == expected_tokens(PROMPTS[0], 40)
    assert len(tokens_of(model.complete([1] * (CONTEXT - 1), ignore_eos=True))) == 1


def test_the_command_prints_each_answer_in_order_and_reports_a_bad_prompt(folder, capsys):
    options = ["--model", str(folder), "--max-tokens", "12", "--weights", "bfloat16"]
    assert text_generation.main(["hi", "x" * 200, "yo", *options]) == 1
    weights = rounded(WEIGHTS, "bfloat16")
    hi, yo = (
        text_of(expected_tokens([BEGIN, *text, TURN, *b"a:"], 12, weights))
        for text in (b"u:hi", b"u:yo")
    )
    out, err = capsys.readouterr()
    assert out == f"> hi\n{hi}\n\n> {'x' * 200}\n> yo\n{yo}\n\n"
    assert err.startswith("error: the prompt has 206 tokens, but the cache holds 96")
    assert text_generation.main(["hi", "--complete", "--temperature", "1", *options]) == 0


def test_the_command_explains_a_model_that_it_cannot_load(folder, capsys):
    for option, text in [("--slots=0", "slots must be from 1"), ("--context=97", "model's 96")]:
        assert text_generation.main(["--model", str(folder), option]) == 1
        assert text in capsys.readouterr().err
    small_llama.save(folder, config=CONFIG | {"model_type": "mamba"})
    assert text_generation.main(["--model", str(folder), "--placement", "process"]) == 1
    assert "model_type is 'mamba'" in capsys.readouterr().err


def test_the_command_ends_quietly_when_its_reader_has_left(folder):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, text_generation.__file__, "hi", "yo", "--model", str(folder)]
    with open(writer, "wb") as pipe:
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (ended.returncode, ended.stderr) == (1, b"")
