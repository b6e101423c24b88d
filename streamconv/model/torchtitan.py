"""torchtitan's checkpoints: how one is recognised, and what must hold beyond its layout's rules."""

from math import isclose

from streamconv.architectures.deepseek_v3 import DEEPSEEK_V3
from streamconv.architectures.gpt_oss import GPT_OSS
from streamconv.architectures.llama import LLAMA
from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import Basis, Config
from streamconv.core.file_names import DCP_METADATA
from streamconv.core.names import is_matched
from streamconv.core.notes import Note
from streamconv.core.rope_spec import Rope, yarn_gain, yarn_mscale
from streamconv.core.views import Shape
from streamconv.errors import ConfigError, LayoutError
from streamconv.formats.torch.objects import attributes
from streamconv.layout.config.read import ConfigInputs, is_from_transformers, sections_of
from streamconv.layout.config.write import inexpressible
from streamconv.layout.matcher import Match
from streamconv.layout.schema import Layout
from streamconv.support.text import drop_flags, set_arguments, set_flags

_SCALING, _SCORING = "rope_scaling", "scoring_func"
_HEAD_OF_0_2, _MLA_OF_0_4 = "output.weight", "layers.{i}.attention.inner_attention.wkv_b.weight"
_LLAMA_3_THETA = 500000
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "n_routed_experts")
# torchtitan's flavours that route by softmax, by those sizes. 0.4 gave the smaller two a sigmoid.
_SOFTMAX: dict[Shape, str] = {(102400, 5120, 60, 160): "236B"}
_SOFTMAX_BEFORE_0_4 = _SOFTMAX | {(102400, 2048, 27, 64): "16B", (2048, 256, 6, 8): "debugmodel"}


def is_torchtitans(checkpoint: Checkpoint) -> bool:
    """Whether it is a distributed checkpoint with torchtitan's name for the embedding."""
    return "tok_embeddings.weight" in checkpoint.tensors and checkpoint.folder.has(DCP_METADATA)


def asked_for_router(layout: Layout, inputs: ConfigInputs) -> dict[str, str]:
    """What must be stated though the class has no key for it, with a hint. No tensor shows a router's function."""
    sections = list(sections_of(inputs.with_set))
    if not layout.has_rule(_MLA_OF_0_4) or is_from_transformers(layout, sections):
        return {}
    if any(_SCORING in each.values or "score_func" in attributes(each.values.get("moe_args")) for each in sections):
        return {}
    return {
        _SCORING: (
            "sigmoid, if that is the router's score_func. The 236B flavour, and 16B before torchtitan 0.4, use "
            "softmax, which is not supported"
        )
    }


def check_config(found: Match, config: Config, inputs: ConfigInputs) -> list[Note]:
    """Refuse a config that torchtitan cannot have computed with, and return a note on any doubt."""
    has_latent_attention = found.layout.has_rule(_MLA_OF_0_4)
    if has_latent_attention:
        _refuse_softmax(found, config, inputs)
        _require_one_mscale(config)
    if names_a_model(found.layout):
        _require_its_settings(found.layout, config, inputs)
    if not has_latent_attention:
        return []
    rope = _yarn_of(config)
    return _on_yarn_in_0_2(config, rope, inputs) if rope and found.spelled(_HEAD_OF_0_2) in found.rules else []


def names_a_model(layout: Layout) -> bool:
    """Whether the layout's config says which of torchtitan's models to build, as a user's copy of ours does too."""
    return "torchtitan_model" in layout.requires


def require_can_compute(layout: Layout, config: Config) -> None:
    """Refuse to write a model that no settings of torchtitan's own classes compute, if the layout is torchtitan's."""
    if not (names_a_model(layout) or layout.has_rule(_MLA_OF_0_4)):
        return
    if does := _unlike_its_rope(layout, config):
        cause = f"the {layout.name} layout cannot express {config.describe(_SCALING)}, because torchtitan {does}"
        advice = (
            "Choose another layout with --to. To convert anyway, and get a model with different outputs, add --set "
            f"{_SCALING}=null"
        )
        raise LayoutError(config.where, cause, advice)
    if layout.architecture.mtp_prefix and config[layout.architecture.mtp_count or ""]:
        cause = "the model has multi-token prediction layers, which torchtitan's qwen3_5 does not support"
        advice = f"These layers do not affect the logits. To remove them, add {drop_flags(['mtp.*'])}"
        raise LayoutError(config.where, cause, advice, arguments=["--drop", "mtp.*"])


def _unlike_its_rope(layout: Layout, config: Config) -> str | None:
    """What torchtitan does instead of this scaling. Only gpt_oss has YaRN's attention factor, and no setting for it."""
    rope = _yarn_of(config)
    if rope is None:
        scales_scores = layout.architecture is DEEPSEEK_V3 and (config.get(_SCALING) or {}).get("mscale_all_dim")
        return "applies mscale only with YaRN" if scales_scores else None
    if rope.factor < 1:
        return "ignores a factor below 1"
    gain, its_gain = yarn_gain(rope), yarn_mscale(rope.factor, 1) if layout.architecture is GPT_OSS else 1
    return None if isclose(gain, its_gain) else f"uses a YaRN attention factor of {its_gain:.4g}, not {gain:.4g}"


def _require_its_settings(layout: Layout, config: Config, inputs: ConfigInputs) -> None:
    """torchtitan records no config, so refuse a given one that its classes cannot compute. --set is the user's word."""
    used = inexpressible(layout, config) | ({_SCALING: None} if _unlike_its_rope(layout, config) else {})
    used = {
        key: value
        for key, value in used.items()
        if config.basis(key) is Basis.READ and not is_matched(key, inputs.ignored)
    }
    if used:
        cause = "torchtitan cannot compute these settings, so the run was not trained with them:"
        keep = " ".join(f"--ignore-key {key}" for key in used)
        advice = f"To keep them, as for a fork of torchtitan, add {keep}. Otherwise add {set_flags(used)}"
        raise ConfigError(config.where, cause, advice, list(map(config.describe, used)), set_arguments(used))

    is_unscaled = _SCALING in config.hints and config.basis(_SCALING) is not Basis.SET and not config.get(_SCALING)
    is_llama_3_0 = layout.architecture is LLAMA and config.get("rope_theta") == _LLAMA_3_THETA and is_unscaled
    if is_llama_3_0 and any(source.is_a_bases for source in inputs.sources):
        cause = f"the base model has no {_SCALING}, but torchtitan's Llama 3 flavours scale RoPE from version 0.2 on"
        advice = f"Add --set {_SCALING}.factor=8 for such a flavour, or --set {_SCALING}=null if the run did not scale."
        raise ConfigError(config.where, cause, advice)


def _refuse_softmax(found: Match, config: Config, inputs: ConfigInputs) -> None:
    """A config may be a release's with other sizes, so only --set says that the flavour was changed."""
    flavours = _SOFTMAX if found.spelled(_MLA_OF_0_4.format(i=0)) in found.rules else _SOFTMAX_BEFORE_0_4
    flavour = flavours.get(tuple(map(config.get, _SIZES)))
    if flavour and _SCORING not in inputs.overrides:
        cause = (
            f"the model has the sizes of torchtitan's {flavour} flavour, whose router uses softmax, but transformers' "
            "DeepSeek-V3 uses sigmoid"
        )
        advice = (
            "To write plain tensors, add --from none. Only if you changed that flavour to use sigmoid, add --set "
            f"{_SCORING}=sigmoid"
        )
        raise ConfigError(config.where, cause, advice)


def _yarn_of(config: Config) -> Rope | None:
    scaling = config.get(_SCALING) or {}
    return Rope(0.0, 0, scaling, config["max_position_embeddings"]) if scaling.get("rope_type") == "yarn" else None


def _require_one_mscale(config: Config) -> None:
    if (rope := _yarn_of(config)) and not isclose(gain := yarn_gain(rope), 1):
        cause = (
            f"with {config.describe(_SCALING)}, transformers would scale the RoPE features by {gain:.4g}, but "
            "torchtitan does not scale them"
        )
        keys = (f"{_SCALING}.mscale", f"{_SCALING}.mscale_all_dim")
        advice = (
            f"Use --set to give both {' and '.join(keys)} the mscale of your torchtitan flavour, and remove "
            "attention_factor."
        )
        raise ConfigError(config.where, cause, advice)


def _on_yarn_in_0_2(config: Config, rope: Rope, inputs: ConfigInputs) -> list[Note]:
    """A base's folder has its release's YaRN, whatever the run did. Any other config is taken to be the run's own."""
    if config.basis(_SCALING) is Basis.SET:
        return []
    rule = f"torchtitan 0.2 uses YaRN only if the run's seq_len is over {rope.trained_length}"
    if rope.context > rope.trained_length and not any(source.is_a_bases for source in inputs.sources):
        return [Note("config", f"{rule}. If your run's seq_len was not, add --set {_SCALING}=null")]
    with_yarn = " ".join(set_arguments({f"{_SCALING}.factor": rope.factor}))
    advice = f"If your run's seq_len was over that, add {with_yarn}. Otherwise add --set {_SCALING}=null"
    raise ConfigError(config.where, f"the config enables YaRN, but {rule}", advice)
