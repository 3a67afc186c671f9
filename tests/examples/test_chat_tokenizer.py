import json

import pytest

pytest.importorskip("huggingface_hub")
pytest.importorskip("jinja2")
pytest.importorskip("tokenizers")

import small_llama
from chat_tokenizer import ChatTokenizer, TextStream
from jinja2.sandbox import SecurityError
from model_folder import ModelError
from small_llama import BEGIN, END, TURN
from tokenizers import Tokenizer, decoders, models

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture
def folder(tmp_path):
    return small_llama.save(tmp_path)


def test_a_chat_follows_the_template_and_begins_once(folder):
    tokenizer = ChatTokenizer(folder, 96)
    chat = [{"role": "system", "content": "é"}, *HELLO]
    assert tokenizer.encode_chat(chat) == [BEGIN, *"s:é".encode(), TURN, *b"u:hi", TURN, *b"a:"]
    assert tokenizer.encode("hi") == [BEGIN, *b"hi"]


def test_a_template_is_found_wherever_it_is_saved(folder):
    settings = folder / "tokenizer_config.json"
    settings.write_text("{}")
    with pytest.raises(ValueError, match="no chat template"):
        ChatTokenizer(folder, 96).encode_chat(HELLO)
    named = [{"name": "default", "template": "{{ eos_token }}"}, {"name": "rag", "template": "r"}]
    settings.write_text(json.dumps({"chat_template": named}))
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    assert ChatTokenizer(folder, 96).encode_chat(HELLO) == [END]
    (folder / "chat_template.jinja").write_text("{{ '<é' | tojson }}", "utf-8")
    assert ChatTokenizer(folder, 96).encode_chat(HELLO) == [*'"<é"'.encode()]


def test_a_template_must_parse_and_is_sandboxed(folder):
    (folder / "chat_template.jinja").write_text("{% if %}")
    with pytest.raises(ModelError, match="chat template cannot be read"):
        ChatTokenizer(folder, 96)
    (folder / "chat_template.jinja").write_text("{{ messages.clear() }}")
    with pytest.raises(SecurityError):
        ChatTokenizer(folder, 96).encode_chat(list(HELLO))


def test_stop_tokens_come_first_from_the_generation_config(folder):
    assert ChatTokenizer(folder, 96).stop_tokens == {END}
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, TURN]}))
    assert ChatTokenizer(folder, 96).stop_tokens == {END, TURN}


def test_a_character_comes_whole_with_its_last_byte(folder):
    stream = ChatTokenizer(folder, 96).text_stream()
    pieces = [stream.add([token]) for token in [*"a東🙂".encode(), TURN, 0xE6]]
    assert pieces == ["a", "", "", "東", "", "", "", "🙂", "", ""]
    assert stream.flush() == "\ufffd"


def test_a_sentencepiece_stream_keeps_its_first_space_and_survives_a_stray_byte():
    vocabulary = {"▁to": 0, "▁be": 1, "<0xC3>": 2, "<0xA9>": 3}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    stream = TextStream(tokenizer, before=[0])
    assert stream.add([1, 2, 3, 2, 0, 1]) + stream.flush() == " beé\ufffd to be"
