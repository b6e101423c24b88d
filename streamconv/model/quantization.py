"""Whether a source is quantized, and how: by its configs, by other files in its folder, or by its tensors alone."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

from msgspec import Struct

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import Role, names_of
from streamconv.core.report import TensorStatus
from streamconv.core.tensors import Tensor
from streamconv.errors import ConfigError, ReadOptionError, SourceError
from streamconv.hf.config import HfConfig
from streamconv.hf.quirks import Quirk
from streamconv.model.quant_configs import BITSANDBYTES, QuantForm, Unsupported, forms_of, name_of
from streamconv.storage.documents import read_document

KEY = "quantization_config"
FOR_ACTIVATIONS = TensorStatus.DROPPED, "only needed for quantized activations, which the output does not use"
BITSANDBYTES_COMPANION = re.compile(
    r"(?:^|\.)((?:nested_)?(?:absmax|quant_map)|quant_state\.bitsandbytes__\w+|SCB|weight_format)$"
)
_QUANT_STATE = ".quant_state.bitsandbytes__"
_KEYS = (KEY, "quantization", "compression_config")  # the second is Mistral's, ModelOpt's and MLX's
_OTHER_CONFIGS = ("hf_quant_config.json", "params.json")
_SHARD = re.compile(r"-\d+-of-\d+\.")
_SCALE_NAME = re.compile(r"scale|absmax")
_PACKED = re.compile(r"F[468](_|$)|[IU](8|32)")
_MIMO, _MOST_SHARDS = "mimo_v2", 64
_ATTENTIONS_SCALES = re.compile(r"\.self_attn\.(qkv|[qkv])_proj\.weight_scale_inv$")
_LEAVE_IT = (
    "Convert the unquantized original instead, or first dequantize the model with the tool that quantized it. To "
    "reshard the quantized tensors unchanged, use --from none without --dtype, --to or --lora."
)
_NO_SETTINGS = (
    "No config describes the quantization. Put the config.json that was saved after quantizing in the same folder, or "
    "pass it as --config."
)


class Scheme(Struct, frozen=True):
    """How a source is quantized."""

    name: str
    forms: tuple[QuantForm, ...] = ()  # that its weights may have
    obstacle: str | None = None  # why it cannot be dequantized
    quirks: frozenset[Quirk] = frozenset()  # of the models that its config names

    def refusal(self, where: object, change: str) -> SourceError:
        """The error for a `change`, such as a cast, that cannot be made to quantized tensors."""
        cause = f"the weights are quantized ({self.name}), and {change} needs dequantized weights"
        if self.obstacle:
            return ReadOptionError(where, cause, f"{self.obstacle} {_LEAVE_IT}")
        advice = "Add --dtype, such as --dtype bf16, to dequantize them in the same command."
        return ReadOptionError(where, cause, advice, arguments=["--dtype", "bf16"])


def is_packed(tensor: Tensor) -> bool:
    """Whether it is a matrix of a type that quantized weights are kept in."""
    return len(tensor.shape) > 1 and bool(_PACKED.match(tensor.dtype.code))


def packed_names(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """The tensors that may hold codes. Those of bitsandbytes may be labelled with any dtype, such as bfloat16."""
    with_states = {name.partition(_QUANT_STATE)[0] for name in tensors if _QUANT_STATE in name}
    return (name for name, tensor in tensors.items() if name in with_states or is_packed(tensor))


def scheme(config: HfConfig, checkpoint: Checkpoint) -> Scheme | None:
    """How the source is quantized, if it is."""
    declared = list(_declared(config))
    has_packed = any(packed_names(checkpoint.tensors))
    if has_packed:
        declared += _declared_in_its_folder(checkpoint)
        if any(_QUANT_STATE in name or name.rpartition(".")[2] == "SCB" for name in checkpoint.tensors):
            declared.append({"quant_method": BITSANDBYTES})  # its tensors need no settings
    if not declared:
        sign = _sign_of_scales(checkpoint) if has_packed else None
        return Scheme(sign, obstacle=_NO_SETTINGS) if sign else None
    name = ", ".join(dict.fromkeys(map(name_of, declared)))
    # ModelOpt leaves this mark on a file that it has reworked for ComfyUI, and does not record what it did.
    if KEY in checkpoint.metadata and "modelopt" in name:
        return Scheme(
            name,
            obstacle=(
                "streamconv cannot dequantize this file, because ModelOpt may have reordered (swizzled) its scales."
            ),
        )
    try:
        forms = dict.fromkeys(form for settings in declared for form in forms_of(settings))
    except Unsupported as unsupported:
        return Scheme(name, obstacle=f"streamconv cannot dequantize {unsupported}.")
    if scales := next(_scales_by_shard(config, checkpoint.tensors, forms), None):
        what = f"MiMo-V2's attention weights, whose scale blocks restart at each tensor-parallel shard (see {scales})"
        return Scheme(name, obstacle=f"streamconv cannot dequantize {what}.")
    return Scheme(name, tuple(forms), quirks=config.quirks)


def _scales_by_shard(config: HfConfig, tensors: Mapping[str, Tensor], forms: Collection[QuantForm]) -> Iterator[str]:
    """The scales of MiMo-V2 that may be for the blocks of each shard, where those are not the whole matrix's blocks.

    Xiaomi quantized q, k and v together, in one shard for each KV head. A shard of 3,392 rows ends within a block of
    128, so four have 108 rows of scales and not 106. Other sizes give the usual number, and so does a separate v_proj,
    although its first rows have k_proj's last scale.
    """
    sections = [each for _, each in config.walk()]
    heads = [each.get("num_key_value_heads") for each in sections if (each.model_type or "").startswith(_MIMO)]
    counts = {count for own in heads if type(own) is int for count in range(2, _MOST_SHARDS + 1) if own % count == 0}
    sides = {form.block[0] for form in forms if form.block[0] > 1}
    for name in filter(_ATTENTIONS_SCALES.search, tensors if counts and sides else ()):
        keys = name.replace(".v_proj.", ".k_proj.")
        weight, scales = tensors.get(keys.removesuffix("_scale_inv")), tensors.get(keys)
        if weight is None or scales is None:  # they are in another file
            yield name
        elif len(weight.shape) == len(scales.shape) == 2:
            for count, side in product(counts, sides):
                rows = weight.shape[0] // count
                if rows % side and scales.shape[0] == count * -(-rows // side):
                    yield keys


def undeclared(
    tensors: Mapping[str, Tensor], found: Scheme | None, config: dict[str, Any], checkpoint: Checkpoint
) -> str | None:
    """A quantized weight, if neither this config nor a quantizer's own file says that there are any."""
    weights = (own for own in packed_names(tensors) if "weight" in own.rpartition(".")[2])
    packed = next((own for own in weights if found or not tensors[own].dtype.floating), None)
    if packed is None or any(_declared(config)) or any(map(checkpoint.config_file, names_of(Role.QUANTIZER))):
        return None
    return packed


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the dequantized model."""
    return _without(config, {*_KEYS, "expert_dtype"} if any(_declared(config)) else {KEY})


def _without(config: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in keys}
    return {key: _without(value, keys) if isinstance(value, dict) else value for key, value in kept.items()}


def _declared(config: dict[str, Any] | None, *, is_inner: bool = False) -> Iterator[Any]:
    """The settings of each quantizer that the config names: at its top, in a section, or in a deeper model's config."""
    for key, value in (config or {}).items():
        if key in _KEYS:
            if value:
                yield value
        elif isinstance(value, dict) and (not is_inner or "model_type" in value):
            yield from _declared(value, is_inner=True)


def _declared_in_its_folder(checkpoint: Checkpoint) -> Iterator[Any]:
    """ModelOpt and Mistral keep their settings in files of their own."""
    for name in _OTHER_CONFIGS:
        with suppress(ConfigError):  # a weight that needs a damaged file then fits no form, and is refused
            if file := checkpoint.config_file(name):
                yield from _declared(read_document(file))


def _sign_of_scales(checkpoint: Checkpoint) -> str | None:
    """Why its narrow tensors seem to have scales, though no config says so."""
    packed = {name.rpartition(".")[0] for name, tensor in checkpoint.tensors.items() if is_packed(tensor)}
    for name in checkpoint.tensors:
        parts = name.split(".")
        if _SCALE_NAME.search(parts[-1]) and any(".".join(parts[:-depth]) in packed for depth in (1, 2)):
            return f"with scales such as {name}"
    if _SHARD.search(checkpoint.place.name):
        return "one shard of low-precision weights, whose scales may be in another shard"
    return next((name for name in names_of(Role.QUANTIZER) if checkpoint.config_file(name)), None)
