"""Read what Megatron-Bridge and verl record in place of Megatron's arguments: the fields of its config classes."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.files import File, Place
from streamconv.formats.distributed.megatron.arguments import NORMS_MINUS_ONE, UNTIED, as_config
from streamconv.formats.distributed.megatron.translation.positions import (
    FACTORS_USED_SINCE,
    INTERLEAVED,
    LINEAR_FACTOR,
    LLAMA3_BANDS,
)
from streamconv.formats.distributed.megatron.translation.table import PROVIDER
from streamconv.formats.torch.objects import attributes
from streamconv.options import Options
from streamconv.storage.documents import read_document

RUN_CONFIG = "run_config.yaml"
# The classes and the layer specs whose code we have read, and that add nothing which the translation does not know.
_KNOWN_PROVIDERS = re.compile(
    r"megatron\..*\.((Bridge)?(GPT|Hybrid)(MLA)?ModelConfig|(ModelOpt|Mamba|Qwen35Hybrid|Qwen35VL|KimiK25VL)ModelConfig"
    r"|Llama31Nemotron(Nano8B|70B)Provider"
    r"|(GPT|(Hybrid)?MLA|Hybrid|Mamba|(Code)?Llama(2|3|31|32)?|Mistral(Small3)?|Qwen(2|25|3|3MoE|3Next|35VL|35VLMoE)"
    r"|DeepSeek(V2|V2Lite|V3)?|Moonlight|KimiK2|KimiK25VL|GLM(MoE|45|45Air)|GPTOSS|Gemma3(VL)?)"
    r"(Model)?Provider([0-9]\w*)?)"
)
_KNOWN_SPECS = re.compile(
    r"megatron\.core\.(?!.*L2Norm).*|functools\.partial"
    r"|megatron\..*\.((default|local|quantization|modelopt_transformer|transformer_engine(_full)?|gemma3)_layer_spec"
    r"|(get_default|modelopt|transformer_engine|qwen35|qwen35_vl)_(hybrid|mamba)_stack_spec"
    r"|get_deepseek_decoder_block_spec|replace_mla_self_attention)"
)
_SPECS = (
    "transformer_layer_spec",
    "hybrid_stack_spec",
    "mamba_stack_spec",
    "mtp_layer_spec",
    "mtp_layer_spec_transform",
)
# The settings whose arguments have other names.
ARGUMENTS = {
    "num_moe_experts": "num_experts",
    "seq_length": "max_position_embeddings",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": LINEAR_FACTOR,
}
SHARED_HEAD = "share_embeddings_and_output_weights"
# With `scale_factor`, the settings by which the Llama 3.1 providers of 0.3 and before scale RoPE in their own code.
_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}


def read_run_config(file: File, options: Options, *, has_hf_config: bool) -> ConfigSource | None:
    """Return the config in run_config.yaml, or None if that describes no language model."""
    model = attributes(read_document(file).get("model"))
    settings = attributes(model.pop("transformer", None)) | model
    if "num_layers" not in settings:
        return None
    usual = {SHARED_HEAD: True, "gated_linear_unit": False, "activation_func": "gelu"}
    config = as_config(_as_arguments(usual | settings), str(file), options)
    unknown = dict(_unknown_code(settings))
    if not unknown:
        return config
    # Other code may add to the settings, as Gemma's scales its embeddings. So they can contradict a config, but they
    # cannot stand in for one.
    if has_hf_config:
        stated = {key: value for key, value in config.values.items() if key != "rope_scaling" or value}
        return replace(config, values=stated)
    reason = "which is custom code that may change the model, so the model's Hugging Face config is needed"
    unread = config.unread | {key: f"{name}, {reason}" for key, name in unknown.items()}
    return replace(config, unread=unread, answers=config.answers | dict.fromkeys(unknown, ("--config", "FILE")))


def read_verls_settings(folder: Place, file: File | None, options: Options) -> ConfigSource:
    """Return what transformer_config.json says of the model, which verl builds from its Hugging Face config.

    That file lacks whatever is code, or is no field of Megatron's config. It does have any setting that the run
    overrides, or that verl does not pass on.
    """
    flags = dict.fromkeys((INTERLEAVED, NORMS_MINUS_ONE), False)
    if file is None:
        return ConfigSource(f"verl, which saved {folder}", flags)
    return as_config(_as_arguments(flags | read_document(file)), str(file), options, is_whole=False)


def _unknown_code(settings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, known in ({PROVIDER: _KNOWN_PROVIDERS} | dict.fromkeys(_SPECS, _KNOWN_SPECS)).items():
        code = settings.get(key)
        for name in [code] if isinstance(code, str) else _targets(code):
            if not known.fullmatch(name):
                yield key, name


def _targets(value: Any) -> Iterator[str]:
    """A function or a class is recorded as a table with its name, and a ModuleSpec as a tree of those."""
    if isinstance(value, dict) and PROVIDER in value:
        yield str(value[PROVIDER])
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _targets(inner)


def _as_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    args = {ARGUMENTS.get(key, key): value for key, value in settings.items() if key not in _SPECS}
    if "activation_func" in args:
        function = args["activation_func"]
        args["activation_func"] = next(_targets(function), str(function)).rpartition(".")[2]
    if SHARED_HEAD in args:
        args[UNTIED] = not args.pop(SHARED_HEAD)
    if "num_query_groups" in args:
        args["group_query_attention"] = args["num_query_groups"] is not None
    args["checkpoint_version"] = FACTORS_USED_SINCE
    if not args.get("should_pad_vocab"):  # then it is padded already
        args["vocab_size"] = None
    if args.get("scale_factor") and not args.get("use_rope_scaling"):
        args |= {"use_rope_scaling": True, "rope_scaling_factor": args.pop("scale_factor")}
        args[LLAMA3_BANDS] = [args.pop(key, usual) for key, usual in _LLAMA3_BANDS.items()]
    return args
