import asyncio
import json
import math
import sys

import embedding_service as example
import numpy as np
import pytest
from safetensors.numpy import save_file
from sentence_encoder import Encoder, ModelError

import tensact as ta

WORDS, WIDTH, HEADS, INNER, LAYERS, POSITIONS = 50, 24, 3, 40, 2, 12
CONFIG = {
    "model_type": "bert",
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": POSITIONS,
    "layer_norm_eps": 1e-3,
}
RAGGED = [[3, 1, 4, 1, 5], [9], list(range(20, 20 + POSITIONS)), [49, 0]]


def small_bert():
    shapes = {
        "embeddings.word_embeddings": (WORDS, WIDTH),
        "embeddings.position_embeddings": (POSITIONS, WIDTH),
        "embeddings.token_type_embeddings": (2, WIDTH),
        "embeddings.LayerNorm": (WIDTH,),
    }
    for layer in range(LAYERS):
        for name, shape in {
            **{f"attention.self.{x}": (WIDTH, WIDTH) for x in ("query", "key", "value")},
            "attention.output.dense": (WIDTH, WIDTH),
            "attention.output.LayerNorm": (WIDTH,),
            "intermediate.dense": (INNER, WIDTH),
            "output.dense": (WIDTH, INNER),
            "output.LayerNorm": (WIDTH,),
        }.items():
            shapes[f"encoder.layer.{layer}.{name}"] = shape
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = rng.normal("LayerNorm" in name, 0.3, shape).astype("f4")
        if not name.endswith("_embeddings"):
            weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[0]).astype("f4")
    return weights


WEIGHTS = small_bert()


def expected(ids):
    """One sentence in float64, a head at a time, with no padding and no prepared weights."""
    w = {name: array.astype(float) for name, array in WEIGHTS.items()}

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(x, name):
        spread = np.sqrt(x.var(1, keepdims=True) + CONFIG["layer_norm_eps"])
        scaled = (x - x.mean(1, keepdims=True)) / spread
        return scaled * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    word, position, kind = (
        w[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    x = norm(word[ids] + position[: len(ids)] + kind[0], "embeddings")
    for layer in (f"encoder.layer.{n}" for n in range(LAYERS)):
        projections = [linear(x, f"{layer}.attention.self.{p}") for p in ("query", "key", "value")]
        heads = []
        for q, k, v in zip(*(np.hsplit(each, HEADS) for each in projections), strict=True):
            scores = np.exp(q @ k.T / math.sqrt(WIDTH / HEADS))
            heads.append(scores / scores.sum(1, keepdims=True) @ v)
        name = f"{layer}.attention.output"
        x = norm(x + linear(np.hstack(heads), f"{name}.dense"), name)
        inner = linear(x, f"{layer}.intermediate.dense")
        inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        x = norm(x + linear(inner, f"{layer}.output.dense"), f"{layer}.output")
    return x.mean(0) / np.linalg.norm(x.mean(0))


def tokenize(texts):
    return [[int(word) for word in text.split()] for text in texts]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    return tmp_path


def test_the_forward_pass_matches_float64_with_and_without_padding(rt, folder):
    encoder = Encoder.load(rt.spawn("cpu").session(), folder)
    # The last batch is large enough for the compiled kernels, which real models use.
    for sentences, copies in [(RAGGED, 1), ([[1, 2, 3], [4, 5, 6]], 1), ([[7]], 1), (RAGGED, 200)]:
        vectors = encoder(sentences * copies).get()
        assert vectors.dtype == np.float32
        wanted = [expected(ids) for ids in sentences] * copies
        np.testing.assert_allclose(vectors, wanted, atol=1e-5)


def test_sessions_share_one_copy_of_the_weights(rt, folder):
    device = rt.spawn("cpu")
    first = Encoder.load(device.session(), folder)
    first.session.sync()
    before = rt.stats().devices[0].live_bytes
    second = first.shared_with(device.session())
    second.session.sync()
    assert rt.stats().devices[0].live_bytes == before > 0
    first.session.close()
    np.testing.assert_allclose(second([[7, 8]]).get(), [expected([7, 8])], atol=1e-5)


def test_the_service_answers_each_client_and_bad_sentences_fail_alone(device, folder):
    texts = [" ".join(map(str, ids)) for ids in RAGGED] * 3
    bad = {"two": ValueError, "": ValueError, "1 " * 13: ValueError, "1 50": ta.InvalidArgument}

    async def main():
        async with example.serve(device, folder, tokenize, sessions=2) as service:
            return await asyncio.gather(
                service.embed_all(texts, clients=8),
                *map(service.embed, bad),
                return_exceptions=True,
            )

    vectors, *errors = asyncio.run(main())
    np.testing.assert_allclose(vectors, [expected(ids) for ids in RAGGED] * 3, atol=1e-5)
    assert all(map(isinstance, errors, bad.values())), errors


def test_the_command_prints_matches_and_rates(folder, monkeypatch, capsys):
    def by_length(texts):
        return [[len(word) for word in text.split()[:POSITIONS]] for text in texts]

    monkeypatch.setattr(example, "load_tokenizer", lambda _: by_length)
    assert example.main([example.DOCUMENTS[5], "--model", str(folder), "--clients", "4"]) == 0
    printed = capsys.readouterr().out
    assert f"1.00  {example.DOCUMENTS[5]}" in printed
    assert "4 at a time: " in printed


def test_a_missing_package_or_model_is_explained(folder, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (folder / "empty").mkdir()
    for model, text in [
        (example.MODEL, "huggingface_hub"),
        (folder, "tensact[examples]"),
        (folder / "absent", "absent is not a folder"),
        (folder / "empty", "has no config.json"),
    ]:
        assert example.main(["--model", str(model)]) == 1
        assert text in capsys.readouterr().err


def test_another_kind_of_model_is_refused(rt, folder):
    session = rt.spawn("cpu").session()
    for config, text in [
        (json.dumps(CONFIG | {"model_type": "mpnet"}), "model_type is 'mpnet'"),
        (json.dumps(CONFIG | {"num_attention_heads": None}), "num_attention_heads is None"),
        (json.dumps(CONFIG | {"num_hidden_layers": 3}), "has no 'encoder.layer.2"),
        ("{", "config.json cannot be read"),
    ]:
        (folder / "config.json").write_text(config)
        with pytest.raises(ModelError, match=text):
            Encoder.load(session, folder)


@pytest.mark.filterwarnings("ignore")  # Other libraries' deprecations are not ours to fix.
def test_minilm_matches_transformers(rt):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    try:
        folder = example.find_model(example.MODEL)
    except ModelError as error:
        pytest.skip(str(error))
    texts = [*example.DOCUMENTS, "", "Grüße aus 東京 🙂", "Far too long to fit. " * 60]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
    )
    with torch.inference_mode():
        states = transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state
    wanted = torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(1))
    encoder = Encoder.load(rt.spawn("cpu").session(), folder)
    vectors = encoder(example.load_tokenizer(folder)(texts)).get()
    np.testing.assert_allclose(vectors, wanted.numpy(), rtol=0, atol=1e-4)
