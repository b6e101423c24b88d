"""Megatron's and torchtitan's checkpoints: how each is recognised, and what must hold beyond its layout's rules."""

import re
from collections.abc import Iterator
from math import isclose

from streamconv.architectures.moe import TOP_K
from streamconv.architectures.sigmoid_moe import CHOSEN_GROUPS, DENSE, GROUPS
from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import Basis, Config
from streamconv.core.notes import Note
from streamconv.core.rope_spec import Rope, yarn_gain
from streamconv.core.views import Shape
from streamconv.errors import ConfigError, LayoutError
from streamconv.formats.torch.objects import attributes
from streamconv.layout.config.read import ConfigInputs, is_from_transformers, sections_of
from streamconv.layout.matcher import Match
from streamconv.layout.schema import Layout
from streamconv.support.text import set_arguments

# Megatron-Core's own names for the modules of attention and of Mamba. Other code has taken up its MLP's.
_MEGATRONS = re.compile(r"coder\.layers\.(\d+\.)?(self_attention\.linear_(qkv|proj)|mixer\.in_proj\.layer)")
_MEGATRONS_SELECTION_BIAS = "decoder.layers.{i}.mlp.router.expert_bias"
_SCALING, _SCORING = "rope_scaling", "scoring_func"
_HEAD_OF_0_2, _MLA_OF_0_4 = "output.weight", "layers.{i}.attention.inner_attention.wkv_b.weight"
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "n_routed_experts")
# torchtitan's flavours that route by softmax, by those sizes. 0.4 gave the smaller two a sigmoid.
_SOFTMAX: dict[Shape, str] = {(102400, 5120, 60, 160): "236B"}
_SOFTMAX_BEFORE_0_4 = _SOFTMAX | {(102400, 2048, 27, 64): "16B", (2048, 256, 6, 8): "debugmodel"}


def is_megatrons(checkpoint: Checkpoint) -> bool:
    """Whether it has Megatron's own record of its settings, or the names of Megatron-Core's modules."""
    return any(config.binding for config in checkpoint.configs) or any(map(_MEGATRONS.search, checkpoint.tensors))


def is_torchtitans(checkpoint: Checkpoint) -> bool:
    """Whether it is a distributed checkpoint with torchtitan's name for the embedding."""
    return "tok_embeddings.weight" in checkpoint.tensors and checkpoint.folder.has(".metadata")


def asked_of_trainer(layout: Layout, inputs: ConfigInputs) -> dict[str, str]:
    """What must be stated though the class has no key for it, with a hint. No tensor shows a router's function."""
    sections = list(sections_of(inputs.with_set))
    if not layout.has_rule(_MLA_OF_0_4) or is_from_transformers(layout, sections):
        return {}
    if any(_SCORING in each.values or "score_func" in attributes(each.values.get("moe_args")) for each in sections):
        return {}
    return {
        _SCORING: "sigmoid, if that is the router's score_func. 236B, and 16B before 0.4, have softmax and are refused"
    }


def check_trainers_code(found: Match, config: Config, inputs: ConfigInputs) -> list[Note]:
    """Refuse a config that the layout's trainer cannot have computed with, and return a note on any doubt."""
    if not found.layout.has_rule(_MLA_OF_0_4):
        return []
    _refuse_softmax(found, config, inputs)
    _require_one_mscale(config)
    rope = _yarn_of(config)
    return _on_yarn_in_0_2(config, rope, inputs) if rope and found.spelled(_HEAD_OF_0_2) in found.rules else []


def require_trainer_can_compute(layout: Layout, config: Config) -> None:
    """Refuse to write a model for Megatron or torchtitan that its code would run in another way."""
    if layout.has_rule(_MLA_OF_0_4):
        _require_one_mscale(config)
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


def _refuse_softmax(found: Match, config: Config, inputs: ConfigInputs) -> None:
    """A config may be a release's with other sizes, so only --set says that the flavour was changed."""
    flavours = _SOFTMAX if found.spelled(_MLA_OF_0_4.format(i=0)) in found.rules else _SOFTMAX_BEFORE_0_4
    flavour = flavours.get(tuple(map(config.get, _SIZES)))
    if flavour and _SCORING not in inputs.overrides:
        cause = f"has the sizes of torchtitan's {flavour}, whose router has a softmax where DeepSeek-V3's has a sigmoid"
        advice = f"--from none writes plain tensors. Only if you gave that flavour a sigmoid, --set {_SCORING}=sigmoid"
        raise ConfigError(config.where, cause, advice)


def _yarn_of(config: Config) -> Rope | None:
    scaling = config.get(_SCALING) or {}
    return Rope(0.0, 0, scaling, config["max_position_embeddings"]) if scaling.get("rope_type") == "yarn" else None


def _require_one_mscale(config: Config) -> None:
    if (rope := _yarn_of(config)) and not isclose(gain := yarn_gain(rope), 1):
        cause = f"with {config.describe(_SCALING)}, RoPE's features would be scaled by {gain:.4g}, unlike torchtitan's"
        keys = (f"{_SCALING}.mscale", f"{_SCALING}.mscale_all_dim")
        advice = f"Give the flavour's one mscale for both {' and '.join(keys)}, with --set, and no attention_factor."
        raise ConfigError(config.where, cause, advice)


def _on_yarn_in_0_2(config: Config, rope: Rope, inputs: ConfigInputs) -> list[Note]:
    """A base's folder has its release's YaRN, whatever the run did. Any other config is taken to be the run's own."""
    if config.basis(_SCALING) is Basis.SET:
        return []
    rule = f"torchtitan 0.2 uses YaRN only if the run's seq_len is over {rope.trained_length}"
    if rope.context > rope.trained_length and not any(source.is_a_bases for source in inputs.sources):
        return [Note("config", f"{rule}. If it was not, give --set {_SCALING}=null")]
    with_yarn = " ".join(set_arguments({f"{_SCALING}.factor": rope.factor}))
    advice = f"If it was, give {with_yarn}. If not, give --set {_SCALING}=null"
    raise ConfigError(config.where, f"its config has YaRN, but {rule}", advice)
