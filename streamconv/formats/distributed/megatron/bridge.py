"""Read Megatron-Bridge's run_config.yaml, which records the model's settings in place of Megatron's arguments."""

import re
from typing import Any

from msgspec.structs import replace

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.files import File
from streamconv.formats.distributed.megatron.arguments import FACTORS_USED_SINCE, LLAMA3_BANDS, as_config
from streamconv.formats.distributed.megatron.unsupported_args import LINEAR_FACTOR
from streamconv.formats.torch.objects import attributes
from streamconv.options import Options
from streamconv.storage.documents import read_document

RUN_CONFIG = "run_config.yaml"
# For each key that names code, the names that add nothing to Megatron-Core's GPTModel but the settings in the file.
_PLAIN_CODE = {
    "_target_": re.compile(
        r"megatron\..*\.((Bridge)?GPTModelConfig|ModelOptModelConfig|Llama31Nemotron(Nano8B|70B)Provider"
        r"|(GPT|(Code)?Llama(2|3|31|32)?|Mistral(Small3)?|Qwen(2|25|3|3MoE))ModelProvider([0-9]\w*)?)"
    ),
    "transformer_layer_spec": re.compile(
        r"megatron\..*\.(get_gpt_decoder_block_spec|get_gpt_layer_(local|with_transformer_engine)_spec"
        r"|(default|local|quantization|modelopt_transformer|transformer_engine(_full)?)_layer_spec)"
    ),
}
_ARGUMENTS = {
    "num_moe_experts": "num_experts",
    "seq_length": "max_position_embeddings",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": LINEAR_FACTOR,
}
# With `scale_factor`, the settings by which the Llama 3.1 providers of 0.3 and before scale RoPE in their own code.
_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}


def read_run_config(file: File, options: Options, *, has_hf_config: bool) -> ConfigSource | None:
    """Return the config in run_config.yaml, or None if that describes no GPT model."""
    model = attributes(read_document(file).get("model"))
    settings = attributes(model.pop("transformer", None)) | model
    if "num_layers" not in settings:
        return None
    code = {key: _name_of(settings.pop(key)) for key in _PLAIN_CODE if settings.get(key)}
    config = as_config(_as_arguments(settings), str(file), options)
    unknown = {key: name for key, name in code.items() if not _PLAIN_CODE[key].fullmatch(name)}
    if not unknown:
        return config
    # Other code may add to the settings, as Gemma's scales its embeddings. So they can contradict a config, but they
    # cannot stand in for one.
    if has_hf_config:
        stated = {key: value for key, value in config.values.items() if key != "rope_scaling" or value}
        return replace(config, values=stated)
    reason = "whose code may change the model. Only its Hugging Face config can say what it is"
    unread = config.unread | {key: f"{name}, {reason}" for key, name in unknown.items()}
    return replace(config, unread=unread, answers=config.answers | dict.fromkeys(unknown, ("--config", "FILE")))


def _name_of(code: Any) -> str:
    """A function or a class is recorded by its name, or as a table with that name."""
    return str(code.get("_target_") if isinstance(code, dict) else code)


def _as_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    args = {_ARGUMENTS.get(key, key): value for key, value in settings.items()}
    activation = _name_of(args.pop("activation_func", None)).rpartition(".")[2]
    is_gated = bool(args.pop("gated_linear_unit", False))
    why_not = f"False, as activation_func is {activation} and gated_linear_unit is {is_gated}"
    args["swiglu"] = (is_gated and activation in ("silu", "swish")) or why_not
    args["untie_embeddings_and_output_weights"] = not args.pop("share_embeddings_and_output_weights", True)
    args["group_query_attention"] = args.get("num_query_groups") is not None
    args["checkpoint_version"] = FACTORS_USED_SINCE
    if not args.get("should_pad_vocab"):  # then it is padded already
        args["vocab_size"] = None
    if args.get("scale_factor") and not args.get("use_rope_scaling"):
        args |= {"use_rope_scaling": True, "rope_scaling_factor": args.pop("scale_factor")}
        args[LLAMA3_BANDS] = [args.pop(key, usual) for key, usual in _LLAMA3_BANDS.items()]
    return args
