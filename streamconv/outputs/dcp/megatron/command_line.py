"""Spell Megatron's arguments as Megatron-LM's command line takes them.

Megatron's --use-checkpoint-args is no substitute for these flags, because it restores neither the norms' epsilon nor
RoPE's scaling.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from streamconv.formats.distributed.megatron.arguments import NORMS_MINUS_ONE
from streamconv.formats.distributed.megatron.translation import gemma, mlp
from streamconv.formats.distributed.megatron.translation.layers import MTP
from streamconv.formats.distributed.megatron.translation.positions import KIND, LINEAR_FACTOR, LLAMA3_BANDS
from streamconv.model.megatron import ALL_BIASES, Arguments

_IRREGULAR = {"layernorm_epsilon": "--norm-epsilon", NORMS_MINUS_ONE: "--apply-layernorm-1p"}
# The switches that are on unless their flag is given.
_TURNED_OFF_BY = {
    ALL_BIASES: "--disable-bias-linear",
    "bias_dropout_fusion": "--no-bias-dropout-fusion",
    "bias_swiglu_fusion": "--no-bias-swiglu-fusion",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "apply_rope_fusion": "--no-rope-fusion",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}
_BETAS = {"beta_fast": 32, "beta_slow": 1}  # of latent attention, which have no flags
_UNSAID = _BETAS | {"original_max_position_embeddings": 4096}  # that flag is newer than the models which need none
_WHOLE_NUMBERS = ("rotary_base", LINEAR_FACTOR)
_WITHOUT_MTP = "These layers do not affect the logits, so you can remove them with --drop."


def flags(args: Arguments) -> Iterator[list[str]]:
    """Yield each flag, with any value that it takes."""
    for name, value in args.items():
        flag = _IRREGULAR.get(name, f"--{name.replace('_', '-')}")
        if isinstance(value, bool):
            if value != (name in _TURNED_OFF_BY):
                yield [_TURNED_OFF_BY.get(name, flag)]
        elif value != _UNSAID.get(name):
            yield [flag, _spelled(name, value)]


def _spelled(name: str, value: Any) -> str:
    if name == "window_size":
        return ",".join(map(str, value))
    if isinstance(value, list):
        return "+".join(f"[{flag}]*{len(list(run))}" for flag, run in groupby(value))
    return str(value).removesuffix(".0")


def beyond_flags(args: Arguments) -> Iterator[str]:
    """Yield each reason why no command line gives these arguments."""
    if gemma.PATTERN in args:
        yield "Megatron-LM does not support Gemma 3"
        return
    if any(args.get(name, usual) != usual for name, usual in _BETAS.items()):
        yield "Megatron-LM has no flags for YaRN's betas in latent attention, and would use 32 and 1"
    if "kv_lora_rank" in args and "q_lora_rank" not in args:
        yield "without a q_lora_rank, Megatron-LM adds a norm to the queries"
    for name in _WHOLE_NUMBERS:
        if args.get(name, 0) % 1:
            yield f"{name} is {args[name]}, but Megatron-LM's flag for it accepts only integers"


def rejected(args: Arguments) -> Iterator[str]:
    """Yield each reason why Megatron would not build the model, however it is given these arguments."""
    if LLAMA3_BANDS in args:
        yield "Megatron's Llama 3 RoPE scaling always uses frequency factors of 1 and 4, and an original length of 8192"
    if args.get("moe_router_topk") == 1 and not (mlp.SCORE_FUNCTION in args or args["moe_router_pre_softmax"]):
        yield "Megatron does not normalize the routing weight when each token uses only one expert"
    if MTP in args and args[KIND] == "yarn":
        yield f"Megatron does not support multi-token prediction layers with YaRN. {_WITHOUT_MTP}"
    if MTP in args and not _ends_as_mtp_layers_do(args):
        yield (
            "Megatron builds multi-token prediction layers like the last layer, but this model's are different. "
            f"{_WITHOUT_MTP}"
        )


def _ends_as_mtp_layers_do(args: Arguments) -> bool:
    """Whether the last layer has full attention, and experts if the architecture has any."""
    linear = args.get("linear_attention_freq", 1)
    is_linear = linear[-1] if isinstance(linear, list) else args["num_layers"] % linear
    return not is_linear and bool(args.get("moe_layer_freq", [1])[-1])
