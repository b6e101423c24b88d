"""The settings from which a class is first built: its defaults, with what they leave open filled in."""

import contextlib
from collections.abc import Iterator

from transformers import PretrainedConfig

from .building import Settings, flatten, nest, nested_configs

_BERT_PAIR = {"decoder.model_type": "bert", "decoder.is_decoder": True, "decoder.add_cross_attention": True}
_MUSICGEN = {"text_encoder.model_type": "t5", "audio_encoder.model_type": "encodec", "decoder.num_codebooks": 4}
_RESNET = {"backbone_config.model_type": "resnet", "backbone_config.out_indices": [1, 2, 3, 4]}
_ROPE_BY_LAYER = {kind: {"rope_type": "default", "rope_theta": 1e4} for kind in ("full_attention", "sliding_attention")}
_SHARED_KV = {"num_hidden_layers": 8, "num_kv_shared_layers": 1}
_IDLE_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
_DISENTANGLED = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
_DENSE_THEN_SPARSE = {"num_hidden_layers": 4, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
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


def starting_points(config_class: type[PretrainedConfig]) -> Iterator[Settings]:
    """Settings to try in turn, until one builds."""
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
    """The settings, with what a config chose for those inside it: giving one nested key would discard the rest."""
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
