"""Small sources that numpy writes, and numpy's answers about them. Nothing here uses torch or streamconv."""

from math import prod
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.plain import document, slots, write

IDS = np.array([3, 14, 15, 92, 65, 35, 89, 79])


def arrays(folder="out"):
    """All the tensors in a folder's safetensors files."""
    return {name: a for shard in sorted(Path(folder).glob("*.safetensors")) for name, a in load_file(shard).items()}


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, name, strict=True)


def random_llmc(layers=2, seed=0, width=48, path="model.bin"):
    """A small GPT-2 in llm.c's model.bin, for tests that need no particular weights."""
    vocab, padded, positions, heads = 100, 128, 16, 6
    count = width * (padded + positions + layers * (12 * width + 13) + 2)
    values = np.random.default_rng(seed).standard_normal(count, np.float32)
    values[vocab * width : padded * width] = 0
    return write(path, slots(20240326, 3, positions, vocab, layers, heads, width, padded) + values.tobytes())


def llmc_as_hf(path="model.bin"):
    """The tensors of a float32 model.bin, as transformers' GPT-2 has them."""
    positions, vocab, layers, _, width, padded = np.fromfile(path, np.int32, 6, offset=8).tolist()
    block = {"ln_1": (width,), "attn.c_attn": (3 * width, width), "attn.c_proj": (width, width), "ln_2": (width,)}
    block |= {"mlp.c_fc": (4 * width, width), "mlp.c_proj": (width, 4 * width)}
    shapes = {"wte.weight": (padded, width), "wpe.weight": (positions, width)}
    for module, shape in block.items():
        shapes |= {f"h.{i}.{module}.weight": shape for i in range(layers)}
        shapes |= {f"h.{i}.{module}.bias": shape[:1] for i in range(layers)}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}
    with open(path, "rb") as file:
        file.seek(1024)
        stored = {name: np.fromfile(file, np.float32, prod(shape)).reshape(shape) for name, shape in shapes.items()}
    stored["wte.weight"] = stored["wte.weight"][:vocab]
    return {f"transformer.{name}": array.T if name.startswith("h.") else array for name, array in stored.items()}


def random_llama(folder="hf", width=48, scale=1):
    """A small Llama as transformers saves it, for tests that need no particular weights."""
    vocab, layers = 100, 2
    shapes = {"model.embed_tokens": (vocab, width), "model.norm": (width,), "lm_head": (vocab, width)}
    for layer in (f"model.layers.{i}" for i in range(layers)):
        shapes |= {f"{layer}.self_attn.{x}_proj": (width, width) for x in "qkvo"}
        shapes |= {f"{layer}.mlp.{x}_proj": (width, width) for x in ("gate", "up", "down")}
        shapes |= {f"{layer}.{x}_layernorm": (width,) for x in ("input", "post_attention")}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": vocab, "rms_norm_eps": 1e-6}
    config |= {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": width, "num_attention_heads": 6}
    write(f"{folder}/config.json", config)
    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": random.standard_normal(shape, np.float32) * scale for name, shape in shapes.items()}
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    return Path(folder)


def edit_model(folder, weights=None, **values):
    """Give the folder these weights in place of its own, and these config values."""
    write(f"{folder}/config.json", document(f"{folder}/config.json") | values)
    if weights is not None:
        contiguous = {name: np.ascontiguousarray(array) for name, array in weights.items()}
        save_file(contiguous, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


def llama_logits(weights, ids=IDS, theta=1e4):
    """The forward pass of `random_llama`, in float64."""
    heads, size = 6, 8
    turns = np.exp(1j * np.outer(np.arange(len(ids)), theta ** -(np.arange(0, size, 2) / size)))[:, None]

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def with_rope(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["model.embed_tokens.weight"][ids].astype(np.float64)
    for layer in ("model.layers.0", "model.layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{each}_proj").reshape(-1, heads, size) for each in "qkv")
        scores = np.tril(np.exp(np.einsum("qhd,khd->hqk", with_rope(q), with_rope(k)) / np.sqrt(size)))
        attended = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v)
        x = x + linear(attended.reshape(x.shape), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


def save_llama_reference(weights, path="reference.safetensors", **settings):
    """A file for --reference, from `llama_logits`."""
    save_file({"ids": IDS[None], "logits": llama_logits(weights, **settings)[None].astype(np.float32)}, path)
    return path


def interleaved(matrix, heads=6):
    """A query's or a key's rows in Meta's order, given transformers' order."""
    return matrix.reshape(heads, 2, -1, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


def random_adapter(modules, folder="adapter", width=48, rank=3, **config):
    """A LoRA adapter for square weights. Returns B @ A for each, by the weight's name, before it is scaled."""
    random, tensors, products = np.random.default_rng(1), {}, {}
    for module in modules:
        a, b = random.standard_normal((rank, width), np.float32), random.standard_normal((width, rank), np.float32)
        tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
        products[f"{module}.weight"] = b.astype(np.float64) @ a
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 6, "target_modules": list(modules)}
    write(f"{folder}/adapter_config.json", settings | config)
    save_file(tensors, f"{folder}/adapter_model.safetensors")
    return products


def bare_tokenizer(path, size=100):
    """A Unigram tokenizer.json, the kind that transformers' model-specific classes get wrong."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    special = ["<pad>", "<s>", "</s>", "<unk>"]
    letters = ["▁", *"abcdefghijklmnopqrstuvwxyz", *(f"piece{n}" for n in range(size - 31))]
    tokenizer = Tokenizer(models.Unigram([(token, -1.0) for token in special + letters], unk_id=3))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(special)
    write(path, tokenizer.to_str())
    return tokenizer
