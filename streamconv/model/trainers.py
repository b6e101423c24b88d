"""How Megatron's checkpoints and layouts are recognised, and what a trainer needs beyond its layout's rules."""

import re

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import Config, as_set
from streamconv.core.layer_types import WINDOW
from streamconv.core.notes import Note
from streamconv.layout import registry
from streamconv.layout.config.read import ConfigInputs
from streamconv.layout.config.write import inexpressible
from streamconv.layout.matcher import Match
from streamconv.layout.schema import Layout
from streamconv.model import torchtitan
from streamconv.model.source import Source

MEGATRONS_EMBEDDING = "embedding.word_embeddings.weight"
# Megatron-Core's own names for the modules of attention and of Mamba. Other code has taken up its MLP's.
_MEGATRONS = re.compile(r"coder\.layers\.(\d+\.)?(self_attention\.linear_(qkv|proj)|mixer\.in_proj\.layer)")


def is_megatrons(checkpoint: Checkpoint) -> bool:
    """Whether it has Megatron's own record of its settings, or the names of Megatron-Core's modules."""
    return any(config.binding for config in checkpoint.configs) or any(map(_MEGATRONS.search, checkpoint.tensors))


def is_for_megatron(layout: Layout) -> bool:
    """Whether it is one of Megatron-Core's layouts, or a user's copy of one. None is of a GPT-2."""
    has_its_names = layout.has_rule(MEGATRONS_EMBEDDING) and layout.has_rule("decoder.final_layernorm.weight")
    return has_its_names and not layout.architecture.has_learned_positions


def may_be_a_llama(layout: Layout | None, config: Config) -> bool:
    """Whether Megatron's checkpoint of a Qwen2 can be read as a Llama instead, which has no sliding window."""
    return layout is not None and is_for_megatron(layout) and not config.get(WINDOW)


def asked_of_trainer(layout: Layout, inputs: ConfigInputs) -> dict[str, str]:
    """Return the values that this trainer's users must state, each with a hint on where to find it."""
    heads = layout.architecture.head_count
    if is_for_megatron(layout) and (rule := layout.keys.get(heads)) and rule.ask:
        return {heads: "Megatron's --num-attention-heads"}
    return torchtitan.asked_for_router(layout, inputs)


def check_trainers_code(source: Source, found: Match, config: Config, inputs: ConfigInputs) -> list[Note]:
    """Refuse a config that the layout's trainer cannot have computed with, and return a note on any doubt."""
    is_named = source.hf_config or source.configs.manifest
    if is_for_megatron(found.layout) and found.layout.architecture.name == "qwen3_next" and not is_named:
        same = "Qwen3-Next and Qwen3.5-MoE compute the same, and Megatron saves them alike"
        return [Note("config", f"{same}. For Qwen3_5MoeForCausalLM, pass a Qwen3.5 model's config.json as --config.")]
    return torchtitan.check_config(found, config, inputs)


def require_trainer_can_compute(layout: Layout, config: Config) -> None:
    """Refuse to write a model for Megatron or torchtitan that its code would run in another way."""
    torchtitan.require_can_compute(layout, config)
    if is_for_megatron(layout):
        from streamconv.model.megatron import arguments_for  # which is large, and every conversion would pay for it

        # A copy that has more keys than our layout is for a fork, which can be told their values.
        ours = registry.serving(registry.builtins(), layout.architecture)
        fixed = inexpressible(next(filter(is_for_megatron, ours)), config)
        arguments_for(layout.architecture, config.with_values({key: as_set(value) for key, value in fixed.items()}))
