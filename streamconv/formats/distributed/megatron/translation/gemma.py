"""The settings of Megatron-Bridge's Gemma 3, several of which mean something else than in Megatron-Core."""

from math import isclose

from streamconv.core.layer_types import FULL, SLIDING, WINDOW
from streamconv.core.notes import Note
from streamconv.core.rope_spec import linear_scaling
from streamconv.formats.distributed.megatron.translation.base import Translation
from streamconv.formats.distributed.megatron.translation.mlp import require_gate
from streamconv.formats.distributed.megatron.translation.positions import KIND, SCALING

PATTERN = "interleaved_attn_pattern"
# Its run_config.yaml has no version, so releases are told by settings that came or went at the same time as a change.
_ONLY_UP_TO_0_3, _ONLY_FROM_0_7 = "async_tensor_model_parallel_allreduce", "logit_dtype"
_POST_NORM_EPSILON = 1e-5


def tanh_geglu(translation: Translation) -> None:
    """A gate with the tanh GELU."""
    require_gate(
        translation, "a gated MLP with the tanh approximation of GELU", "fast_gelu", "openai_gelu", "gelu_pytorch_tanh"
    )
    translation.state("hidden_activation", "gelu_pytorch_tanh", "gated_linear_unit")


def post_norms(translation: Translation) -> None:
    """The norms after attention and the MLP, which the provider builds without the model's epsilon."""
    translation.state("final_logit_softcapping", None, PATTERN)
    argument = translation.sources.get("rms_norm_eps", "layernorm_epsilon")
    if (epsilon := translation.number(argument, _POST_NORM_EPSILON)) > _POST_NORM_EPSILON:
        fixed = f"the norms after attention and the MLP use {_POST_NORM_EPSILON:g}, and transformers has one epsilon"
        translation.refuse(argument, fixed, ("--ignore-key", argument))
    elif epsilon != _POST_NORM_EPSILON:
        text = (
            f"The norms after attention and the MLP will use an epsilon of {epsilon}, "
            "whereas Megatron-Bridge uses 1e-05."
        )
        translation.notes.append(Note("class", text))


def score_scale(translation: Translation) -> None:
    """Scores that are divided by the root of a whole number, which need not be a head's size."""
    scale = translation.number("softmax_scale", 0)
    scalar = max(scale, 1e-9) ** -2 if scale else translation.number("kv_channels", 1)
    if not isclose(scalar, round(scalar), rel_tol=1e-5):
        translation.refuse(
            "softmax_scale", "the transformers class divides attention scores by the square root of an integer"
        )
    translation.state("query_pre_attn_scalar", round(scalar), "softmax_scale")


def two_ropes(translation: Translation) -> None:
    """A plain RoPE for the sliding layers, and one with linear scaling for the others. Both rotate the whole head."""
    translation.require(KIND, "rope")
    translation.ignore("rotary_percent", "use_rope_scaling")
    match translation.take("rotary_base"):
        case [local, overall]:
            translation.state("rope_local_base_freq", local, "rotary_base")
            translation.state("rope_theta", overall, "rotary_base")
        case _:
            translation.refuse(
                "rotary_base",
                "two values are needed: the RoPE base of the sliding-window layers, then that of the other layers",
            )
    factor = translation.number("rope_scaling_factor", 1)
    translation.state(SCALING, None if factor == 1 else linear_scaling(factor), "rope_scaling_factor")


def windows(translation: Translation) -> None:
    """A window in the layers that the pattern names. Up to 0.3 it was one token longer than its setting."""
    window = translation.number("window_size", 0)
    translation.state(WINDOW, window + (_ONLY_UP_TO_0_3 in translation.args), "window_size")
    translation.require("window_attn_skip_freq", None)
    layers = range(len(translation.layers))
    match translation.take(PATTERN):
        case [int(local), int(full)] if local >= 0 and full >= 0 and local + full:
            types = [SLIDING if layer % (local + full) < local else FULL for layer in layers]
            if full != 1 and _ONLY_FROM_0_7 not in translation.args:
                translation.ask(
                    PATTERN,
                    "Megatron-Bridge up to 0.6 gave full attention only to the last layer of each period, "
                    "and the version is not recorded",
                    "layer_types",
                )
        case [str(), *_] as kinds:
            types = [SLIDING if kind == SLIDING else FULL for kind in kinds[: len(layers)]]
        case _:
            translation.refuse(PATTERN)
            return
    translation.state("layer_types", types, PATTERN)
