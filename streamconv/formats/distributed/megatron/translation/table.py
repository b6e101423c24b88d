"""The architectures that Megatron's arguments can describe, and the parts that each is made of."""

import re
from collections.abc import Callable
from typing import NamedTuple

from streamconv.core.layer_types import WINDOW
from streamconv.formats.distributed.megatron.translation import attention, gemma, layers, mlp, positions
from streamconv.formats.distributed.megatron.translation.base import Part, Translation

PROVIDER = "_target_"  # in Megatron-Bridge's settings, the class that they are of
_QWEN3_5 = re.compile(r"qwen3[._]?5", re.IGNORECASE)


class Recognised(NamedTuple):
    """An architecture, by Hugging Face's model_type: the marks that the arguments must all have, and its parts."""

    model_type: str
    marks: tuple[Callable[[Translation], object], ...]
    parts: tuple[Part, ...]


def _has(argument: str, *values: str) -> Callable[[Translation], object]:
    return lambda translation: translation.args.get(argument) in values if values else translation.args.get(argument)


def _has_experts(translation: Translation) -> bool:
    return translation.has_experts


def _has_delta_nets(translation: Translation) -> bool:
    return any(layer.is_linear for layer in translation.layers) or attention.slimes_module(translation) is not None


def _names_qwen3_5(translation: Translation) -> bool:
    """Megatron's Qwen3-Next and Qwen3.5 are the same model, so only the code or the weights that it began with tell."""
    names = (translation.args.get(argument) for argument in (PROVIDER, "spec", "hf_model_id"))
    return translation.args.get(positions.KIND) == "mrope" or any(_QWEN3_5.search(str(name)) for name in names)


def _is_gpt_oss(translation: Translation) -> bool:
    marks = (_has("quick_geglu"), _has("activation_func", "quick_gelu"), _has("softmax_type", "learnable"))
    return any(mark(translation) for mark in marks)


def _has_only_qkv_biases(translation: Translation) -> bool:
    return bool(translation.args.get("add_qkv_bias") and not translation.args.get("add_bias_linear"))


def _has_a_window(translation: Translation) -> bool:
    return any(layer.slides for layer in translation.layers) or bool(translation.options.set.get(WINDOW))


_HEADS = (attention.heads, attention.usual_score_scale)
_LLAMA = (*_HEADS, positions.rope, positions.whole_rope, mlp.swiglu, mlp.dense_mlp, layers.without_mtp)
_QWEN3 = (*_LLAMA, attention.qk_norms, attention.qkv_bias)
_DEEPSEEK = (mlp.swiglu, mlp.dense_mlp, mlp.sigmoid_experts, layers.mtp_layers("num_nextn_predict_layers"))
_QWEN3_5_PARTS = (
    *(*_HEADS, attention.qk_norms, attention.qkv_bias, attention.delta_nets),
    *(positions.rope_or_mrope, positions.partial_rope, mlp.swiglu, mlp.dense_mlp),
    layers.mtp_layers("mtp_num_hidden_layers", most=1),  # all would share mtp.fc, of which Megatron has one for each
)
_QWEN3_NEXT = (*_QWEN3_5_PARTS, mlp.softmax_experts, mlp.gated_shared_expert)

# The first whose marks the arguments have is theirs. Whatever its parts do not read is then refused by name.
ARCHITECTURES = (
    Recognised(
        "gemma3_text",
        (_has(gemma.PATTERN),),
        (
            *(attention.heads, attention.qk_norms, attention.qkv_bias, mlp.dense_mlp, layers.without_mtp),
            *(gemma.score_scale, gemma.windows, gemma.two_ropes, gemma.tanh_geglu, gemma.post_norms),
        ),
    ),
    Recognised(
        "deepseek_v3",
        (_has("multi_latent_attention"),),
        (attention.latent_attention, attention.qk_norms, positions.latent_rope, *_DEEPSEEK),
    ),
    Recognised("qwen3_5_moe_text", (_has_delta_nets, _has_experts, _names_qwen3_5), _QWEN3_NEXT),
    Recognised("qwen3_next", (_has_delta_nets, _has_experts), _QWEN3_NEXT),
    Recognised("qwen3_5_text", (_has_delta_nets,), _QWEN3_5_PARTS),
    Recognised(
        "gpt_oss",
        (_has_experts, _is_gpt_oss),
        (
            *(*_HEADS, attention.all_biases, attention.sinks, attention.windows_by_layer),
            *(positions.rope, positions.stated_scaling),
            *(mlp.clamped_geglu, mlp.experts_in_every_layer, layers.without_mtp),
        ),
    ),
    Recognised(
        "glm4_moe",
        (_has_experts, _has(mlp.SCORE_FUNCTION, "sigmoid"), _has(mlp.SHARED_WIDTH)),
        (*_HEADS, attention.qkv_bias, attention.optional_qk_norms, positions.rope, positions.partial_rope, *_DEEPSEEK),
    ),
    Recognised(
        "qwen3_moe", (_has_experts, _has("qk_layernorm")), (*_QWEN3, attention.qwens_window, mlp.softmax_experts)
    ),
    Recognised("mixtral", (_has_experts,), (*_LLAMA, attention.one_window, mlp.experts_in_every_layer)),
    Recognised("qwen3", (_has("qk_layernorm"),), (*_QWEN3, attention.qwens_windows)),
    Recognised("qwen2", (_has_only_qkv_biases,), (*_LLAMA, attention.fixed_qkv_bias, attention.qwens_windows)),
    Recognised("mistral", (_has_a_window,), (*_LLAMA, attention.one_window)),
    Recognised("llama", (), (*_LLAMA, attention.one_window, attention.any_biases)),
)


def architecture_of(translation: Translation, model_type: str | None) -> Recognised:
    """Return that architecture, or else the one that the arguments are nearest to. Their layers must have been read."""
    if model_type:
        return next(entry for entry in ARCHITECTURES if entry.model_type == model_type)
    return next(entry for entry in ARCHITECTURES if all(mark(translation) for mark in entry.marks))
