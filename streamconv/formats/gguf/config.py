"""Read a GGUF header's keys as a Hugging Face config."""

import math
import struct
from collections.abc import Mapping
from typing import Any

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.config import TIED
from streamconv.core.dtypes import F32
from streamconv.core.rope_spec import Rope
from streamconv.core.tensors import Stored
from streamconv.formats.gguf import rope_scaling
from streamconv.formats.gguf.architectures import (
    BY_MODEL_TYPE,
    OUTPUT,
    ROPE_FREQS,
    WINDOW,
    GgufArchitecture,
    model_type_of,
)
from streamconv.formats.gguf.header import KeyArray, Keys

ARCHITECTURE, FILE_TYPE = "general.architecture", "general.file_type"
# Without these llama.cpp has a default, or the tensors tell.
_OPTIONAL = ("num_key_value_heads", "head_dim", "rope_theta", "vocab_size", "moe_intermediate_size")
_REALS = ("rope_theta", "rms_norm_eps", "layer_norm_epsilon")
_USUAL_THETA = 10_000.0
_LARGEST_HEAD = 4096
_INERT = ("tensor_data_layout", "use_parallel_residual", "pooling_type", "rope.scaling.finetuned")
# Any other key changes nothing if it is zero, or if it has its value here.
_DEFAULTS = {
    "attention.causal": True,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_attn_factor": 1,
}
_TOKEN_IDS = {"bos_token_id": ("bos",), "eos_token_id": ("eos", "eot", "eom"), "pad_token_id": ("padding",)}


def hf_config(keys: Keys, tensors: Mapping[str, Stored]) -> ConfigSource:
    """Return the config that a header gives. Raises `ValueError` with the reason if it gives none that we know."""
    name, kind = keys.get(ARCHITECTURE), keys.get("general.type", "model")
    if kind != "model":
        raise ValueError(f"its general.type is {_plain(kind)}, so it is not a model")
    own = {key.removeprefix(f"{name}."): _plain(value) for key, value in keys.items() if key.startswith(f"{name}.")}
    model_type = model_type_of(name, has_experts=bool(own.get("expert_count")))
    if model_type is None:
        known = ", ".join(dict.fromkeys(row.name for row in BY_MODEL_TYPE.values()))
        raise ValueError(f"its {ARCHITECTURE} is {_plain(name)}, and streamconv reads only {known}")
    sizes, window = _sizes(BY_MODEL_TYPE[model_type], own), {}
    if name == "llama" and type(own.get(WINDOW)) is int and own[WINDOW] >= sizes["max_position_embeddings"]:
        model_type, window = "mistral" if model_type == "llama" else model_type, {"sliding_window": own.pop(WINDOW)}
    row = BY_MODEL_TYPE[model_type]
    values = {"architectures": [row.model_class], "model_type": model_type} | sizes | row.fixed | window
    values |= {TIED: OUTPUT not in tensors} | {flag: name in tensors for flag, name in row.biases.items()}
    values |= _token_ids(keys)
    if row.scalings:
        values["rope_scaling"] = _rope_scaling(own, values, tensors.get(ROPE_FREQS))
    others = own.keys() - {*row.keys, *rope_scaling.SCALING_KEYS, *_INERT}
    unread = {f"{name}.{key}": own[key] for key in sorted(others) if own[key] != _DEFAULTS.get(key, 0)}
    return ConfigSource("the header", values, unread=unread)


def _token_ids(keys: Keys) -> dict[str, Any]:
    """The special tokens' ids under config.json's keys. Generation stops at an end of turn too."""
    found: dict[str, Any] = {}
    for key, roles in _TOKEN_IDS.items():
        stated = (keys.get(f"tokenizer.ggml.{role}_token_id") for role in roles)
        ids = list(dict.fromkeys(number for number in stated if type(number) is int))
        found[key] = ids if len(ids) > 1 else next(iter(ids), None)
    return found


def _plain(value: Any) -> Any:
    """A key's value for a config. A float is the shortest decimal that rounds to it, so 1e-5 comes back as 1e-5."""
    if isinstance(value, KeyArray):
        return f"an array of {len(value):,}"
    if not isinstance(value, float) or not abs(value) < 1e38:
        return value
    decimals = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((each for each in decimals if struct.pack("f", each) == struct.pack("f", value)), value)


def _sizes(row: GgufArchitecture, own: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, hf_key in row.keys.items():
        if key not in own and hf_key not in _OPTIONAL:
            raise ValueError(f"its header lacks {row.name}.{key}")
        if key in own:
            values.setdefault(hf_key, _positive(f"{row.name}.{key}", own[key], is_whole=hf_key not in _REALS))
    if "rope.freq_base" in row.keys:
        heads = values["num_attention_heads"]
        head_size = own.get("attention.key_length", values["hidden_size"] // heads)
        values = {"rope_theta": _USUAL_THETA, "num_key_value_heads": heads} | values | {"head_dim": head_size}
    for key, hf_key in row.keys.items():
        if key in own and own[key] != values[hf_key]:
            raise ValueError(f"{row.name}.{key} is {own[key]}, and {row.model_class} has only one size of head")
    return values


def _positive(key: str, value: Any, *, is_whole: bool = False) -> Any:
    if type(value) not in ((int,) if is_whole else (int, float)) or not 0 < value < math.inf:
        raise ValueError(f"{key} is {value!r}, and must be one positive {'integer' if is_whole else 'number'}")
    return value


def _rope_scaling(own: dict[str, Any], values: dict[str, Any], table: Stored | None) -> dict[str, Any] | None:
    plain = Rope(values["rope_theta"], values["head_dim"], {}, values["max_position_embeddings"])
    keys = {key: own[key] for key in rope_scaling.SCALING_KEYS if own.get(key)}
    keys |= {key: _positive(key, value) for key, value in keys.items() if not key.endswith("type")}
    divisors: list[float] = []
    if table:
        if table.dtype != F32 or table.shape != (min(plain.head_size, _LARGEST_HEAD) // 2,):
            raise ValueError(f"{ROPE_FREQS} does not have one float32 for each of RoPE's frequencies")
        data = table.chunks[0].file.read(table.offset, table.nbytes)
        divisors = [_positive(f"a value of {ROPE_FREQS}", _plain(each)) for (each,) in struct.iter_unpack("<f", data)]
    return rope_scaling.from_gguf(rope_scaling.GgufScaling(keys, divisors), plain)
