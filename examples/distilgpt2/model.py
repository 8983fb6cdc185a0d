"""GPT-2 in plain JAX, on the weights as Hugging Face publishes them."""

import json
from pathlib import Path

import jax
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer


def load(name):
    """The parameters, number of heads and tokenizer of a model on the hub or in a folder."""

    def file(part):
        return str(Path(name, part)) if Path(name).is_dir() else hf_hub_download(name, part)

    weights = load_file(file("model.safetensors"))
    params = {
        key.removeprefix("transformer."): x
        for key, x in weights.items()
        if not key.endswith((".attn.bias", ".attn.masked_bias"))  # Causal masks, not weights.
    }
    config = json.loads(Path(file("config.json")).read_text())
    return params, config["n_head"], Tokenizer.from_file(file("tokenizer.json")).compile()


def loss(params, tokens, num_heads):
    """The mean cross-entropy of each next token in `[batch, length + 1]` tokens."""

    def dense(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def norm(name, x):
        return jax.nn.standardize(x) * params[f"{name}.weight"] + params[f"{name}.bias"]

    inputs = tokens[:, :-1]
    x = params["wte.weight"][inputs] + params["wpe.weight"][: inputs.shape[1]]
    for n in range(sum(key.endswith("ln_1.weight") for key in params)):
        qkv = dense(f"h.{n}.attn.c_attn", norm(f"h.{n}.ln_1", x))
        q, k, v = jax.numpy.unstack(qkv.reshape(*inputs.shape, 3, num_heads, -1), axis=2)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x += dense(f"h.{n}.attn.c_proj", mixed)
        hidden = jax.nn.gelu(dense(f"h.{n}.mlp.c_fc", norm(f"h.{n}.ln_2", x)))
        x += dense(f"h.{n}.mlp.c_proj", hidden)
    logits = norm("ln_f", x) @ params["wte.weight"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
