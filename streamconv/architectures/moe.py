"""What mixtures of experts share: a router, routed and shared experts that are each a gated MLP, and dense layers."""

from streamconv.architectures.base import Completion, Count, Field, FusedTensor, WeightSpec
from streamconv.architectures.key_words import Traits
from streamconv.architectures.llama import LLAMA
from streamconv.core.config import Basis, Config, Value
from streamconv.core.notes import Conflict

EXPERT = "e"  # the index of an expert in a weight's name
TOP_K, EXPERTS_MLP = "num_experts_per_tok", "moe_intermediate_size"
_WIDTH = "hidden_size"
# The family's names, which are Qwen3-MoE's. A layout that uses them serves Mixtral too.
ROUTER = "model.layers.{i}.mlp.gate.weight"
GATE, UP, DOWN = (f"model.layers.{{i}}.mlp.experts.{{e}}.{name}_proj.weight" for name in ("gate", "up", "down"))
# How transformers 5 holds them in memory, and so how any state dict has them. transformers 4 cannot load these.
FUSED = {
    "model.layers.{i}.mlp.experts.gate_up_proj": FusedTensor((GATE, UP)),
    "model.layers.{i}.mlp.experts.down_proj": FusedTensor((DOWN,)),
}
DENSE_MLP = {name: weight for name, weight in LLAMA.weights.items() if ".mlp." in name and not weight.when}

_NONE = (0, False)
SCORE_FUNCTION_KEYS = r"(^|_)(score|scoring|gating|routing|router)_(func|function|fn|act|activation)$"
SOFTMAX_TRAITS = Traits(
    {
        SCORE_FUNCTION_KEYS: ("softmax",),
        r"(^|_)(route|routed|router|topk)_(scale|scaling)(_factor)?$": (1,),
        r"^(n|num)_(expert_)?groups?(_per_tok)?$|(^|_)(topk_group|group_topk|limited_groups)$": (1,),
        r"(^|_)(score_before_experts|probs_on_input|expert_bias|sinkhorn)$": _NONE,
    },
    parts=("experts",),
)
TRAITS = SOFTMAX_TRAITS | Traits({r"(^|_)shared_experts?(_intermediate_size)?$": _NONE})  # where none is shared


def gated_mlp(module: str, width: str, *, not_in: str | None = None) -> dict[str, WeightSpec]:
    """Return the three matrices of the MLP with this name in a layer, whose inner dimension is `width`."""
    return {
        f"model.layers.{{i}}.{module}.gate_proj.weight": WeightSpec((width, _WIDTH), not_in=not_in, role="gate"),
        f"model.layers.{{i}}.{module}.up_proj.weight": WeightSpec((width, _WIDTH), not_in=not_in, role="up"),
        f"model.layers.{{i}}.{module}.down_proj.weight": WeightSpec((_WIDTH, width), not_in=not_in),
    }


def sparse_layers(count: str, dense: str | None) -> dict[str, WeightSpec]:
    """Return the router and the experts that the key `count` counts, and the MLP of the layers that `dense` lists."""
    mlp = {name: weight._replace(only_in=dense) for name, weight in DENSE_MLP.items() if dense}
    router = {ROUTER: WeightSpec((count, _WIDTH), not_in=dense)}
    return mlp | router | gated_mlp("mlp.experts.{e}", EXPERTS_MLP, not_in=dense)


def with_unused_widths(config: Config) -> Config:
    """Return the config with a width for the kind of MLP that no layer has, since transformers wants both."""
    stand_ins = {"intermediate_size": EXPERTS_MLP, EXPERTS_MLP: "intermediate_size"}
    return config.with_defaults(
        {
            key: Value(config.get(other), "unused, because no layer has this kind of MLP", Basis.ASSUMED)
            for key, other in stand_ins.items()
        }
    )


def top_k_field(transformers: int) -> Field:
    """Return the field for how many experts each token uses, with this default in config.json."""
    return Field(Count, transformers=transformers, computes=True, fine_alternatives=(*range(1, 9), 10))


def with_top_k_check(complete: Completion, count: str) -> Completion:
    """Wrap `complete`, so that it also reports a config that chooses more experts than its key `count` gives."""

    def checked(config: Config) -> tuple[Config, list[Conflict]]:
        config, problems = complete(config)
        if (config.get(TOP_K) or 0) > config[count]:
            problems.append(
                config.conflict(f"{config.describe(TOP_K)} is more than {config.describe(count)}", TOP_K, count)
            )
        return config, problems

    return checked
