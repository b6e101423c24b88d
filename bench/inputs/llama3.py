"""Models with a tokenizer of Llama 3's size and form, which a GGUF file must embed."""

import json
import random
from functools import partial

from bench.inputs import sharded_folder

TOKENS, SPECIAL, MERGES = 128000, 256, 280147
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
LETTERS = "etaoinshrdlcumwfgypbvkjxqz"
BOS, EOS = "<|begin_of_text|>", "<|end_of_text|>"
CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": TOKENS + SPECIAL}
CONFIG |= {"bos_token_id": TOKENS, "eos_token_id": TOKENS + 1, "tie_word_embeddings": True, "rope_theta": 5e5}
CONFIG |= {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_key_value_heads": 8}
ROPE = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE |= {"original_max_position_embeddings": 8192}


def vocabulary():
    """Each token is an earlier one and a letter. As in Llama 3's, a token has a merge for several ways to split it."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, printable), *map(chr, range(256, 512 - len(printable)))]
    ids, stems, draw = {token: n for n, token in enumerate(tokens)}, [*LETTERS, "Ġ"], random.Random(0)
    while len(ids) < TOKENS:
        if (token := draw.choice(stems) + LETTERS[int(draw.expovariate(0.36)) % 26]) not in ids:
            ids[token] = len(ids)
            stems.append(token)
    merges, spare = [], MERGES - (TOKENS - 256)
    for token in list(ids)[256:]:
        others = [[token[:cut], token[cut:]] for cut in range(1, len(token) - 1) if token[cut:] in ids][:spare]
        merges += [*others, [token[:-1], token[-1]]]
        spare -= len(others)
    return ids, merges


def write_tokenizer(path):
    ids, merges = vocabulary()
    names = [BOS, EOS, *(f"<|reserved_special_token_{n}|>" for n in range(SPECIAL - 2))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": SPLIT}, "behavior": "Isolated", "invert": False}
    first = [{"SpecialToken": {"id": BOS, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    template = {
        "type": "TemplateProcessing",
        "single": first,
        "pair": [*first, {"Sequence": {"id": "B", "type_id": 1}}],
    }
    template["special_tokens"] = {BOS: {"id": BOS, "ids": [TOKENS], "tokens": [BOS]}}
    document = {
        "version": "1.0",
        "added_tokens": [{"id": TOKENS + n, "content": name, **flags} for n, name in enumerate(names)],
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": {"type": "Sequence", "processors": [byte_level, template]},
        "decoder": byte_level,
        "model": {"type": "BPE", "byte_fallback": False, "ignore_merges": True, "vocab": ids, "merges": merges},
    }
    (path / "tokenizer.json").write_text(json.dumps(document, indent=2, ensure_ascii=False), "utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS}
    (path / "tokenizer_config.json").write_text(json.dumps(settings))


def model(path, layers, width, mlp, experts=0):
    """A tied Llama with heads of 64, or with `experts` a Mixtral."""
    layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layer |= {f"self_attn.{x}_proj": (width if x in "qo" else 512, width) for x in "qkvo"}
    config = CONFIG | {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp}
    config["num_attention_heads"] = width // 64
    if experts:
        layer["block_sparse_moe.gate"] = (experts, width)
        shapes = {"w1": (mlp, width), "w2": (width, mlp), "w3": (mlp, width)}
        layer |= {f"block_sparse_moe.experts.{e}.{x}": shape for e in range(experts) for x, shape in shapes.items()}
        config |= {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "sliding_window": None}
        config |= {"num_local_experts": experts, "num_experts_per_tok": 2}
    else:
        layer |= {"mlp.gate_proj": (mlp, width), "mlp.up_proj": (mlp, width), "mlp.down_proj": (width, mlp)}
        config["rope_scaling"] = ROPE
    shapes = {"embed_tokens": (TOKENS + SPECIAL, width), "norm": (width,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    sharded_folder(path, [{f"model.{name}.weight": ("BF16", shape) for name, shape in shapes.items()}], config)
    write_tokenizer(path)


INPUTS = {
    "llama3-1b": partial(model, layers=16, width=2048, mlp=8192),
    "llama3-2-layers": partial(model, layers=2, width=2048, mlp=8192),
    # Each of its three stacks has 1.2 GB.
    "mixtral-1-layer": partial(model, layers=1, width=2048, mlp=8192, experts=36),
}
