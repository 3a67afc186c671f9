"""Decodes several requests together, while others join and leave."""

from collections import deque
from collections.abc import Sequence, Set
from typing import Literal

import numpy as np
from llama_model import Llama
from token_sampling import Sampling, require_count, sample

import tensact as ta

# Why a request ended: the model chose to stop, or it met `max_tokens` or the end of the cache.
Ending = Literal["stop", "length"]


class Request:
    def __init__(
        self, prompt: Sequence[int], max_tokens: int, sampling: Sampling, stops: Set[int]
    ) -> None:
        require_count("max_tokens", max_tokens, least=1)
        self.prompt, self.max_tokens, self.sampling, self.stops = (
            prompt,
            max_tokens,
            sampling,
            stops,
        )
        # A generator of its own keeps its draws apart from those of other requests.
        self.random = np.random.default_rng(sampling.seed)
        self.tokens: list[int] = []
        # How many tokens, of the prompt and then of `tokens`, are in the cache.
        self.cached = 0
        self.ending: Ending | None = None
        self.error: Exception | None = None


class RunningBatch:
    """The running requests fill the first slots of the cache, so no step computes an empty one."""

    def __init__(self, model: Llama, prompt_chunk: int = 256) -> None:
        require_count("prompt_chunk", prompt_chunk, least=1)
        self._model, self._prompt_chunk = model, prompt_chunk
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self.steps = 0
        sizes = range(1, model.slots + 1)
        self._greedy_steps = {rows: self._record(rows, is_greedy=True) for rows in sizes}
        self._sampled_steps = {rows: self._record(rows, is_greedy=False) for rows in sizes}

    def add(self, request: Request) -> None:
        length, context = len(request.prompt), self._model.context
        if not length:
            raise ValueError("the prompt is empty")
        if length >= context:
            raise ValueError(
                f"the prompt has {length} tokens, but the cache holds {context}, answer included"
            )
        vocabulary = self._model.config.vocab_size
        for token in request.prompt:
            if not (isinstance(token, int | np.integer) and 0 <= token < vocabulary):
                raise ValueError(f"a token must be from 0 to {vocabulary - 1}, not {token!r}")
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """The last running request moves into the slot that this one leaves."""
        if request in self.running:
            slot, last = self.running.index(request), self.running.pop()
            if last is not request:
                self._model.move(len(self.running), slot, last.cached)
                self.running[slot] = last
        elif request in self.waiting:
            self.waiting.remove(request)

    def step(self) -> None:
        """Gives each running request a token, and reads a chunk of the next prompt."""
        self.steps += 1
        try:
            if self.running:
                self._decode()
            if self.waiting and len(self.running) < self._model.slots:
                self._prefill(self.waiting[0])
        except ta.TensactError as error:  # Such as OutOfMemory. It may have spoilt the cache.
            for request in [*self.running, *(each for each in self.waiting if each.cached)]:
                request.error = error
            self.running.clear()
            self.waiting = deque(each for each in self.waiting if not each.error)
            self._model.clear()

    def _decode(self) -> None:
        running = list(self.running)
        inputs = np.array([(request.tokens[-1], request.cached) for request in running])
        if (settings := self._settings(running)) is None:
            chosen = self._greedy_steps[len(running)](inputs, None)
        else:
            chosen = self._sampled_steps[len(running)](inputs, settings)
        for request, token in zip(running, chosen.get().tolist(), strict=True):
            request.cached += 1
            self._accept(request, token)
        for request in reversed(running):
            if request.ending:
                self.remove(request)

    def _prefill(self, request: Request) -> None:
        """A prompt is read in the last slot, which stays free however the others move."""
        model, start, slot = self._model, request.cached, self._model.slots - 1
        request.cached = stop = min(start + self._prompt_chunk, len(request.prompt))
        tokens = np.array([request.prompt[start:stop]], np.int64)
        states = model.states(tokens, np.arange(start, stop)[None], slot)
        if stop < len(request.prompt):
            model.session.sync()  # So that a client who leaves has no more chunks queued.
            return
        chosen = self._choose(model.logits(states[:, -1]), self._settings([request]))
        self._accept(request, chosen.item())
        self.waiting.popleft()
        if not request.ending:
            model.move(slot, len(self.running), request.cached)
            self.running.append(request)

    def _accept(self, request: Request, token: int) -> None:
        if token in request.stops:
            request.ending = "stop"
            return
        request.tokens.append(token)
        if len(request.tokens) == request.max_tokens or request.cached + 1 == self._model.context:
            request.ending = "length"

    def _settings(self, requests: list[Request]) -> np.ndarray | None:
        """None if all are greedy."""
        if all(request.sampling.is_greedy for request in requests):
            return None
        vocabulary = self._model.config.vocab_size
        return np.array([each.sampling.row(vocabulary, each.random.random()) for each in requests])

    def _choose(self, logits: ta.Tensor, settings: ta.Tensor | np.ndarray | None) -> ta.Tensor:
        s = self._model.session
        return s.argmax(logits, axis=1) if settings is None else sample(s, logits, settings)

    def _record(self, rows: int, is_greedy: bool) -> ta.Recording:
        def decode(inputs: ta.Tensor, settings: ta.Tensor | None) -> ta.Tensor:
            tokens, positions = inputs[:, :1], inputs[:, 1:]
            return self._choose(self._model(tokens, positions), settings)

        settings = None if is_greedy else np.array([Sampling().row(1, 0.0)] * rows)
        arguments = np.zeros((rows, 2), np.int64), settings
        recording = self._model.session.record(decode, *arguments)
        recording(*arguments)  # Its first call starts the compiler, which no client need wait for.
        return recording
