"""What DeepSeek-V3 and GLM-4.5 share: sigmoid routing in groups, shared experts, and multi-token prediction layers."""

from streamconv.architectures import moe, mtp
from streamconv.architectures.base import Completion, Count, Field, Index, LayerList, Positive, WeightSpec
from streamconv.architectures.key_words import Traits
from streamconv.architectures.sizes import derive
from streamconv.core.config import Config
from streamconv.core.notes import Conflict

EXPERTS, SHARED_EXPERTS, DENSE = "n_routed_experts", "n_shared_experts", "first_k_dense_replace"
GROUPS, CHOSEN_GROUPS, SCALE = "n_group", "topk_group", "routed_scaling_factor"
MTP_LAYERS = "num_nextn_predict_layers"
SELECTION_BIAS = "model.layers.{i}.mlp.gate.e_score_correction_bias"
SHARED_WIDTH = "shared_experts_width"

WEIGHTS = {
    **moe.sparse_layers(EXPERTS, DENSE),
    SELECTION_BIAS: WeightSpec((EXPERTS,), not_in=DENSE, float32=True),
    **moe.gated_mlp("mlp.shared_experts", SHARED_WIDTH, not_in=DENSE),
    **mtp.weights_in_layers(MTP_LAYERS),
}
SYNONYMS = {"num_experts": EXPERTS, "num_local_experts": EXPERTS, "num_mtp_layers": MTP_LAYERS}
TRAITS = Traits(
    {
        moe.SCORE_FUNCTION_KEYS: ("sigmoid",),
        r"^topk_method$": ("noauxtc",),
        r"^moe_layer_freq$": (1,),
        r"(^|_)(score_before_experts|probs_on_input|sinkhorn)$": (False,),
    },
    words=("sigmoid",),
    parts=("experts", "multi-token prediction"),
)


def _other_groups(_: Config) -> list[dict[str, int]]:
    """The two keys change together, since fixing only one of them routes no better."""
    common = ((1, 1), (8, 4), (8, 3), (8, 2), (4, 2), (4, 1), (2, 1), (16, 4))
    return [{GROUPS: groups, CHOSEN_GROUPS: chosen} for groups, chosen in common]


def fields(*, groups: int, chosen_groups: int, scale: float) -> dict[str, Field]:
    """Return the keys of the experts and the router, with these defaults in config.json."""
    return {
        EXPERTS: Field(Count),
        moe.EXPERTS_MLP: Field(Count),
        SHARED_EXPERTS: Field(Index, transformers=1),
        DENSE: Field(Index, layers=LayerList(lambda count, _: range(count), lambda numbers, _: len(numbers))),
        moe.TOP_K: moe.top_k_field(8),
        GROUPS: Field(Count, transformers=groups, computes=True, fine_alternatives=_other_groups),
        CHOSEN_GROUPS: Field(Count, transformers=chosen_groups, computes=True),
        "norm_topk_prob": Field(bool, transformers=True, computes=True, alternatives=(True, False)),
        SCALE: Field(Positive, transformers=scale, computes=True, alternatives=(1.0, 2.5, 2.827)),
        MTP_LAYERS: mtp.COUNT,
    }


def with_routing(complete: Completion) -> Completion:
    """Wrap `complete`, so that it also counts the shared experts and checks the groups."""

    def completed(config: Config) -> tuple[Config, list[Conflict]]:
        config, problems = complete(moe.with_unused_widths(config))
        shared = config.get(SHARED_WIDTH) or 0
        if shared % config[moe.EXPERTS_MLP]:
            text = f"the shared expert's width, {shared}, is not a multiple of {config.describe(moe.EXPERTS_MLP)}"
            return config, [*problems, Conflict("tensors", text)]
        if SHARED_WIDTH in config or SHARED_EXPERTS not in config:
            config = derive(config, problems, SHARED_EXPERTS, shared // config[moe.EXPERTS_MLP])
        return config, problems + _group_problems(config)

    return moe.with_top_k_check(completed, EXPERTS)


def _group_problems(config: Config) -> list[Conflict]:
    if not all(key in config for key in (GROUPS, CHOSEN_GROUPS, moe.TOP_K)):
        return []
    size, uneven = divmod(config[EXPERTS], config[GROUPS])
    if uneven or (size < 2 and SHARED_WIDTH in config):  # a group is ranked by its best two
        text = f"{config.describe(GROUPS)} does not divide {config.describe(EXPERTS)} into groups of two or more"
        return [config.conflict(text, GROUPS)]
    if config[CHOSEN_GROUPS] > config[GROUPS]:
        return [
            config.conflict(f"{config.describe(CHOSEN_GROUPS)} is more than {config.describe(GROUPS)}", CHOSEN_GROUPS)
        ]
    return []
