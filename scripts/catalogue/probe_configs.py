"""Chooses the configs under which a class is built: a first one that works, and other values to try for each key."""

import ast
import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from .meta_device import Settings, flatten, nest, nested_configs

_BERT_PAIR = {"decoder.model_type": "bert", "decoder.is_decoder": True, "decoder.add_cross_attention": True}
_MUSICGEN = {"text_encoder.model_type": "t5", "audio_encoder.model_type": "encodec", "decoder.num_codebooks": 4}
_RESNET = {"backbone_config.model_type": "resnet", "backbone_config.out_indices": [1, 2, 3, 4]}
_ROPE_BY_LAYER = {kind: {"rope_type": "default", "rope_theta": 1e4} for kind in ("full_attention", "sliding_attention")}
_SHARED_KV = {"num_hidden_layers": 8, "num_kv_shared_layers": 1}
_IDLE_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
_DISENTANGLED = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
# The list is longer than the model, so that the count of layers can be varied alone.
_DENSE_THEN_SPARSE = {"num_hidden_layers": 4, "mlp_layer_types": ["dense", *["sparse"] * 7]}
_INDEXER = {
    f"indexer_{key}": value
    for key, value in {"n_heads": 4, "kv_heads": 1, "head_dim": 128, "budget": 64, "compress_ratio": 4}.items()
}

# By model type, for those whose defaults build nothing, or lack what the published models have.
_FILLED: dict[str, Settings] = {
    "encoder-decoder": {"encoder.model_type": "bert", **_BERT_PAIR},
    "vision-encoder-decoder": {"encoder.model_type": "vit", **_BERT_PAIR},
    "speech-encoder-decoder": {"encoder.model_type": "wav2vec2", **_BERT_PAIR},
    "vision-text-dual-encoder": {"vision_config.model_type": "vit", "text_config.model_type": "bert"},
    "rag": {"question_encoder.model_type": "dpr", "generator.model_type": "bart"},
    "musicgen": _MUSICGEN,
    "musicgen_melody": _MUSICGEN,
    "aya_vision": {"vision_config.model_type": "siglip_vision_model"},
    "beit": {"out_indices": [1, 2, 3, 4]},
    "bridgetower": {"contrastive_hidden_size": 512},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "cohere_compass": {"text_config.rope_parameters": _ROPE_BY_LAYER},
    "cohere_compass_text": {"rope_parameters": _ROPE_BY_LAYER},
    "convnext": {"hidden_sizes": [96, 192, 384, 768]},
    "convnextv2": {"hidden_sizes": [96, 192, 384, 768]},
    "dbrx": {"attn_config.rope_theta": 10000.0, "attn_config.clip_qkv": 8.0},
    "deberta": _DISENTANGLED,
    "deberta-v2": _DISENTANGLED,
    "deepseek_ocr2": {f"text_config.{key}": value for key, value in _DENSE_THEN_SPARSE.items()},
    "deepseek_ocr2_text": _DENSE_THEN_SPARSE,
    "emu3": {"vocabulary_map": {"<image>": 1}},
    "focalnet": {"hidden_sizes": [192, 384, 768, 768]},
    "gemma4": {f"text_config.{key}": value for key, value in (_SHARED_KV | _IDLE_EXPERTS).items()},
    "gemma4_text": _SHARED_KV | _IDLE_EXPERTS,
    "gemma4_unified": {f"text_config.{key}": value for key, value in _SHARED_KV.items()},
    "gemma4_unified_text": _SHARED_KV,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0], [-2, 1]], "downsample_rate": "4/8"},
    "granitemoehybrid": {"num_hidden_layers": 8, "layer_types": ["linear_attention", "full_attention"] * 4},
    "hiera": {"decoder_hidden_size": 512, "decoder_depth": 2, "decoder_num_heads": 16},
    "lfm2_moe": {"num_hidden_layers": 8, "layer_types": ["conv", "conv", "full_attention", "conv"] * 2},
    "perceiver": {"num_cross_attention_heads": 1},
    "qwen3_omni_moe": {"talker_config.text_config.shared_expert_intermediate_size": 768},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 768},
    "qwen4_exp": {f"text_config.{key}": value for key, value in _INDEXER.items()},
    "qwen4_exp_text": _INDEXER,
    "vitmatte": {"fusion_hidden_sizes": [256, 128, 64, 32], "convstream_hidden_sizes": [48, 96, 192]},
}

# Tried for any key of these names that is null or absent.
_USUAL: Settings = {
    "vocab_size": 1000,
    "head_dim": 64,
    "num_key_value_heads": 4,
    "pad_token_id": 0,
    "prediction_length": 8,
    "context_length": 16,
    "moe_intermediate_size": 96,
    "intermediate_size": 160,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_experts": 8,
}
_DEMANDED = ({"is_decoder": True}, {"is_encoder_decoder": False}, {"causal": False}, {"num_images": 2})

_IDLE = re.compile(
    r"drop(out|_path|_rate)|pdrop|layerdrop|_eps|epsilon|initializer|init_std|theta|^rope_(parameters|scaling)|_token_id"
    r"|_token_index|^(output_(attentions|hidden_states)|return_dict|use_cache|dtype|model_type|architectures"
    r"|problem_type|name_or_path|transformers_version|chunk_size_feed_forward|quantization_config|per_layer_config)$"
    r"|loss_(coef|weight)|_cost$"
)
_NEVER_A_SWITCH = re.compile(
    r"^(hidden_size|d_model|n_embd|vocab_size|intermediate_size|num_attention_heads|num_heads|n_head|num_channels"
    r"|max_position_embeddings|n_positions|image_size|patch_size|num_labels|head_dim|num_key_value_heads"
    r"|(en|de)coder_(ffn_dim|attention_heads)|num_hidden_layers)$"
)
_ODD_ONES = {
    "feed_forward_proj": ["gated-gelu", "relu"],
    "position_embedding_type": ["absolute", "relative_key", "rotary"],
    "layer_type": ["basic", "preactivation", "bottleneck", "x", "y"],  # the ResNets' sources name only one of theirs
    "pos_att_type": [["p2c", "c2p"]],
    "norm_rel_ebd": ["layer_norm"],
    "out_indices": [[1], [1, 2], [1, 2, 3, 4]],
}


def starting_points(config_class: type[PretrainedConfig]) -> Iterator[Settings]:
    """Yield settings to try in turn until the class builds: first its defaults, then with null keys filled in."""
    filled = _FILLED.get(config_class.model_type, {})
    yield filled
    for extra in (*_DEMANDED, _RESNET):
        yield filled | extra
    with contextlib.suppress(Exception):
        config = config_class(**nest(filled))
        spelled = spelled_out(config, filled)
        values = flatten(config.to_dict())
        usual = {key: _USUAL[key.split(".")[-1]] for key in values if values[key] is None and _is_usual(key)}
        yield spelled | usual
        for prefix in nested_configs(config):
            yield spelled | usual | {prefix + key: _USUAL[key] for key in _USUAL if values.get(prefix + key) is None}
        yield spelled | usual | {key: 0 for key in values if key.endswith("pad_token_id")}


def _is_usual(key: str) -> bool:
    return key.split(".")[-1] in _USUAL


def spelled_out(config: PretrainedConfig, settings: Settings) -> Settings:
    """Return the settings plus the values that the config chose for its nested configs.

    Without them, setting one nested key would reset the other keys of that nested config.
    """
    spelled = {}
    for prefix, nested in nested_configs(config).items():
        if prefix:
            spelled |= {prefix + key: value for key, value in _chosen(nested).items()}
    return spelled | settings


def _chosen(config: PretrainedConfig) -> Settings:
    """The fewest values that give this config again, so that the others still follow from them."""
    inner = {key for key, value in vars(config).items() if isinstance(value, PretrainedConfig)}
    values = {key: value for key, value in config.to_dict().items() if key not in inner and key[0] != "_"}
    try:
        defaults = type(config)().to_dict()
    except Exception:
        defaults = {}
    chosen = {key: value for key, value in values.items() if key not in defaults or defaults[key] != value}
    for key in sorted(chosen, key=lambda key: not isinstance(chosen[key], list)):
        rest = {other: value for other, value in chosen.items() if other != key}
        with contextlib.suppress(Exception):
            again = type(config)(**rest).to_dict()
            if all(again.get(other) == value for other, value in values.items()):
                chosen = rest
    return chosen | {"model_type": config.model_type}


def is_idle(key: str) -> bool:
    """Return whether a key is known to change no tensor, so that varying it is not worth a build."""
    return any(_IDLE.search(step) for step in key.split("."))


def other_values(key: str, value: Any, files: frozenset[str]) -> list[Any]:
    """Return values for a key that may change a tensor's name or shape. `files` are the sources that read the key."""
    name = key.split(".")[-1]
    values = _by_type(name, value, files) + _ODD_ONES.get(name, [])
    return [other for place, other in enumerate(values) if other != value and other not in values[:place]]


def _by_type(name: str, value: Any, files: frozenset[str]) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if value is None:
        return _words(name, None, files) or [True, 48, [1]]
    if isinstance(value, str):
        return [*_words(name, value, files), *([] if "act" in name else [None])]
    if name == "depth_divisor":  # widths are rounded to a multiple of it, which doubling alone does not reveal
        return [value * 3, value * 2]
    if isinstance(value, int) and _NEVER_A_SWITCH.match(name):
        return [value * 2, value + 1]
    if isinstance(value, int):
        return [value * 2 or 48, value + 1, 1, 0, None]
    if isinstance(value, float):
        return [value * 2 or 0.5, 0.0, None]
    if not isinstance(value, list):
        return [None]
    if not value:
        return [[0], [1]]
    if all(isinstance(item, str) for item in value):
        words = sorted({*value, *_words(name, value[0], files)})
        mixed = [words[place % len(words)] for place in range(len(value))]
        return [*([word] * len(value) for word in words), mixed, mixed[::-1]]
    if all(isinstance(item, bool) for item in value):
        return [[True] * len(value), [False] * len(value), [not item for item in value]]
    return [_doubled(value), [*value[:-1], _doubled(value[-1])], [*value, value[-1]], value[:-1], [], None]


def _doubled(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_doubled(item) for item in value]
    if isinstance(value, int | float):
        return value * 2 or 1
    return value


def resized_lists(values: Settings) -> list[Settings]:
    """Return changes that shorten all lists of one length together, as configs with per-stage lists require."""
    groups = defaultdict(dict)
    for key, value in values.items():
        if isinstance(value, list) and len(value) > 1 and not is_idle(key) and not re.search("out_|stage_names", key):
            groups[key.rpartition(".")[0], len(value)][key] = value[:-1]
    changes = []
    for (prefix, length), shorter in groups.items():
        counts = {
            key: length - 1
            for key, value in values.items()
            if value == length and key.rpartition(".")[0] == prefix and re.search("stages|blocks|layers", key)
        }
        changes.append(shorter | counts)
    return changes


def _words(name: str, value: str | None, files: frozenset[str]) -> list[str]:
    """The strings that the source compares with this key, or lists together with its value."""
    words = set()
    for file in files:
        for subject, found in _choices(file).items():
            if subject == name or (value in found and "act" not in name):
                words |= found
    return sorted(words)[:8]


@functools.cache
def _choices(file: str) -> dict[str, set[str]]:
    choices = defaultdict(set)
    for node in ast.walk(ast.parse(Path(file).read_text())):
        if isinstance(node, ast.Compare):
            subject = node.left.value if isinstance(node.left, ast.Subscript) else node.left
            name = getattr(subject, "attr", None) or getattr(subject, "id", None)
            if name:
                choices[name] |= _strings([part for side in node.comparators for part in ast.walk(side)])
        elif isinstance(node, ast.Dict) and all(isinstance(v, ast.Name | ast.Attribute) for v in node.values):
            choices[f"line {node.lineno}"] = _strings(node.keys)
    return choices


def _strings(nodes: list[Any]) -> set[str]:
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
