"""Megatron's checkpoints: how one is recognised, and what must hold beyond its layout's rules."""

import re
from collections.abc import Iterator

from streamconv.architectures.moe import TOP_K
from streamconv.architectures.sigmoid_moe import CHOSEN_GROUPS, DENSE, GROUPS
from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import Config
from streamconv.errors import LayoutError
from streamconv.layout.schema import Layout
from streamconv.model import torchtitan

# Megatron-Core's own names for the modules of attention and of Mamba. Other code has taken up its MLP's.
_MEGATRONS = re.compile(r"coder\.layers\.(\d+\.)?(self_attention\.linear_(qkv|proj)|mixer\.in_proj\.layer)")
_MEGATRONS_SELECTION_BIAS = "decoder.layers.{i}.mlp.router.expert_bias"
_SCALING = "rope_scaling"


def is_megatrons(checkpoint: Checkpoint) -> bool:
    """Whether it has Megatron's own record of its settings, or the names of Megatron-Core's modules."""
    return any(config.binding for config in checkpoint.configs) or any(map(_MEGATRONS.search, checkpoint.tensors))


def require_trainer_can_compute(layout: Layout, config: Config) -> None:
    """Refuse to write a model for Megatron or torchtitan that its code would run in another way."""
    torchtitan.require_can_compute(layout, config)
    if not layout.has_rule(_MEGATRONS_SELECTION_BIAS):
        return
    for key, does in _unlike_megatron(config):
        cause = f"{layout.name} cannot express {config.describe(key)}: Megatron {does}"
        raise LayoutError(config.where, cause, "Choose another target.")


def _unlike_megatron(config: Config) -> Iterator[tuple[str, str]]:
    """Each key of a model with sigmoid routing that Megatron cannot be given, and what it does instead."""
    if "kv_lora_rank" in config and (config.get(_SCALING) or {}).get("rope_type", "yarn") != "yarn":
        yield _SCALING, "has only YaRN and plain RoPE in latent attention"
    if config[DENSE] >= config["num_hidden_layers"]:
        return
    top_k, chosen = config[TOP_K], config[CHOSEN_GROUPS]
    if chosen < config[GROUPS] and top_k // chosen != 2:
        yield CHOSEN_GROUPS, f"would rank a group by its best {top_k // chosen} experts, and this model does by 2"
    if config["norm_topk_prob"] != (top_k > 1):
        yield "norm_topk_prob", f"rescales the chosen experts' weights unless {TOP_K} is 1"
