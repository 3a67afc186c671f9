import json
import sys

import embedding_model as example
import numpy as np
import pytest
import small_bert
from model_folder import ModelError, find_model
from sentence_encoder import Encoder
from small_bert import CONFIG, POSITIONS, RAGGED, expected, text_of


@pytest.fixture
def folder(tmp_path):
    return small_bert.save(tmp_path)


def test_the_forward_pass_matches_float64_with_and_without_padding(rt, folder):
    encoder = Encoder.load(rt.spawn("cpu").session(), folder)
    # The last batch is large enough for the compiled kernels, which real models use.
    for sentences, copies in [(RAGGED, 1), ([[1, 2, 3], [4, 5, 6]], 1), ([[7]], 1), (RAGGED, 200)]:
        vectors = encoder(sentences * copies).get()
        assert vectors.dtype == np.float32
        wanted = [expected(ids) for ids in sentences] * copies
        np.testing.assert_allclose(vectors, wanted, atol=1e-5)


def test_long_texts_are_cut_and_a_bad_one_fails_alone(rt, folder):
    pytest.importorskip("tokenizers")
    model = rt.spawn("cpu").host(lambda session: example.Embedder(session, folder))
    sentences = [*RAGGED, list(range(40))]
    bad, *good = map(model.embed, [" ", *map(text_of, sentences)])
    wanted = [expected(ids[:POSITIONS]) for ids in sentences]
    np.testing.assert_allclose([call.result().vector for call in good], wanted, atol=1e-5)
    with pytest.raises(ValueError, match="from 1 to 12 tokens"):
        bad.result()


def test_a_missing_package_is_explained(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ModelError, match=r"huggingface_hub.*tensact\[examples\]"):
        find_model(example.MODEL)
    with pytest.raises(ModelError, match=r"tokenizers.*tensact\[examples\]"):
        example.load_tokenizer(folder)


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
        folder = find_model(example.MODEL)
    except ModelError as error:
        pytest.skip(str(error))
    texts = [
        "Our cat sleeps on the radiator.",
        "",
        "Grüße aus 東京 🙂",
        "Far too long to fit. " * 60,
    ]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
    )
    with torch.inference_mode():
        states = transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state
    wanted = torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(1))
    encoder = Encoder.load(rt.spawn("cpu").session(), folder)
    vectors = encoder(example.load_tokenizer(folder)(texts)).get()
    np.testing.assert_allclose(vectors, wanted.numpy(), rtol=0, atol=1e-4)
