"""A small random Llama, saved as transformers would, and what it should give in float64."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

# Each byte is a token, so a character beyond ASCII spans several. Three special tokens follow.
BEGIN, END, TURN = 256, 257, 258
CONFIG = {
    "model_type": "llama",
    "hidden_act": "silu",
    "vocab_size": 259,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "rms_norm_eps": 1e-2,
    "rope_theta": 500,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "eos_token_id": END,
}
TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
{{ message.role[0] }}:{{ message.content }}<turn>{% endfor %}
{% if add_generation_prompt %}a:{% endif %}"""


def make_weights(config):
    width, inner, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    heads = config["num_attention_heads"]
    size, groups = config.get("head_dim", width // heads), config["num_key_value_heads"] or heads
    shapes = {"model.embed_tokens": (words, width), "model.norm": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (words, width)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (width,),
            "self_attn.q_proj": (heads * size, width),
            "self_attn.k_proj": (groups * size, width),
            "self_attn.v_proj": (groups * size, width),
            "self_attn.o_proj": (width, heads * size),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = rng.normal("norm" in name, 0.3, shape).astype("f4")
        for part, flag in [("self_attn.", "attention_bias"), ("mlp.", "mlp_bias")]:
            if part in name and config.get(flag):
                weights[f"{name}.bias"] = rng.normal(0, 0.3, shape[0]).astype("f4")
    return weights


WEIGHTS = make_weights(CONFIG)


def to_float8(matrix, axis=1):
    scale = np.abs(matrix).max(axis, keepdims=axis is not None) / np.float32(448)
    return np.clip(matrix / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn), np.asarray(scale)


def rounded(weights, dtype):
    """The values that weights have once they are stored in `dtype`."""
    if dtype != "float8":
        return {name: array.astype(dtype) for name, array in weights.items()}
    matrices = {name: to_float8(array) for name, array in weights.items() if array.ndim == 2}
    return weights | {name: x.astype(float) * scale for name, (x, scale) in matrices.items()}


def expected_logits(ids, weights=WEIGHTS, config=CONFIG):
    """After each token. It has no cache, takes a head at a time, and rotates complex numbers."""
    w = {name: array.astype(float) for name, array in weights.items()}
    heads = config["num_attention_heads"]
    groups = config["num_key_value_heads"] or heads
    theta = config.get("rope_parameters", config)["rope_theta"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(x, name):
        size = np.sqrt((x**2).mean(1, keepdims=True) + config["rms_norm_eps"])
        return x / size * w[f"{name}.weight"]

    def rotated(head):
        real, imaginary = np.hsplit(head, 2)
        speeds = theta ** -np.linspace(0, 1, real.shape[1], endpoint=False)
        return (real + 1j * imaginary) * np.exp(1j * np.arange(len(head))[:, None] * speeds)

    x = w["model.embed_tokens.weight"][ids]
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        normed, mixed = norm(x, f"{layer}.input_layernorm"), []
        q, k, v = (
            np.hsplit(linear(normed, f"{layer}.self_attn.{name}_proj"), count)
            for name, count in [("q", heads), ("k", groups), ("v", groups)]
        )
        for head in range(heads):
            group = head * groups // heads
            products = (rotated(q[head]) @ rotated(k[group]).conj().T).real
            scores = np.tril(np.exp(products / np.sqrt(q[head].shape[1])))
            mixed.append(scores / scores.sum(1, keepdims=True) @ v[group])
        x = x + linear(np.hstack(mixed), f"{layer}.self_attn.o_proj")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(
        norm(x, "model.norm"), "lm_head" if "lm_head.weight" in w else "model.embed_tokens"
    )


def ranked_chances(logits, temperature, top_k=0, top_p=1.0):
    """The probability of each token that may be drawn, likeliest first."""
    order = sorted(range(len(logits)), key=lambda token: -logits[token])[: top_k or None]
    chances = np.exp((np.asarray(logits, float)[order] - max(logits)) / temperature)
    kept, total = {}, 0.0
    for token, chance in zip(order, chances / chances.sum(), strict=True):
        kept[token], total = chance, total + chance
        if total >= top_p:
            break
    return {token: chance / total for token, chance in kept.items()}


def expected_tokens(prompt, count, weights=WEIGHTS, seed=None, **sampling):
    ids, rng = list(prompt), np.random.default_rng(seed)
    for _ in range(count):
        logits = expected_logits(ids, weights)[-1]
        chances = ranked_chances(logits, **sampling) if sampling else {int(logits.argmax()): 1}
        ids.append(list(chances)[np.searchsorted(np.cumsum([*chances.values()]), rng.random())])
    return ids[len(prompt) :]


def text_of(tokens):
    return bytes(token for token in tokens if token < BEGIN).decode(errors="replace")


def make_tokenizer():
    # A byte-level vocabulary spells the bytes that do not print as the characters from U+0100.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    vocabulary = {chr(x): x for x in printable} | {chr(256 + n): x for n, x in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<turn>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BEGIN)])
    return tokenizer


def save(folder, weights=WEIGHTS, config=CONFIG):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    make_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}, "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
