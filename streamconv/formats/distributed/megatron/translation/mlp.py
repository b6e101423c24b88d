"""The MLP's activation, and experts: their routers, their shared MLP, and the layers that have them."""

from streamconv.formats.distributed.megatron.translation.base import Translation
from streamconv.formats.distributed.megatron.translation.layers import layers_argument

SCORE_FUNCTION, SHARED_WIDTH = "moe_router_score_function", "moe_shared_expert_intermediate_size"
_TOP_K, _GROUPS, _CHOSEN_GROUPS = "moe_router_topk", "moe_router_num_groups", "moe_router_group_topk"
_PRE_SOFTMAX, _SCALE = "moe_router_pre_softmax", "moe_router_topk_scaling_factor"
_BIAS, _SHARED_GATE = "moe_router_enable_expert_bias", "moe_shared_expert_gate"
_UNUSED_ROUTER = dict.fromkeys(("num_experts_per_tok", "n_group", "topk_group", "routed_scaling_factor"), 1)
_UNUSED_ROUTER["norm_topk_prob"] = True
_BALANCING, _BALANCING_LOSSES = (
    "moe_router_load_balancing_type",
    ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
)


def require_gate(translation: Translation, kind: str, *functions: str) -> None:
    """Require a gated MLP of this kind. A config names its function, where the command line has a flag."""
    for argument, values in (("gated_linear_unit", (True,)), ("activation_func", functions)):
        translation.require(argument, *values, but=f"the transformers class always uses {kind}")


def swiglu(translation: Translation) -> None:
    """A gate with SiLU."""
    translation.require("swiglu", True)
    require_gate(translation, "swiglu", "silu", "swish")
    translation.state("hidden_act", "silu", "swiglu")


def clamped_geglu(translation: Translation) -> None:
    """A clamped gate with the quick GELU, which multiplies one more than up."""
    translation.require("quick_geglu", True)
    require_gate(translation, "quick_geglu", "quick_gelu")
    if translation.take("glu_linear_offset") != 1:
        translation.refuse("glu_linear_offset", "the transformers class always uses an offset of 1")
    if not translation.take("activation_func_clamp_value"):
        translation.refuse("activation_func_clamp_value", "the transformers class always clamps the activation")
    translation.copy(swiglu_limit="activation_func_clamp_value")
    translation.state("swiglu_alpha", 1.702, "quick_geglu")


def dense_mlp(translation: Translation) -> None:
    """The MLP of the layers that have no experts, if there are any."""
    if not all(layer.has_experts for layer in translation.layers):
        translation.copy(intermediate_size="ffn_hidden_size")


def _experts(translation: Translation, count_key: str, width_key: str) -> None:
    width = "moe_ffn_hidden_size" if translation.args.get("moe_ffn_hidden_size") else "ffn_hidden_size"
    translation.copy(**{count_key: "num_experts", width_key: width}, num_experts_per_tok=_TOP_K)
    balancing = translation.take(_BALANCING, "none")
    if any(kind not in _BALANCING_LOSSES for kind in (balancing if isinstance(balancing, list) else [balancing])):
        translation.refuse(_BALANCING, "this kind of load balancing changes which experts are chosen")


def _softmax_router(translation: Translation) -> None:
    """The softmax is stated, so that no config of a class with a sigmoid is taken for this one."""
    translation.require(SCORE_FUNCTION, "softmax", but="the transformers class scores experts with a softmax")
    translation.state("scoring_func", "softmax", SCORE_FUNCTION)


def _dense_layers(translation: Translation) -> list[int]:
    return [number for number, layer in enumerate(translation.layers) if not layer.has_experts]


def experts_in_every_layer(translation: Translation) -> None:
    """Mixtral's experts, of which a softmax weighs only those that were chosen."""
    _experts(translation, "num_local_experts", "intermediate_size")
    _softmax_router(translation)
    translation.require(
        _PRE_SOFTMAX, None, False, but="the transformers class always renormalizes the weights of the chosen experts"
    )
    if _dense_layers(translation):
        translation.refuse(
            layers_argument(translation, "moe_layer_freq"), "the transformers class has experts in every layer"
        )


def softmax_experts(translation: Translation) -> None:
    """Qwen's experts, with a softmax before or after the choice, in any of the layers."""
    _experts(translation, "num_experts", "moe_intermediate_size")
    _softmax_router(translation)
    translation.state("norm_topk_prob", not translation.take(_PRE_SOFTMAX), _PRE_SOFTMAX)
    translation.state("mlp_only_layers", _dense_layers(translation), layers_argument(translation, "moe_layer_freq"))


def gated_shared_expert(translation: Translation) -> None:
    """A shared MLP, whose output a sigmoid weighs."""
    if not translation.take(SHARED_WIDTH):
        translation.refuse(SHARED_WIDTH, "the transformers class always has a shared expert")
    translation.require(_SHARED_GATE, True, but="the transformers class always gates its shared expert")
    translation.copy(shared_expert_intermediate_size=SHARED_WIDTH)


def sigmoid_experts(translation: Translation) -> None:
    """DeepSeek's experts, after some dense layers: sigmoid scores, a selection bias, groups, and a shared MLP."""
    dense, argument = _dense_layers(translation), layers_argument(translation, "moe_layer_freq")
    if dense != list(range(len(dense))):
        translation.refuse(argument, "the transformers class needs all dense layers to come before the expert layers")
    translation.state("first_k_dense_replace", len(dense), argument)
    if len(dense) == len(translation.layers):
        for key, value in _UNUSED_ROUTER.items():
            translation.assume(key, value)
        return

    _experts(translation, "n_routed_experts", "moe_intermediate_size")
    translation.require(SCORE_FUNCTION, "sigmoid", but="the transformers class scores experts with a sigmoid")
    translation.ignore(_PRE_SOFTMAX)  # a sigmoid's scores are rescaled in any case, unless there is only one
    translation.state("norm_topk_prob", translation.number(_TOP_K, 2) > 1, _TOP_K)
    translation.state("routed_scaling_factor", float(translation.number(_SCALE, 1) or 1), _SCALE)
    translation.state(_BIAS, bool(translation.take(_BIAS)), _BIAS)
    _groups(translation)

    width = translation.number(translation.sources.get("moe_intermediate_size", "ffn_hidden_size"), 1) or 1
    shared, rest = divmod(translation.number(SHARED_WIDTH, 0), width)
    if rest:
        translation.refuse(
            SHARED_WIDTH, f"the transformers class needs a multiple of one expert's width, which is {width}"
        )
    translation.require(_SHARED_GATE, None, False, but="the transformers class does not gate its shared expert")
    translation.state("n_shared_experts", int(shared), SHARED_WIDTH)


def _groups(translation: Translation) -> None:
    """Megatron ranks a group by the sum of its best k // topk_group scores, and transformers by its best two."""
    groups, chosen = translation.number(_GROUPS, 1), translation.number(_CHOSEN_GROUPS, 0)
    if 0 < chosen < groups:
        if (best := translation.number(_TOP_K, 2) // chosen) != 2:
            but = (
                f"with this {_TOP_K}, Megatron scores a group by its best {best} experts, "
                "and transformers always by its best 2"
            )
            translation.refuse(_CHOSEN_GROUPS, but)
    elif chosen != groups or translation.number("num_experts", 0) < 2 * groups:
        groups = chosen = 1
    translation.state("n_group", groups, _GROUPS)
    translation.state("topk_group", chosen, _CHOSEN_GROUPS)
