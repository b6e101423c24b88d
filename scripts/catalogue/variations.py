"""Other values to try for a config key."""

import ast
import functools
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from .building import Settings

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


def is_idle(key: str) -> bool:
    """Whether a key is known to change no tensor, and is not worth a build."""
    return any(_IDLE.search(step) for step in key.split("."))


def other_values(key: str, value: Any, files: frozenset[str]) -> list[Any]:
    """Values that may change a tensor's name or shape. `files` are the sources that read the key."""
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
    """Lists of one length made shorter together, as a config demands of those that describe its stages."""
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
