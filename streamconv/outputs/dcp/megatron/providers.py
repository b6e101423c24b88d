"""Spell Megatron's arguments as Megatron-Bridge's run_config.yaml has them, for a model that no flags can build."""

from typing import Any

from streamconv.core.dtypes import DType
from streamconv.formats.distributed.megatron.arguments import UNTIED
from streamconv.formats.distributed.megatron.bridge import ARGUMENTS, SHARED_HEAD
from streamconv.formats.distributed.megatron.translation.table import PROVIDER
from streamconv.model.megatron import Arguments

_MODELS = "megatron.bridge.models"
_SETTINGS = {argument: setting for setting, argument in ARGUMENTS.items()}
_ONLY_FLAGS = (UNTIED, "swiglu", "group_query_attention")


def _named(code: str) -> dict[str, Any]:
    """A function or a constant, which Megatron-Bridge imports and does not call."""
    return {PROVIDER: code, "_call_": False}


# By architecture: its provider, and the settings that are code.
PROVIDERS: dict[str, dict[str, Any]] = {
    "gemma3_text": {
        PROVIDER: f"{_MODELS}.gemma.gemma3_provider.Gemma3ModelProvider",
        "activation_func": _named("megatron.core.activations.fast_gelu"),
    },
    "deepseek_v3": {
        PROVIDER: f"{_MODELS}.mla_provider.MLAModelProvider",
        "activation_func": _named("torch.nn.functional.silu"),
        "transformer_layer_spec": {
            PROVIDER: f"{_MODELS}.deepseek.attention.get_deepseek_decoder_block_spec",
            "_partial_": True,
            "use_transformer_engine": True,
        },
        "mtp_layer_spec_transform": _named(f"{_MODELS}.deepseek.attention.replace_mla_self_attention"),
        "q_lora_rank": None,  # unless the arguments have one. Its default is 512
    },
}


def settings(provider: dict[str, Any], args: Arguments, dtype: DType) -> dict[str, Any]:
    """Return the provider with the settings that stand for these arguments."""
    own = {_SETTINGS.get(name, name): value for name, value in args.items() if name not in _ONLY_FLAGS}
    own |= {SHARED_HEAD: not args[UNTIED], "gated_linear_unit": True, "should_pad_vocab": True}
    own |= {"activation_func": provider["activation_func"], "params_dtype": _named(f"torch.{dtype.name}")}
    return provider | own
