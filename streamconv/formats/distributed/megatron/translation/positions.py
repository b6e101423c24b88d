"""RoPE: its base, the share of a head that it rotates, and its scalings."""

from math import isclose
from typing import Any

from streamconv.core.rope_spec import UNSCALED, Rope, linear_scaling, llama3_scaling, yarn_gain, yarn_mscale
from streamconv.formats.distributed.megatron.translation.base import Translation
from streamconv.formats.distributed.megatron.translation.layers import pattern_argument

KIND, SCALING, INTERLEAVED = "position_embedding_type", "rope_scaling", "rotary_interleaved"
LINEAR_FACTOR = "rotary_seq_len_interpolation_factor"
LLAMA3_BANDS = "llama3_bands"  # no argument of Megatron's: the low and high factors and the length, if not the usual
FACTORS_USED_SINCE = 3.1  # the first checkpoint_version whose pretrain_gpt.py surely passes RoPE's factors to the model
_LLAMA3, _LLAMA3_FACTOR, _SHARE = "use_rope_scaling", "rope_scaling_factor", "rotary_percent"
_FACTOR, _YARN_FACTOR = "rotary_scaling_factor", "yarn_rotary_scaling_factor"
_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"


def rope(translation: Translation) -> None:
    """RoPE, with any of Megatron's scalings."""
    _base(translation)
    if pattern_argument(translation):
        translation.require(
            INTERLEAVED, None, False, but="HybridModel does not interleave its RoPE frequencies to match"
        )
    if translation.take("enable_gpt_oss"):
        translation.ask(
            "enable_gpt_oss",
            "ModelOpt's script then hard-codes the YaRN settings, and the checkpoint does not record them",
            SCALING,
        )
    match translation.take(KIND, "rope"):
        case "rope":
            translation.state(SCALING, _scaling(translation), KIND)
        case "yarn":
            translation.ignore(_LLAMA3, LINEAR_FACTOR, _SHARE)  # Megatron's YaRN always rotates the whole head
            translation.state(SCALING, _yarn(translation), KIND)
        case _:
            translation.refuse(KIND)


def rope_or_mrope(translation: Translation) -> None:
    """The same, or multimodal RoPE. That is plain RoPE for text, which has the same position in every section."""
    translation.ignore("mrope_section", "apply_rotary_pos_emb_in_fp32")
    if translation.args.get(KIND) != "mrope":
        rope(translation)
        return
    _base(translation)
    translation.state(SCALING, _scaling(translation, has_llama3=False), KIND)


def partial_rope(translation: Translation) -> None:
    """RoPE on only the leading share of each head."""
    share = 1.0 if translation.args.get(KIND) == "yarn" else min(translation.number(_SHARE, 1.0), 1.0)
    translation.state(_PARTIAL, share, _SHARE)


def whole_rope(translation: Translation) -> None:
    """RoPE on the whole head. That is stated, so that no config of a class with partial RoPE is taken for this one."""
    if translation.args.get(KIND) != "yarn":
        translation.require(_SHARE, 1, but="the transformers class applies RoPE to the whole head")
    translation.state(_PARTIAL, 1.0, _SHARE)


def stated_scaling(translation: Translation) -> None:
    """For a class in whose config.json a null `rope_scaling` means YaRN."""
    if translation.values.get(SCALING, True) is None:
        translation.state(SCALING, UNSCALED, KIND)


def _base(translation: Translation) -> None:
    translation.copy(rope_theta="rotary_base")
    translation.assume("rope_theta", 10000.0)


def _scaling(translation: Translation, *, has_llama3: bool = True) -> dict[str, Any] | None:
    """Llama 3's scaling or the linear one. An older pretrain_gpt.py records their factors and does not use them."""
    is_linear = translation.take(LINEAR_FACTOR, 1) != 1
    if translation.take(_LLAMA3) and has_llama3 and not pattern_argument(translation):  # HybridModel has none either
        argument, unused, table = _LLAMA3_FACTOR, 8.0, llama3_scaling(1, *translation.take(LLAMA3_BANDS, ()))
        if is_linear:
            translation.refuse(LINEAR_FACTOR, "transformers cannot combine it with Llama 3's RoPE scaling")
    elif is_linear:
        argument, unused, table = LINEAR_FACTOR, 1.0, linear_scaling(1)
    else:
        return None
    factor = translation.take(argument) or unused
    if translation.args["checkpoint_version"] >= FACTORS_USED_SINCE or factor == unused:
        return table | {"factor": factor}
    doubt = (
        f"pretrain_gpt.py in this Megatron release may have ignored it and trained with {unused:g}. "
        "Only forks are known to use it"
    )
    translation.ask(argument, doubt, f"{SCALING}.factor")
    return table | {"factor": unused if translation.is_ignored(argument) else factor}


def _yarn(translation: Translation) -> dict[str, Any] | None:
    """Megatron-Bridge has yarn_ before every setting. Megatron-LM shares three with latent attention."""
    if translation.args.get(_YARN_FACTOR) is not None:
        factor, mscales = translation.number(_YARN_FACTOR, 1), ("yarn_mscale", "yarn_mscale_all_dim")
    else:
        factor, mscales = translation.number(_FACTOR, 1), ("mscale", "mscale_all_dim")
        if _FACTOR not in translation.args:  # as in the run_config.yaml that Megatron-LM writes with its arguments
            translation.ask(KIND, "the checkpoint does not record the YaRN settings", SCALING)
    mscale, all_dim = 1.0, 0.0
    if all(translation.args.get(argument) is not None for argument in mscales):
        mscale, all_dim = (translation.number(argument, 0) for argument in mscales)
    entries = {
        _ORIGINAL: translation.take(f"yarn_{_ORIGINAL}", 4096),
        "beta_fast": translation.take("yarn_beta_fast", 32.0),
        "beta_slow": translation.take("yarn_beta_slow", 1.0),
        "truncate": bool(translation.take("yarn_correction_range_round_to_int", True)),
    }
    if all_dim:
        entries |= {"mscale": mscale, "mscale_all_dim": all_dim}
    return _yarn_table(factor, entries, mscale, all_dim)


def latent_rope(translation: Translation) -> None:
    """The RoPE that latent attention builds for itself. It is YaRN unless `rope_type` says otherwise."""
    args = translation.args
    _base(translation)
    translation.require(KIND, "rope", "yarn", "none")
    translation.require(INTERLEAVED, None, False)
    translation.require("rope_type", None, "yarn", "rope")
    translation.ignore(_LLAMA3, LINEAR_FACTOR, _YARN_FACTOR)
    translation.state("rope_interleave", True, "multi_latent_attention")
    # From 0.14 its config has the original length, and its command line has rope_type but, unlike its config, no betas.
    is_before_0_14 = _ORIGINAL not in args and ("rope_type" not in args or "beta_fast" in args)
    factor = translation.number(_FACTOR, 40)
    mscale = translation.number("mscale", 0.707 if is_before_0_14 else 1)
    all_dim = translation.number("mscale_all_dim", 0.707 if is_before_0_14 else 0)
    score_argument, score_mscale = ("mscale", mscale) if is_before_0_14 else ("mscale_all_dim", all_dim)
    if args.get("rope_type") == "rope":
        if yarn_mscale(factor, score_mscale) != 1:
            but = (
                f"Megatron scales attention scores by this and {_FACTOR} even when rope_type is rope, "
                "and transformers does not"
            )
            translation.refuse(score_argument, but)
        translation.state(SCALING, None, "rope_type")
        return
    translation.ignore(_SHARE)
    entries = {
        _ORIGINAL: translation.take("max_position_embeddings" if is_before_0_14 else _ORIGINAL, 4096),
        "beta_fast": float(translation.number("beta_fast", 32)),
        "beta_slow": float(translation.number("beta_slow", 1)),
        "mscale": mscale,
        "mscale_all_dim": score_mscale,
    }
    translation.state(SCALING, _yarn_table(factor, entries, mscale, all_dim), _FACTOR)


def _yarn_table(factor: float, entries: dict[str, Any], mscale: float, all_dim: float) -> dict[str, Any] | None:
    """transformers reads a zero as an absent mscale, and Megatron does not. `attention_factor` makes up for that."""
    if factor in (0, 1):
        return None
    table = {"rope_type": "yarn", "factor": float(factor)} | entries
    gain = yarn_mscale(factor, mscale) / yarn_mscale(factor, all_dim)
    if not isclose(gain, yarn_gain(Rope(theta=1, head_size=0, scaling=table, context=0))):
        table["attention_factor"] = gain
    return table
