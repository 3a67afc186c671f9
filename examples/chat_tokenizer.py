"""Turns a chat into a model's tokens, and its tokens back into text as they come."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from model_folder import ModelError, read_json
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

Messages = Sequence[Mapping[str, str]]


class ChatTokenizer:
    """It refuses a text that is far too long for `context` tokens, without tokenizing it."""

    def __init__(self, folder: Path, context: int) -> None:
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # It raises nothing narrower.
            raise ModelError(f"{folder / 'tokenizer.json'} cannot be read: {error}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._context = context
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        settings = read_json(folder / "special_tokens_map.json", optional=True)
        settings |= read_json(folder / "tokenizer_config.json", optional=True)
        self._template = _chat_template(folder, settings)
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.stop_tokens = _stop_tokens(folder)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not text:
            raise ValueError("the prompt is empty")
        if len(text) > self._context * self._longest_token:
            raise ValueError(
                f"the prompt has {len(text)} characters, but the cache holds {self._context} tokens"
            )
        text.encode()  # For a lone surrogate, this error is clear and the tokenizer's is not.
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Messages) -> list[int]:
        if self._template is None:
            raise ValueError("this model has no chat template, so it can only complete a text")
        if not isinstance(messages, Sequence) or not all(map(_is_message, messages)):
            raise ValueError("a chat is a list of dicts, each with strings for role and content")
        if not any(message["content"] for message in messages):
            raise ValueError("the prompt is empty")
        text = self._template.render(
            messages=messages, add_generation_prompt=True, **self._special_tokens
        )
        return self.encode(text, add_special_tokens=False)  # The template has written them.

    def text_stream(self, before: Sequence[int] = ()) -> "TextStream":
        return TextStream(self._tokenizer, before)


class TextStream:
    """Holds back the tokens that end inside a character, until the rest of it comes."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # Whether a token starts with a space can depend on those before it.
        self._decoder = DecodeStream(list(before), skip_special_tokens=True)
        self._held: list[int] = []

    def add(self, tokens: Iterable[int]) -> str:
        return "".join(map(self._add_one, tokens))

    def flush(self) -> str:
        """What is held back, with U+FFFD for a broken character."""
        held, self._held = self._held, []
        self._decoder = DecodeStream(held[-1:], skip_special_tokens=True)
        return self._tokenizer.decode(held)

    def _add_one(self, token: int) -> str:
        self._held.append(token)
        try:
            text = self._decoder.step(self._tokenizer, token)
        except Exception:  # A stray byte would change text that has been given already.
            return self.flush()
        if text is not None:
            self._held.clear()
        return text or ""


def _is_message(message: object) -> bool:
    parts = ("role", "content")
    return isinstance(message, Mapping) and all(isinstance(message.get(x), str) for x in parts)


def _stop_tokens(folder: Path) -> frozenset[int]:
    for name in ("generation_config.json", "config.json"):
        found = read_json(folder / name, optional=True).get("eos_token_id")
        if found is not None:
            tokens = found if isinstance(found, list) else [found]
            if not all(isinstance(token, int) for token in tokens):
                raise ModelError(f"{folder / name}: eos_token_id cannot be {found!r}")
            return frozenset(tokens)
    return frozenset()


def _chat_template(folder: Path, settings: Mapping[str, Any]) -> jinja2.Template | None:
    """A template is a stranger's code, so it runs in a sandbox, set up as in transformers."""
    path, source = folder / "chat_template.jinja", settings.get("chat_template")
    if path.exists():
        source = path.read_text("utf-8")
    elif isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}.get("default")
    if source is None:
        return None
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
    sandbox.filters["tojson"] = lambda x, **options: json.dumps(x, ensure_ascii=False, **options)
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateError as error:
        raise ModelError(f"{folder}: its chat template cannot be read: {error}") from None


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"the chat template refuses these messages: {reason}")
