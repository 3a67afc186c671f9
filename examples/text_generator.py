"""The object that text_generation.py hosts. Each of its streams is one request of a batch."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from chat_tokenizer import ChatTokenizer, Messages
from llama_model import Llama
from running_batch import Ending, Request, RunningBatch
from token_sampling import Sampling

import tensact as ta

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each count of running requests has recordings of its own, which take time to make.
MAX_SLOTS = 32


class Piece(NamedTuple):
    """What a request has gained since its last piece. While it waits, that is nothing."""

    text: str
    tokens: list[int]
    # Only the last piece has one.
    ending: Ending | None


class TextGenerator:
    def __init__(
        self,
        session: ta.Session,
        folder: Path,
        weights: str | None = None,
        slots: int = 8,
        context: int | None = None,
        prompt_chunk: int = 256,
    ) -> None:
        if not 1 <= slots <= MAX_SLOTS:
            raise ValueError(f"slots must be from 1 to {MAX_SLOTS}, not {slots}")
        model = Llama(session, folder, weights, slots, context)
        self._tokenizer = ChatTokenizer(folder, model.context)
        self._batch = RunningBatch(model, prompt_chunk)

    def chat(self, messages: str | Messages, **options: Any) -> Iterator[Piece]:
        """Answers one message of a user, or a list of dicts with a role and a content."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        request = self._submit(self._tokenizer.encode_chat(messages), **options)
        yield from self._stream(request)

    def complete(self, prompt: str | Sequence[int], **options: Any) -> Iterator[Piece]:
        """Goes on with a text, or with its tokens."""
        # Bytes would pass for token ids, and get an answer that makes no sense.
        if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Iterable):
            kind = type(prompt).__name__
            raise ValueError(f"a prompt is a str or a list of token ids, not {kind}")
        tokens = self._tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
        yield from self._stream(self._submit(tokens, **options), before=tokens)

    def counts(self) -> dict[str, int]:
        batch = self._batch
        return {"running": len(batch.running), "waiting": len(batch.waiting), "steps": batch.steps}

    def _submit(
        self, prompt: list[int], max_tokens: int = 256, ignore_eos: bool = False, **sampling: Any
    ) -> Request:
        stops = frozenset() if ignore_eos else self._tokenizer.stop_tokens
        request = Request(prompt, max_tokens, Sampling(**sampling), stops)
        self._batch.add(request)
        return request

    def _stream(self, request: Request, before: Sequence[int] = ()) -> Iterator[Piece]:
        """The actor gives its streams turns, a piece each, and skips those whose clients lag.

        A stream takes a step only if no other has since its last turn. So there is one step to
        each round of turns, and a slow client's tokens are computed with the others and kept.
        """
        batch, sent = self._batch, 0
        is_alone = len(batch.running) + len(batch.waiting) == 1
        steps_seen = batch.steps if is_alone else None
        try:
            text = self._tokenizer.text_stream(before)
            while True:
                if steps_seen == batch.steps:
                    batch.step()
                steps_seen, tokens, sent = batch.steps, request.tokens[sent:], len(request.tokens)
                if request.ending:
                    yield Piece(text.add(tokens) + text.flush(), tokens, request.ending)
                    return
                yield Piece(text.add(tokens), tokens, None)
                if request.error and sent == len(request.tokens):
                    raise request.error
        finally:  # Also when the client leaves, which closes this generator.
            batch.remove(request)
