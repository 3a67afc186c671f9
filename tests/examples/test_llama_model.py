import json

import numpy as np
import pytest

pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers")

import small_llama
from llama_checkpoint import WEIGHT_DTYPES
from llama_model import Llama
from model_folder import ModelError, find_model
from safetensors.numpy import save_file
from small_llama import CONFIG, WEIGHTS, expected_logits, make_weights, rounded, to_float8

import tensact as ta

IDS = [256, 7, 200, 31, 31, 0, 258, 90]
QUERY = "model.layers.1.self_attn.q_proj.weight"


def assert_matches(model, weights, config=CONFIG):
    """Reads the tokens in three parts, so that the later ones need the cache."""
    wanted = expected_logits(IDS, weights, config)
    for start, stop in [(0, 4), (4, 7), (7, 8)]:
        logits = model(np.array([IDS[start:stop]]), np.arange(start, stop)[None]).get()
        assert logits.dtype == np.float32
        np.testing.assert_allclose(logits, wanted[None, stop - 1], atol=5e-5)


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES)
def test_each_weight_dtype_matches_float64_on_the_rounded_weights(local, tmp_path, dtype):
    assert_matches(Llama(local, small_llama.save(tmp_path), dtype), rounded(WEIGHTS, dtype))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_by_default_weights_keep_their_values_and_size(rt, local, tmp_path, dtype):
    stored = rounded(WEIGHTS, dtype)
    model = Llama(local, small_llama.save(tmp_path, stored), context=len(IDS))
    assert_matches(model, stored)
    local.sync()
    assert rt.stats().sessions[0].live_bytes < 1.2 * sum(x.nbytes for x in stored.values())


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"head_dim": 10},
        {"num_key_value_heads": None},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 30.0}},
    ],
    ids=lambda changes: list(changes)[-1],
)
def test_variants_of_the_architecture(local, tmp_path, changes):
    config = CONFIG | changes
    weights = make_weights(config)
    model = Llama(local, small_llama.save(tmp_path, weights, config), "float8")
    assert_matches(model, rounded(weights, "float8"), config)


def test_shards_with_tied_embeddings_saved_as_the_head(local, tmp_path):
    config = CONFIG | {"tie_word_embeddings": True}
    weights = make_weights(config)
    (small_llama.save(tmp_path, weights, config) / "model.safetensors").unlink()
    stored = {name.replace("model.embed_tokens", "lm_head"): x for name, x in weights.items()}
    shards = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(stored)}
    for shard in set(shards.values()):
        save_file(
            {name: stored[name] for name in stored if shards[name] == shard}, tmp_path / shard
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_matches(Llama(local, tmp_path), weights, config)


def save_scaled(folder, axis, changes=()):
    """Only the layers' matrices are float8, as is usual. Gives the values that they stand for."""
    stored, meant = dict(WEIGHTS), dict(WEIGHTS)
    for name in (name for name in WEIGHTS if "_proj" in name):
        values, scale = stored[name], stored[f"{name}_scale"] = to_float8(WEIGHTS[name], axis)
        meant[name] = values.astype(float) * scale
    ta.save(small_llama.save(folder) / "model.safetensors", stored | dict(changes))
    return meant


@pytest.mark.parametrize(("axis", "dtype"), [(1, None), (None, None), (1, "float32")])
def test_a_checkpoint_that_is_float8_already(local, tmp_path, axis, dtype):
    meant = save_scaled(tmp_path, axis)
    assert_matches(Llama(local, tmp_path, dtype), meant)


@pytest.mark.parametrize("shape", [(24,), (23, 1), (2, 2)])
def test_a_scale_that_does_not_fit_its_weight_is_refused(local, tmp_path, shape):
    save_scaled(tmp_path, 1, {f"{QUERY}_scale": np.ones(shape, "f4")})
    with pytest.raises(ModelError, match=r"scale of layers.1.self_attn.q_proj.*\(24, 1\)"):
        Llama(local, tmp_path)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2', but only 'llama'"),
        ({"model_type": None}, "model_type is None"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type is 'linear'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_type is 'llama3'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ({"rope_scaling": 2}, "rope_scaling cannot be 2"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"num_attention_heads": 0}, "num_attention_heads cannot be 0"),
        ({"hidden_size": None}, "hidden_size cannot be None"),
        ({"num_key_value_heads": 3}, "must divide num_attention_heads"),
        ({"num_hidden_layers": 3}, "has no layers.2"),
        ({"num_hidden_layers": 1}, "has layers.1.* but config.json does not call for it"),
        ({"attention_bias": True}, "has no layers.0.self_attn.q_proj.bias"),
        ({"intermediate_size": 41}, r"gate_proj.weight is float32 of shape \(40, 24\)"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused(local, tmp_path, changes, text):
    with pytest.raises(ModelError, match=text):
        Llama(local, small_llama.save(tmp_path, config=CONFIG | changes))


def test_integer_weights_and_missing_files_are_refused(local, tmp_path):
    with pytest.raises(ModelError, match=r"config\.json cannot be read"):
        Llama(local, tmp_path)
    with pytest.raises(ModelError, match="is not a folder"):
        find_model(str(tmp_path / "absent"))
    small_llama.save(tmp_path, WEIGHTS | {QUERY: WEIGHTS[QUERY].astype("i1")})
    with pytest.raises(ModelError, match=r"q_proj\.weight is int8"):
        Llama(local, tmp_path)
