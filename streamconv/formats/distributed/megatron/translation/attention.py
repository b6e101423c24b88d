"""The kinds of attention: ordinary heads, latent attention and the delta net, with their biases, norms and windows."""

from math import isclose

from streamconv.core.config import LATENT_EPSILON, NEARLY_LATENT_EPSILON
from streamconv.core.layer_types import FULL, LINEAR, SLIDING, WINDOW
from streamconv.core.notes import Note
from streamconv.formats.distributed.megatron.translation.base import Translation
from streamconv.formats.distributed.megatron.translation.layers import layers_argument

_EPSILON = "rms_norm_eps"
DELTA_NET_SIZES = [
    f"linear_{size}"
    for size in ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim", "conv_kernel_dim")
]
# slime and its fork put Hugging Face's delta nets into Megatron's layers, as its config.json has them.
_SLIMES_MODULES = [
    f"{package}_plugins.models.{module}"
    for package in ("slime", "miles")
    for module in ("qwen3_next", "qwen3_5", "qwen3_5_vl")
]


def heads(translation: Translation) -> None:
    """Ordinary heads, whose keys and values may be shared."""
    translation.copy(head_dim="kv_channels")
    if translation.take("group_query_attention"):
        translation.copy(num_key_value_heads="num_query_groups")
    elif "group_query_attention" in translation.args:
        translation.copy(num_key_value_heads="num_attention_heads")


def usual_score_scale(translation: Translation) -> None:
    """Scores that are divided by the root of a head's size."""
    _require_scale(translation, translation.number("kv_channels", 0))


def _require_scale(translation: Translation, head_size: float) -> None:
    scale = translation.number("softmax_scale", 0)
    if scale and not isclose(scale * scale * head_size, 1, rel_tol=1e-6):
        translation.refuse(
            "softmax_scale",
            "the transformers class always divides attention scores by the square root of the head size",
        )


def qkv_bias(translation: Translation) -> None:
    """Biases on q, k and v, if the arguments have them."""
    translation.state("attention_bias", bool(translation.take("add_qkv_bias")), "add_qkv_bias")


def fixed_qkv_bias(translation: Translation) -> None:
    """Biases on q, k and v, which the class always has."""
    translation.require("add_qkv_bias", True)


def any_biases(translation: Translation) -> None:
    """Biases on q, k and v, or on every linear layer."""
    everywhere = bool(translation.take("add_bias_linear"))
    translation.state("attention_bias", bool(translation.take("add_qkv_bias")) or everywhere, "add_bias_linear")
    translation.state("mlp_bias", everywhere, "add_bias_linear")


def all_biases(translation: Translation) -> None:
    """Biases on every linear layer."""
    translation.require(
        "add_bias_linear", True, but="the transformers class always has biases in its router and its experts"
    )
    translation.state("attention_bias", True, "add_qkv_bias")


def qk_norms(translation: Translation) -> None:
    """Norms of q and k, which the class always has."""
    translation.require("qk_layernorm", True, but="the transformers class always has query and key norms")


def optional_qk_norms(translation: Translation) -> None:
    """Norms of q and k, if the arguments have them."""
    translation.state("use_qk_norm", bool(translation.take("qk_layernorm")), "qk_layernorm")


def sinks(translation: Translation) -> None:
    """A learned logit in each head's softmax."""
    translation.require(
        "softmax_type", "learnable", but="the transformers class always has a learned attention sink for each head"
    )


def _window(translation: Translation) -> int | None:
    """The window of the layers that have one. Hugging Face counts the current token too."""
    match translation.take("window_size"):
        case [int(behind), 0] if behind >= -1:
            return behind + 1 if any(layer.slides for layer in translation.layers) else None
        case None:
            return None
    translation.refuse("window_size", "only a window of the form [past tokens, 0] is supported")
    return None


def one_window(translation: Translation) -> None:
    """The same window in every layer, or in none."""
    translation.state(WINDOW, _window(translation), "window_size")
    if len({layer.slides for layer in translation.layers}) > 1:
        translation.refuse(
            "window_attn_skip_freq", "the transformers class uses the same sliding window in every layer"
        )


def qwens_window(translation: Translation) -> None:
    """The same, with the switch that Qwen's configs have."""
    one_window(translation)
    if translation.values.get(WINDOW):
        translation.state("use_sliding_window", True, "window_size")
        translation.state("max_window_layers", 0, "window_size")


def qwens_windows(translation: Translation) -> None:
    """The same, or a window in some layers."""
    if len({layer.slides for layer in translation.layers}) < 2:
        qwens_window(translation)
        return
    windows_by_layer(translation)
    translation.state("use_sliding_window", True, "window_size")


def windows_by_layer(translation: Translation) -> None:
    """A window in some layers."""
    if window := _window(translation):
        translation.state(WINDOW, window, "window_size")
    translation.assume(WINDOW, 128)  # the class needs one, even if no layer has it
    translation.state("layer_types", [SLIDING if layer.slides else FULL for layer in translation.layers], "window_size")


def latent_attention(translation: Translation) -> None:
    """Latent attention, which never has biases on q, k or v."""
    translation.ignore("multi_latent_attention", "add_qkv_bias")
    translation.copy(
        num_key_value_heads="num_attention_heads",
        kv_lora_rank="kv_lora_rank",
        qk_nope_head_dim="qk_head_dim",
        qk_rope_head_dim="qk_pos_emb_head_dim",
        v_head_dim="v_head_dim",
    )
    translation.state("q_lora_rank", translation.take("q_lora_rank"), "q_lora_rank")
    _require_scale(translation, translation.number("qk_head_dim", 0) + translation.number("qk_pos_emb_head_dim", 0))
    if any(layer.is_linear for layer in translation.layers):
        argument = layers_argument(translation, "experimental_attention_variant")
        translation.refuse(argument, "no supported architecture has both latent attention and gated delta nets")

    argument = translation.sources.get(_EPSILON, "layernorm_epsilon")
    epsilon = translation.number(argument, NEARLY_LATENT_EPSILON if translation.is_whole else LATENT_EPSILON)
    fixed = f"transformers always uses {LATENT_EPSILON:g} in the two norms of latent attention"
    if epsilon > NEARLY_LATENT_EPSILON:
        translation.refuse(argument, fixed, ("--ignore-key", argument))
    elif epsilon != LATENT_EPSILON:
        translation.notes.append(Note("class", f"Megatron uses an epsilon of {epsilon:g} in every norm, but {fixed}."))


def slimes_module(translation: Translation) -> str | None:
    """Return the module of slime's that built the model's delta nets, if one did."""
    match translation.args.get("spec"):
        case [str(module), _] if module in _SLIMES_MODULES:
            return module
    return None


def delta_nets(translation: Translation) -> None:
    """Delta nets in some layers, and attention with an output gate in the others."""
    translation.require("attention_output_gate", True, but="the transformers class always gates the attention output")
    translation.ignore("use_gated_attention")  # slime's older word for it
    if slimes_module(translation):  # the tensors show which layers have them, and the arguments have only defaults
        translation.ignore("spec")
        return
    translation.copy(**{size: size for size in DELTA_NET_SIZES})
    types = [LINEAR if layer.is_linear else FULL for layer in translation.layers]
    translation.state("layer_types", types, layers_argument(translation, "linear_attention_freq"))
