"""run_config.yaml, which is all that Megatron-Bridge records of a model."""

from typing import Any

from msgspec.structs import replace

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.files import File
from streamconv.formats.distributed.megatron.arguments import HEEDS_THE_FACTOR, as_config
from streamconv.formats.torch.objects import attributes
from streamconv.options import Options
from streamconv.storage.documents import read_document

NAME = "run_config.yaml"
_PLAIN_PROVIDERS = (".GPTModelProvider", ".GPTModelConfig")
_ARGUMENTS = {
    "num_moe_experts": "num_experts",
    "seq_length": "max_position_embeddings",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}


def read(file: File, options: Options) -> ConfigSource | None:
    """None if it describes no GPT."""
    model = attributes(read_document(file).get("model"))
    settings = model | attributes(model.get("transformer"))
    if "num_layers" not in settings:
        return None
    config = as_config(_as_arguments(settings), str(file), options)
    if str(model.get("_target_")).endswith(_PLAIN_PROVIDERS):
        return config
    # Another provider may add to these settings in code, as Gemma's scales its embeddings and Llama 3.1's its RoPE.
    # So they can contradict a config, but without the number of heads they cannot stand in for one.
    withheld = ["num_attention_heads"]
    if config.values["rope_scaling"] is None:
        withheld.append("rope_scaling")
    return replace(config, values={key: value for key, value in config.values.items() if key not in withheld})


def _as_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    args = {_ARGUMENTS.get(key, key): value for key, value in settings.items() if key != "transformer"}
    activation = attributes(args.pop("activation_func", None)).get("_target_")
    args["swiglu"] = bool(args.pop("gated_linear_unit", False)) and str(activation).endswith(".silu")
    args["untie_embeddings_and_output_weights"] = not args.pop("share_embeddings_and_output_weights", True)
    args["group_query_attention"] = args.get("num_query_groups") is not None
    args["checkpoint_version"] = HEEDS_THE_FACTOR
    if not args.get("should_pad_vocab"):  # then it is padded already
        args["vocab_size"] = None
    return args
