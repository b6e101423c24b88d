"""What Mixtral and Qwen3-MoE share: a softmax router, and experts that are each a Llama's MLP."""

from streamconv.architectures.base import Completion, Count, Field
from streamconv.architectures.key_words import Traits
from streamconv.architectures.llama import LLAMA
from streamconv.core.config import Config
from streamconv.core.notes import Conflict

EXPERT = "e"  # the index of an expert in a weight's name
TOP_K = "num_experts_per_tok"
# The family's names, which are Qwen3-MoE's. A layout that uses them serves Mixtral too.
ROUTER = "model.layers.{i}.mlp.gate.weight"
GATE, UP, DOWN = (f"model.layers.{{i}}.mlp.experts.{{e}}.{name}_proj.weight" for name in ("gate", "up", "down"))
# How transformers 5 holds them in memory, and so how any state dict has them. transformers 4 cannot load these.
FUSED = {
    "model.layers.{i}.mlp.experts.gate_up_proj": (GATE, UP),
    "model.layers.{i}.mlp.experts.down_proj": (DOWN,),
}
DENSE_MLP = {name: weight for name, weight in LLAMA.weights.items() if ".mlp." in name and not weight.when}

_NONE = (0, False)
TRAITS = Traits(
    {
        r"(^|_)(score|scoring|gating|routing|router)_(func|function|fn|act|activation)$": ("softmax",),
        r"(^|_)(route|routed|router|topk)_(scale|scaling)(_factor)?$": (1,),
        r"(^|_)shared_experts?(_intermediate_size)?$": _NONE,
        r"^(n|num)_(expert_)?groups?(_per_tok)?$|(^|_)(topk_group|group_topk|limited_groups)$": (1,),
        r"(^|_)(score_before_experts|probs_on_input|expert_bias|sinkhorn)$": _NONE,
    },
    parts=("experts",),
)


def top_k_field(transformers: int) -> Field:
    """Return the field for how many experts each token uses, with this default in config.json."""
    return Field(Count, transformers=transformers, computes=True, fine_alternatives=tuple(range(1, 9)))


def with_top_k_check(complete: Completion, count: str) -> Completion:
    """Wrap `complete`, so that it also reports a config that chooses more experts than its key `count` gives."""

    def checked(config: Config) -> tuple[Config, list[Conflict]]:
        config, problems = complete(config)
        if (config.get(TOP_K) or 0) > config[count]:
            problems.append(config.conflict(f"{config.describe(TOP_K)}, but {config.describe(count)}", TOP_K, count))
        return config, problems

    return checked
