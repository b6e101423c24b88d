"""What transformers' config classes make of a config.json as they load it: the keys that they derive, move or drop.

transformers 5 saves the result, so a published config and its re-save state different keys for one model. A derived key
is worked out here and compared, and not ignored, because a stated value overrules most derivations.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, NamedTuple

from msgspec import UNSET

from streamconv.core.config import TIED
from streamconv.core.layer_types import FULL, LINEAR, SLIDING
from streamconv.hf import catalogue
from streamconv.hf.config import TEXT_CONFIG, HfConfig
from streamconv.hf.config_diff import flattened, with_one_rope
from streamconv.hf.quirks import SCALES_DECODER

Values = Callable[[str], Any]  # of one config's keys, as its class holds them

_OLD_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR}
_MOST_LAYERS = 10_000
_ANY = "*"
_WITH_ROPE = "rope_parameters"  # in place of model types: all whose config class declares this key
_T5 = "t5 mt5 umt5 longt5"
_QWEN = "qwen2 qwen3 qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text qwen2_5_omni_talker"
_QWEN_NEXT = "qwen3_next qwen3_5_text qwen3_5_moe_text"
_GEMMA_3 = "gemma3_text gemma3n_text"
_MODERNBERT = "modernbert modernbert-decoder"
_DETR = ("detr", "conditional_detr", "table-transformer")
_ONCE_FLAT = ("qwen2_vl", "qwen2_5_vl", "paddleocr_vl")  # their language model's keys were at the top level
_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
# RoPE's base where a config gives none, for the model types whose class does not take 10000.
_THETAS = {
    100: "dinov3_vit eomt_dinov3 gemma4_vision sapiens2",
    1_000: "nomic_bert",
    1_200: "musicflamingo",
    20_000: "jina_embeddings_v3 pe_audio_encoder pe_audio_video_encoder pe_video_encoder",
    100_000: "helium",
    150_000: "gpt_oss openai_privacy_filter",
    160_000: "gte",
    500_000: (
        "bitnet blt blt_global_transformer blt_local_decoder blt_local_encoder cohere csm csm_depth_decoder_model "
        "ernie4_5 ernie4_5_moe ernie4_5_vl_moe_text evolla EvollaModel exaone flex_olmo llama4_text mllama_text_model "
        "muse_glimmer_assistant paddleocr_vl_text param2moe qwen3_vl_moe_text qwen3_vl_text"
    ),
    1_000_000: (
        "cwm emu3_text_model lfm2 lfm2_moe lfm3 lfm3_vl_vision liquid_codec_decoder liquid_codec_encoder minimax "
        "mixtral phimoe qwen2_5_omni_talker qwen2_5_omni_text qwen2_5_vl_text qwen2_vl_text qwen3_omni_moe_text "
        "solar_open"
    ),
    2_000_000: "smollm3",
    5_000_000: "minicpm5_moe minimax_m2 minimax_m3_vl_text molmo3_text",
    6_000_000: "bailing_hybrid",
    8_000_000: "sarvam_moe",
    10_000_000: "longcat_flash",
    11_158_840: "hy_v3",
    12_000_000: "apertus apertus1p5_text",
    100_000_000: "cosmos3_edge_text",
}
# Given no table for RoPE, these take a whole one of their own, with a scaling or a base for each type of layer.
_WITH_OWN_ROPE = (
    "apertus apertus1p5_text beam cosmos3_edge_text cwm deepseek_v4 diffusion_gemma_text dory dots3_note_text "
    "embedding_gemma2_text ergo gemma4_text gemma4_unified_text gpt_oss higgs_audio_v2 hy_v4_vl_text laguna lfm3 "
    "liquid_codec_decoder liquid_codec_encoder mellum mimo_v2_flash ministral3 mistral4 mistral_large4_text molmo3 "
    "moonshine_streaming muse_spark_text nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp neomme "
    "openai_privacy_filter step3p5 t5gemma2_decoder t5gemma2_text ultrabert zaya"
)
OWN_ROPE = "its class's own"  # stands for such a table


class Derivation(NamedTuple):
    """How the classes of some model types find the value of a key that is absent or null."""

    model_types: str
    key: str
    value: Callable[[Values], Any]
    always: bool = False  # the stated value is not used as it is


def _constant(value: Any) -> Callable[[Values], Any]:
    return lambda _: value


def _layers(config: Values) -> range:
    return range(min(config("num_hidden_layers"), _MOST_LAYERS))


def _full_every(config: Values, period: int, *, otherwise: str = SLIDING, start: int = 1) -> list[str]:
    return [otherwise if (layer + start) % period else FULL for layer in _layers(config)]


def _sliding_where(config: Values, slides: Callable[[int], bool]) -> list[str]:
    has_window = config("use_sliding_window") and config("sliding_window") is not None
    return [SLIDING if has_window and slides(layer) else FULL for layer in _layers(config)]


def _t5_activation(config: Values) -> Any:
    return "gelu_new" if config("feed_forward_proj") == "gated-gelu" else config("feed_forward_proj").split("-")[-1]


def _falcons_key_heads(config: Values) -> Any:
    return config("num_kv_heads") if config("new_decoder_architecture") or not config("multi_query") else 1


def _time_step_limit(config: Values) -> list[Any]:
    """The catalogue has null for the default's infinity."""
    return [inf if limit is None else limit for limit in config("time_step_limit") or (0.0, None)]


def _llama_4_layer_types(config: Values) -> list[str]:
    is_chunked = config("attention_chunk_size") is not None
    return ["chunked_attention" if turns and is_chunked else FULL for turns in config("no_rope_layers")]


def _layers_with_rope(config: Values) -> list[int]:
    return [int((layer + 1) % config("no_rope_layer_interval") > 0) for layer in _layers(config)]


# The first row that has the key and the model type applies. A row that reads its own key gets the stated value.
DERIVATIONS = (
    Derivation(_T5, "dense_act_fn", _t5_activation),
    Derivation("udop", "dense_act_fn", lambda c: c("feed_forward_proj").split("-")[-1]),
    Derivation(f"{_T5} udop", "is_gated_act", lambda c: c("feed_forward_proj").startswith("gated-")),
    Derivation("t5 umt5 longt5 pop2piano", SCALES_DECODER, lambda c: c(TIED) is not False),
    Derivation("deberta deberta-v2", "pos_att_type", lambda c: c("pos_att_type").lower().split("|"), always=True),
    Derivation("falcon", "num_kv_heads", lambda c: c("num_attention_heads")),
    Derivation("falcon", "num_key_value_heads", _falcons_key_heads),
    Derivation("gpt_bigcode", "num_key_value_heads", lambda c: 1 if c("multi_query") else c("n_head")),
    Derivation("deepseek_v2 deepseek_v3 deepseek_v32 minicpm3", "head_dim", lambda c: c("qk_rope_head_dim")),
    Derivation(_ANY, "qk_head_dim", lambda c: c("qk_nope_head_dim") + c("qk_rope_head_dim")),
    Derivation(_ANY, "head_dim", lambda c: c("hidden_size") // c("num_attention_heads")),
    Derivation("bamba falcon_h1 granitemoehybrid mamba2", "time_step_limit", _time_step_limit, always=True),
    Derivation("timm_wrapper", "num_classes", lambda c: c("pretrained_cfg.num_classes")),
    Derivation("levit", "down_ops", lambda c: c("down_ops")[:2], always=True),  # each loading appends an empty one
    Derivation("paligemma", "text_config.use_bidirectional_attention", lambda _: True),
    Derivation("siglip_text_model siglip2_text_model", "projection_size", lambda c: c("hidden_size")),
    Derivation("sam_vision_model sam_hq_vision_model", "scale", lambda c: c("hidden_size") // 2),
    Derivation(_ANY, "out_indices", lambda c: [int(name.removeprefix("stage")) for name in c("out_features")]),
    # Which layers attend how.
    Derivation(
        f"{_QWEN} qwen2_moe qwen3_moe",
        "sliding_window",
        lambda c: c("sliding_window") if c("use_sliding_window") else None,
        always=True,
    ),
    Derivation("qwen3_vl_moe_text", "sliding_window", lambda _: None),
    Derivation(_QWEN, "layer_types", lambda c: _sliding_where(c, lambda i: i >= c("max_window_layers"))),
    Derivation(
        "qwen2_moe", "layer_types", lambda c: _sliding_where(c, lambda i: i % 2 == 0 and i < c("max_window_layers"))
    ),
    Derivation("smollm3", "layer_types", lambda c: _sliding_where(c, lambda i: not c("no_rope_layers")[i])),
    Derivation("gemma2 gpt_oss vaultgemma", "layer_types", lambda c: _full_every(c, 2)),
    Derivation("olmo3", "layer_types", lambda c: _full_every(c, 4)),
    Derivation("gemma3n_text", "layer_types", lambda c: _full_every(c, 5)),
    Derivation("gemma3_text", "layer_types", lambda c: _full_every(c, c("sliding_window_pattern") or 6)),
    Derivation("cohere2 exaone4", "layer_types", lambda c: _full_every(c, c("sliding_window_pattern") or 4)),
    Derivation(_MODERNBERT, "layer_types", lambda c: _full_every(c, c("global_attn_every_n_layers") or 3, start=0)),
    Derivation(
        _QWEN_NEXT, "layer_types", lambda c: _full_every(c, c("full_attention_interval") or 4, otherwise=LINEAR)
    ),
    Derivation("lfm2", "layer_types", lambda c: [FULL if i in c("full_attn_idxs") else "conv" for i in _layers(c)]),
    Derivation("lfm2", "full_attn_idxs", lambda c: list(_layers(c))),
    Derivation("minimax", "layer_types", lambda c: _full_every(c, 2, otherwise=LINEAR, start=0)),
    Derivation("llama4_text", "layer_types", _llama_4_layer_types),
    Derivation("llama4_text", "no_rope_layers", lambda c: c("no_rope_layers") or _layers_with_rope(c), always=True),
    Derivation("smollm3", "no_rope_layers", _layers_with_rope),
    Derivation(
        "llama4_text",
        "moe_layers",
        lambda c: [i for i in _layers(c) if (i + 1) % c("interleave_moe_layer_step") == 0],
    ),
    # RoPE's defaults.
    *(Derivation(model_types, "rope_theta", _constant(float(theta))) for theta, model_types in _THETAS.items()),
    Derivation("voxtral", "text_config.rope_theta", lambda _: 1e8),
    Derivation("voxtral_realtime", "text_config.rope_theta", lambda _: 1e6),
    Derivation(_WITH_ROPE, "rope_theta", lambda _: 1e4),
    Derivation(_MODERNBERT, f"rope_parameters.{FULL}.rope_theta", lambda _: 1.6e5),
    Derivation("olmo3", f"rope_parameters.{FULL}.rope_theta", lambda _: 5e5),
    Derivation("olmo3", f"rope_parameters.{SLIDING}.rope_theta", lambda _: 5e5),
    Derivation(_GEMMA_3, f"rope_parameters.{FULL}.rope_theta", lambda _: 1e6),
    Derivation(f"{_GEMMA_3} {_MODERNBERT}", f"rope_parameters.{SLIDING}.rope_theta", lambda _: 1e4),
    Derivation(
        "gpt_neox_japanese nemotron3_5_transcribe_asr_audio nemotron3_diarization_audio param2moe phi3 phi4_multimodal "
        "sarvam_moe",
        "partial_rotary_factor",
        lambda _: 1.0,
    ),
    Derivation(
        "bamba dots3_note_audio_encoder glm glm4 glm4_moe glm4v_moe_text glmasr_encoder nemotron persimmon phi "
        "recurrent_gemma",
        "partial_rotary_factor",
        lambda _: 0.5,
    ),
    Derivation("deepseek_v4", "partial_rotary_factor", lambda _: UNSET),  # it follows other keys
    Derivation(f"gpt_neox stablelm {_QWEN_NEXT}", "partial_rotary_factor", lambda _: 0.25),
    Derivation(_ANY, "rope_scaling.original_max_position_embeddings", lambda c: c("max_position_embeddings")),
)

# Keys that a class reads only to derive another, or never. They differ only if that other key does.
_ONLY_FOR = {
    ("t5 umt5 longt5 pop2piano", TIED): SCALES_DECODER,
    ("mt5 udop", TIED): None,
    ("gemma3_text cohere2", "sliding_window_pattern"): "layer_types",
    ("gemma3_text cohere2", "_sliding_window_pattern"): "layer_types",
    (_QWEN_NEXT, "full_attention_interval"): "layer_types",
    ("lfm2", "full_attn_idxs"): "layer_types",
    ("timm_backbone", "out_features"): "out_indices",
    ("timm_wrapper", "label_names"): None,
    ("idefics3 smolvlm", "pad_token_id"): None,
    ("idefics3 smolvlm", "_pad_token_id"): None,
    ("mpt dbrx", "attn_config.is_encoder_decoder"): None,
    ("dbrx", "ffn_config.is_encoder_decoder"): None,
    (_ANY, "use_pretrained_backbone"): None,
}
# transformers 5 drops these as it loads a config, unless the class declares them.
_DROPPED = ("temperature", "top_k", "epsilon_cutoff", "eta_cutoff", "encoder_repetition_penalty", "use_timm_backbone")


def as_loaded(config: HfConfig) -> HfConfig:
    """The config with each value where transformers 5 holds it, and in one spelling."""
    return HfConfig(with_one_rope(_rearranged(config)))


def _rearranged(config: HfConfig) -> HfConfig:
    if config.has_custom_code:
        return config
    if config.model_type == "lfm2-vl":  # as transformers 4 spelled it
        config |= {"model_type": "lfm2_vl"}
    if _is_among(config, _WITH_OWN_ROPE) and not (config.get("rope_scaling") or config.get("rope_parameters")):
        config |= {"rope_scaling": OWN_ROPE}
    if config.model_type in _ONCE_FLAT:
        config = _with_text_config(config)
    if config.model_type in _DETR and not config.get("backbone_config"):
        config = _with_backbone_config(config)
    for key, nested in config.nested().items():
        config |= {key: _rearranged(_with_model_type(nested, key, config.model_type))}
    for key in ("layer_types", "layers_block_type"):
        if isinstance(types := config.get(key), list):
            config |= {key: [_OLD_LAYER_TYPES.get(str(each), each) for each in types]}
    return config


def _with_text_config(config: HfConfig) -> HfConfig:
    """With the language model's keys only in its own config. Some releases saved them in both places."""
    own = _declared(config.model_type)
    keys = [key for key in (*_declared(f"{config.model_type}_text"), *_ROPE_KEYS) if key in config]
    text = config.text or {key: config[key] for key in keys if key != "architectures"}
    return config.without(*(key for key in keys if key not in own)) | {TEXT_CONFIG: text}


def _with_backbone_config(config: HfConfig) -> HfConfig:
    """With the config of the timm model that `backbone` names. Other kinds of backbone stay as they are."""
    settings = config.get("backbone_kwargs")
    if settings or config.get("use_timm_backbone") is False:
        return config
    backbone = {
        "model_type": "timm_backbone",
        "backbone": config.get("backbone") or "resnet50",
        "num_channels": config.get("num_channels", 3),
        "out_indices": [1, 2, 3, 4],
        "output_stride": 16 if config.get("dilation") else None,
    }
    return config.without("backbone") | {"backbone_config": backbone}


def _with_model_type(nested: HfConfig, key: str, outer: str | None) -> HfConfig:
    """A part that names no model type of its own has the one that is named after it, as `qwen2_vl_vision` is."""
    known, stem = catalogue.index().model_types.values(), f"{outer}_{key.removesuffix('_config')}"
    if nested.model_type in known and nested.model_type != outer:
        return nested
    return next((nested | {"model_type": name} for name in (stem, f"{stem}_model") if name in known), nested)


def is_unread(config: HfConfig, key: str) -> bool:
    """Whether the class computes without this dotted key."""
    return any(
        _serves(part, own) is None or (own in _DROPPED and own not in _declared(part.model_type))
        for _, part, own in _enclosing(config, key)
    )


def deciding_key(config: HfConfig, key: str) -> str:
    """The dotted key that the class derives from this one, if it has no other use for it. Otherwise the key itself."""
    return next((path + (_serves(part, own) or own) for path, part, own in _enclosing(config, key)), key)


def value_of(config: HfConfig, key: str) -> Any:
    """The value that the class holds for a dotted key: stated, derived or its default. UNSET if that is not known."""
    stated = dict(flattened(config)).get(key, UNSET)
    value = config.default(key) if stated is UNSET else stated
    for path, part, own in reversed(_enclosing(config, key)):  # a class may give its parts other defaults
        row = next((row for row in DERIVATIONS if row.key == own and _is_among(part, row.model_types)), None)
        if row and (row.always or value in (UNSET, None)):
            with suppress(TypeError, ValueError, AttributeError, ArithmeticError, LookupError):  # it follows odd values
                return row.value(partial(_operand, config, path, {own: value}))
    return value


def given_to_text(config: HfConfig) -> dict[str, Any]:
    """The values of its language model's config for which a multimodal class has defaults of its own."""
    start, loaded = f"{TEXT_CONFIG}.", as_loaded(config)
    keys = (row.key for row in DERIVATIONS if row.key.startswith(start) and _is_among(config, row.model_types))
    return {key.removeprefix(start): value_of(loaded, key) for key in keys}


def _operand(config: HfConfig, path: str, known: Mapping[str, Any], key: str) -> Any:
    value = known[key] if key in known else value_of(config, path + key)
    return None if value is UNSET else value


def _enclosing(config: HfConfig, key: str) -> list[tuple[str, HfConfig, str]]:
    """transformers' configs that a dotted key is in, innermost first, with the key's parts before and inside each."""
    parts = [] if config.has_custom_code else reversed(list(config.walk()))
    return [(at, part, key.removeprefix(at)) for at, part in parts if key.startswith(at) and _declared(part.model_type)]


def _declared(model_type: str | None) -> Collection[str]:
    """The keys of a model type's config class. There are none if the catalogue lacks it."""
    return catalogue.omitted({"model_type": model_type})


def _serves(part: HfConfig, key: str) -> str | None:
    return next((other for (types, own), other in _ONLY_FOR.items() if own == key and _is_among(part, types)), key)


def _is_among(config: HfConfig, model_types: str) -> bool:
    if model_types == _WITH_ROPE:
        return _WITH_ROPE in _declared(config.model_type)
    return model_types == _ANY or config.model_type in model_types.split()
