"""Read a GGUF header's keys as a Hugging Face config."""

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
    GgufArchitecture,
    model_type_of,
)
from streamconv.formats.gguf.features import ROTATED, WINDOW
from streamconv.formats.gguf.header import Keys
from streamconv.formats.gguf.own_keys import OwnKeys, plain, positive
from streamconv.formats.gguf.rope_scaling import SCALING_KEYS, SCORES_WEIGHT, GgufScaling

ARCHITECTURE, FILE_TYPE = "general.architecture", "general.file_type"
# Without these llama.cpp has a default, or the tensors tell.
_THETAS = ("rope_theta", "rope_local_base_freq")
_OPTIONAL = (*_THETAS, "num_key_value_heads", "head_dim", "vocab_size", "moe_intermediate_size")
_REALS = (*_THETAS, "rms_norm_eps", "layer_norm_epsilon")
_USUAL_THETA = 10_000.0
_LARGEST_HEAD = 4096
_INERT = ("tensor_data_layout", "use_parallel_residual", "pooling_type", "rope.scaling.finetuned")
# Any other key changes nothing if it is zero, or if it has its value here.
_DEFAULTS = {
    "attention.causal": True,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_truncate": True,
}
_TOKEN_IDS = {"bos_token_id": ("bos",), "eos_token_id": ("eos", "eot", "eom"), "pad_token_id": ("padding",)}


def hf_config(keys: Keys, tensors: Mapping[str, Stored]) -> ConfigSource:
    """Return the config that a header gives. Raises `ValueError` with the reason if it gives none that we know."""
    name, kind = keys.get(ARCHITECTURE), keys.get("general.type", "model")
    if kind != "model":
        raise ValueError(f"this GGUF file is not a model: its general.type is {plain(kind)}")
    own = OwnKeys(name, keys)
    model_type = model_type_of(name, has_experts=bool(own.get("expert_count")))
    if model_type is None:
        known = ", ".join(dict.fromkeys(row.name for row in BY_MODEL_TYPE.values()))
        raise ValueError(f"this GGUF file's {ARCHITECTURE} is {plain(name)}, but streamconv reads only {known}")
    sizes, window = _sizes(BY_MODEL_TYPE[model_type], own), {}
    stated = keys.get(f"llama.{WINDOW}")  # which llama.cpp ignores, so it may only be one that covers the context
    if name == "llama" and type(stated) is int and stated >= sizes["max_position_embeddings"]:
        model_type, window = "mistral" if model_type == "llama" else model_type, {"sliding_window": own.get(WINDOW)}
    row = BY_MODEL_TYPE[model_type]
    values = {"architectures": [row.model_class], "model_type": model_type} | sizes | row.fixed | window
    values |= {TIED: OUTPUT not in tensors} | {flag: name in tensors for flag, name in row.flags.items()}
    values |= _token_ids(keys)
    for feature in row.features:
        values |= feature.from_gguf(own, values)
    if row.scalings:
        values["rope_scaling"] = _rope_scaling(row, own, values, tensors.get(ROPE_FREQS)) or row.unscaled
    others = {key: value for key, value in own.unread().items() if key not in (*SCALING_KEYS, *_INERT, *row.inert)}
    unread = {own.prefix + key: value for key, value in others.items() if value != _DEFAULTS.get(key, 0)}
    return ConfigSource("the header", values, unread=unread)


def _token_ids(keys: Keys) -> dict[str, Any]:
    """The special tokens' ids under config.json's keys. Generation stops at an end of turn too."""
    found: dict[str, Any] = {}
    for key, roles in _TOKEN_IDS.items():
        stated = (keys.get(f"tokenizer.ggml.{role}_token_id") for role in roles)
        ids = list(dict.fromkeys(number for number in stated if type(number) is int))
        found[key] = ids if len(ids) > 1 else next(iter(ids), None)
    return found


def _sizes(row: GgufArchitecture, own: OwnKeys) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, hf_key in row.keys.items():
        if own.get(key) is not None or hf_key not in _OPTIONAL:
            values.setdefault(hf_key, own.real(key) if hf_key in _REALS else own.count(key))
    values = {key: _USUAL_THETA for key in _THETAS if key in row.keys.values()} | values
    if "head_dim" in row.keys.values():
        heads = values["num_attention_heads"]
        head_size = own.get("attention.key_length") or values["hidden_size"] // heads
        values = {"num_key_value_heads": heads} | values | {"head_dim": head_size}
    for key, hf_key in row.keys.items():
        if own.get(key) not in (None, values.get(hf_key)):
            raise own.wrong(key, f"{row.model_class} supports only a single {hf_key}, which is {values[hf_key]} here")
    return values


def _rope_scaling(
    row: GgufArchitecture, own: OwnKeys, values: dict[str, Any], table: Stored | None
) -> dict[str, Any] | None:
    rotated = own.get(ROTATED) or values["head_dim"]
    unscaled = Rope(values["rope_theta"], rotated, {}, values["max_position_embeddings"])
    keys = {key: own.get(key) if key.endswith("type") else own.real(key) for key in SCALING_KEYS if own.get(key)}
    divisors: list[float] = []
    if table:
        if table.dtype != F32 or table.shape != (min(rotated, _LARGEST_HEAD) // 2,):
            raise ValueError(f"{ROPE_FREQS} does not have one float32 value for each RoPE frequency")
        data = table.chunks[0].file.read(table.offset, table.nbytes)
        divisors = [positive(f"a value of {ROPE_FREQS}", plain(each)) for (each,) in struct.iter_unpack("<f", data)]
    if row.yarn_scales_scores:
        return rope_scaling.from_deepseeks(GgufScaling(keys, divisors), own.get(SCORES_WEIGHT) or 0, unscaled)
    scaling = rope_scaling.from_gguf(GgufScaling(keys, divisors), unscaled)
    if scaling and scaling["rope_type"] not in row.scalings:
        raise ValueError(
            f"the file uses {scaling['rope_type']} RoPE scaling, which streamconv does not support for {row.name}"
        )
    return scaling
