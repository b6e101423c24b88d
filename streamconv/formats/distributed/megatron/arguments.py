"""Translate Megatron's recorded arguments into Hugging Face's config keys."""

import re
from collections.abc import Mapping
from typing import Any

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.config import PLACEHOLDER
from streamconv.core.names import is_matched
from streamconv.core.rope_spec import linear_scaling, llama3_scaling
from streamconv.formats.distributed.megatron.unsupported_args import (
    CHECKED_ARGS,
    LINEAR_FACTOR,
    has_linear_scaling,
    has_window,
    unsupported_args,
)
from streamconv.formats.torch.objects import attributes
from streamconv.formats.torch.pickled_configs import saved_settings
from streamconv.options import Options
from streamconv.support import limits
from streamconv.support.text import set_arguments

ORIGIN = "`args` in the checkpoint"
# Hugging Face's key, and the argument that gives it as it is. Where releases differ, the newest spelling is first.
_SAME = {
    "num_hidden_layers": ("num_layers",),
    "hidden_size": ("hidden_size",),
    "num_attention_heads": ("num_attention_heads",),
    "head_dim": ("kv_channels",),
    "intermediate_size": ("ffn_hidden_size",),
    "max_position_embeddings": ("max_position_embeddings",),
    "rms_norm_eps": ("layernorm_epsilon", "norm_epsilon"),
    "rope_theta": ("rotary_base",),
    "rotary_interleaved": ("rotary_interleaved",),
}
# What Megatron computed with before it had these arguments.
_BEFORE = {"rms_norm_eps": 1e-5, "rope_theta": 10000.0, "rotary_interleaved": False}
LLAMA3_BANDS = "llama3_bands"  # no argument of Megatron's: the low and high factors and the length, if not the usual
_ALSO_READ = ("window_size", "use_rope_scaling", "rope_scaling_factor", "qk_layernorm", "moe_router_pre_softmax")
_NORMS_MINUS_ONE = ("layernorm_zero_centered_gamma", "apply_layernorm_1p")  # from 0.16, and before
# Their words suggest arithmetic. They choose only how it is done, or belong to a variant that is refused by its switch.
_HARMLESS = re.compile(
    r"(csa|dino|dsa|gdn|gdp|linear|logits_load|mhc|mtp|mup|retriever|retro|wide_residual|yarn)_.*"
    r"|moe_(shortcut|shared_expert|routing_trace|input_jitter)_.*"
    r"|qk_clip.*|qk_.*_dim|mscale.*|rope_type|rotary_scaling_factor|original_max_position_embeddings"
    r"|attention_latent_norm_epsilon|add_position_embedding|use_rotary_position_embeddings|embedding_min_norm"
    r"|apply_query_key_layer_scaling|apply_wd_to_qk_layernorm|(no_)?persist_layer_norm"
    r"|use_te_activation_func|openai_gelu|use_grouped_gemm_.*"
    r"|router_.*"  # of slime's load balancer; the experts' router has moe_router_
)
_FACTOR, _USUAL_FACTOR = "rope_scaling.factor", 8.0
FACTORS_USED_SINCE = 3.1  # the first checkpoint_version whose pretrain_gpt.py surely passes RoPE's factors to the model


def recorded_arguments(state: Any) -> dict[str, Any]:
    """Return the `args` in the dict that Megatron saved. They are empty if another library drove the training."""
    saved = saved_settings({"args": attributes(state).get("args")}).configs
    if not saved or "num_layers" not in saved[0].values:
        return {}
    version = attributes(state).get("checkpoint_version")
    args = saved[0].values
    if args.get("num_experts") == [1]:  # which is a dense model in Megatron-DeepSpeed
        args = args | {"num_experts": None}
    return args | {"checkpoint_version": version if isinstance(version, int | float) else 0}


def as_config(args: Mapping[str, Any], origin: str, options: Options) -> ConfigSource:
    """Return the config that the arguments describe. Those that it cannot express are listed as unread."""
    model_type = _model_type(args, options)
    values: dict[str, Any] = {"model_type": model_type, "hidden_act": "silu"}
    origins = {}
    for key, spellings in _SAME.items():
        if spelling := next((spelling for spelling in spellings if args.get(spelling) is not None), None):
            values[key] = args[spelling]
            origins[key] = origin if spelling == key else f"{origin}, {spelling}"
    unrecorded = {key: value for key, value in _BEFORE.items() if key not in values}
    origins |= dict.fromkeys(unrecorded, "the default of Megatron")

    values |= unrecorded | _attention(args, model_type) | _experts(args, model_type)
    values["tie_word_embeddings"] = not args.get("untie_embeddings_and_output_weights")
    values["layernorm_zero_centered_gamma"] = any(args.get(spelling) for spelling in _NORMS_MINUS_ONE)
    if size := _true_vocabulary(args):
        values["vocab_size"] = size
    scaling, doubts = _rope_scaling(args, options)
    if args.get("position_embedding_type", "rope") == "rope":  # another is refused by name, and not for disagreeing
        values["rope_scaling"] = scaling
    values["args"] = _others(args)
    return ConfigSource(
        origin,
        values,
        origins,
        assumed=frozenset(unrecorded),
        unread=unsupported_args(args) | doubts,
        answers=dict.fromkeys(doubts, set_arguments({_FACTOR: PLACEHOLDER})),
        binding=True,
        appended_tokens=_appended_tokens(args),
    )


def _model_type(args: Mapping[str, Any], options: Options) -> str:
    if args.get("num_experts"):
        return "qwen3_moe" if args.get("qk_layernorm") else "mixtral"
    if args.get("qk_layernorm"):
        return "qwen3"
    if args.get("add_qkv_bias") and not args.get("add_bias_linear"):
        return "qwen2"
    return "mistral" if has_window(args) or options.set.get("sliding_window") else "llama"


def _attention(args: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    heads = "num_query_groups" if args.get("group_query_attention") else "num_attention_heads"
    values = {"num_key_value_heads": args.get(heads)}
    if model_type in ("llama", "qwen3", "qwen3_moe"):
        values["attention_bias"] = bool(args.get("add_bias_linear") or args.get("add_qkv_bias"))
    if model_type == "llama":
        values["mlp_bias"] = bool(args.get("add_bias_linear"))
    match args.get("window_size"):
        case [int(behind), 0] if behind >= 0:
            values["sliding_window"] = behind + 1  # Hugging Face counts the current token too
            if model_type.startswith("qwen"):
                values |= {"use_sliding_window": True, "max_window_layers": 0}
        case _:
            values["sliding_window"] = None
    return values


def _experts(args: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    if not args.get("num_experts"):
        return {}
    width = args.get("moe_ffn_hidden_size") or args.get("ffn_hidden_size")
    values = {"num_experts": args["num_experts"], "num_experts_per_tok": args.get("moe_router_topk")}
    if model_type == "mixtral":
        return values | {"intermediate_size": width}
    return values | {
        "moe_intermediate_size": width,
        "norm_topk_prob": not args.get("moe_router_pre_softmax"),
        "mlp_only_layers": _dense_layers(args),
    }


def _dense_layers(args: Mapping[str, Any]) -> list[int]:
    match args.get("moe_layer_freq"), args.get("num_layers"):
        case list(has_experts), _:
            return [layer for layer, flag in enumerate(has_experts) if not flag]
        case int(step), int(layers) if step > 1:
            return [layer for layer in range(min(layers, limits.LAYERS)) if layer % step]
    return []


def _true_vocabulary(args: Mapping[str, Any]) -> int | None:
    """The size without padding, if the arguments tell it. A tokenizer that is read from a file ignores vocab_size."""
    size, tokenizer = args.get("vocab_size"), args.get("tokenizer_type")
    if not isinstance(size, int) or args.get("vocab_extra_ids"):
        return None
    if tokenizer == "NullTokenizer" and "null_tokenizer_eod_id" not in args:
        # Up to 0.17 its end-of-document id came after the others. A script may have had no room for that.
        padded = args.get("padded_vocab_size")
        return size if padded == size else size + 1
    return size if tokenizer in (None, "NullTokenizer", "TikTokenizer") else None


def _appended_tokens(args: Mapping[str, Any]) -> tuple[str, ...]:
    """Those of the older SentencePieceTokenizer. The newer one appends none, and is known by its arguments."""
    has_the_newer = "tokenizer_metadata" in args or "tokenizer_sentencepiece_legacy" in args
    if args.get("tokenizer_type") != "SentencePieceTokenizer" or not args.get("legacy_tokenizer", not has_the_newer):
        return ()
    extra = args.get("vocab_extra_ids")
    sentinels = range(min(extra, limits.TENSORS) if isinstance(extra, int) else 0)
    return "<CLS>", "<SEP>", "<EOD>", "<MASK>", "<PAD>", "<BOS>", "<EOS>", *(f"<extra_id_{n}>" for n in sentinels)


def _rope_scaling(args: Mapping[str, Any], options: Options) -> tuple[dict[str, Any] | None, dict[str, str]]:
    """The table, and its factor if that is in doubt: an older pretrain_gpt.py records it and does not use it."""
    if args.get("use_rope_scaling"):
        key, unused, table = "rope_scaling_factor", _USUAL_FACTOR, llama3_scaling(1, *args.get(LLAMA3_BANDS, ()))
    elif has_linear_scaling(args):
        key, unused, table = LINEAR_FACTOR, 1.0, linear_scaling(1)
    else:
        return None, {}
    factor = args.get(key) or unused
    is_used = args["checkpoint_version"] >= FACTORS_USED_SINCE
    if not is_used and is_matched(key, options.ignore_key):
        factor = unused
    if is_used or factor == unused or not options.set.keys().isdisjoint(("rope_scaling", _FACTOR)):
        return table | {"factor": factor}, {}
    doubt = f"{factor}, which forks use, but the pretrain_gpt.py of this release may ignore, training with {unused:g}"
    return table | {"factor": factor}, {key: doubt}


def _others(args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are set and that we do not know, such as a fork's. Their names are checked later."""
    known = {*CHECKED_ARGS, *_ALSO_READ, *_NORMS_MINUS_ONE}
    known.update(spelling for spellings in _SAME.values() for spelling in spellings)
    return {key: value for key, value in args.items() if value and key not in known and not _HARMLESS.fullmatch(key)}
