"""What Mixtral and Qwen3-MoE share: a softmax router, and experts that are each a Llama's MLP."""

from streamconv.architectures.llama import LLAMA
from streamconv.architectures.tables import Completion
from streamconv.core.config import Config
from streamconv.core.notes import Conflict

EXPERT = "e"
# The family's names, which are Qwen3-MoE's. A layout that uses them serves Mixtral too.
ROUTER = "model.layers.{i}.mlp.gate.weight"
GATE, UP, DOWN = (f"model.layers.{{i}}.mlp.experts.{{e}}.{name}_proj.weight" for name in ("gate", "up", "down"))
# How transformers 5 holds them in memory, and so how any state dict has them. transformers 4 cannot load these.
FUSED = {
    "model.layers.{i}.mlp.experts.gate_up_proj": (GATE, UP),
    "model.layers.{i}.mlp.experts.down_proj": (DOWN,),
}
DENSE_MLP = {name: weight for name, weight in LLAMA.weights.items() if ".mlp." in name and not weight.when}
INERT = ("output_router_logits",)

_NONE = (0, False)
TRAITS = LLAMA.traits | {
    r"(^|_)(score|scoring|gating|routing|router)_(func|function|fn|act|activation)$": ("softmax",),
    r"(^|_)(route|routed|router|topk)_(scale|scaling)(_factor)?$": (1,),
    r"(^|_)shared_experts?(_intermediate_size)?$": _NONE,
    r"^(n|num)_(expert_)?groups?(_per_tok)?$|(^|_)(topk_group|group_topk|limited_groups)$": (1,),
    r"(^|_)(score_before_experts|probs_on_input|expert_bias|sinkhorn)$": _NONE,
}


def checking_the_choice(complete: Completion, count: str) -> Completion:
    """`complete`, which also finds fault with choosing more experts than there are."""

    def checked(config: Config) -> tuple[Config, list[Conflict]]:
        config, problems = complete(config)
        if (config.get("num_experts_per_tok") or 0) > config[count]:
            problems.append(
                config.conflict(
                    f"{config.describe('num_experts_per_tok')}, but {config.describe(count)}",
                    "num_experts_per_tok",
                    count,
                )
            )
        return config, problems

    return checked
